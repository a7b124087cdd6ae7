"""Stands in for Anthropic's Messages API. The usage comes from the model of the cache, and the replies from a rule."""

import json
from itertools import count, takewhile
from typing import Any

from breakwatch.core.exchange import Exchange, Provenance
from breakwatch.detector import Entry, Parser, Prompt, simulate
from breakwatch.providers import tables

_CALLS_PER_QUESTION = 2
_FILES = "orders invoices customers refunds stock shipping taxes coupons ledger".split()
_SECONDS_PER_TOKEN = 1e-4  # what is not read has to be processed, and that is felt in the time to first byte


class Provider:
    """It keeps the clock, and a record of each call, as breakwatch would make one of a real program."""

    def __init__(self, host: str) -> None:
        self.now, self.provenance = 0.0, Provenance()
        self.calls: list[Exchange] = []
        self._url = f"https://{host}/v1/messages"
        self._parser = Parser(tables.load().rules, "hashes")
        self._cache: dict[int, Entry] = {}
        self._numbers = count(10**11)
        self._tool_calls = 0

    def answer(self, request: dict[str, Any], output_tokens: int, wait: float) -> dict[str, Any]:
        """Gives the one block of the reply, once `wait` seconds have passed since the last request."""
        self.now += wait
        call = Exchange(url=self._url, dialect="anthropic", request=json.dumps(request).encode(), time=self.now)
        parsed = self._parser.parse(call)
        assert parsed is not None
        bill, block = simulate({0: Prompt.of(parsed.turn)}, self._cache)[0], self._next_block(request)
        usage = {
            "input_tokens": bill.unread - bill.written,
            "cache_read_input_tokens": bill.read,
            "cache_creation_input_tokens": bill.written,
            "output_tokens": output_tokens,
        }
        reply = {"id": f"msg_{next(self._numbers)}", "role": "assistant", "model": request["model"], "content": [block]}
        call.response, call.provenance = (
            json.dumps({**reply, "type": "message", "usage": usage}).encode(),
            self.provenance,
        )
        call.first_byte = call.duration = 0.4 + bill.unread * _SECONDS_PER_TOKEN
        self.calls.append(call)
        return block

    def _next_block(self, body: dict[str, Any]) -> dict[str, Any]:
        """Reads two files for each question, then answers. A summary, a draft or a one-shot needs none."""
        asked = [message["content"] for message in reversed(body["messages"]) if message["role"] == "user"]
        calls = len(list(takewhile(lambda blocks: blocks[0]["type"] == "tool_result", asked)))
        is_quick = any(block.get("text", "").startswith(("Summarise", "Draft")) for block in asked[0])
        if is_quick or not body.get("tools") or calls >= _CALLS_PER_QUESTION:
            text = f"I have read the code that matters, and note {next(self._numbers)} holds what I found and changed."
            return {"type": "text", "text": text}
        self._tool_calls += 1
        path = f"shop/{_FILES[self._tool_calls % len(_FILES)]}.py"
        return {"type": "tool_use", "id": f"toolu_{next(self._numbers)}", "name": "read_file", "input": {"path": path}}
