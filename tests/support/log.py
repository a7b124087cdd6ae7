"""Exchange logs, and the commands that read them."""

import base64
import io
import json
import os
import subprocess
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from click.testing import CliRunner

from breakwatch.cli.main import cli
from tests.support import replies
from tests.support.cache import Cache
from tests.support.chat import MODELS, Chat, prose

START = datetime(2026, 11, 3, 9, tzinfo=UTC)
ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "breakwatch"]


def run(*args, status=0, stdin=None):
    """Runs a command in this process."""
    stdin = io.BufferedReader(io.BytesIO((stdin or "").encode()))
    result = CliRunner().invoke(cli, list(map(str, args)), input=stdin, catch_exceptions=False, env={"COLUMNS": "120"})
    assert status is None or result.exit_code == status, result.output
    return result


def rows(*args, status=None):
    result = run(*args, "--json", status=status)
    # A log that is too small to pass the gate still has its verdicts.
    is_only_unproved = result.stdout and "this check proves nothing" in result.stderr
    assert status is not None or result.exit_code < 2 or is_only_unproved, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def stored(*args):
    return rows("turns", *args)


def python(code, *args, env=None, check=True):
    """Runs a program in a process of its own."""
    command = [sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), cwd=ROOT, timeout=120)
    assert not check or done.returncode == 0, done.stderr
    assert "internal error" not in done.stderr, done.stderr
    return done


def blame(verdict):
    return [(each["cause"], each["pattern"], each["section"]) for each in verdict["findings"]]


def statuses(verdicts):
    return [each["status"] for each in verdicts]


class Log:
    def __init__(self, dialect="anthropic", *, streamed=False, usage=True):
        self.dialect, self.streamed, self.usage = dialect, streamed, usage
        self.lines, self.now, self.cache = [], 0, Cache()

    def send(self, chat, *, after=10, body=None, usage=None, **line):
        """Adds the request and its answer, which `chat` keeps. `usage` overrules the cache."""
        self.now += after
        body, url = body or chat.body(self.dialect), line.get("url") or chat.url(self.dialect)
        model, text = chat.model or MODELS[self.dialect], prose(("answer", len(self.lines)), 40)
        counted = self.cache.use(model, body, self.now)
        reply = replies.whole(replies.shape_of(url), len(self.lines), model, text, usage or counted)
        if not self.usage:
            reply.pop("usage", None), reply.pop("usageMetadata", None)
        response = {"response": reply}
        if self.streamed:
            kind, chunks = replies.streamed(url, reply, text)
            data = b"".join(chunks)
            response = (
                {"response": data.decode()} if "text" in kind else {"response_base64": base64.b64encode(data).decode()}
            )
        time = (START + timedelta(seconds=self.now)).isoformat()
        self.lines.append(
            {"time": time, "first_byte": 0.5, "duration": 1, "url": url, "request": body, **response, **line}
        )
        chat.messages.append(text)
        return chat

    def talk(self, turns, chat=None, change=None, **line):
        """`change(chat, turn)` runs before each request."""
        chat = chat or Chat()
        for turn in range(turns):
            chat.ask()
            if change:
                change(chat, turn)
            self.send(chat, **line)
        return chat

    def text(self):
        return "".join(json.dumps(line) + "\n" for line in self.lines)

    def save(self, path):
        path.write_text(self.text())
        return path

    def verdicts(self, *args):
        with tempfile.TemporaryDirectory() as folder:
            return rows("check", self.save(Path(folder, "log.jsonl")), *args)


def tick(chat, turn):
    chat.sections["Environment"] = f"Time: 2026-11-03 09:{turn // 60:02}:{turn % 60:02}\n{prose('Environment')}"


def clock_log(turns=4, dialect="anthropic"):
    log = Log(dialect)
    log.talk(turns, change=tick)
    return log


CLOCK = ("system_changed", "timestamp", "system > Environment")
