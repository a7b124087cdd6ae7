"""Finds each request's parent among the earlier ones of its transcript, as the judge would by their content."""

import math
from typing import Generic, TypeVar

from breakwatch.sources.files.calls import Sent
from breakwatch.sources.files.folding import Request

_Value = TypeVar("_Value")


class Recent(Generic[_Value]):
    """Keeps at least the last `size` values that were set, and at most twice as many.

    Every row of a transcript adds to it, and an LRU cache would cost more than the row.
    """

    def __init__(self, size: float = math.inf) -> None:
        self._size = size
        self._newer: dict[str, _Value] = {}
        self._older: dict[str, _Value] = {}

    def get(self, key: str) -> _Value | None:
        return self._newer[key] if key in self._newer else self._older.get(key)

    def pop(self, key: str) -> _Value | None:
        older = self._older.pop(key, None)
        return self._newer.pop(key, older)

    def __setitem__(self, key: str, value: _Value) -> None:
        if len(self._newer) >= self._size:
            self.age()
        self._newer[key] = value

    def age(self) -> None:
        """Forgets the values that have not been set since it was last called."""
        self._older, self._newer = self._newer, {}


class Lineage:
    def __init__(self) -> None:
        self._by_id = Recent[Sent]()
        self.latest: Sent | None = None

    def forget_old_calls(self) -> None:
        self._by_id.age()

    def add(self, sent: Sent, follows: str | None) -> Sent | None:
        """Gives its parent. `follows` is the response that the transcript puts before it."""
        assert sent.request
        parent = self._parent_of(sent.request, follows)
        parent = parent if parent and parent.agent == sent.agent and parent.id != sent.id else None
        sent.parent_id = parent.id if parent else None
        self.latest = self._by_id[sent.id or ""] = sent
        start, size = (parent.request.length, parent.usage.input) if parent and parent.request else (0, 0)
        if (growth := (sent.usage.input or 0) - (size or 0)) > 0:
            for message in (added := sent.request.messages(start)):
                message.tokens = growth // len(added)
        return parent

    def _parent_of(self, request: Request, follows: str | None) -> Sent | None:
        latest = self.latest
        if latest and latest.request and latest.request.length == request.length == _shared(latest.request, request):
            return latest  # a retry
        parent = self._by_id.get(follows or "")
        if not (parent and parent.request) or request.length > parent.request.length:
            return parent
        if _shared(parent.request, request) < max(2, request.length - 1):
            return parent
        # A rewind continues the request that its last reply answered. Ids may repeat, so the walk is bounded.
        for _ in range(parent.request.length):
            if parent and parent.request and parent.request.length >= request.length:
                parent = self._by_id.get(parent.parent_id or "")
        return parent


def _shared(one: Request, other: Request) -> int:
    """Counts the messages that both begin with."""
    pairs = enumerate(zip(one.messages(), other.messages(), strict=False))
    return next((at for at, (old, new) in pairs if old.key != new.key), min(one.length, other.length))
