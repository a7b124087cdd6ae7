"""A prune at the default cap, which a program that is ending waits for, over the import that filled the store."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import traffic
from benchmarks.measuring import Figure, seconds
from benchmarks.store import command

_CONVERSATIONS, _TURNS, _RESULT_BYTES = 8000, 10, 20_000


def run(folder: Path) -> Iterator[Figure]:
    db, importing = folder / "full.db", 0.0
    for start in range(0, _CONVERSATIONS, 500):
        agents = [traffic.Agent(result_bytes=_RESULT_BYTES) for _ in range(500)]
        lines = (line | {"time": line["time"] + start * _TURNS} for line in traffic.interleaved(agents, _TURNS))
        importing += seconds(partial(command, "import", traffic.save(lines, folder / "log.jsonl"), "--db", db))
    [before] = command("info", "--db", db)
    megabytes = before["bytes"] / 2**20
    pruning = seconds(partial(command, "prune", "--max-mb", megabytes * 0.8, "--db", db))
    assert command("info", "--db", db)[0]["turns"] == before["turns"]
    yield Figure(f"pruning {megabytes:.0f} MB and {before['turns']:,} turns to 80%", pruning, "{:.1f} s", at_most=20)
    yield Figure("over importing them", pruning / importing, "{:.1%}")
