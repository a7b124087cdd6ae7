"""The dashboard on a million turns: 1,000 recorded ones, a tenth of them breaks, copied over six weeks."""

import asyncio
import os
import pty
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

import psutil
import sqlalchemy as sa

from benchmarks import traffic
from benchmarks.copies import SEED_TURNS, fill
from benchmarks.measuring import Figure, apart
from benchmarks.store import record_live
from breakwatch.analysis.store import Store
from breakwatch.providers import tables
from breakwatch.storage.engines.database import Database
from breakwatch.tui.app import Dashboard
from breakwatch.tui.feed import Feed, Place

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
    cause = store.queries.causes()[0].key
    fetch_all = store.queries._all.__func__

    def timed(queries: object, query: sa.Select) -> object:
        start = time.perf_counter()
        try:
            return fetch_all(queries, query)
        finally:
            timings.append((time.perf_counter() - start, label))

    type(store.queries)._all = timed
    places = {
        "conversations": Place(),
        "causes": Place(tab="causes"),
        "prefixes": Place(tab="prefixes"),
        "a cause's turns": Place(cause=cause, within_cause=True, following=False),
        "the next break": Place(jump=1, turn=500_000, following=False),
        "a filter that matches": Place(filter="timestamp"),
        "a filter that matches nothing": Place(filter="nothing"),
        "the oldest release": Place(filter="release:week0"),
        "a release that does not exist": Place(filter="release:none"),
    }
    for label, place in places.items():  # noqa: B007  # `timed` reads it
        Feed(store).read(place)
    return max(timings)


async def _follow(db: Path) -> tuple[float, float]:
    """The longest wait from a response to its turn on screen, and the growth of memory over the later turns."""
    dashboard = Dashboard(Store(Database(str(db), create=False), tables.load(None)), "", start=Place("conversations"))
    code = "import sys; from benchmarks.dashboard import write_on_demand; write_on_demand()"
    environment = os.environ | {"BREAKWATCH_DB": str(db), "BREAKWATCH_MAX_STORE_MB": "inf"}
    writer = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, env=environment, bufsize=0)
    waits, sizes = [], []
    async with dashboard.run_test(size=(120, 40)) as pilot:
        for count in range(1, 401):
            start = time.perf_counter()
            writer.stdin.write(b"\n")
            while not dashboard.scene or dashboard.scene.overview.totals.turns < SEED_TURNS * _HOURS + count:
                await asyncio.sleep(0.005)
            await pilot.pause()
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
    paints = [(_first_paint(full, b"template"), _first_paint(empty, b"breakwatch.wrap")) for _ in range(7)]
    yield Figure("first paint of an empty store", median(pair[1] for pair in paints), "{:.2f} s")
    yield Figure("first paint over that", median(pair[0] / pair[1] for pair in paints), at_most=1.5)
    took, label = apart(_slowest_query, full)
    yield Figure(f"the slowest query ({label})", took * 1000, "{:.0f} ms", 50)
    wait, growth = apart(_following, full)
    yield Figure("the longest of 400 waits for a new turn on screen", wait, "{:.2f} s", 0.5)
    yield Figure("memory after 400 followed turns over that after 200", growth, at_most=1.05)
