"""The edges of what pruning removes."""

import json
from contextlib import closing
from datetime import timedelta

import pytest
import sqlalchemy as sa

from breakwatch.storage import Database
from breakwatch.storage.format import schema
from breakwatch.storage.writing import retention
from tests.storage.test_retention import daily_log
from tests.support.log import START, Log, rows, run, stored


def objects_in(database):
    with database.transaction() as connection:
        return connection.execute(sa.select(schema.objects.c.id, schema.objects.c.sweep)).all()


def exported(path):
    run("export", path)
    return [json.loads(line)["request"] for line in path.read_text().splitlines()]


@pytest.mark.parametrize(("seconds", "removed"), [(0, 0), (1, 1)])
def test_a_conversation_that_ended_at_the_limit_is_not_older_than_it(store, seconds, removed):
    log = Log()
    log.now = -400 * 86400
    log.talk(2)
    run("import", "-", stdin=log.text())
    limit = START + timedelta(seconds=log.now + seconds)
    assert rows("prune", "--older-than", limit.isoformat())[0]["conversations"] == removed


def test_a_sweep_in_many_steps_keeps_all_that_is_used_and_nothing_else(store, tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "_STEP", 3)
    monkeypatch.setattr(retention, "_TURNS_PER_STEP", 2)
    log = daily_log(3)
    run("import", "-", stdin=log.text())
    run("prune", "--older-than", (START - timedelta(days=399.5)).isoformat())
    assert exported(tmp_path / "rest.jsonl") == [line["request"] for line in log.lines[3:]]
    run("prune", "--older-than", "1d")
    with closing(Database(store, create=False)) as database:
        assert (stored(), objects_in(database)) == ([], [])


def test_content_that_comes_back_after_the_marking_survives_the_sweep(store, tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "_STEP", 3)
    log = daily_log(1)
    run("import", "-", stdin=log.text())
    with closing(Database(store, create=False)) as database:
        before, steps = len(objects_in(database)), retention.Pruning(database, before=START.timestamp()).steps()
        while len(objects_in(database)) == before:
            next(steps)
        run("import", "-", stdin=log.text())
        list(steps)
    assert exported(tmp_path / "back.jsonl") == [line["request"] for line in log.lines]


def test_an_object_that_is_stamped_after_it_was_chosen_is_not_deleted(store):
    run("import", "-", stdin=daily_log(1).text())
    with closing(Database(store, create=False)) as database:
        before = objects_in(database)
        with database.change():
            database.write(retention._delete_objects, keys=[each.id for each in before], sweep=before[0].sweep)
        assert objects_in(database) == before
