"""The host's signals and its ways out are as they would be without breakwatch."""

import os
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.runtime.processes import ON_A_THREAD, Running, host, reported, sidecars, turns_by_conversation, until
from tests.support.postgres import admin

ENDINGS = ["os._exit(7)", "sys.exit(7)"]
# Each never lets a warning through.
STUCK_LOGGING = {
    "handler": """
class Stuck(logging.Handler):
    def emit(self, record):
        threading.Event().wait()
logging.getLogger().addHandler(Stuck())
""",
    "full pipe": """
reading, writing = os.pipe()
os.write(writing, bytes(fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)))
os.dup2(writing, 2)
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("stuck", STUCK_LOGGING)
def test_an_exit_with_a_warning_that_cannot_be_given(provider, db, stuck, ending):
    code = f"""
import fcntl, logging, threading
breakwatch.configure(on_break=print)  # so that a hard exit waits too
chat = talk("a", 1)
assert breakwatch.flush(60)
checkpoint()
{STUCK_LOGGING[stuck]}
talk("a", 1, chat)
{ending}
"""
    with Running(provider, code) as running:
        running.reach_checkpoint()
        with closing(sqlite3.connect(db, isolation_level=None)) as holder:
            holder.execute("BEGIN IMMEDIATE")
            running.go_on()
            try:
                assert running.wait(60) == 7
            finally:
                running.kill()


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_exit_gives_up_on_a_frozen_server_without_waiting_for_the_deadline(postgres, provider, ending):
    code = f"""
breakwatch.runtime.link._EXIT_SECONDS = 3600
breakwatch.configure(on_break=print)
chat = talk("a", 1)
assert breakwatch.flush(60)
checkpoint()
talk("a", 1, chat)
{ending}
"""
    others = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    with Running(provider, code) as running, admin(postgres) as connection:
        running.reach_checkpoint()
        [(backend,)] = connection.execute(f"{others} AND backend_type = 'client backend'").fetchall()
        os.kill(backend, signal.SIGSTOP)
        try:
            running.go_on()
            assert (running.wait(60), "were not stored in time" in running.stderr.read()) == (7, True)
        finally:
            running.kill()
            os.kill(backend, signal.SIGCONT)


def test_a_store_that_is_always_about_to_be_free_does_not_outlast_the_deadline(provider):
    code = """
import sqlite3, threading
breakwatch.runtime.link._EXIT_SECONDS = 4
talk("first", 1)
assert breakwatch.flush(60)
holder = sqlite3.connect(os.environ["BREAKWATCH_DB"], isolation_level=None).execute("BEGIN IMMEDIATE")
def seem_busy():
    while not time.sleep(0.1):
        os.utime(os.environ["BREAKWATCH_DB"] + "-wal")
threading.Thread(target=seem_busy, daemon=True).start()
talk("last", 1)
"""
    assert "were not stored in time" in host(provider, code).stderr
    until(lambda: not sidecars())  # the lock has gone with the host, and its sidecar has finished alone
    assert turns_by_conversation() == {"first": 1, "last": 1}


@pytest.mark.parametrize("where", ["", ON_A_THREAD], ids=["process", "thread"])
def test_a_signal_that_the_host_has_blocked_waits_for_the_host(provider, where):
    code = """
import signal
breakwatch.configure(on_break=print)
talk("a", 2)
assert breakwatch.flush(60) and len(os.listdir("/proc/self/task")) > 2
assert signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]) == set()
os.kill(os.getpid(), signal.SIGUSR1)
assert signal.sigwait([signal.SIGUSR1]) == signal.SIGUSR1
"""
    assert host(provider, where + code).stderr == ""


HARD_EXITS = {
    "os._exit(3)": 3,
    "signal.raise_signal(signal.SIGTERM)": -signal.SIGTERM,
    "os.kill(os.getpid(), signal.SIGHUP)": -signal.SIGHUP,
}


@pytest.mark.parametrize("ending", HARD_EXITS)
def test_the_ways_out_that_skip_atexit_are_not_replaced_and_lose_nothing(provider, ending):
    code = f"""
import signal
breakwatch.runtime.exits.ends_with_container = lambda: False  # the tests may run in one
builtins = os.kill, os._exit, signal.raise_signal
talk("a", 5)
assert all(old is new for old, new in zip(builtins, (os.kill, os._exit, signal.raise_signal)))
{ending}
"""
    assert host(provider, code, check=False).returncode == HARD_EXITS[ending]
    assert turns_by_conversation(reported("turns")) == {"a": 5}


@pytest.mark.parametrize("ending", HARD_EXITS)
def test_a_callback_hears_of_the_last_break_before_a_hard_exit(provider, ending):
    code = f"""
import signal
breakwatch.configure(on_break=lambda verdict: print(verdict.status, flush=True))
chat = talk("a", 1)
chat.sections["Rules"] += " One more."
talk("a", 1, chat)
{ending}
"""
    done = host(provider, code, check=False)
    assert (done.returncode, done.stdout) == (HARD_EXITS[ending], "break\n")


def test_what_is_wrapped_behaves_as_the_builtin(provider):
    code = """
import copy, inspect, pickle, signal
breakwatch.configure(on_break=print)
def facts(function):
    holder = type("Holder", (), {"kept": function})()
    try:
        function("not", "numbers", "at all")
    except TypeError as error:
        complaint = str(error)
    return [
        holder.kept is function, pickle.loads(pickle.dumps(function)) == function, copy.deepcopy(function) is function,
        inspect.isbuiltin(function), inspect.signature(function), function.__name__, function.__doc__, repr(function),
        complaint,
    ]
builtins = [os.kill, os._exit, signal.raise_signal]
before = list(map(facts, builtins))
talk("a", 1)
wrapped = [os.kill, os._exit, signal.raise_signal]
assert (list(map(facts, wrapped)), wrapped, set(wrapped)) == (before, builtins, set(builtins))
assert not any(ours is theirs for ours, theirs in zip(wrapped, builtins))
"""
    assert host(provider, code).stderr == ""


def test_a_mock_is_left_alone_and_the_builtin_is_wrapped_once_it_has_gone(provider):
    code = """
from unittest import mock
breakwatch.configure(on_break=print)
with mock.patch("os._exit") as fake:
    chat = talk("a", 1)
    assert os._exit is fake
talk("a", 2, chat)
os._exit(0)
"""
    host(provider, code)
    assert turns_by_conversation() == {"a": 3}
