"""The sidecar is a process that its host does not notice, and that outlasts the host's death as the host does its."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.runtime.processes import (
    ON_A_THREAD,
    Running,
    frozen,
    host,
    kill,
    reported,
    sidecars,
    the_sidecar,
    turns_by_conversation,
    until,
)
from tests.support.log import python, rows, run, statuses, stored

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Each call ends as soon as it has begun, and its request is far larger than a socket's buffer.
LARGE_CALLS = """
import httpx2, itertools
numbers = itertools.count()
def answer(request):
    usage = {"input_tokens": 900_000, "output_tokens": 1}
    return httpx2.Response(200, json={"type": "message", "id": f"m{next(numbers)}", "content": [], "usage": usage})
client = breakwatch.wrap(httpx2.Client(transport=httpx2.MockTransport(answer)))
def send_large(count):
    for _ in range(count):
        messages = [{"role": "user", "content": "All work. " * 300_000}]
        client.post("http://127.0.0.1:9/v1/messages", json={"model": "claude-sonnet-4-5", "messages": messages})
"""


def test_the_host_imports_nothing_but_the_standard_library(store, provider, tmp_path):
    (rules := tmp_path / "rules.toml").write_text("")
    code = """
import sys, httpx2
from tests.support.chat import Chat
client, chat = httpx2.Client(), Chat()
def ask():
    chat.messages.append(client.post(sys.argv[1] + "/v1/messages", json=chat.ask().body()).json()["content"][0]["text"])
ask()
before = {name.partition(".")[0] for name in sys.modules}
import breakwatch
breakwatch.configure(on_break=(seen := []).append, rules=sys.argv[2])
breakwatch.wrap(client)
ask()
chat.sections["Rules"] += " One more."
assert breakwatch.preview(chat.body(), url=chat.url("anthropic")).status == "break"
ask()
assert breakwatch.flush(60) and len(seen) == 1
print(*{name.partition(".")[0] for name in sys.modules} - before - sys.stdlib_module_names)
"""
    assert python(code, provider.url, rules).stdout == "breakwatch\n"


def test_it_has_nothing_of_the_hosts_and_ends_after_it(provider, monkeypatch, tmp_path):
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "AWS_SECRET_ACCESS_KEY", "PG_VECTOR_KEY", "OTEL_HEADERS"):
        monkeypatch.setenv(name, "marmalade")
    code = """
kept = open(sys.argv[2], "w")
for number in (kept.fileno(), os.dup2(kept.fileno(), 900)):
    os.set_inheritable(number, True)
client = breakwatch.wrap(anthropic.Anthropic(base_url=sys.argv[1], default_query={"key": "marmalade"}))
client.messages.create(**Chat().ask().body())
assert breakwatch.flush(60)
checkpoint()
"""
    with Running(provider, code, tmp_path / "hosts-own") as running:
        running.reach_checkpoint()
        process = Path("/proc", str(pid := the_sidecar()))
        held = [str(path.readlink()) for path in (process / "fd").iterdir()]
        assert not [name for name in held if name.startswith("pipe:") or "hosts-own" in name]
        assert os.getsid(pid) == pid
        assert b"marmalade" not in memory_of(process)
        assert b"This is answer number 1" in memory_of(process)
        assert running.finish() == ""
    until(lambda: not sidecars())


def memory_of(process):
    with (process / "mem").open("rb", buffering=0) as memory:
        regions = [line.split() for line in (process / "maps").read_text().splitlines()]
        spans = [[int(end, 16) for end in region[0].split("-")] for region in regions if region[1] == "rw-p"]
        contents = bytearray()
        for start, end in spans:
            with suppress(OSError):  # a thread has just ended, and its stack has gone
                contents += os.pread(memory.fileno(), end - start, start)
        return contents


@pytest.mark.parametrize("shell", ["/bin/sh", "/no/such/shell"])
def test_it_is_no_child_of_the_hosts(provider, shell):
    code = """
import signal
breakwatch.runtime.launch._SHELL = sys.argv[2]
signal.signal(signal.SIGCHLD, lambda *_: print("a child has ended"))
talk("a", 2)
assert breakwatch.flush(60) and not breakwatch.runtime.intake.intake.launcher.uses_thread
try:
    os.wait()
except ChildProcessError:
    print("no children")
"""
    assert (host(provider, code, shell).stdout, len(stored())) == ("no children\n", 2)


def test_the_signal_of_a_child_that_is_the_hosts_own_still_arrives(provider):
    code = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
child = os.posix_spawnp("true", ["true"], {})
os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
talk("a", 1)
assert signal.sigtimedwait([signal.SIGCHLD], 0) and os.wait() == (child, 0)
"""
    assert host(provider, code).stderr == ""


def test_it_goes_on_through_the_signals_that_stop_a_whole_service(provider):
    code = "chat = None\nfor _ in range(2): chat = talk('a', 1, chat); assert breakwatch.flush(60); checkpoint()"
    with Running(provider, code) as running:
        running.reach_checkpoint()
        pid = the_sidecar()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            os.kill(pid, number)
        running.go_on()
        running.reach_checkpoint()
        assert (sidecars(), running.finish(), statuses(stored())) == ([pid], "", ["cold", "hit"])


def test_a_host_that_closes_every_descriptor_keeps_the_files_that_it_opens_next(provider, tmp_path):
    code = """
chat = talk("before", 1)
assert breakwatch.flush(60)
talk("before", 1, chat)
import gc; gc.collect()  # or the SDK would close its own sockets later
os.closerange(3, 1000)
files = [open(f"{sys.argv[2]}/own{number}", "w") for number in range(30)]
talk("after", 2)
assert breakwatch.flush(60)
for file in files:
    print("mine", file=file, flush=True)
"""
    assert (host(provider, code, tmp_path).stderr, rows("info")[0]["gaps"]) == ("", [])
    assert {path.read_text() for path in tmp_path.glob("own*")} == {"mine\n"}
    assert turns_by_conversation() == {"before": 2, "after": 2}


@pytest.mark.skipif(os.getuid() != 0, reason="needs privileges to drop")
def test_a_host_that_drops_its_privileges_cannot_write_with_the_old_ones(provider):
    code = """
import socket
from breakwatch.runtime import intake, sockets
chat = talk("root", 1)
assert breakwatch.flush(60)
os.setuid(65534)
ours, theirs = sockets.socket_pair()
socket.send_fds(intake.intake.launcher._door, [b"+"], [theirs.fileno()]), theirs.close()
assert ((receiver := sockets.MessageReceiver(ours)).receive(), receiver.has_ended) == ([], True)
talk("nobody", 1, chat)
assert not breakwatch.flush(60)  # the store is root's
"""
    host(provider, code)
    assert turns_by_conversation() == {"root": 1}


@pytest.mark.parametrize("before", ["", "send_large(1); assert breakwatch.flush(60)"], ids=["starting", "running"])
def test_a_call_that_has_ended_survives_kill_9(store, provider, before):
    code = f"{LARGE_CALLS}\n{before}\nsend_large(4)\nos.kill(os.getpid(), 9)"
    assert host(provider, code, check=False).returncode == -9
    assert (len(reported("turns")), reported("info")[0]["gaps"]) == (4 + bool(before), [])


def test_calls_that_were_held_behind_a_slow_one_survive_too(provider):
    code = """
client = breakwatch.wrap(anthropic.Anthropic(base_url=sys.argv[1], api_key="dummy"))
slow = client.messages.create(**Chat().ask().body(), stream=True)
talk("quick", 5)
os.kill(os.getpid(), 9)
"""
    provider.hold_next_stream()
    host(provider, code, check=False)
    assert (turns_by_conversation(reported("turns")), reported("info")[0]["interrupted"]) == ({"quick": 5}, 1)


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "sys.exit(0)"])
def test_a_frozen_sidecar_holds_up_no_call_and_no_exit_and_loses_nothing(provider, ending):
    code = f"{LARGE_CALLS}\nsend_large(1); assert breakwatch.flush(60); checkpoint(); send_large(6); {ending}"
    with Running(provider, code) as running:
        running.reach_checkpoint()
        with frozen(the_sidecar()):
            running.communicate()
    until(lambda: not sidecars())
    assert (len(stored()), rows("info")[0]["gaps"]) == (7, [])


def test_without_files_in_memory_what_a_kill_cuts_off_is_reported(provider):
    code = """
breakwatch.runtime.launch._new_spill = lambda: None
send_large(1); assert breakwatch.flush(60); checkpoint(); send_large(6); os.kill(os.getpid(), 9)
"""
    with Running(provider, LARGE_CALLS + code) as running:
        running.reach_checkpoint()
        with frozen(the_sidecar()):
            running.communicate()
    until(lambda: not sidecars())
    assert (len(stored()) < 7, rows("info")[0]["interrupted"]) == (True, 1)


def test_what_is_held_for_a_frozen_sidecar_is_bounded_and_the_rest_is_counted(provider):
    code = """
link = breakwatch.runtime.link
link.MAX_HELD_BYTES, link.RESPONSES_BYTES = 1, 0
send_large(1); assert breakwatch.flush(60); checkpoint()
send_large(10)
assert breakwatch.runtime.intake.intake.link._connection.sender.held_bytes < 4_000_000
checkpoint()
assert not breakwatch.flush(60)
send_large(1); assert breakwatch.flush(60)
"""
    with Running(provider, LARGE_CALLS + code) as running:
        running.reach_checkpoint()
        with frozen(the_sidecar()):
            running.go_on()
            running.reach_checkpoint()
        running.finish()
    dropped = rows("info")[0]["dropped"]
    assert (dropped > 5, dropped + len(stored())) == (True, 12)


def test_one_that_dies_is_started_again_and_the_gap_is_recorded(store, provider):
    code = """
chat = talk("a", 2); assert breakwatch.flush(60); checkpoint()
chat.sections["Rules"] += " One more."  # the break falls on a request that is lost
talk("a", 3, chat); checkpoint()
assert not breakwatch.flush(60)
talk("a", 2, chat); assert breakwatch.flush(60)
"""
    with Running(provider, code) as running:
        running.reach_checkpoint()
        with frozen(first := the_sidecar()):
            running.go_on()
            running.reach_checkpoint()
            kill(first)
        until(lambda: rows("info")[0]["dropped"] == 3)  # with no further call to prompt it
        assert running.finish() == "breakwatch: its sidecar ended, so some requests were not stored.\n"
    assert statuses(stored()) == ["cold", "hit", "hit", "hit"]
    assert "3 requests dropped: the sidecar ended" in run("why").stdout


def test_a_call_that_outlasts_its_sidecar_goes_to_the_next(provider):
    code = """
import signal
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
client = breakwatch.wrap(anthropic.Anthropic(base_url=sys.argv[1], api_key="dummy"))
stream = client.messages.create(**Chat().ask().body(), stream=True)
checkpoint()
list(stream)
assert breakwatch.flush(60)
"""
    with Running(provider, code) as running:
        running.reach_checkpoint()
        kill(the_sidecar())
        assert (running.finish(), statuses(stored())) == ("", ["cold"])


def test_one_that_keeps_dying_is_not_started_for_ever(provider):
    code = "for _ in range(7): talk('a', 1); breakwatch.flush(60); checkpoint()"
    started = 0
    with Running(provider, code) as running:
        for _ in range(7):
            running.reach_checkpoint()
            for pid in sidecars():
                kill(pid)
                started += 1
            running.go_on()
        assert (running.finish().count("its sidecar keeps ending"), started) == (1, 5)


@pytest.mark.parametrize(
    "obstacle",
    [ON_A_THREAD, "import posix\ndef refuse(*args, **options): raise PermissionError\nposix.posix_spawn = refuse\n"],
    ids=["frozen application", "sandbox"],
)
def test_where_no_process_can_be_started_the_same_loop_runs_on_a_thread(store, provider, obstacle):
    code = """
breakwatch.configure(on_break=lambda verdict: print(verdict.status, flush=True))
chat = talk("a", 2)
chat.sections["Rules"] += " One more."
print(breakwatch.preview(chat.body(), url=sys.argv[1] + "/v1/messages").evidence, flush=True)
talk("a", 1, chat)
os._exit(0)
"""
    done = host(provider, obstacle + code)
    assert (done.stdout, statuses(stored()), sidecars()) == ("predicted\nbreak\n", ["cold", "hit", "break"], [])


def test_a_python_that_cannot_run_the_sidecar_gives_way_to_the_thread(provider, tmp_path):
    (broken := tmp_path / "python3").symlink_to("/bin/false")
    code = """
sys.executable = sys.argv[2]
launcher = breakwatch.runtime.intake.intake.launcher
while not launcher.uses_thread:
    talk("early", 1), breakwatch.flush(60)
breakwatch.flush(60)
talk("late", 2)
assert breakwatch.flush(60)
"""
    host(provider, code, broken)
    assert turns_by_conversation()["late"] == 2
    assert len(stored()) + rows("info")[0]["dropped"] == len(provider.usages)


def test_a_disabled_host_starts_none(provider, tmp_path):
    code = """
breakwatch.configure(rules=sys.argv[2])
talk("a", 1)
assert breakwatch.flush() and not breakwatch.runtime.intake.intake.launcher.has_started
"""
    assert host(provider, code, tmp_path / "rules.toml", env={"BREAKWATCH_DISABLED": "1"}).stderr == ""


def test_an_exit_asks_a_frozen_sidecar_only_once(provider):
    code = """
from breakwatch.runtime.connection import Connection
talk("a", 1)
assert breakwatch.flush(60)
checkpoint()
ask = Connection.ask
Connection.ask = lambda self, question, *args: print(question, flush=True) or ask(self, question, *args)
"""
    with Running(provider, code) as running:
        running.reach_checkpoint()
        with frozen(the_sidecar()):
            assert running.communicate() == ("close\n", "")


def test_it_leaves_the_folder_of_a_flushed_store_alone(provider, tmp_path):
    code = "import shutil; talk('a', 1); breakwatch.flush(60); shutil.rmtree(sys.argv[2]); os.kill(os.getpid(), 9)"
    host(provider, code, tmp_path / "gone", env={"BREAKWATCH_DB": str(tmp_path / "gone/store.db")}, check=False)
    until(lambda: not sidecars())
    assert (len(provider.usages), (tmp_path / "gone").exists()) == (1, False)


def test_watching_in_a_test_starts_none(provider):
    code = """
import breakwatch.testing
with breakwatch.testing.watch() as watched:
    talk("a", 2)
watched.assert_no_breaks()
assert not breakwatch.runtime.intake.intake.launcher.has_started
"""
    assert host(provider, code).stderr == ""


def test_variables_that_are_loaded_after_the_start_reach_it(provider, tmp_path, monkeypatch):
    monkeypatch.delenv("BREAKWATCH_DB")
    code = "breakwatch.install(); os.environ['XDG_DATA_HOME'] = sys.argv[2]; talk('a', 1)"
    host(provider, code, tmp_path / "data")
    assert len(stored("--db", tmp_path / "data/breakwatch/breakwatch.db")) == 1
