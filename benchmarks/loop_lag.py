"""p99 lateness of a 1 ms timer in an asyncio host that sends 800 KB requests, each answered after 100 ms."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anthropic
import httpx2

import breakwatch
from benchmarks.measuring import Figure, apart, percentile
from benchmarks.traffic import BASE_URL, Agent, Provider

_COLD_TURNS, _WARM_TURNS = 15, 150


async def _host(is_watched: bool) -> tuple[float, float]:
    provider, agent, lags = Provider(), Agent(result_bytes=2000).grow_to(800_000), []

    async def answer(request: Any) -> Any:
        await asyncio.sleep(0.1)
        return provider(request)

    async def tick() -> None:
        while True:
            due = time.perf_counter() + 0.001
            await asyncio.sleep(0.001)
            lags.append(time.perf_counter() - due)

    async def talk(turns: int) -> float:
        lags.clear()
        for _ in range(turns):
            provider.reply = agent.reply()
            await client.messages.create(**agent.request())
            agent.advance(provider.reply)
        return percentile(lags, 0.99)

    http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
    client = anthropic.AsyncAnthropic(base_url=BASE_URL, api_key="dummy", http_client=http_client)
    agent.result_bytes, ticker = 200, asyncio.create_task(tick())
    await talk(2)  # the SDK has a cold start of its own
    if is_watched:
        breakwatch.wrap(client)
    cold = await talk(_COLD_TURNS)
    assert breakwatch.flush(60)
    await asyncio.sleep(0.01)
    warm = await talk(_WARM_TURNS)
    ticker.cancel()
    return cold, warm


def _measure(is_watched: bool) -> tuple[float, float]:
    return asyncio.run(_host(is_watched))


def run(folder: Path) -> Iterator[Figure]:
    bare, watched = apart(_measure, False), apart(_measure, True)
    yield Figure("the bare SDK", bare[1] * 1000, "{:.1f} ms")
    yield Figure("added after warm-up", (watched[1] - bare[1]) * 1000, "{:+.1f} ms", 3)
    yield Figure(f"added over the first {_COLD_TURNS} requests", (watched[0] - bare[0]) * 1000, "{:+.1f} ms")
