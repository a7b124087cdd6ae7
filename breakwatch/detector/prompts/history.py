"""What the detector needs to be told about earlier turns. It only ever reads."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from breakwatch.detector.prompts.parse.turn import Turn

LOOKED_BACK = 8  # turns, to see how a provider has behaved


class Entry(NamedTuple):
    """A prefix in the provider's cache. Times are seconds since the epoch, or None for traffic that has no times."""

    tokens: int
    written: float | None  # when the request that wrote it started
    readable: float | None  # when its response began
    used: float | None
    lifetime: float

    def idle(self, now: float | None) -> float:
        return 0 if now is None or self.used is None else now - self.used

    def pending(self, now: float | None) -> bool:
        """Whether the request that writes it has yet to be answered."""
        return now is not None and self.readable is not None and now < self.readable

    def exists(self, now: float | None) -> bool:
        return now is None or self.written is None or self.written <= now


class History(Protocol):
    """It shows the turns that started before the one being judged, in whatever order they were stored."""

    def filed_under(self, keys: Sequence[int]) -> Mapping[int, int]:
        """The id of the newest turn under each of these keys."""

    def latest_under(self, key: int, count: int) -> Sequence[int]:
        """The newest first."""

    def filed_next_under(self, keys: Sequence[int]) -> Mapping[int, int]:
        """The one exception: the first turn that started later, under each key that has one."""

    def turn(self, turn_id: int) -> Turn | None:
        """None if it has been pruned."""

    def entries(self, keys: Sequence[int]) -> Mapping[int, Entry]:
        """What the provider's cache is thought to hold under each of these keys, which `Prompt.key` makes."""

    def dropped_between(self, start: float, end: float) -> bool:
        """Whether any request went unrecorded in that time."""


def ancestors(turn: Turn, history: History) -> Iterator[Turn]:
    """`turn`, its parent and so on, for a few turns."""
    each: Turn | None = turn
    for _ in range(LOOKED_BACK):
        if each is None:
            return
        yield each
        each = history.turn(each.parent) if each.parent else None
