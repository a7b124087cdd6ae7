"""A fork waits for nothing that the worker is doing, and both sides go on recording."""

import sqlite3
from contextlib import closing

from tests.runtime.processes import host, turns_by_conversation
from tests.support.log import rows, run, statuses, stored

FORK = """
import threading
def fork(name, then=lambda: None):
    if not (pid := os.fork()):
        resume()
        talk(name, 2)
        then()
        os._exit(0)
    return pid

def succeeded(pid):
    return os.waitpid(pid, 0)[1] == 0

reached, go_on = threading.Event(), threading.Event()
def pause():
    reached.set()
    go_on.wait()

def resume():
    globals()["pause"] = lambda: None
"""
# The worker stays paused until the child has finished, so a fork that waited for it would never return.
WHILE_PAUSED = """
chat = talk("parent", 1)
reached.wait()
assert succeeded(fork("child"))
resume(), go_on.set()
talk("parent", 1, chat)
assert breakwatch.flush(60)
"""


def test_while_another_thread_of_the_host_loads_the_libraries(provider):
    """The audit event comes as the module's code begins, with its lock and those of its importers held."""
    code = """
def slowly(event, args):
    if event == "exec" and getattr(args[0], "co_filename", "").endswith("sqlalchemy/sql/schema.py"):
        reached.set(), time.sleep(0.3)
sys.addaudithook(slowly)
import httpx2
(other := threading.Thread(target=breakwatch.wrap, args=[httpx2.Client()])).start()
reached.wait()
assert succeeded(fork("child"))
other.join()
talk("parent", 2)
"""
    assert host(provider, FORK + code).stderr == ""
    assert turns_by_conversation() == {"parent": 2, "child": 2}


def test_in_the_middle_of_a_transaction(provider, tmp_path):
    hook = """
from breakwatch.storage.tables import totals
add = totals.add
totals.add = lambda *args, **options: (add(*args, **options), breakwatch.core.threads.is_own() and pause())
"""
    assert host(provider, FORK + hook + WHILE_PAUSED).stderr == ""
    assert turns_by_conversation() == {"parent": 2, "child": 2}
    run("export", tmp_path / "all.jsonl")
    assert statuses(rows("check", tmp_path / "all.jsonl")) == statuses(stored())


def test_beside_a_locked_store(provider):
    code = """
import subprocess
chat = talk("parent", 1)
assert breakwatch.flush(60)
hold = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute('BEGIN IMMEDIATE'); print(flush=True); input()"
holder = subprocess.Popen([sys.executable, "-c", hold, os.environ["BREAKWATCH_DB"]], stdin=-1, stdout=-1)
holder.stdout.readline()
talk("parent", 1, chat)
is_waiting = lambda: any(frame.f_code.co_name == "_held" for frame in sys._current_frames().values())
while not is_waiting():
    time.sleep(0.001)
pid = fork("child")
holder.communicate(b"\\n")
assert succeeded(pid) and breakwatch.flush(60)
"""
    assert host(provider, FORK + code).stderr == ""
    assert turns_by_conversation() == {"parent": 2, "child": 2}


def test_forks_at_every_stage_of_the_workers_life(store, provider):
    code = """
chat, children = talk("parent", 1), []
for number in range(8):
    children.append(fork(f"child{number}", lambda: breakwatch.flush(60)))  # nine writers can outlast an exit's wait
    talk("parent", 1, chat)
    time.sleep(0.15)
assert all(map(succeeded, children)) and breakwatch.flush(60)
"""
    assert host(provider, FORK + code).stderr == ""
    assert turns_by_conversation() == {"parent": 9, **{f"child{number}": 2 for number in range(8)}}
    if "://" not in store:
        with closing(sqlite3.connect(store)) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
