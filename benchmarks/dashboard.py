"""The dashboard on a million turns: 1,000 recorded ones, a tenth of them breaks, copied over six weeks."""

import asyncio
import os
import pty
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil
import sqlalchemy as sa

from benchmarks import traffic
from benchmarks.copies import SEED_TURNS, fill
from benchmarks.measuring import Figure, apart
from benchmarks.store import record_live
from breakwatch.analysis.report import report_of
from breakwatch.analysis.store import Store
from breakwatch.providers import tables
from breakwatch.storage.engines.database import Database
from breakwatch.tui.app import Dashboard
from breakwatch.tui.feed import Feed, Place
from breakwatch.tui.reporter import DRAFT

_HOURS = 1000


def _first_paint(db: Path, sign: bytes) -> float:
    ours, theirs = pty.openpty()
    line, start, seen = [sys.executable, "-m", "breakwatch", "tui", "--db", db], time.perf_counter(), b""
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "120", "LINES": "40"}
    with subprocess.Popen(line, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as child:
        while sign not in seen:
            seen += os.read(ours, 65536)
        child.kill()
        return time.perf_counter() - start


def _slowest_query(db: Path) -> tuple[float, str]:
    store, timings = Store(Database(str(db), create=False), tables.load(None)), []
    cause, turns = store.queries.causes()[0].key, Place("conversations")
    report = report_of(store, DRAFT)  # the screen does not wait for its queries, which another thread makes
    fetch_all = store.queries._all.__func__

    def timed(queries: object, query: sa.Select) -> object:
        start = time.perf_counter()
        try:
            return fetch_all(queries, query)
        finally:
            timings.append((time.perf_counter() - start, label))

    type(store.queries)._all = timed
    places = {
        "overview": Place(),
        "conversations": turns,
        "problems": Place(tab="problems"),
        "prefixes": Place(tab="prefixes"),
        "a cause's turns": replace(turns, cause=cause, within_cause="problems", following=False),
        "the next break": replace(turns, jump=1, turn=500_000, following=False),
        "a filter that matches": replace(turns, filter="timestamp"),
        "a filter that matches nothing": replace(turns, filter="nothing"),
        "the oldest release": replace(turns, filter="release:week0"),
        "a release that does not exist": replace(turns, filter="release:none"),
    }
    for label, place in places.items():  # noqa: B007  # `timed` reads it
        Feed(Store(store.database, store.tables)).read(place, report)
    return max(timings)


async def _follow(db: Path) -> tuple[float, float]:
    """The longest wait from a response to its turn on screen, and the growth of memory over the later turns."""
    dashboard = Dashboard(Store(Database(str(db), create=False), tables.load(None)), "", start=Place("conversations"))
    code = "import sys; from benchmarks.dashboard import write_on_demand; write_on_demand()"
    environment = os.environ | {"BREAKWATCH_DB": str(db), "BREAKWATCH_MAX_STORE_MB": "inf"}
    writer = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, env=environment, bufsize=0)
    waits, sizes = [], []
    async with dashboard.run_test(size=(120, 40)) as pilot:
        for count in range(1, 121):
            start = time.perf_counter()
            writer.stdin.write(b"\n")
            while not dashboard.scene or dashboard.scene.requests < SEED_TURNS * _HOURS + count:
                await asyncio.sleep(0.005)
            await pilot.pause(0)  # without the 0 it would also wait for the report's thread to be idle
            waits.append(time.perf_counter() - start)
            sizes.append(psutil.Process().memory_info().rss)
    writer.communicate()
    return max(waits[1:]), sizes[-1] / sizes[len(sizes) // 2]


def write_on_demand() -> None:
    agents = [traffic.Agent(result_bytes=500) for _ in range(8)]
    record_live((agents[count // 50] for count, _ in enumerate(sys.stdin)), flush_every=10**9)


def _following(db: Path) -> tuple[float, float]:
    return asyncio.run(_follow(db))


def run(folder: Path) -> Iterator[Figure]:
    full = fill(folder / "full.db", _HOURS)
    with closing(database := Database(str(empty := folder / "empty.db"), create=True)):
        database.size()
    paints = [(_first_paint(full, b"1 Overview"), _first_paint(empty, b"breakwatch.wrap")) for _ in range(7)]
    yield Figure("first paint of an empty store", median(pair[1] for pair in paints), "{:.2f} s")
    yield Figure("first paint over that", median(pair[0] / pair[1] for pair in paints), at_most=1.5)
    yield Figure("the overview filled in, before its plans", _first_paint(full, b"Workloads 1/"), "{:.2f} s")
    took, label = apart(_slowest_query, full)
    yield Figure(f"the slowest query ({label})", took * 1000, "{:.0f} ms", 50)
    wait, growth = apart(_following, full)
    yield Figure("the longest of 120 waits for a new turn on screen", wait, "{:.2f} s", 0.5)
    yield Figure("memory after 120 followed turns over that after 60", growth, at_most=1.05)
