"""Forked workers share their parent's sidecar, and each is told only of its own calls."""

import os
import sqlite3
from contextlib import closing

import pytest

from tests.runtime.processes import (
    ON_A_THREAD,
    Running,
    host,
    kill,
    sidecars,
    the_sidecar,
    turns_by_conversation,
)
from tests.support.log import stored

FORK = """
import httpx2
def fork(job):
    if not (pid := os.fork()):
        job()
        os._exit(0)
    return pid

def succeeded(pid):
    return os.waitpid(pid, 0)[1] == 0
"""


def test_forks_at_every_stage_of_the_sidecars_life(store, provider):
    code = """
chat, children = talk("parent", 1), []
for number in range(8):
    children.append(fork(lambda: talk(f"child{number}", 2)))
    talk("parent", 1, chat)
    time.sleep(0.15)
assert all(map(succeeded, children)) and breakwatch.flush(60)
"""
    assert host(provider, FORK + code).stderr == ""
    assert turns_by_conversation() == {"parent": 9, **{f"child{number}": 2 for number in range(8)}}
    if "://" not in store:
        with closing(sqlite3.connect(store)) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.parametrize("before", ["", "checkpoint()"], ids=["first sidecar", "after its death"])
def test_the_jobs_of_a_parent_that_calls_nothing_share_one_sidecar(provider, before):
    code = f"""
breakwatch.wrap(httpx2.Client())
{before}
reading, writing = os.pipe()
children = [fork(lambda: (talk(name, 2), os.write(writing, b"+"), time.sleep(600))) for name in "abc"]
[os.read(reading, 1) for _ in children]
checkpoint()
[(os.kill(pid, 9), succeeded(pid)) for pid in children]
"""
    with Running(provider, FORK + code) as running:
        if before:
            running.reach_checkpoint()
            kill(the_sidecar())
            running.go_on()
        running.reach_checkpoint()
        assert len(sidecars()) == 1
        assert running.finish() == ""
    with closing(sqlite3.connect(os.environ["BREAKWATCH_DB"])) as connection:  # which waits for no sidecar
        assert connection.execute("SELECT count(*) FROM turns").fetchall() == [(6,)]


def test_a_warning_and_a_verdict_go_to_the_worker_whose_call_it_was(provider):
    code = """
import logging
logging.basicConfig(stream=sys.stdout, format="%(process)d warned")
breakwatch.configure(on_break=lambda verdict: os.write(1, b"%d called\\n" % os.getpid()))  # in one piece
talk("parent", 1)
def job():
    chat = talk("child", 1)
    chat.sections["Rules"] += " One more."
    talk("child", 1, chat)
assert succeeded(pid := fork(job)) and breakwatch.flush(60)
print(pid, "forked")
"""
    words = host(provider, FORK + code).stdout.split()
    assert (len(set(words[::2])), sorted(words[1::2])) == (1, ["called", "forked", "warned"])


def test_a_fork_that_runs_no_hooks_records_on_its_own_connection(provider):
    code = """
import ctypes
talk("parent", 1)
assert breakwatch.flush(60)
if not (pid := ctypes.PyDLL(None).fork()):  # as uWSGI does
    talk("child", 2)
    os._exit(not breakwatch.flush(60))
assert succeeded(pid)
talk("later", 1)
"""
    assert host(provider, FORK + code).stderr == ""
    assert turns_by_conversation() == {"parent": 1, "child": 2, "later": 1}


def test_a_stream_that_is_open_at_a_fork_is_recorded_once(provider):
    code = """
client = breakwatch.wrap(anthropic.Anthropic(base_url=sys.argv[1], api_key="dummy"))
stream = client.messages.create(**Chat().ask().body(), stream=True)
assert succeeded(fork(lambda: (stream.close(), breakwatch.flush(60))))
list(stream)
"""
    assert (host(provider, FORK + code).stderr, len(stored())) == ("", 1)


def test_a_stream_that_a_worker_leaves_open_is_stored(provider):
    code = """
import multiprocessing
def job():
    global stream
    client = breakwatch.wrap(anthropic.Anthropic(base_url=sys.argv[1], api_key="dummy"))
    stream = client.messages.create(**Chat().ask().body(), stream=True)
    next(event for event in stream if event.type == "message_stop")
(worker := multiprocessing.get_context("fork").Process(target=job)).start()
worker.join()
"""
    assert (host(provider, code).stderr, len(stored())) == ("", 1)


def test_without_a_process_a_child_records_only_if_its_parent_has_not(provider):
    code = """
breakwatch.wrap(httpx2.Client())
assert succeeded(fork(lambda: talk("early", 2)))
talk("parent", 2)
assert succeeded(fork(lambda: (talk("late", 2), print(breakwatch.flush(1), flush=True))))
"""
    done = host(provider, ON_A_THREAD + FORK + code)
    assert (done.stdout, done.stderr.count("was forked from one that records")) == ("False\n", 1)
    assert turns_by_conversation() == {"early": 2, "parent": 2}
