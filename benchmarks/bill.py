"""`breakwatch bill` on 100,000 turns, start-up included."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.copies import fill
from benchmarks.measuring import Figure, seconds
from benchmarks.store import output_of


def _tag(db: Path, tags: str) -> None:
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute(f"UPDATE turns SET tags = {tags}")


def run(folder: Path) -> Iterator[Figure]:
    db = fill(folder / "large.db", 100)

    def bill(by: str, *options: str) -> float:
        return seconds(partial(output_of, "bill", "--by", by, "--csv", "--db", db, *options))

    _tag(db, "json_object('tenant', 't' || (id % 500))")
    idle = bill("model", "--since", "2999-01-01")
    yield Figure("with no turn in the span", idle, "{:.2f} s")
    for by in ("workload", "day", "tag:tenant"):
        yield Figure(f"by {by}, over that", bill(by) / idle, "{:.1f}x")
    _tag(db, "json_object('request', 'r' || id, 'tenant', 't' || (id % 500))")
    yield Figure("by tag:tenant, with a request id in the tags too", bill("tag:tenant") / idle, "{:.1f}x")
