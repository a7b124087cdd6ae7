"""What the detector needs to be told about earlier turns. It only ever reads."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from breakwatch.detector.blocks import Item
from breakwatch.detector.cache import Entry
from breakwatch.detector.parse.sections import Content
from breakwatch.detector.parse.turn import Turn


class History(Protocol):
    def filed_under(self, keys: Sequence[int]) -> Mapping[int, int]:
        """The id of the newest turn under each of these keys of `lineage.keys`."""

    def turn(self, turn_id: int) -> Turn | None:
        """None if it has been pruned."""

    def entries(self, keys: Sequence[int]) -> Mapping[int, Entry]:
        """What the provider's cache is thought to hold under each of these keys of `cache.Prefix`."""

    def content(self, item: Item) -> Content | None:
        """None if it cannot be read."""

    def dropped_between(self, start: float, end: float) -> bool:
        """Whether any request went unrecorded in that time."""
