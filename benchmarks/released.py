"""The CPU of this checkout over that of release 0.1.0, which is taken from git. Both run on the same libraries."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import traffic
from benchmarks.measuring import Figure

_RELEASE = "83ed0cb"
_ROUNDS = 3
_FILL = """
import pathlib, sys
from benchmarks.copies import fill
fill(pathlib.Path(sys.argv[1]), 100, workloads=int(sys.argv[2]))
"""


def _on_one_core(commands: list[tuple[Path, list[object]]]) -> list[subprocess.Popen[bytes]]:
    """They share one core at the same time, so that a machine whose speed drifts treats them alike."""
    children = [
        subprocess.Popen(
            [sys.executable, *map(str, line)], cwd=checkout, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        for checkout, line in commands
    ]
    for child in children:
        os.sched_setaffinity(child.pid, [min(os.sched_getaffinity(0))])
    return children


def cpu_of_each(commands: list[tuple[Path, list[object]]]) -> list[float]:
    used = []
    for child in _on_one_core(commands):
        _, child.returncode, usage = os.wait4(child.pid, 0)
        assert not child.returncode, child.args
        used.append(usage.ru_utime + usage.ru_stime)
    return used


def run(folder: Path) -> Iterator[Figure]:
    here, released = Path(__file__).parents[1], folder / "released"
    released.mkdir()
    archive = subprocess.run(["git", "archive", _RELEASE], cwd=here, check=True, capture_output=True).stdout
    subprocess.run(["tar", "x"], input=archive, cwd=released, check=True)

    def now_and_then(*command: object, stores: dict[Path, Path] | None = None) -> list[float]:
        """Each round has new stores, or new copies of `stores`."""
        rounds = []
        for _ in range(_ROUNDS):
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                dbs = {checkout: Path(scratch, f"{checkout == here}.db") for checkout in (here, released)}
                for checkout, store in (stores or {}).items():
                    shutil.copy(store, dbs[checkout])
                rounds.append(cpu_of_each([(at, ["-m", "breakwatch", *command, "--db", dbs[at]]) for at in dbs]))
        return list(map(median, zip(*rounds, strict=True)))

    def imported(shape: str, turns: int) -> list[float]:
        agents = [traffic.Agent(shape, 500).grow_to(40_000) for _ in range(20)]
        return now_and_then("import", traffic.save(traffic.interleaved(agents, turns), folder / "log.jsonl"))

    for shape in traffic.SHAPES:  # the short log takes start-up out of the long one
        now, then = (long - short for long, short in zip(imported(shape, 77), imported(shape, 2), strict=True))
        yield Figure(f"a turn of 50 to 100 KB: {shape}", now / then, at_most=1 if shape == "healthy" else 1.5)
    for count in (1, 50):
        stores = {checkout: folder / f"{checkout == here}-{count}.db" for checkout in (here, released)}
        cpu_of_each([(checkout, ["-c", _FILL, store, count]) for checkout, store in stores.items()])
        now, then = now_and_then("why", stores=stores)
        yield Figure(f"the first why on 100,000 turns, workloads: {count} ({now:.1f} s)", now / then, at_most=1)
