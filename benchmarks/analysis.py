"""The diff of two 200 KB texts, `whatif` on conversations of 50 turns with a clock, and what plans add to `why`."""

import random
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import traffic
from benchmarks.copies import SEED_TURNS, fill
from benchmarks.measuring import Figure, seconds
from benchmarks.store import command, output_of
from breakwatch.analysis.store import Store
from breakwatch.analysis.whatif import outlook_of
from breakwatch.detector import edit_named
from breakwatch.present.diff import diff_lines
from breakwatch.present.style import TERMINAL
from breakwatch.providers import tables
from breakwatch.storage.engines.database import Database

_SIZE = 200_000
_WORKLOADS = 50
_WITHOUT_PLANS = """
import runpy
from breakwatch.analysis import report
assert report.plans_of
report.plans_of = lambda store, progress: {}
runpy.run_module("breakwatch", run_name="__main__")
"""


def _pairs() -> Iterator[tuple[str, str]]:
    code, pick = traffic.text(_SIZE), random.Random(0)
    yield code, code[:1000] + "x" + code[1000:-1000] + "y" + code[-1000:]
    yield code, traffic.text(_SIZE, 300)
    yield code, "\n".join(pick.sample(lines := code.split("\n"), len(lines)))
    yield "x" + "ab " * (_SIZE // 3) + "x", "y" + "ab " * (_SIZE // 3) + "y"
    for separator in " \n":
        yield tuple(separator.join(pick.choices("ab", k=_SIZE // 2)) for _ in range(2))


def cost_of_plans(folder: Path, turns: int = 100_000) -> Iterator[Figure]:
    """Start-up is included."""
    db = fill(folder / "planned.db", turns // SEED_TURNS, workloads=_WORKLOADS)
    line = [sys.executable, "-c", _WITHOUT_PLANS, "why", "--db", str(db)]
    without = min(seconds(partial(subprocess.run, line, check=True, stdout=subprocess.PIPE)) for _ in range(3))
    first, *later = (seconds(partial(output_of, "why", "--db", db)) for _ in range(4))
    workloads = command("workloads", "--db", db)
    assert len(workloads) == _WORKLOADS, len(workloads)
    assert any(each["plan"] for each in workloads)
    yield Figure(f"why: {turns:,} turns in {_WORKLOADS} workloads, without plans", without, "{:.1f} s")
    yield Figure("why: with plans over without, the first time", first / without, "{:.1f}x", 3)
    yield Figure("why: with kept plans over without", min(later) / without, "{:.1f}x", 3)


def run(folder: Path) -> Iterator[Figure]:
    slowest = max(min(seconds(partial(diff_lines, *pair, TERMINAL)) for _ in range(3)) for pair in _pairs())
    yield Figure("diff: the slowest of six kinds, repetitive text included", slowest * 1000, "{:.0f} ms", 100)
    for conversations in (20, 200):
        agents, db = [traffic.Agent("clock in system", 500) for _ in range(conversations)], folder / f"{conversations}"
        command("import", traffic.save(traffic.interleaved(agents, 50), folder / "log.jsonl"), "--db", db)
        turns = 50 * conversations
        store, hold = Store(Database(str(db), create=False), tables.load(None)), edit_named("hold", "system")
        took = seconds(partial(outlook_of, store, [hold], turns, lambda done, total: None))
        yield Figure(f"whatif --limit {turns:,}: turns a second, the plan included", turns / took, "{:,.0f}")
    yield from cost_of_plans(folder)
