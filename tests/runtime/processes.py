"""Hosts in processes of their own."""

import subprocess
import sys
from collections import Counter

from tests.support.log import ROOT, python, stored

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


def turns_by_conversation():
    verdicts = stored()
    assert len({each["response_id"] for each in verdicts}) == len(verdicts)
    return Counter(each["conversation"] for each in verdicts)
