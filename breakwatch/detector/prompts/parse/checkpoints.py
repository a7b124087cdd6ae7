"""Remembers how recent requests began, so that of the next in each conversation only the tail is parsed.

A checkpoint lies at the start of one of a request's last messages. A body that has the same bytes up to there has the
same messages up to there, since JSON is read from left to right. One hashing pass shows that, so no body is kept.
"""

from collections import deque
from typing import NamedTuple

from xxhash import xxh3_128

from breakwatch.detector.prompts.blocks import Series
from breakwatch.providers.wire import Slice

_LEFT_OPEN = 5  # messages after a checkpoint. Markers move on, so the next request may spell the last few otherwise
_MIN_SKIPPED = 4  # messages, for a checkpoint to pay
_MAX_CHECKPOINTS = 400
_MAX_ITEMS = 100_000
_SIGN_BYTES = 96


class Checkpoint(NamedTuple):
    offset: int
    sign: bytes  # the bytes just before the offset, by which a candidate is picked without hashing
    start: int  # of the first message
    digest: bytes  # of the body up to the offset
    dialect: str
    skipped: Series  # the messages before it
    next_key: bytes  # of the bytes of the message that starts at it


class Resumed(NamedTuple):
    checkpoint: Checkpoint
    hasher: xxh3_128  # it has taken in the body up to the checkpoint

    def shortened(self, body: bytes) -> bytes:
        """The same request without the messages that are skipped."""
        return body[: self.checkpoint.start] + body[self.checkpoint.offset :]


class Checkpoints:
    def __init__(self) -> None:
        self._recent: deque[Checkpoint] = deque()
        self._items = 0
        self._listed: tuple[str, list[Slice], Series] = "", [], Series()

    def take_listed(self, dialect: str, messages: list[Slice]) -> Series:
        """The messages to skip, for a transcript. It lists them, and an unchanged one is the same object."""
        listed_in, earlier, skipped = self._listed
        return skipped if (dialect, messages[: len(earlier)]) == (listed_in, earlier) else Series()

    def leave_listed(self, dialect: str, messages: list[Slice], whole: Series) -> None:
        count = max(0, len(messages) - _LEFT_OPEN)
        self._listed = dialect, messages[:count], whole.first(count)

    def take(self, body: bytes) -> Resumed | None:
        """A checkpoint is tried once: the request that tries it leaves a later one."""
        for index, each in enumerate(self._recent):
            if body.startswith(each.sign, each.offset - len(each.sign)):
                del self._recent[index]
                self._items -= len(each.skipped.items)
                hasher = xxh3_128(memoryview(body)[: each.offset])
                return Resumed(each, hasher) if hasher.digest() == each.digest else None
        return None

    def leave(
        self, body: bytes, dialect: str, whole: Series, slices: list[Slice], keys: list[bytes], resumed: Resumed | None
    ) -> None:
        """`slices` are the messages that were not skipped, and `keys` the hashes of their bytes."""
        passed = max(0, len(slices) - _LEFT_OPEN)
        count = len(whole.items) - len(slices) + passed
        if count < _MIN_SKIPPED:
            return
        first = resumed.checkpoint.offset if resumed else body.find(slices[0])
        if first < 0 or (offset := _offset_of(body, first, slices, passed)) is None:
            return
        hasher = resumed.hasher if resumed else xxh3_128(memoryview(body)[:first])
        hasher.update(memoryview(body)[first:offset])
        sign, start = body[max(0, offset - _SIGN_BYTES) : offset], resumed.checkpoint.start if resumed else first
        self._recent.append(Checkpoint(offset, sign, start, hasher.digest(), dialect, whole.first(count), keys[passed]))
        self._items += count
        while len(self._recent) > _MAX_CHECKPOINTS or self._items > _MAX_ITEMS:
            self._items -= len(self._recent.popleft().skipped.items)


def _offset_of(body: bytes, first: int, slices: list[Slice], index: int) -> int | None:
    """None unless the same bytes part each message from the next, as they do in what any serialiser writes."""
    if not index:
        return first
    first_end = first + len(slices[0])
    gap = body.find(bytes(memoryview(slices[1])[:1]), first_end) - first_end
    offset = first + sum(map(len, slices[:index])) + gap * index
    return offset if gap > 0 and body.startswith(slices[index], offset) else None
