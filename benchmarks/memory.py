"""Resident memory added to a host, over 100,000 turns in conversations of 50, twenty at a time."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.measuring import Figure, apart
from benchmarks.store import record_live
from benchmarks.traffic import Agent

_ROUNDS = 100


def _measure() -> list[float]:
    Agent().grow_to(100_000)
    process = psutil.Process()
    start, added = process.memory_info().rss, []
    for _ in range(_ROUNDS):
        record_live([Agent() for _ in range(20)] * 50, flush_every=20)
        added.append((process.memory_info().rss - start) / 2**20)
    return added


def run(folder: Path) -> Iterator[Figure]:
    added = apart(_measure)
    yield Figure("after 1,000 turns", added[0], "{:.0f} MB")
    yield Figure("after 50,000 turns", added[_ROUNDS // 2 - 1], "{:.0f} MB")
    yield Figure("after 75,000 turns", added[_ROUNDS * 3 // 4 - 1], "{:.0f} MB")
    yield Figure("at most", max(added), "{:.0f} MB", 150)
