"""The store fails in each way that it can. The host's calls go on, and recording resumes when the fault ends."""

import sqlite3
from contextlib import closing
from urllib.parse import urlsplit

import pytest

import breakwatch
from breakwatch.runtime.intake import intake
from tests.runtime.processes import ON_A_THREAD, Running, host, the_sidecar, turns_by_conversation
from tests.support.cable import Cable
from tests.support.hosts import claude, converse
from tests.support.log import clock_log, rows, run, statuses, stored

THROUGH_A_FAULT = """
chat = talk("a", 2)
assert breakwatch.flush(60)
checkpoint()
talk("a", 3, chat)
assert not breakwatch.flush(1)
checkpoint()
talk("a", 1, chat)
assert any(breakwatch.flush(10) or time.sleep(0.1) for _ in range(100))
"""


def survives(provider, begin, end):
    running = Running(provider, THROUGH_A_FAULT)
    for act in (begin, end):
        running.reach_checkpoint()
        act(running)
        running.go_on()
    errors = running.finish()
    assert statuses(stored()) == ["cold"] + ["hit"] * 5
    return errors


def test_a_limit_on_file_size(provider):
    resource = pytest.importorskip("resource")
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux")

    def limit(size):
        return lambda child: resource.prlimit(the_sidecar(), resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    [warning] = survives(provider, limit(1), limit(resource.RLIM_INFINITY)).splitlines()
    assert "cannot record" in warning
    assert "file size limit" in warning


def test_a_locked_store(provider, db):
    holder = []

    def lock(child):
        holder.append(sqlite3.connect(db, isolation_level=None))
        holder[0].execute("BEGIN IMMEDIATE")

    assert survives(provider, lock, lambda child: holder[0].close()) == ""


@pytest.fixture
def cable(postgres):
    with Cable(urlsplit(postgres).port) as relay:
        yield relay


def test_a_database_outage(postgres, cable, provider, monkeypatch):
    port = urlsplit(postgres).port
    monkeypatch.setenv("BREAKWATCH_DB", postgres.replace(f"@127.0.0.1:{port}", f":hunter2@127.0.0.1:{cable.port}"))
    errors = survives(provider, lambda child: cable.plug(False), lambda child: cable.plug(True))
    assert errors.count("cannot record") == 1
    cable.plug(False)
    assert "hunter2" not in errors + run("why", status=2).output


def read_only(db):
    """Permissions would not stop root. SQLite refuses to write a file whose write version it does not know."""
    with db.open("r+b") as file:
        file.seek(18)
        file.write(b"\x03")


def executing(statement):
    def spoil(db):
        with closing(sqlite3.connect(db)) as connection:
            connection.executescript(statement)

    return spoil


SPOILED = {
    "readonly": read_only,
    "not a database": lambda db: db.write_bytes(b"my notes\n" * 1000),
    "malformed": lambda db: db.write_bytes(db.read_bytes()[:8192].ljust(db.stat().st_size, b"\xff")),
    "newer breakwatch": executing("UPDATE alembic_version SET version_num = '9999'"),
    "another program's": executing("DROP TABLE turns"),
}


@pytest.mark.parametrize("cause", SPOILED)
def test_a_store_that_cannot_be_used_costs_one_warning_and_is_never_overwritten(provider, db, cause):
    run("import", "-", stdin=clock_log().text())
    SPOILED[cause](db)
    before = db.read_bytes()
    done = host(provider, "chat = talk('a', 3); assert not breakwatch.flush(60); talk('a', 3, chat)")
    [warning] = done.stderr.splitlines()
    assert str(db) in warning
    assert cause in warning
    assert cause in run("import", "-", stdin=clock_log(5).text(), status=2).stderr
    assert db.read_bytes() == before


def test_a_store_that_is_deleted_is_made_again(provider, db):
    running = Running(provider, "talk('a', 2); breakwatch.flush(60); checkpoint(); talk('b', 2); breakwatch.flush(60)")
    running.reach_checkpoint()
    for file in db.parent.glob("store.db*"):
        file.unlink()
    running.go_on()
    assert (running.finish(), turns_by_conversation()) == ("", {"b": 2})


def test_a_queue_with_no_room_even_for_a_response_drops_counts_and_blames_nothing_it_did_not_see(provider):
    code = """
from breakwatch.runtime.sidecar import inbox
chat = talk("a", 2)
assert breakwatch.flush(60)
cap, inbox.MAX_QUEUED_BYTES, inbox.RESPONSES_BYTES = inbox.MAX_QUEUED_BYTES, 1000, 0
chat.sections["Rules"] += " One more."  # the break falls on a request that is dropped
talk("a", 2, chat)
breakwatch.preview(chat.body(), url=chat.url("anthropic"))  # it waits for the queue too, and must not hide the drop
assert not breakwatch.flush(60)
inbox.MAX_QUEUED_BYTES = cap
talk("a", 2, chat)
assert breakwatch.flush(60)
"""
    assert "lost" not in host(provider, ON_A_THREAD + code).stderr
    assert statuses(stored()) == ["cold", "hit", "hit", "hit"]
    assert rows("info")[0]["dropped"] == 2
    assert all("the queue was full" in run(command).output for command in ("info", "why"))


def test_a_fault_of_ours_fails_the_flush_and_is_counted(provider):
    code = """
from unittest import mock
from breakwatch.runtime.pipeline import Pipeline
with mock.patch.object(Pipeline, "parse", lambda *args: 1 / 0):
    talk("a", 2)
    assert not breakwatch.flush(30)
assert breakwatch.flush(30)
"""
    with Running(provider, ON_A_THREAD + code) as running:
        assert running.communicate()[1].count("internal error (ZeroDivisionError") == 1
    assert (running.returncode, rows("info")[0]["unreadable"]) == (0, 2)


@pytest.mark.swallows
def test_a_fault_in_the_sidecar_fails_the_test_and_recording_goes_on(provider):
    chat = converse(client := breakwatch.wrap(claude(provider)), 1)
    intake.link._connection.sender.send("end", [-1, []])  # of a call that never began
    converse(client, 1, chat=chat)
    assert (breakwatch.flush(30), statuses(stored())) == (True, ["cold", "hit"])
