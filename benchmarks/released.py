"""The CPU of this checkout over that of release 0.1.0, which is taken from git. Both run on the same libraries."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import traffic
from benchmarks.measuring import Figure, children_cpu, seconds

_RELEASE = "83ed0cb"
_ROUNDS = 3
_FILL = (
    "import pathlib, sys; from benchmarks.copies import fill; fill(pathlib.Path(sys.argv[1]), 100, workloads={count})"
)


def _cpu(checkout: Path, *arguments: object) -> float:
    line = [sys.executable, *map(str, arguments)]
    return seconds(partial(subprocess.run, line, cwd=checkout, check=True, capture_output=True), children_cpu)


def _log(path: Path, shape: str, turns: int) -> Path:
    agents = [traffic.Agent(shape, 500).grow_to(40_000) for _ in range(20)]
    return traffic.save(traffic.interleaved(agents, turns), path)


def run(folder: Path) -> Iterator[Figure]:
    here, released, db = Path(__file__).parents[1], folder / "released", folder / "scratch" / "store.db"
    released.mkdir()
    archive = subprocess.run(["git", "archive", _RELEASE], cwd=here, check=True, capture_output=True).stdout
    subprocess.run(["tar", "x"], input=archive, cwd=released, check=True)

    def on_a_new_store(checkout: Path, *command: object, copy_of: Path | None = None) -> float:
        shutil.rmtree(db.parent, ignore_errors=True)
        db.parent.mkdir()
        if copy_of:
            shutil.copy(copy_of, db)
        return _cpu(checkout, "-m", "breakwatch", *command, "--db", db)

    for shape in traffic.SHAPES:  # the short log takes start-up out of the long one
        logs = _log(folder / "long.jsonl", shape, 52), _log(folder / "short.jsonl", shape, 2)
        rounds = [
            [on_a_new_store(checkout, "import", log) for checkout in (here, released) for log in logs]
            for _ in range(_ROUNDS)
        ]
        long, short, long_then, short_then = map(min, zip(*rounds, strict=True))
        ratio = (long - short) / (long_then - short_then)
        yield Figure(f"a 50 KB turn: {shape}", ratio, at_most=1 if shape == "healthy" else 1.5)
    for count in (1, 50):
        stores = {checkout: folder / f"{checkout.name}-{count}.db" for checkout in (here, released)}
        for checkout, store in stores.items():
            _cpu(checkout, "-c", _FILL.format(count=count), store)
        rounds = [[on_a_new_store(at, "why", copy_of=store) for at, store in stores.items()] for _ in range(_ROUNDS)]
        now, then = map(min, zip(*rounds, strict=True))
        yield Figure(f"the first why on 100,000 turns, workloads: {count} ({now:.1f} s)", now / then, at_most=1)
