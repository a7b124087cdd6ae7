"""Many writers, sudden death, forks and exits."""

import json
import os
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.runtime.processes import (
    ON_A_THREAD,
    Running,
    host,
    kill,
    sidecars,
    the_sidecar,
    turns_by_conversation,
    until,
)
from tests.support.log import rows, run, statuses, stored
from tests.support.postgres import admin

HOLD_A_STREAM = (
    "stream = breakwatch.wrap(anthropic.Anthropic(base_url=sys.argv[1], api_key='dummy'))"
    ".messages.create(**Chat().ask().body(), stream=True)"
)
WRITERS = "SELECT id FROM breakwatch.writers"


def kill_both(running):
    """As a container's end does. Neither has the time to notice the other's death."""
    os.kill(sidecar := the_sidecar(), signal.SIGSTOP)
    running.kill()
    running.wait()
    kill(sidecar)


def test_eight_processes_open_a_new_store_at_once(store, provider):
    code = "checkpoint(); talk(sys.argv[2], 10); assert breakwatch.flush(60)"
    writers = [Running(provider, code, f"w{number}") for number in range(8)]
    for step in (Running.reach_checkpoint, Running.go_on, Running.finish):
        for writer in writers:
            step(writer)
    assert turns_by_conversation() == {f"w{number}": 10 for number in range(8)}
    for number in range(8):
        assert statuses(stored("--conversation", f"w{number}"))[1:] == ["hit"] * 9


def test_a_conversation_that_moves_between_workers_stays_one(store, provider):
    code = """
import json
for line in sys.stdin:
    chat = talk("shared", 1, Chat(messages=json.loads(line)))
    assert breakwatch.flush(60)
    print(json.dumps(chat.messages), flush=True)
"""
    workers, messages = [Running(provider, code) for _ in range(2)], []
    for turn in range(6):
        print(json.dumps(messages), file=workers[turn % 2].stdin, flush=True)
        messages = json.loads(workers[turn % 2].stdout.readline())
    assert [worker.finish() for worker in workers] == ["", ""]
    assert [(each["parent"], each["status"]) for each in stored()] == [(None, "cold")] + [
        (turn, "hit") for turn in range(1, 6)
    ]


def test_kill_9_in_the_middle_of_a_write_loses_nothing_stored(store, provider, tmp_path):
    code = """
from breakwatch.storage.writing.writer import Writer
chat = talk("victim", 3)
assert breakwatch.flush(60)
add = Writer.add  # the rows are sent by its end, and not committed
Writer.add = lambda *args, **options: (add(*args, **options), os.kill(os.getpid(), 9))
talk("victim", 2, chat)
time.sleep(60)
"""
    assert host(provider, ON_A_THREAD + code, check=False).returncode == -9
    assert host(provider, "talk('heir', 2); assert breakwatch.flush(60)").stderr == ""
    assert turns_by_conversation() == {"victim": 3, "heir": 2}
    run("export", tmp_path / "all.jsonl")
    assert statuses(rows("check", tmp_path / "all.jsonl")) == statuses(stored())


def test_a_pre_forking_server_loses_and_doubles_nothing(store, provider):
    code = """
chat = talk("master", 3)  # still queued at the fork
children = []
for number in range(3):
    if not (pid := os.fork()):
        talk(f"child{number}", 4)
        sys.exit(not breakwatch.flush(60))
    children.append(pid)
talk("master", 2, chat)
assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0] and breakwatch.flush(60)
"""
    host(provider, code)
    assert turns_by_conversation() == {"master": 5, "child0": 4, "child1": 4, "child2": 4}


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_children_store_their_last_turns_as_they_exit(provider, method):
    code = f"""
import multiprocessing
from tests.runtime.processes import kill, HOST
talk("parent", 1)
work = HOST + "chat = talk(name, 1); assert breakwatch.flush(60); talk(name, 2, chat)"
children = [multiprocessing.get_context("{method}").Process(target=exec, args=(work, {{"name": n}})) for n in "ab"]
[child.start() for child in children], [child.join() for child in children]
assert [child.exitcode for child in children] == [0, 0] and breakwatch.flush(60)
"""
    host(provider, code)
    assert turns_by_conversation() == {"parent": 1, "a": 3, "b": 3}


def test_work_that_is_queued_at_exit_is_stored(provider):
    host(provider, "chat = talk('a', 1); assert breakwatch.flush(60); talk('a', 5, chat)")
    assert turns_by_conversation() == {"a": 6}


def test_exit_leaves_a_store_that_stays_locked_to_the_sidecar(provider, db):
    running = Running(provider, "chat = talk('a', 1); assert breakwatch.flush(60); checkpoint(); talk('a', 2, chat)")
    running.reach_checkpoint()
    with closing(sqlite3.connect(db, isolation_level=None)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        running.go_on()
        assert "were not stored in time" in running.finish()
        assert turns_by_conversation() == {"a": 1}
    until(lambda: not sidecars())
    assert turns_by_conversation() == {"a": 3}


@pytest.mark.parametrize("before", ["", "talk('a', 1); assert breakwatch.flush(60);"], ids=["cold", "warm"])
@pytest.mark.parametrize("killed", ["host", "both"])
def test_a_kill_in_the_middle_of_a_call_is_reported(store, provider, before, killed):
    running = Running(provider, f"{before}checkpoint(); {HOLD_A_STREAM}; checkpoint()")
    running.reach_checkpoint()
    provider.hold_next_stream()
    running.go_on()
    running.reach_checkpoint()
    while not list(Path.home().rglob("*-pending-*[0-9a-f]")):
        time.sleep(0.01)
    assert rows("info")[0]["interrupted"] == 0
    if killed == "both":
        kill_both(running)
    running.kill()
    running.communicate()
    until(lambda: not sidecars())
    assert "1 writer ended with work in hand" in run("info").stdout
    host(provider, "talk('heir', 1)")
    assert (rows("info")[0]["interrupted"], list(Path.home().rglob("*-pending-*"))) == (1, [])
    assert "ended with work in hand" in run("why").stdout


def test_a_writer_that_is_killed_while_idle_has_lost_nothing(store, provider):
    assert host(provider, "talk('a', 2); breakwatch.flush(60); os.kill(os.getpid(), 9)", check=False).returncode == -9
    assert (len(stored()), rows("info")[0]["gaps"]) == (2, [])


def test_a_writer_whose_machine_vanished_is_reported_once_its_lease_is_over(postgres, provider):
    release = provider.hold_next_stream()
    running = Running(provider, f"{HOLD_A_STREAM}; checkpoint()")
    running.reach_checkpoint()
    with admin(postgres) as connection:
        has_table = "SELECT to_regclass('breakwatch.writers')"
        while not all(connection.execute(each).fetchone() not in (None, (None,)) for each in (has_table, WRITERS)):
            time.sleep(0.05)
        kill_both(running)
        running.communicate()
        until(lambda: not sidecars())
        release.set()
        for file in Path.home().rglob("*-pending-*"):
            file.unlink()
        assert rows("info")[0]["interrupted"] == 0
        connection.execute("UPDATE breakwatch.writers SET expires = expires - 90")
    assert rows("info")[0]["interrupted"] == 1


def test_an_exit_waits_its_turn_behind_writers_that_are_getting_through(provider):
    code = """
import sqlite3, threading
talk("first", 1)
assert breakwatch.flush(60)
rival = sqlite3.connect(os.environ["BREAKWATCH_DB"], isolation_level=None, check_same_thread=False)
rival.execute("BEGIN IMMEDIATE")

def write_for_a_while():
    for _ in range(12):
        time.sleep(0.5)
        for statement in ("UPDATE slots SET commits = commits + 1", "COMMIT", "BEGIN IMMEDIATE"):
            rival.execute(statement)
    rival.close()

threading.Thread(target=write_for_a_while, daemon=True).start()
talk("last", 1)
"""
    assert (host(provider, code).stderr, len(stored())) == ("", 2)
