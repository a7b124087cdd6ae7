"""`breakwatch why` on a large store over a small one, start-up included."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.copies import fill
from benchmarks.measuring import Figure, seconds
from benchmarks.store import output_of


def _fastest(db: Path) -> float:
    return min(seconds(partial(output_of, "why", "--db", db)) for _ in range(5))


def run(folder: Path) -> Iterator[Figure]:
    for label, turns_each in (("conversations of 20 turns", 20), ("one-shot requests", 1)):
        small, large = (_fastest(fill(folder / f"{turns_each}-{hours}.db", hours, turns_each)) for hours in (10, 500))
        yield Figure(f"{label}: 10,000 turns", small, "{:.1f} s")
        yield Figure(f"{label}: 500,000 over that", large / small, "{:.1f}x", 2)
