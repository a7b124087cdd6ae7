"""One-shot requests of 50 KB, recorded live into a store of 300 workloads and into one of 3,000."""

import logging
import random
from collections.abc import Iterator
from pathlib import Path

import httpx2

import breakwatch
from benchmarks.measuring import Figure, apart, other_threads_cpu, seconds
from benchmarks.store import command
from benchmarks.traffic import MODEL, URL, Json, Provider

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
    cpu = seconds(lambda: send(timed), other_threads_cpu)
    assert len(command("workloads", "--db", db)) == workloads
    assert sum(each["turns"] for each in command("why", "--db", db)) >= _TIMED_REQUESTS
    return cpu / _TIMED_REQUESTS


def run(folder: Path) -> Iterator[Figure]:
    few, many = (apart(_cpu_per_request, folder / f"{count}.db", count) for count in (300, 3000))
    yield Figure("the worker's CPU for one request, to parse, judge and store it", few * 1000, "{:.1f} ms", at_most=2)
    yield Figure("the same among 3,000 workloads, over 300", many / few, at_most=1.2)
