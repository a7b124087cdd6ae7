"""The CPU of `whatif` on 2,000 turns with a clock, over that of the release whose Python is $PREVIOUS_PYTHON."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import traffic
from benchmarks.measuring import Figure, children_cpu, seconds
from benchmarks.store import command


def run(folder: Path) -> Iterator[Figure]:
    """Both replay every turn, and start-up is included."""
    agents, db = [traffic.Agent("clock in system", 500) for _ in range(40)], folder / "filled.db"
    command("import", traffic.save(traffic.interleaved(agents, 50), folder / "log.jsonl"), "--db", db)

    def cpu(python: str, options: list[str]) -> float:
        copy = shutil.copy(db, folder / "copy.db")  # so that no plan is kept from the run before
        line = [python, "-P", "-m", "breakwatch", "whatif", "--db", str(copy), "--limit", "2000", *options]
        return seconds(partial(subprocess.run, line, check=True, capture_output=True), children_cpu)

    pythons = [sys.executable, *filter(None, [os.environ.get("PREVIOUS_PYTHON")])]
    for label, options in (("one remedy", ["--remedy", "hold=system"]), ("no remedy named", [])):
        rounds = [[cpu(python, options) for python in pythons] for _ in range(2)]
        now, *previous = map(min, zip(*rounds, strict=True))
        yield Figure(label, now, "{:.1f} s")
        yield from (Figure(f"{label}, over the previous release", now / each, at_most=0.2) for each in previous)
