"""One-shot requests of 50 KB, recorded live into a store of 300 workloads and into one of 3,000."""

import logging
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import httpx2

import breakwatch
from benchmarks.measuring import Figure, apart, background_cpu, seconds
from benchmarks.store import command, record_live
from benchmarks.traffic import MODEL, URL, Agent, Json, Provider, instructions, text

_TIMED_WORKLOADS, _TIMED_REQUESTS = 10, 400
_WORDS = [f"{first}{second}" for first in "re un pre dis over mis out sub".split() for second in dir(str)]


def _prose(seed: object, size: int) -> str:
    pick = random.Random(str(seed)).choices
    return " ".join(" ".join(pick(_WORDS, k=9)) + "." for _ in range(size // 100))[:size]


def _request(workload: int, number: int, size: int) -> Json:
    """A payload, and then a template four times its size: the fault that takes most work to judge."""
    texts = _prose((workload, number), size // 5), _prose(workload, size - size // 5)
    return {"model": MODEL, "messages": [{"role": "user", "content": [{"type": "text", "text": t} for t in texts]}]}


def _cpu_per_request(db: Path, workloads: int) -> float:
    logging.getLogger("breakwatch").setLevel(logging.ERROR)
    breakwatch.configure(db=db)
    provider = Provider()
    client = breakwatch.wrap(httpx2.Client(transport=httpx2.MockTransport(provider)))

    def send(requests: list[Json]) -> None:
        for count, request in enumerate(requests, 1):
            tokens = sum(len(block["text"]) for block in request["messages"][0]["content"]) // 4
            usage = {"input_tokens": tokens, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
            provider.reply = {"type": "message", "model": MODEL, "content": [], "usage": usage}
            client.post(URL, json=request)
            assert count % 20 or breakwatch.flush(600)
        assert breakwatch.flush(600)

    send([_request(each, 0, 6000) for each in range(_TIMED_WORKLOADS, workloads)])
    send([_request(each, number, 50_000) for number in range(3) for each in range(_TIMED_WORKLOADS)])
    timed = [_request(number % _TIMED_WORKLOADS, 3 + number, 50_000) for number in range(_TIMED_REQUESTS)]
    cpu = seconds(lambda: send(timed), background_cpu)
    assert len(command("workloads", "--db", db)) == workloads
    assert sum(each["turns"] for each in command("why", "--db", db)) >= _TIMED_REQUESTS
    return cpu / _TIMED_REQUESTS


def _healthy_one_shot_over_turn(db: Path) -> float:
    """Both are 50 KB, of which 2 KB is new. They take turns, so that the machine treats them alike."""
    breakwatch.configure(db=db)
    agents, system = [Agent().grow_to(40_000) for _ in range(20)], instructions(44_000)

    def one_shots() -> Iterator[Agent]:
        for agent in (Agent(system=system) for _ in range(100)):
            agent.opening = text(2000)
            yield agent

    record_live([*agents, *agents, *one_shots()], flush_every=20)
    rounds = [
        [seconds(partial(record_live, each, flush_every=20), background_cpu) for each in (one_shots(), agents * 5)]
        for _ in range(3)
    ]
    assert {each["status"] for each in command("turns", "--db", db)[-600:]} == {"hit"}
    return median(one_shot / turn for one_shot, turn in rounds)


def run(folder: Path) -> Iterator[Figure]:
    healthy = apart(_healthy_one_shot_over_turn, folder / "healthy.db")
    yield Figure("a healthy one-shot, over a healthy turn", healthy, at_most=2)
    few, many = (apart(_cpu_per_request, folder / f"{count}.db", count) for count in (300, 3000))
    yield Figure("the sidecar's CPU for one with its fixed text last", few * 1000, "{:.1f} ms")
    yield Figure("the same among 3,000 workloads, over 300", many / few, at_most=1.2)
