"""`breakwatch import` on 200 interleaved conversations of 50 turns, start-up included."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import traffic
from benchmarks.measuring import Figure, children_cpu, seconds
from benchmarks.store import command


def run(folder: Path) -> Iterator[Figure]:
    for size in (2, 8):
        agents, db = [traffic.Agent(result_bytes=size * 1000) for _ in range(200)], folder / f"{size}.db"
        log = traffic.save(traffic.interleaved(agents, 50), folder / "log.jsonl")
        cpu, [info] = seconds(partial(command, "import", log, "--db", db), children_cpu), command("info", "--db", db)
        assert (info["turns"], info["conversations"]) == (10_000, 200)
        shared = traffic.Agent().unique_bytes
        unique = shared + sum(agent.unique_bytes - shared for agent in agents)
        label = f"{size} KB new in each turn, {log.stat().st_size / 1e7:.0f} KB sent"
        yield Figure(f"{label}: turns per CPU-second", 10_000 / cpu, "{:,.0f}")
        yield Figure(f"{label}: store over unique content", db.stat().st_size / unique, at_most=0.7)
