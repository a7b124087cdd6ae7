"""A coding agent's traffic. Its text is Python's own library, so it compresses as real tool results do."""

import itertools
import json
import sysconfig
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

Json = dict[str, Any]
MODEL = "claude-sonnet-4-6"
BASE_URL = "http://127.0.0.1:9/anthropic"  # promptcachelint skips a URL without that word
URL = f"{BASE_URL}/v1/messages"
SHAPES = ("healthy", "clock in system", "clock in first message", "sliding window")
_MARKER = {"cache_control": {"type": "ephemeral"}}
_WINDOW = 40
_serial, _seconds = itertools.count(), itertools.count()


@cache
def _library() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text(encoding="utf-8", errors="replace") for file in files)


def text(size: int, number: int | None = None) -> str:
    """Without a `number`, one that was not given before."""
    number = 1000 + next(_serial) if number is None else number
    start = number * 7919 % (len(_library()) - size)
    return f"{number}: {_library()[start : start + size]}"


def set_apart(process: int) -> None:
    """So that this process's calls and results are not those of another."""
    global _serial
    _serial = itertools.count(process * 10**6)


def instructions(size: int, headings: int = 5) -> str:
    parts = (text(size // headings, 20 + 9 * number).replace("#", "") for number in range(headings))
    return "\n\n".join(f"## Part {number}\n{part}" if headings > 1 else part for number, part in enumerate(parts))


class Agent:
    """Each turn adds a tool call and its result."""

    def __init__(self, shape: str = "healthy", result_bytes: int = 2000, name: str = "", system: str = "") -> None:
        schema = {"type": "object", "properties": {"path": {"type": "string"}}}
        self.tools = [{"name": f"tool_{n}", "description": text(300, n), "input_schema": schema} for n in range(12)]
        self.system = system or instructions(6000)
        self.shape, self.result_bytes, self.turn = shape, result_bytes, 0
        self.opening = name + text(300)
        self.messages: list[Json] = []
        self.unique_bytes = len(json.dumps([self.tools, self.system, self.opening]))
        self._total = self.unique_bytes // 4
        self._previous = self._total - len(self.opening) // 4  # other conversations keep the setup in the cache

    def grow_to(self, size: int) -> "Agent":
        while self.unique_bytes < size:
            self.advance(self.reply())
        return self

    def request(self) -> Json:
        clock = f"Time: {datetime.fromtimestamp(1.79e9 + next(_seconds), UTC):%F %T}\n"
        system = (clock if self.shape == "clock in system" else "") + self.system
        if self.shape == "document in system":
            system += f"\n\n{text(50_000)}"
        opening = {"type": "text", "text": (clock if self.shape == "clock in first message" else "") + self.opening}
        history = self.messages[-_WINDOW:] if self.shape == "sliding window" else self.messages
        *earlier, last = [{"role": "user", "content": [opening]}, *history]
        return {
            "model": MODEL,
            "max_tokens": 1024,
            "tools": self.tools,
            "system": [{"type": "text", "text": system, **_MARKER}],
            "messages": [*earlier, {**last, "content": [{**last["content"][0], **_MARKER}]}],
        }

    def reply(self) -> Json:
        number = next(_serial)
        call = {"type": "tool_use", "id": f"toolu_{number}", "name": "tool_1", "input": {"path": f"{number}.py"}}
        read = self._previous if self.shape == "healthy" else 0
        usage = {"input_tokens": 3, "output_tokens": 30, "cache_read_input_tokens": read}
        usage["cache_creation_input_tokens"] = self._total - read
        head = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": MODEL}
        return {**head, "content": [call], "stop_reason": "tool_use", "usage": usage}

    def advance(self, reply: Json) -> None:
        result = {"type": "tool_result", "tool_use_id": reply["content"][0]["id"], "content": text(self.result_bytes)}
        new = [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]
        self.messages += new
        self.unique_bytes += len(json.dumps(new))
        self.turn, self._previous, self._total = self.turn + 1, self._total, self.unique_bytes // 4


def interleaved(agents: list[Agent], turns: int) -> Iterator[Json]:
    """Lines of an exchange log."""
    for number, agent in enumerate(agents * turns):
        reply = agent.reply()
        yield {"time": 1.79e9 + number, "first_byte": 0.4, "url": URL, "request": agent.request(), "response": reply}
        agent.advance(reply)


def save(lines: Iterable[Json], path: Path) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
    return path


class Provider:
    """In the process: it answers with whatever `reply` holds."""

    def __init__(self) -> None:
        self.reply: Json = {}

    def __call__(self, request: Any) -> Any:
        import httpx2

        # Unread, as a network's response is. Hooks that follow the stream would otherwise have nothing to do.
        stream = httpx2.ByteStream(json.dumps(self.reply).encode())
        return httpx2.Response(200, headers={"content-type": "application/json"}, stream=stream)
