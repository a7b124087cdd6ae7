"""Four processes recording live into one store. PostgreSQL needs `scripts/with-postgres` before the command."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import breakwatch
from benchmarks.measuring import SPAWN, Figure
from benchmarks.store import command, record_live
from benchmarks.traffic import Agent

_WRITERS, _CONVERSATIONS, _TURNS = 4, 50, 20


def _write(db: str, name: str, barrier: Any) -> None:
    breakwatch.configure(db=db, content="text")
    record_live([Agent(name=name)], flush_every=1)
    agents = [Agent(name=name) for _ in range(_CONVERSATIONS)]
    barrier.wait()
    record_live(agents * _TURNS, flush_every=_CONVERSATIONS)
    barrier.wait()


def _rate(db: str) -> float:
    barrier = SPAWN.Barrier(_WRITERS + 1, timeout=600)
    writers = [SPAWN.Process(target=_write, args=(db, f"writer {number} ", barrier)) for number in range(_WRITERS)]
    for writer in writers:
        writer.start()
    barrier.wait()
    start = time.perf_counter()
    barrier.wait()
    turns, took = _WRITERS * _CONVERSATIONS * _TURNS, time.perf_counter() - start
    assert command("info", "--db", db)[0]["turns"] == turns + _WRITERS, "turns were lost"
    return turns / took


def run(folder: Path) -> Iterator[Figure]:
    yield Figure("turns a second on SQLite", sqlite := _rate(str(folder / "store.db")), "{:,.0f}")
    if server := os.environ.get("TEST_POSTGRES_URL"):
        yield Figure("PostgreSQL on loopback over that", _rate(server) / sqlite, at_least=0.5)
