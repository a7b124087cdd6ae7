"""What watching costs a service of 20 conversations that calls the anthropic SDK at a steady rate.

Watched and unwatched calls come in rounds of one for each conversation, and take turns at going first. Sums are
compared, so that no rare cost is left out. Each contender has a fresh process, all of whose threads count.
"""

import gc
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anthropic
import httpx2
import psutil

from benchmarks.measuring import Figure, apart, other_threads_cpu, own_sidecar, seconds, sidecar_cpu
from benchmarks.traffic import BASE_URL, Agent, Provider

_CONVERSATIONS = 20
_BYTES_PER_TURN = 2200


class Load(NamedTuple):
    label: str
    size: int
    rate: int  # calls a second
    calls: int
    shape: str = "healthy"
    host_target: float | None = None
    total_target: float | None = None


_LOADS = (
    Load("50 KB, 100 a second", 50_000, 100, 600, host_target=0.25, total_target=1.1),
    Load("900 KB, 10 a second", 900_000, 10, 200, host_target=0.15),
    Load("50 KB, 100 a second, with a clock", 50_000, 100, 600, "clock in system"),
    Load("50 KB, 5 a second", 50_000, 5, 100),
    Load("50 KB, 1 a second", 50_000, 1, 40),
)


class Contender(NamedTuple):
    client: anthropic.Anthropic
    finish: Callable[[int], object] = lambda calls: None  # fails if it has not recorded them, which would look fast
    unwatched: Callable[[], AbstractContextManager[Any]] = nullcontext


class Cost(NamedTuple):
    sdk_seconds: float  # for one call
    host: float  # over the SDK's CPU
    sidecar: float
    host_mb: float
    sidecar_mb: float
    packages: set[str]


def _client(transport: Any) -> anthropic.Anthropic:
    return anthropic.Anthropic(base_url=BASE_URL, api_key="dummy", http_client=httpx2.Client(transport=transport))


def _nothing(transport: Any) -> Contender:
    return Contender(_client(transport))


def _breakwatch(transport: Any) -> Contender:
    import breakwatch
    from benchmarks.store import command

    breakwatch.configure(db=(db := Path.home() / f"{time.time()}.db"))

    def finish(calls: int) -> None:
        assert breakwatch.flush(600)
        assert command("info", "--db", db)[0]["turns"] == calls

    return Contender(breakwatch.wrap(_client(transport)), finish)


def _promptcachelint(transport: Any) -> Contender:
    import promptcachelint
    from promptcachelint.transport import wrap_transport

    recorder = promptcachelint.Recorder(promptcachelint.LogWatcher(), keep=1)
    return Contender(_client(wrap_transport(transport, recorder)), lambda calls: recorder.records.pop())


def _opentelemetry(transport: Any) -> Contender:
    from opentelemetry import context
    from opentelemetry.instrumentation.anthropic import AnthropicInstrumentor
    from opentelemetry.sdk.trace import TracerProvider

    @contextmanager
    def suppressed() -> Iterator[None]:
        token = context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        yield
        context.detach(token)

    AnthropicInstrumentor().instrument(tracer_provider=TracerProvider())
    return Contender(_client(transport), unwatched=suppressed)


_RIVALS = {"promptcachelint": _promptcachelint, "OpenTelemetry's instrumentation": _opentelemetry}


def _packages() -> set[str]:
    return {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names


def _measure(make: Callable[[Any], Contender], load: Load) -> Cost:
    logging.disable()
    transport = httpx2.MockTransport(provider := Provider())
    bare = _client(transport)
    bare._client.send = bare._client.send  # bound now, since a contender may hook the class
    growth = _BYTES_PER_TURN * load.calls // _CONVERSATIONS
    agents = [Agent(load.shape).grow_to(load.size - growth // 2) for _ in range(_CONVERSATIONS)]
    provider.reply = agents[0].reply()
    bare.messages.create(**agents[0].request())
    packages, contender = _packages(), make(transport)

    def round_of(is_watched: bool, rate: float) -> float:
        start, cpu = time.monotonic(), 0.0
        for number, agent in enumerate(agents, 1):
            provider.reply, request = agent.reply(), agent.request()
            time.sleep(max(0, start + number / rate - time.monotonic()))
            with nullcontext() if is_watched else contender.unwatched():
                cpu += seconds(
                    partial((contender.client if is_watched else bare).messages.create, **request), time.thread_time
                )
            if is_watched:
                agent.advance(provider.reply)
        return cpu

    def send(calls: int, rate: float) -> dict[bool, float]:
        cpu = {False: 0.0, True: 0.0}
        for number in range(calls // _CONVERSATIONS):
            for is_watched in (number % 2 == 0, number % 2 == 1):
                cpu[is_watched] += round_of(is_watched, rate)
        return cpu

    send(2 * _CONVERSATIONS, max(10, load.rate))
    contender.finish(2 * _CONVERSATIONS)
    gc.freeze()  # or one collection of the host's own objects would be charged to whichever call set it off
    threads_before, sidecar_before = other_threads_cpu(), sidecar_cpu()
    cpu = send(load.calls, load.rate)
    contender.finish(2 * _CONVERSATIONS + load.calls)
    sdk, sidecar = cpu[False], own_sidecar()
    return Cost(
        sdk / load.calls,
        host=(cpu[True] - sdk + other_threads_cpu() - threads_before) / sdk,
        sidecar=(sidecar_cpu() - sidecar_before) / sdk,
        host_mb=psutil.Process().memory_info().rss / 2**20,
        sidecar_mb=sidecar.memory_info().rss / 2**20 if sidecar else 0,
        packages=_packages() - packages - {"breakwatch"},
    )


def _start_seconds() -> tuple[float, float]:
    client = _client(httpx2.MockTransport(Provider()))
    importing = seconds(lambda: __import__("breakwatch"))
    return importing, seconds(lambda: sys.modules["breakwatch"].wrap(client))


def run(folder: Path) -> Iterator[Figure]:
    importing, wrapping = apart(_start_seconds)
    yield Figure("import breakwatch", importing * 1000, "{:.0f} ms")
    yield Figure("the first wrap", wrapping * 1000, "{:.1f} ms", 20)
    for load in _LOADS:
        ours, bare = apart(_measure, _breakwatch, load), apart(_measure, _nothing, load)
        yield Figure(f"{load.label}: the bare SDK", ours.sdk_seconds * 1000, "{:.1f} ms")
        yield Figure("  a second bare client, which shows the noise", bare.host, "{:+.0%}")
        yield Figure("  the host's CPU", ours.host, "{:+.0%}", load.host_target)
        yield Figure("  the host's and the sidecar's", ours.host + ours.sidecar, "{:+.0%}", load.total_target)
        yield Figure("  the host's memory", ours.host_mb - bare.host_mb, "{:+.1f} MB", 10)
        yield Figure("  the sidecar's memory", ours.sidecar_mb, "{:.0f} MB")
        yield Figure("  third-party packages that the host imports", len(ours.packages), "{}", 0)
        for name, make in _RIVALS.items() if load.host_target else ():
            theirs = apart(_measure, make, load)
            yield Figure(f"  {name}: the host's CPU", theirs.host, "{:+.0%}")
            yield Figure(f"  {name}: the host's memory", theirs.host_mb - bare.host_mb, "{:+.1f} MB")
