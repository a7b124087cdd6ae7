"""Processes that record into one PostgreSQL through a relay with delay. It needs `scripts/with-postgres`."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil
import psycopg

import breakwatch
from benchmarks.measuring import SPAWN, Figure
from benchmarks.store import command, record_live
from benchmarks.traffic import Agent, set_apart
from tests.support.cable import Cable

_CONVERSATIONS = 5  # for each writer


class _Load(NamedTuple):
    writers: int = 1
    round_trip: float = 0  # seconds
    turns: int = 100  # for each writer
    flush_every: int = 1
    shape: str = "healthy"
    is_one_shot: bool = False
    content: str = "hashes"


class _Cost(NamedTuple):
    """All but the rate are for one turn."""

    rate: float
    round_trips: float
    server_seconds: float
    server_bytes: float


def _write(db: str, load: _Load, number: int, barrier: Any) -> None:
    set_apart(number)
    breakwatch.configure(db=db, content=load.content)
    agents = [Agent(load.shape) for _ in range(max(_CONVERSATIONS, load.flush_every))]
    record_live(agents * 2, flush_every=load.flush_every)
    if load.is_one_shot:
        agents = [Agent(load.shape) for _ in range(load.turns)]
    for _ in range(2):
        barrier.wait()
    record_live((agents * load.turns)[: load.turns], flush_every=load.flush_every)
    for _ in range(2):
        barrier.wait()


def _meters(server: psycopg.Connection[Any], cable: Cable) -> tuple[float, ...]:
    [(backend, size)] = server.execute("SELECT pg_backend_pid(), pg_database_size(current_database())")
    cpu = sum(sum(each.cpu_times()[:2]) for each in psutil.Process(backend).parent().children())
    return time.perf_counter(), cable.round_trips, cpu, size


def _cost(url: str, load: _Load) -> _Cost:
    barrier, port = SPAWN.Barrier(load.writers + 1, timeout=600), urlsplit(url).port
    with psycopg.connect(url, autocommit=True) as server, Cable(port, load.round_trip) as cable:
        server.execute(f"CREATE DATABASE {(name := f'fleet_{os.urandom(4).hex()}')}")
        own = urlsplit(url)._replace(path=name).geturl()
        far = own.replace(f":{port}", f":{cable.port}")
        writers = [SPAWN.Process(target=_write, args=(far, load, n, barrier)) for n in range(load.writers)]
        for writer in writers:
            writer.start()
        readings = []
        with psycopg.connect(own, autocommit=True) as database:
            for _ in range(2):
                barrier.wait()
                readings.append(_meters(database, cable))
                barrier.wait()
        for writer in writers:
            writer.join()
        turns, warm_up = load.writers * load.turns, load.writers * 2 * max(_CONVERSATIONS, load.flush_every)
        assert command("info", "--db", own)[0]["turns"] == turns + warm_up, "turns were lost"
        server.execute(f"DROP DATABASE {name} WITH (FORCE)")
    took, *others = ((after - before) / turns for before, after in zip(*readings, strict=True))
    return _Cost(1 / took, *others)


def run(folder: Path) -> Iterator[Figure]:
    if not (url := os.environ.get("TEST_POSTGRES_URL")):
        return
    for label, load in (
        ("20 ms away, healthy", _Load(round_trip=0.02)),
        ("100 ms away, healthy", _Load(round_trip=0.1, turns=40)),
        ("20 ms away, a clock", _Load(round_trip=0.02, shape="clock in system")),
        ("20 ms away, one-shot", _Load(round_trip=0.02, turns=40, is_one_shot=True)),
    ):
        one, eight = _cost(url, load), _cost(url, load._replace(writers=8))
        yield Figure(f"{label}: turns a second from one writer that flushes each", one.rate, "{:.1f}")
        yield Figure(f"{label}: eight writers over that", eight.rate / one.rate, "{:.1f}x", at_least=6)
        yield Figure(f"{label}: round trips for a turn, alone", one.round_trips, "{:.1f}", 4)
        yield Figure(f"{label}: the same among eight", eight.round_trips, "{:.1f}", 4)
    for label, load in (
        ("healthy, one at a time", _Load(turns=300)),
        ("healthy, 50 at a time", _Load(turns=1000, flush_every=50)),
        ("the same with text", _Load(turns=1000, flush_every=50, content="text")),
        ("a clock, 50 at a time", _Load(turns=1000, flush_every=50, shape="clock in system")),
        ("one-shot, 50 at a time", _Load(turns=500, flush_every=50, is_one_shot=True)),
    ):
        cost = _cost(url, load)
        yield Figure(f"{label}: the server's CPU for a turn", cost.server_seconds * 1000, "{:.1f} ms")
        yield Figure(f"{label}: its disk for a turn", cost.server_bytes / 1000, "{:.1f} KB")
