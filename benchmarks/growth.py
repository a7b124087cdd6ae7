"""One conversation of 1,000 turns against one of 100, recorded live."""

import json
from collections.abc import Iterator
from pathlib import Path

import breakwatch
from benchmarks.measuring import Figure, apart, background_cpu, seconds
from benchmarks.store import command, record_live
from benchmarks.traffic import SHAPES, Agent


def _measure(db: Path, shape: str, turns: int) -> tuple[float, float]:
    """Disk per turn, and the sidecar's CPU per byte sent."""
    breakwatch.configure(db=db)
    record_live([Agent(shape)] * 3, flush_every=1)
    agent, sent, empty = Agent(shape), [], command("info", "--db", db)[0]["bytes"]

    def each_turn() -> Iterator[Agent]:
        for _ in range(turns):
            sent.append(len(json.dumps(agent.request())))
            yield agent

    cpu = seconds(lambda: record_live(each_turn(), flush_every=1), background_cpu)
    return (command("info", "--db", db)[0]["bytes"] - empty) / turns, cpu / sum(sent)


def run(folder: Path) -> Iterator[Figure]:
    for shape in SHAPES:
        short, long = (apart(_measure, folder / f"{shape} {turns}.db", shape, turns) for turns in (100, 1000))
        yield Figure(f"{shape}: disk per turn", long[0] / short[0], at_most=1.5)
        yield Figure(f"{shape}: CPU per byte sent", long[1] / short[1], at_most=1.5)
