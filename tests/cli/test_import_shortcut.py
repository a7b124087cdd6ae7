"""`import` takes a shortcut for a transcript's call that only adds to the one before. Nothing stored may show that."""

import sqlite3
from contextlib import closing

import pytest

from breakwatch.detector.prompts.parse import checkpoints
from tests.support.log import run
from tests.support.sessions import eventful, with_markers_moved
from tests.support.transcripts import claude_rows, saved

TABLES = "turns", "findings", "anchors", "entries", "orphans", "threads", "causes"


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

    def imported_as_it_grows(db):
        for end in (len(whole) // 2, len(whole)):
            path.write_bytes(whole[:end])
            run("import", path, "--db", db, "--content", content)
        return contents(db)

    with_shortcut = imported_as_it_grows(tmp_path / "on.db")
    monkeypatch.setattr(checkpoints, "_LEFT_OPEN", 10**6)
    assert with_shortcut == imported_as_it_grows(tmp_path / "off.db")
    assert len(with_shortcut["turns"]) == 37
    assert with_shortcut["findings"]
