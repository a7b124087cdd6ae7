"""`breakwatch import` on 200 interleaved conversations of 50 turns, start-up included."""

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks import traffic
from benchmarks.measuring import Figure, seconds
from benchmarks.store import command


def children_cpu() -> float:
    return os.times().children_user + os.times().children_system


def run(folder: Path) -> Iterator[Figure]:
    agents = [traffic.Agent() for _ in range(200)]
    log = traffic.save(traffic.interleaved(agents, 50), folder / "log.jsonl")
    cpu, [info] = seconds(lambda: command("import", log), children_cpu), command("info")
    assert (info["turns"], info["conversations"]) == (10_000, 200)
    shared = traffic.Agent().unique_bytes
    unique = shared + sum(agent.unique_bytes - shared for agent in agents)
    yield Figure("mean request", log.stat().st_size / 10_000 / 1000, "{:.0f} KB")
    yield Figure("turns per CPU-second", 10_000 / cpu, "{:,.0f}", at_least=500)
    yield Figure("store size over unique content", (folder / "store.db").stat().st_size / unique, at_most=0.7)
