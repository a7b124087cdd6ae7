"""What the detector needs to be told about earlier turns. It only ever reads."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from breakwatch.detector.cache import Entry
from breakwatch.detector.prompts.parse.turn import Turn

LOOKED_BACK = 8  # turns, to see how a provider has behaved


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
        """What the provider's cache is thought to hold under each of these keys of `cache.Prefix`."""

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
