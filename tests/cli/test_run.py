import json
import os
import select
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import urllib3

from tests.support.log import COMMAND, ROOT, clock_log, run, stored

AGENT = """
import anthropic
from tests.support.hosts import converse
from tests.support.log import tick
print(converse(anthropic.Anthropic(api_key="dummy"), 3, tick).messages[-1])
"""
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and terminals")


def under_run(*command, options=(), **how):
    done = subprocess.run([*COMMAND, "run", *options, "--", *command], capture_output=True, text=True, cwd=ROOT, **how)
    assert "internal error" not in done.stderr
    return done


@pytest.mark.parametrize("options", [[], ["--proxy"]])
def test_an_unmodified_program_is_recorded_once_and_explained(provider, monkeypatch, options):
    run("import", "-", stdin=clock_log(2).text())
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    done = under_run(sys.executable, "-c", AGENT, options=[*options, "--release", "7"])
    assert (done.returncode, done.stdout) == (0, "This is answer number 3.\n")
    assert "3 requests in 1 conversation" in done.stderr
    assert "A timestamp in system > Environment" in done.stderr
    assert ("cannot be redirected" in done.stderr) == bool(options)
    assert [each["release"] for each in stored()] == [None, None, "7", "7", "7"]


@pytest.mark.parametrize("options", [[], ["--proxy"]])
def test_it_exports_to_the_collector_in_the_environment(provider, collector, monkeypatch, options):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    under_run(sys.executable, "-c", AGENT, options=options, env=os.environ | collector.environment)
    assert len(collector.spans("breakwatch.turn")) == 3


def test_arguments_streams_path_and_status_are_those_of_a_bare_run():
    code = "import sys; print(sys.argv, sys.path, input()); print('oops', file=sys.stderr); sys.exit(7)"
    command = [sys.executable, "-c", code, "--db", "a b", "--", "--help"]
    bare = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, input="typed\n")
    done = under_run(*command, input="typed\n")
    assert (done.returncode, done.stdout) == (7, bare.stdout)
    assert done.stderr.startswith("oops\nbreakwatch: no request was captured. The likely reasons:")


def test_the_programs_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("mark = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import sitecustomize, breakwatch.runtime.api as api; print(sitecustomize.mark, api.is_installed())"
    assert under_run(sys.executable, "-c", code).stdout == "theirs True\n"


@posix
@pytest.mark.parametrize("ending", ["", "os._exit(0)"])
def test_a_python_without_breakwatch_is_recorded_and_sees_none_of_our_libraries(provider, collector, tmp_path, ending):
    venv.create(tmp_path / "bare", symlinks=True)
    (site,) = (tmp_path / "bare").glob("lib/*/site-packages")
    (site / "urllib3").symlink_to(Path(urllib3.__file__).parent)
    (site / "msgspec.py").write_text("raise SystemExit('a pin that clashes with ours')")
    bodies = [line["request"] for line in clock_log(3).lines]
    code = f"""
import importlib.util, json, os, sys, urllib3
for body in json.load(sys.stdin):
    urllib3.request("POST", "{provider.url}/v1/messages", json=body)
print(importlib.util.find_spec("sqlalchemy"), flush=True)
{ending}
"""
    how = {"input": json.dumps(bodies), "env": os.environ | collector.environment}
    done = under_run(tmp_path / "bare/bin/python", "-P", "-c", code, **how)
    assert (done.returncode, done.stdout, len(collector.spans("breakwatch.turn"))) == (0, "None\n", 3)
    assert "3 requests in 1 conversation" in done.stderr
    assert "A timestamp in system > Environment" in done.stderr


def test_a_python_that_cannot_load_breakwatch_runs_as_usual_with_one_line(tmp_path):
    (tmp_path / "breakwatch.py").write_text("print 'as this package looks to an old Python'")
    twice = f"{sys.executable} -c 'print(1)' && {sys.executable} -c 'print(2)'"
    done = under_run("sh", "-c", f"cd / && PYTHONPATH={tmp_path}:$PYTHONPATH && {twice}")
    assert (done.returncode, done.stdout, done.stderr.count("runs unwatched")) == (0, "1\n2\n", 1)


def test_a_missing_program_exits_as_a_shell_would():
    done = under_run("no-such-program")
    assert (done.returncode, done.stderr) == (127, "breakwatch: no-such-program: No such file or directory\n")


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_reaches_the_program_and_ends_run_the_same_way(name):
    number = getattr(signal, name)
    command = [*COMMAND, "run", "--", "sh", "-c", "echo ready; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as running:
        running.stdout.readline()
        running.send_signal(number)
        assert running.wait(30) == -number


@posix
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_the_program_has_the_terminal_and_gets_one_ctrl_c():
    import pty

    code = """
import os, signal, time
seen = []
signal.signal(signal.SIGINT, lambda *_: seen.append(1))
print("terminal", os.isatty(0), os.isatty(1), flush=True)
while not seen: time.sleep(0.01)
time.sleep(0.5)
print("interrupts", len(seen), "end", flush=True)
"""
    pid, terminal = pty.fork()
    if not pid:
        os.execv(sys.executable, [*COMMAND, "run", "--", sys.executable, "-c", code])

    def read_until(text):
        seen = b""
        while text not in seen and select.select([terminal], [], [], 60)[0]:
            seen += os.read(terminal, 4096)
        return seen

    assert b"terminal True True" in read_until(b"\n")
    os.write(terminal, b"\x03")
    assert b"interrupts 1 end" in read_until(b"sees the second")
    assert os.waitpid(pid, 0)[1] == 0


def test_the_closing_report_names_an_api_that_is_not_read(provider):
    program = f"import httpx2; httpx2.post('{provider.url}/v1/completions', json={{'model': 'm', 'prompt': 'Hi'}})"
    done = subprocess.run([*COMMAND, "run", "--", sys.executable, "-c", program], capture_output=True, text=True)
    assert "1 request unreadable: The legacy Completions API is not one that breakwatch reads" in done.stderr
