"""The store fails in each way that it can. The host's calls go on, and recording resumes when the fault ends."""

import socket
import sqlite3
import threading
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest

from tests.live.processes import Running, host, turns_by_conversation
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


def test_a_full_disk(provider):
    resource = pytest.importorskip("resource")
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux")

    def limit(size):
        return lambda child: resource.prlimit(child.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    assert survives(provider, limit(1), limit(resource.RLIM_INFINITY)).count("cannot record") == 1


def test_a_locked_store(provider, db):
    holder = []

    def lock(child):
        holder.append(sqlite3.connect(db, isolation_level=None))
        holder[0].execute("BEGIN IMMEDIATE")

    assert survives(provider, lock, lambda child: holder[0].close()) == ""


class Cable:
    """A TCP relay on loopback that can be unplugged."""

    def __init__(self, port):
        self._listener, self._port, self._ends = socket.create_server(("127.0.0.1", 0)), port, []
        self.port, self._is_plugged = self._listener.getsockname()[1], True
        threading.Thread(target=self._accept, daemon=True).start()

    def plug(self, is_plugged):
        self._is_plugged = is_plugged
        while self._ends:
            with suppress(OSError):
                self._ends.pop().shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while near := self._listener.accept()[0]:
            if not self._is_plugged:
                near.close()
                continue
            self._ends += (ends := (near, socket.create_connection(("127.0.0.1", self._port))))
            for pair in (ends, ends[::-1]):
                threading.Thread(target=self._copy, args=pair, daemon=True).start()

    @staticmethod
    def _copy(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


def test_a_database_outage(postgres, provider, monkeypatch):
    cable = Cable(port := urlsplit(postgres).port)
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


def test_a_full_queue_drops_counts_and_blames_nothing_it_did_not_see(provider):
    code = """
from breakwatch.live import recorder
chat = talk("a", 2)
assert breakwatch.flush(60)
cap, recorder.MAX_QUEUED_BYTES = recorder.MAX_QUEUED_BYTES, 1000
chat.sections["Rules"] += " One more."  # the break falls on a request that is dropped
talk("a", 2, chat)
breakwatch.preview(chat.body(), url=chat.url("anthropic"))  # it waits for the queue too, and must not hide the drop
assert not breakwatch.flush(60)
recorder.MAX_QUEUED_BYTES = cap
talk("a", 2, chat)
assert breakwatch.flush(60)
"""
    assert "lost" not in host(provider, code).stderr
    assert statuses(stored()) == ["cold", "hit", "hit", "hit"]
    assert rows("info")[0]["dropped"] == 2
    assert all("the queue was full" in run(command).output for command in ("info", "why"))
