"""A sweep spares what is in use, and damage that is already there stays with its own turn."""

import json
import sqlite3
from contextlib import closing

import pytest

import breakwatch
from breakwatch.storage.engines.database import Database
from breakwatch.storage.writing.retention import Pruning
from tests.support.chat import Chat, prose
from tests.support.hosts import claude, converse, recorded
from tests.support.log import Log, rows, run, statuses, stored, tick


def imported(lines):
    run("import", "-", stdin="".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.parametrize("steps", [1, 2])
def test_a_parent_that_arrives_during_a_sweep(store, steps):
    log = Log("responses")
    chat = log.talk(1)
    follow_up = {**chat.ask().body("responses"), "previous_response_id": log.lines[0]["response"]["id"]}
    log.send(chat, body={**follow_up, "input": follow_up["input"][-1:]})
    for number in range(250):
        log.send(Chat(sections={}, tools={}).ask(f"Question {number}"))
    imported(log.lines[1:])
    with closing(Database(store, create=False)) as database:
        pruning = Pruning(database, before=0).steps()
        for _ in range(steps):
            next(pruning, None)
        imported(log.lines[:1])
        list(pruning)
    assert rows("show", 1)[0]["parent"] == 252
    assert [run(*command).stderr for command in (["show", 1], ["whatif"], ["export"])] == [""] * 3
    assert len(run("export").stdout.splitlines()) == 252


DAMAGE = {
    "missing": "DELETE FROM objects WHERE hash = ?",
    "garbled": "UPDATE objects SET data = x'00', refs = x'00' WHERE hash = ?",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_turn_costs_only_itself(provider, db, damage):
    log = Log()
    log.talk(3, Chat(sections={"Other": prose("other", 1500)}), change=tick)
    chat = log.talk(2)
    for line in log.lines:
        del line["time"]
    imported(log.lines)
    with closing(sqlite3.connect(db)) as connection, connection:
        [(refs,)] = connection.execute("SELECT refs FROM turns WHERE id = 5")
        connection.execute(DAMAGE[damage], [refs[-16:]])  # the root of its messages
    converse(breakwatch.wrap(claude(provider)), 6, chat=chat)
    assert statuses(recorded())[-5:] == ["hit"] * 5
    for command in (["show", 5], ["whatif"], ["export"]):
        assert "turn 5 is damaged" in run(*command).stderr
    assert len(run("export").stdout.splitlines()) == len(stored()) - 1 == 10
    assert all(run(command).stdout for command in ("why", "prefixes"))
    run("prune", "--older-than", "1d")
