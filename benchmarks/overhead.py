"""CPU added to the anthropic SDK on a growing conversation. Watched and bare calls alternate; medians of the pairs."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import anthropic
import httpx2

import breakwatch
from benchmarks.measuring import Figure, apart, other_threads_cpu
from benchmarks.store import command
from benchmarks.traffic import BASE_URL, Agent, Provider

_WARM_UP = 5
# Bytes, turns, and the targets for the caller's thread and for all CPU.
_SIZES = {"64 KB": (64_000, 100, 0.05, None), "900 KB": (900_000, 60, 0.02, 0.2), "8 MB": (8_000_000, 20, None, 0.35)}


class Contender(NamedTuple):
    client: anthropic.Anthropic
    settle: Callable[[], object] = lambda: None
    unwatched: Callable[[], AbstractContextManager[Any]] = nullcontext


def _client(transport: Any) -> anthropic.Anthropic:
    return anthropic.Anthropic(base_url=BASE_URL, api_key="dummy", http_client=httpx2.Client(transport=transport))


def _breakwatch(transport: Any) -> Contender:
    """Flushed after each call, so that every turn pays for a transaction of its own."""
    return Contender(breakwatch.wrap(_client(transport)), lambda: breakwatch.flush(60))


def _promptcachelint(transport: Any) -> Contender:
    import logging

    import promptcachelint
    from promptcachelint.transport import wrap_transport

    logging.disable()
    recorder = promptcachelint.Recorder(promptcachelint.LogWatcher(), keep=1)
    # `pop` raises if it recorded nothing, which would otherwise pass for speed.
    return Contender(_client(wrap_transport(transport, recorder)), recorder.records.pop)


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


_CONTENDERS = {"breakwatch": _breakwatch, "promptcachelint": _promptcachelint, "OpenTelemetry": _opentelemetry}


def _measure(name: str, size: int, turns: int) -> tuple[float, float, float]:
    """The SDK's seconds, and the shares of that added to the caller's thread and to the process."""
    transport = httpx2.MockTransport(provider := Provider())
    bare, contender, pairs = _client(transport), _CONTENDERS[name](transport), []
    agent = Agent().grow_to(size)
    for turn in range(_WARM_UP + turns):
        if agent.unique_bytes > size * 1.5:
            agent = Agent().grow_to(size * 2 // 3)
        provider.reply, request, pair = agent.reply(), agent.request(), {}
        elsewhere = other_threads_cpu()
        for is_watched in (turn % 2 == 0, turn % 2 == 1):
            with nullcontext() if is_watched else contender.unwatched():
                start = time.thread_time()
                (contender.client if is_watched else bare).messages.create(**request)
                pair[is_watched] = time.thread_time() - start
        # After both, because a sleep would leave the processor's caches cold for only one of them.
        contender.settle()
        pairs.append((pair[False], pair[True] - pair[False], other_threads_cpu() - elsewhere))
        agent.advance(provider.reply)
    # The first of a pair is slower whoever it is, so each order has its own median.
    orders = pairs[_WARM_UP::2], pairs[_WARM_UP + 1 :: 2]
    sdk, thread, others = (sum(median(each[at] for each in order) for order in orders) / 2 for at in range(3))
    return sdk, thread / sdk, (max(0, thread) + others) / sdk


def run(folder: Path) -> Iterator[Figure]:
    for label, (size, turns, thread_target, process_target) in _SIZES.items():
        sdk, thread, process = apart(_measure, "breakwatch", size, turns)
        yield Figure(f"{label}: the bare SDK", sdk * 1000, "{:.1f} ms")
        yield Figure(f"{label}: breakwatch, on the caller's thread", thread, "{:+.1%}", thread_target)
        yield Figure(f"{label}: breakwatch, all CPU", process, "{:+.0%}", process_target)
        for name in list(_CONTENDERS)[1:]:
            yield Figure(f"{label}: {name}, on the caller's thread", apart(_measure, name, size, turns)[1], "{:+.0%}")
    assert command("info")[0]["turns"] == sum(_WARM_UP + turns for _, turns, _, _ in _SIZES.values())
