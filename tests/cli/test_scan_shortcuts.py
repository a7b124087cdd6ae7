"""`scan` takes a shortcut for a call that only adds to the one before it. Nothing that is stored may show that."""

import json
import random
import sqlite3
from contextlib import closing

import pytest

from breakwatch.detector.prompts.parse import checkpoints
from tests.support.chat import Chat, prose
from tests.support.log import Log, run, tick
from tests.support.transcripts import claude_rows, saved

TABLES = "turns", "findings", "anchors", "entries", "orphans", "threads", "causes"
EVENTS = "idle", "system", "tools", "edit", "rewind", "model", "setting", "unread", "retry"


def eventful(seed):
    choose, log, chat = random.Random(seed), Log(), Chat()
    for turn, event in enumerate([None] * 4 + choose.sample([*EVENTS, *[None] * 24], 33)):
        if event == "system":
            tick(chat, turn)
        elif event == "tools":
            chat.tools[f"tool{turn}"] = prose(turn, 60)
        elif event == "edit":
            chat.messages[choose.randrange(0, len(chat.messages), 2)] = f"Cleared {turn}"
        elif event == "rewind":
            del chat.messages[choose.randrange(2, len(chat.messages), 2) :]
        elif event == "model":
            chat.model = "claude-opus-4-6"
        elif event == "setting":
            chat.extra["tool_choice"] = {"type": "any"}
        elif event == "unread":
            log.cache = type(log.cache)()
        if event == "retry":
            chat.messages.pop()
        else:
            chat.ask(prose((seed, turn), 150))
        log.send(chat, after=900 if event == "idle" else 10)
    return log


def with_markers_moved(written, seed):
    """Some requests mark an earlier message too, or in place of the last, or ask for an hour."""
    choose = random.Random(seed)
    for marks in [row["cacheControl"] for row in written if row["type"] == "api-request"][2:]:
        earlier = {
            **marks[-1],
            "path": ["messages", max(0, marks[-1]["path"][1] - choose.choice([1, 2])), "content", 0],
        }
        long = [{**each, "value": {"type": "ephemeral", "ttl": "1h"}} for each in marks]
        marks[:] = choose.choice([[marks[0], earlier, marks[1]], [marks[0], earlier], long, *[marks] * 9])
    return written


def contents(db):
    with closing(sqlite3.connect(db)) as connection:
        tables = {name: set(connection.execute(f"SELECT * FROM {name}")) for name in TABLES}
        return tables | {"objects": set(connection.execute("SELECT hash, refs, data FROM objects"))}


@pytest.mark.parametrize("content", ["text", "hashes"])
@pytest.mark.parametrize("seed", range(2))
def test_the_store_is_the_same_without_the_shortcut(seed, content, tmp_path, monkeypatch):
    written = claude_rows(eventful(seed))
    path = saved(tmp_path / ".claude/projects/p/a.jsonl", with_markers_moved(written, seed) if seed % 2 else written)
    whole = path.read_bytes()

    def scanned_as_it_grows(db):
        for end in (len(whole) // 2, len(whole)):
            path.write_bytes(whole[:end])
            run("scan", "--json", "--db", db, "--content", content)
        return contents(db)

    with_shortcut = scanned_as_it_grows(tmp_path / "on.db")
    monkeypatch.setattr(checkpoints, "_LEFT_OPEN", 10**6)
    assert with_shortcut == scanned_as_it_grows(tmp_path / "off.db")
    assert len(with_shortcut["turns"]) == 37
    assert with_shortcut["findings"]


def test_a_hit_keeps_its_whole_request_once_the_file_is_gone(store, tmp_path):
    log = Log()
    log.talk(5)
    path = saved(tmp_path / ".claude/projects/p/a.jsonl", claude_rows(log))
    run("scan")
    path.unlink()
    exported = map(json.loads, run("export").stdout.splitlines())
    assert [each["request"] for each in exported] == [each["request"] for each in log.lines]
