"""Real application servers: a graceful stop loses no turn, and leaves the exit status as it was."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx2
import pytest

from tests.runtime.processes import host, reported
from tests.support.log import ROOT, python
from tests.support.postgres import free_port, wait_for_port

REQUESTS = 30
UVICORN = "uvicorn tests.runtime.service:asgi --lifespan off --port {port}"
GUNICORN = "gunicorn tests.runtime.service:wsgi --bind 127.0.0.1:{port} --workers 2"
SERVERS = {
    "uvicorn": UVICORN,
    "uvicorn-workers": f"{UVICORN} --workers 2",
    "gunicorn": GUNICORN,
    "gunicorn-gevent": f"{GUNICORN} -k gevent",
    "gunicorn-gevent-preload": f"{GUNICORN} -k gevent --preload",
}


@contextmanager
def serving(command, tmp_path, **variables):
    """Ends it with SIGTERM."""
    with (tmp_path / "output").open("w+") as output:
        command = [sys.executable, "-m", *command.split()]
        options = {"stdout": output, "stderr": output, "start_new_session": True}
        with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, **options) as server:
            try:
                yield server
                server.terminate()
                server.wait(60)
            except BaseException:
                os.killpg(server.pid, signal.SIGKILL)
                raise
    assert "breakwatch:" not in (tmp_path / "output").read_text()


def serve_and_stop(name, provider, tmp_path, requests, **variables):
    port = free_port()
    with serving(SERVERS[name].format(port=port), tmp_path, PROVIDER_URL=provider.url, **variables) as server:
        wait_for_port(port)
        with httpx2.Client(timeout=60) as client:
            for _ in range(requests):
                assert "This is answer" in client.get(f"http://127.0.0.1:{port}/").text
    return server.returncode


@pytest.mark.parametrize("name", SERVERS)
def test_a_graceful_stop_loses_nothing(name, provider, tmp_path):
    status = serve_and_stop(name, provider, tmp_path, REQUESTS)
    assert (len(reported("turns")), reported("info")[0]["gaps"]) == (REQUESTS, [])
    assert status == (-signal.SIGTERM if name == "uvicorn" else 0)


def test_a_warm_shutdown_of_celery_loses_nothing(provider, tmp_path):
    (broker := tmp_path / "broker").mkdir()
    variables = {"PROVIDER_URL": provider.url, "BROKER_FOLDER": str(broker)}
    python(f"from tests.runtime.service import task; [task.delay() for _ in range({REQUESTS})]", env=variables)
    command = "celery -A tests.runtime.service:app worker -c 2 --without-mingle --without-gossip --without-heartbeat"
    with serving(command, tmp_path, **variables) as worker:
        while len(provider.usages) < REQUESTS and worker.poll() is None:
            time.sleep(0.01)
    assert (worker.returncode, len(reported("turns"))) == (0, REQUESTS)


def test_the_hosts_handlers_stay_its_own(provider):
    code = """
import signal
seen = []
signal.signal(signal.SIGTERM, handler := lambda *args: seen.append(1))
before = [signal.getsignal(each) for each in signal.valid_signals()]
talk("a", 1)
signal.raise_signal(signal.SIGTERM), os.kill(os.getpid(), signal.SIGTERM), os.kill(os.getpid(), 0)
assert seen == [1, 1] and before == [signal.getsignal(each) for each in signal.valid_signals()]
"""
    assert host(provider, code).stderr == ""
