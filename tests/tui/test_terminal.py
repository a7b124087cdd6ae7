"""The real command in a real terminal."""

import os
import select
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.log import COMMAND, clock_log, run

pty = pytest.importorskip("pty")


@contextmanager
def terminal(*arguments):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "120", "LINES": "40"}
    with subprocess.Popen([*COMMAND, *arguments], stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as child:

        def shows(text, keys=b""):
            os.write(ours, keys)
            seen = b""
            while text.encode() not in seen:
                assert select.select([ours], [], [], 60)[0], seen[-2000:]
                seen += os.read(ours, 65536)

        try:
            yield shows
            shows("\x1b[?1049l", b"q")  # it leaves the alternate screen
            assert child.wait(30) == 0
        finally:
            child.kill()
            os.close(ours), os.close(theirs)


def test_a_log_opens_directly(tmp_path, db):
    with terminal("tui", clock_log().save(tmp_path / "log.jsonl")) as shows:
        shows("Move the clock")
        shows("Nothing matches", b"/qqq\r")  # in one burst, as a paste or a slow link delivers it
    assert not db.exists()


def test_the_demo_plays_into_it():
    with terminal("demo", "--tui") as shows:
        shows("Project rules")


def test_without_a_terminal_it_points_to_the_report():
    run("import", "-", stdin=clock_log().text())
    assert "breakwatch why" in run("tui", status=2).stderr
