"""All the CPU that breakwatch adds to a service of 20 conversations that sends requests at a steady rate."""

import time
from collections.abc import Iterator
from pathlib import Path

import anthropic
import httpx2

import breakwatch
from benchmarks.measuring import Figure, apart, other_threads_cpu
from benchmarks.store import command
from benchmarks.traffic import BASE_URL, Agent, Provider

_CONVERSATIONS = 20
_SECONDS = 6


def _share(db: Path, size: int, rate: int, shape: str) -> tuple[float, float]:
    """The SDK's CPU for a call, and the share of it that the worker adds."""
    breakwatch.configure(db=db, ignore=["system_changed"])
    provider, options = Provider(), {"base_url": BASE_URL, "api_key": "dummy"}
    client = anthropic.Anthropic(**options, http_client=httpx2.Client(transport=httpx2.MockTransport(provider)))
    breakwatch.wrap(client)
    growth = 2200 * _SECONDS * rate // _CONVERSATIONS
    agents = [Agent(shape).grow_to(size - growth // 2) for _ in range(_CONVERSATIONS)]

    def send(count: int) -> float:
        start, cpu = time.monotonic(), 0.0
        for number in range(count):
            agent = agents[number % _CONVERSATIONS]
            provider.reply, request = agent.reply(), agent.request()
            time.sleep(max(0, start + number / rate - time.monotonic()))
            cpu -= time.thread_time()
            client.messages.create(**request)
            cpu += time.thread_time()
            agent.advance(provider.reply)
        assert breakwatch.flush(600)
        return cpu

    send(_CONVERSATIONS)
    before, count = other_threads_cpu(), _SECONDS * rate
    sdk = send(count)
    worker = other_threads_cpu() - before
    assert command("info", "--db", db)[0]["turns"] == _CONVERSATIONS + count
    return sdk / count, worker / sdk


def run(folder: Path) -> Iterator[Figure]:
    for label, size, rate, shape, target in (
        ("about 50 KB, 100 a second", 50_000, 100, "healthy", 0.5),
        ("the same with a clock in the system prompt", 50_000, 100, "clock in system", None),
        ("about 50 KB, 5 a second", 50_000, 5, "healthy", None),
        ("800 KB, 30 a second", 800_000, 30, "healthy", 0.2),
    ):
        sdk, share = apart(_share, folder / f"{label}.db", size, rate, shape)
        yield Figure(f"{label}, over the SDK's {sdk * 1000:.1f} ms", share, "{:+.0%}", target)
