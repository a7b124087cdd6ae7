"""Stands in for Anthropic's Messages API. The usage comes from the model of the cache, and the replies from a rule."""

import json
import time
from itertools import count, takewhile
from typing import Any

import httpx2

from breakwatch.core.exchange import Exchange
from breakwatch.detector import Entry, Parser, Prompt, simulate
from breakwatch.providers import tables

URL = "https://provider.invalid/v1/messages"

_CALLS_PER_QUESTION = 2
_FILES = "orders invoices customers refunds stock shipping taxes coupons ledger".split()
_SECONDS_PER_TOKEN = 2e-6  # what is not read has to be processed, and that is felt in the time to first byte


class Provider:
    def __init__(self, pause: float = 0) -> None:
        self._pause = pause
        self._parser = Parser(tables.load().rules, "hashes")
        self._cache: dict[int, Entry] = {}
        self._numbers = count(10**11 + time.time_ns() // 10**6 % 10**11)  # no two runs share an id
        self._calls = 0

    def client(self) -> httpx2.Client:
        return httpx2.Client(transport=httpx2.MockTransport(self._answer), trust_env=False)

    def _answer(self, request: httpx2.Request) -> httpx2.Response:
        body, usage = json.loads(request.content), self._usage(request.content)
        time.sleep(self._pause + (usage["input_tokens"] + usage["cache_creation_input_tokens"]) * _SECONDS_PER_TOKEN)
        block = self._next_block(body)
        message = {
            "id": f"msg_{next(self._numbers)}",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": [block],
            "stop_reason": "tool_use" if block["type"] == "tool_use" else "end_turn",
            "usage": {**usage, "output_tokens": 40},
        }
        return httpx2.Response(200, json=message)

    def _usage(self, body: bytes) -> dict[str, int]:
        parsed = self._parser.parse(Exchange(url=URL, dialect="anthropic", request=body))
        assert parsed is not None
        bill = simulate({0: Prompt.of(parsed.turn).but(time=time.time())}, self._cache)[0]
        return {
            "input_tokens": bill.unread - bill.written,
            "cache_read_input_tokens": bill.read,
            "cache_creation_input_tokens": bill.written,
        }

    def _next_block(self, body: dict[str, Any]) -> dict[str, Any]:
        """Reads two files for each question, then answers. A summary, a draft or a one-shot needs none."""
        asked = [message["content"] for message in reversed(body["messages"]) if message["role"] == "user"]
        calls = len(list(takewhile(lambda blocks: blocks[0]["type"] == "tool_result", asked)))
        is_quick = any(block.get("text", "").startswith(("Summarise", "Draft")) for block in asked[0])
        if is_quick or not body.get("tools") or calls >= _CALLS_PER_QUESTION:
            text = f"I have read the code that matters, and note {next(self._numbers)} holds what I found and changed."
            return {"type": "text", "text": text}
        self._calls += 1
        path = f"shop/{_FILES[self._calls % len(_FILES)]}.py"
        return {"type": "tool_use", "id": f"toolu_{next(self._numbers)}", "name": "read_file", "input": {"path": path}}
