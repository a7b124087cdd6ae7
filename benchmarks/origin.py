"""What finding the user's line costs the caller, inside a call of the anthropic SDK."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import anthropic
import httpx2

import breakwatch
from benchmarks.measuring import Figure
from benchmarks.traffic import BASE_URL, Agent, Provider
from breakwatch.runtime import intake, origin

_CALLS = 300


def run(folder: Path) -> Iterator[Figure]:
    agent, provider, timings = Agent(), Provider(), []
    provider.reply, transport = agent.reply(), httpx2.MockTransport(provider)
    options = {"base_url": BASE_URL, "api_key": "dummy"}

    def timed() -> tuple[str | None, str | None]:
        start, found = time.perf_counter(), origin.callers()
        timings.append(time.perf_counter() - start)
        assert found[0] and found[0].endswith((" in run", " in in_a_task"))
        return found

    async def in_a_task() -> None:
        client = anthropic.AsyncAnthropic(**options, http_client=httpx2.AsyncClient(transport=transport))
        for _ in range(_CALLS):
            await asyncio.gather(breakwatch.wrap(client).messages.create(**agent.request()))

    timed.__code__ = timed.__code__.replace(co_filename="<timer>")  # or it would be the user's innermost frame
    intake.callers = timed
    client = breakwatch.wrap(anthropic.Anthropic(**options, http_client=httpx2.Client(transport=transport)))
    for _ in range(_CALLS):
        client.messages.create(**agent.request())
    asyncio.run(in_a_task())
    intake.callers = origin.callers
    assert breakwatch.flush(600)
    for name, some in (("a plain call", timings[:_CALLS]), ("a call in a task of its own", timings[_CALLS:])):
        yield Figure(name, median(some) * 1e6, "{:.0f} µs", at_most=20)
