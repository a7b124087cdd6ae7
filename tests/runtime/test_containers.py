"""In a PID namespace the kernel kills the sidecar when the first process ends. A graceful stop still loses nothing."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest

from tests.runtime.processes import HOST, turns_by_conversation
from tests.runtime.test_servers import SERVERS
from tests.support.log import ROOT, rows, stored
from tests.support.postgres import free_port, wait_for_port

CONTAINER = ["unshare", "--user", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
INIT = ["sh", "-c", '"$@" & trap "kill $!; wait $!" TERM; wait $!', "sh"]  # passes SIGTERM on, and ends with its child
REQUESTS = 10


@pytest.fixture(autouse=True, scope="module")
def _namespaces():
    if subprocess.call(["sh", "-c", '"$@"', "sh", *CONTAINER, "true"], stderr=subprocess.DEVNULL):
        pytest.skip("needs the right to make a PID namespace")


def in_container(provider, code, init):
    """Gives the exit status."""
    (program := Path.home() / "program.py").write_text(HOST + code)
    command = [*CONTAINER, *init, sys.executable, program, provider.url]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.stderr.replace("Terminated", "").strip() == ""
    return done.returncode


@pytest.mark.parametrize("init", [[], INIT], ids=["as PID 1", "under an init"])
@pytest.mark.parametrize(
    "ending", ["sys.exit(0)", "os._exit(0)", "signal.raise_signal(signal.SIGTERM)", "os.kill(os.getpid(), 15)"]
)
def test_each_way_out(provider, init, ending):
    status = in_container(provider, f"import signal; talk('a', 5); {ending}", init)
    assert status == (128 + signal.SIGTERM if init and "exit" not in ending else 0)  # PID 1 is spared the signal
    assert (turns_by_conversation(), rows("info")[0]["gaps"]) == ({"a": 5}, [])


def test_a_worker_whose_parent_knows_nothing_of_breakwatch(provider):
    in_container(provider, "os.fork() and (os.wait(), os._exit(0)); talk('a', 5); os._exit(0)", [])
    assert turns_by_conversation() == {"a": 5}


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_that_is_terminated_before_its_parent_exits(provider, method):
    code = f"""
import multiprocessing
def job(name):
    talk(name, 3)
if __name__ == "__main__":
    with multiprocessing.get_context("{method}").Pool(2) as pool:
        pool.map(job, "abcd")
"""
    assert (in_container(provider, code, []), turns_by_conversation()) == (0, dict.fromkeys("abcd", 3))


def test_a_kill_takes_the_sidecar_too_and_is_reported(provider):
    code = """
import pathlib
talk("stored", 1)
assert breakwatch.flush(60)
stream = breakwatch.wrap(anthropic.Anthropic(base_url=sys.argv[1], api_key="dummy")).messages.create(
    **Chat().ask().body(), stream=True
)
while not list(pathlib.Path.home().glob("*-pending-*[0-9a-f]")):
    time.sleep(0.01)
import ctypes; ctypes.CDLL(None)._exit(1)
"""
    in_container(provider, code, [])
    assert (turns_by_conversation(), rows("info")[0]["interrupted"]) == ({"stored": 1}, 1)


@pytest.mark.parametrize("init", [[], INIT], ids=["as PID 1", "under an init"])
@pytest.mark.parametrize("name", ["uvicorn", "uvicorn-workers", "gunicorn"])
def test_a_server_that_is_told_to_stop(provider, name, init):
    port, environment = free_port(), os.environ | {"PROVIDER_URL": provider.url}
    command = [*CONTAINER, *init, sys.executable, "-m", *SERVERS[name].format(port=port).split()]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **quiet) as container:
        try:
            wait_for_port(port)
            for _ in range(REQUESTS):
                assert "This is answer" in httpx2.get(f"http://127.0.0.1:{port}/", timeout=60, verify=False).text
            os.kill(child_of(container.pid), signal.SIGTERM)
            container.wait(60)
        finally:
            container.kill()
    assert (len(stored()), rows("info")[0]["gaps"]) == (REQUESTS, [])


def child_of(pid):
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if f"\nPPid:\t{pid}\n" in status.read_text():
                return int(status.parent.name)
    return None
