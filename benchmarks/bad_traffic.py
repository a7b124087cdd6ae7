"""The sidecar's cost on prompts that change on every turn, recorded live with a transaction for each."""

import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_128_digest

import breakwatch
from benchmarks.measuring import Figure, apart, background_cpu, seconds
from benchmarks.store import command, record_live
from benchmarks.traffic import Agent, instructions, text

_TURNS = 20  # in each conversation


def _start(db: Path, content: str) -> None:
    breakwatch.configure(db=db, content=content)
    record_live([Agent("clock in system")] * 3, flush_every=1)


def _cpu_per_turn(db: Path, content: str, shape: str, headings: int) -> float:
    _start(db, content)
    system = instructions(1000, 1) if shape == "document in system" else instructions(50_000, headings)
    agents = [Agent(shape, system=system) for _ in range(10)]
    record_live(agents * 2, flush_every=1)
    return seconds(lambda: record_live(agents * _TURNS, flush_every=1), background_cpu) / (len(agents) * _TURNS)


def _disk_over_new_text(db: Path) -> float:
    _start(db, "text")
    agents = [Agent("clock in system", result_bytes=500, system=instructions(5000)) for _ in range(50)]
    before, sent = command("info", "--db", db)[0]["bytes"], sum(agent.unique_bytes for agent in agents)
    record_live(agents * _TURNS, flush_every=50)
    new_text = sum(agent.unique_bytes + _TURNS * len(agent.system) for agent in agents) - sent
    return (command("info", "--db", db)[0]["bytes"] - before) / new_text


def _edits_in_a_large_block(db: Path, content: str, is_one_line: bool) -> float:
    _start(db, content)
    agent, block = Agent("edited"), text(2_000_000).replace("#", "")
    block = block.replace("\n", " ") if is_one_line else block

    def turns() -> Iterator[Agent]:
        for word in ("one", "two", "three"):
            agent.system = f"{block[:700_000]} {word} {block[700_000:]}"
            yield agent

    took = seconds(lambda: record_live(turns(), flush_every=1))
    assert [each["status"] for each in command("turns", "--db", db)[-2:]] == ["break"] * 2
    return took


def _late_turns(db: Path) -> tuple[float, float, float]:
    """The sidecar's CPU for a turn after 10 turns and after 3,000, and that of hashing the later one's body."""
    _start(db, "text")
    costs = []
    for earlier in (10, 3000):
        agents = [Agent() for _ in range(20 if earlier == 10 else 1)]
        for agent in agents * earlier:
            agent.advance(agent.reply())
        record_live(agents * 2, flush_every=1)
        costs.append(seconds(lambda: record_live((agents * 100)[:100], flush_every=1), background_cpu) / 100)  # noqa: B023
    body = json.dumps(agents[0].request()).encode()
    return *costs, min(seconds(lambda: xxh3_128_digest(body), time.thread_time) for _ in range(5))


def run(folder: Path) -> Iterator[Figure]:
    logging.getLogger("breakwatch").setLevel(logging.ERROR)
    stores = (folder / f"{number}.db" for number in range(100))
    for content in ("hashes", "text"):
        steady = apart(_cpu_per_turn, next(stores), content, "healthy", 25)
        yield Figure(f"{content}: CPU for a turn with a steady 50 KB system prompt", steady * 1000, "{:.1f} ms")
        for label, shape, headings, target in (
            ("a clock in it, under one of 25 headings", "clock in system", 25, 5),
            ("a clock in it, and no headings", "clock in system", 1, 5),
            ("a different 50 KB document each time", "document in system", 1, 10),
        ):
            cpu = apart(_cpu_per_turn, next(stores), content, shape, headings)
            yield Figure(f"{content}: with {label}", cpu / steady, "{:.1f}x", target)
        took = max(apart(_edits_in_a_large_block, next(stores), content, each) for each in (False, True))
        yield Figure(f"{content}: three turns with an edit in a 2 MB block", took, "{:.1f} s", 2)
    yield Figure(
        "disk over new text, a clock in a 5 KB system prompt", apart(_disk_over_new_text, next(stores)), at_most=0.9
    )
    early, late, hashing = apart(_late_turns, next(stores))
    yield Figure("CPU for a 2 KB turn after 10 turns", early * 1000, "{:.1f} ms")
    yield Figure("after 3,000, over that", late / early, "{:.1f}x", 3)
    yield Figure("what it adds, over one hashing pass of its 7 MB", (late - early) / hashing, "{:.1f}x")
