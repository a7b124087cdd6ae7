"""Hosts on gevent and eventlet, patched before or after breakwatch is imported."""

import subprocess
import sys

import pytest

from tests.runtime.processes import ON_A_THREAD
from tests.support.log import COMMAND, ROOT, clock_log, python, run, statuses, stored

PATCHES = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import warnings; warnings.simplefilter('ignore'); import eventlet; eventlet.monkey_patch()",
}
TALK = """
import os, sqlite3, sys, threading, time, httpx2
from tests.support.chat import Chat

def talk(client, turns):
    chat = Chat()
    for turn in range(turns):
        chat.sections["Environment"] = f"Time: 09:00:{turn:02}"
        reply = client.post(sys.argv[1] + "/v1/messages", json=chat.ask().body()).json()
        chat.messages.append(reply["content"][0]["text"])
"""
BESIDE_A_LOCK = """
holder = sqlite3.connect(os.environ["BREAKWATCH_DB"], isolation_level=None)
holder.execute("BEGIN IMMEDIATE")
breakwatch.configure(on_break=(seen := []).append)
talk(breakwatch.wrap(httpx2.Client()), 3)
threading.Timer(0.5, holder.close).start()  # a greenlet, which runs only if `flush` lets it
assert breakwatch.flush(60) and len(seen) == 2
"""


@pytest.mark.parametrize("library", PATCHES)
@pytest.mark.parametrize("order", ["{patch}\nimport breakwatch", "import breakwatch\n{patch}"], ids=["before", "after"])
@pytest.mark.parametrize("where", ["", ON_A_THREAD], ids=["process", "thread"])
def test_recording_holds_up_no_greenlet(provider, library, order, where):
    run("import", "-", stdin=clock_log(1, "chat").text())
    python(order.format(patch=PATCHES[library]) + TALK + where + BESIDE_A_LOCK, provider.url)
    assert sorted(statuses(stored())) == ["break", "break", "cold", "cold"]


def test_a_gevent_program_under_run(provider):
    code = PATCHES["gevent"] + TALK + "talk(httpx2.Client(), 3)"
    command = [*COMMAND, "run", "--", sys.executable, "-c", code, provider.url]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=60)
    assert (done.returncode, "A timestamp in system > Environment" in done.stderr) == (0, True)
