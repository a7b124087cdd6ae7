"""A batch's results lie in a file of their own. They are joined to its requests by `custom_id`."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

from breakwatch.core.exchange import Exchange
from breakwatch.sources.files.entry import ReadProblem

RESULTS_START = re.compile(
    r'\s*{(?:\s*"id"\s*:\s*"[^"]*"\s*,)?\s*"custom_id"\s*:\s*"(?:[^"\\]|\\.)*"\s*,\s*"(?:result|response)"'
)
_FAILED = 500


class Results:
    def __init__(self) -> None:
        self._replies: dict[str, tuple[int, bytes]] = {}

    def load(self, name: str) -> Iterator[ReadProblem]:
        number = 0
        try:
            with (gzip.open if name.endswith(".gz") else open)(name, "rt", encoding="utf-8-sig") as file:
                for number, text in enumerate(file, 1):
                    if not text.isspace() and (cause := self._add(text)):
                        yield ReadProblem(number, cause)
        except (OSError, EOFError, zlib.error, UnicodeDecodeError):
            yield ReadProblem(number + 1, "the file is damaged, or is not UTF-8 text")

    def _add(self, text: str) -> str | None:
        try:
            line = json.loads(text)
            custom_id, answer = line["custom_id"], line.get("result") or line.get("response") or {}
            body: Any = answer.get("message") or answer.get("body")
            status = int(answer.get("status_code", 200)) if body else _FAILED
            if custom_id in self._replies:
                return "an earlier result has the same custom_id. Give one batch at a time"
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return "this is not a batch's result"
        self._replies[custom_id] = status, json.dumps(body).encode() if body else b""
        return None

    def join(self, exchange: Exchange) -> None:
        if exchange.batch_id in self._replies:
            exchange.status, exchange.response = self._replies[exchange.batch_id]
