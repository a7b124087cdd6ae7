"""What the detector needs to be told about earlier turns. It only ever reads."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from breakwatch.detector.cache import Entry
from breakwatch.detector.parse.turn import Turn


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
