"""Hosts in processes of their own."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.log import COMMAND, ROOT, python, stored

ON_A_THREAD = "sys.frozen = True\n"  # as in a frozen application, which has no Python to start

# `talk` fails if a call does not give the provider's answer.
HOST = """
import os, sys, time, anthropic, breakwatch
from tests.support.chat import Chat

def talk(name, turns, chat=None):
    chat = chat or Chat(messages=[f"I am {name}.", f"Hello, {name}."])
    client = breakwatch.wrap(anthropic.Anthropic(base_url=sys.argv[1], api_key="dummy", max_retries=0))
    with breakwatch.conversation(name):
        for _ in range(turns):
            chat.messages.append(client.messages.create(**chat.ask().body()).content[0].text)
            assert chat.messages[-1].startswith("This is answer number")
    return chat

def checkpoint():
    print("there", flush=True)
    sys.stdin.readline()
"""


def host(provider, code, *args, **options):
    return python(HOST + code, provider.url, *args, **options)


class Running(subprocess.Popen):
    """A host that stops at each `checkpoint()` until it is told to go on."""

    def __init__(self, provider, code, *args):
        command = [sys.executable, "-c", HOST + code, provider.url, *map(str, args)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        super().__init__(command, cwd=ROOT, text=True, **pipes)

    def reach_checkpoint(self):
        assert self.stdout.readline() == "there\n", self.stderr.read()

    def go_on(self):
        print(file=self.stdin, flush=True)

    def finish(self):
        """Gives what it wrote to standard error."""
        _, errors = self.communicate(timeout=120)
        assert self.returncode == 0, errors
        assert "internal error" not in errors
        return errors


def sidecars():
    """The process ids of the sidecars that have the test's scratch home."""
    found, home = [], b"HOME=" + os.fsencode(Path.home())
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_sidecar = b"breakwatch.runtime.sidecar" in (process / "cmdline").read_bytes()
            if is_sidecar and home in (process / "environ").read_bytes().split(b"\0"):
                found.append(int(process.name))
    return found


def until(condition):
    """The suite's limit for one test ends the wait."""
    while not (result := condition()):
        time.sleep(0.01)
    return result


def the_sidecar():
    [pid] = until(sidecars)
    return pid


def kill(pid):
    """Waits until its files are closed, which is after it has left the list of `sidecars`."""

    def has_ended():
        with suppress(OSError):
            status = Path(f"/proc/{pid}/status").read_text()
            return "State:\tZ" in status and "Threads:\t1\n" in status
        return True

    os.kill(pid, signal.SIGKILL)
    until(has_ended)


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def reported(*command):
    """The rows of a command that is started now, as a user would start it."""
    return [json.loads(line) for line in subprocess.check_output([*COMMAND, *command, "--json"]).splitlines()]


def turns_by_conversation(verdicts=None):
    verdicts = stored() if verdicts is None else verdicts
    assert len({each["response_id"] for each in verdicts}) == len(verdicts)
    return Counter(each["conversation"] for each in verdicts)
