"""The store's growth over the new text, in 400 turns that each add about 5.7 KB."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import traffic
from benchmarks.measuring import Figure
from benchmarks.store import command


def run(folder: Path) -> Iterator[Figure]:
    """The empty store's tables count too."""
    for shape in ("healthy", "clock in system"):
        agent, db = traffic.Agent(shape, 5500), folder / f"{shape}.db"
        before = agent.unique_bytes
        command("import", traffic.save(traffic.interleaved([agent], 400), folder / "log.jsonl"), "--db", db)
        yield Figure(shape, command("info", "--db", db)[0]["bytes"] / (agent.unique_bytes - before), at_most=1.1)
