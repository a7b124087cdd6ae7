"""Turns that have been judged and not yet written. Later turns of a batch see the earlier ones through it."""

from collections.abc import Mapping, Sequence

from breakwatch.detector import Content, Entry, Item, Judgement, Parsed, Turn
from breakwatch.storage.history import StoredHistory
from breakwatch.storage.indexes import IndexChanges


class Batch:
    """The detector's `History`: the store's, with this batch on top. It only reads the store."""

    def __init__(self, stored: StoredHistory, first_id: int) -> None:
        self.turns: list[tuple[Parsed, Judgement, int]] = []  # each with its fingerprint
        self.indexes = IndexChanges()
        self._stored, self._first_id = stored, first_id

    @property
    def next_id(self) -> int:
        return self._first_id + len(self.turns)

    def add(self, parsed: Parsed, judgement: Judgement, fingerprint: int) -> None:
        self.turns.append((parsed, judgement, fingerprint))
        self.indexes.add(judgement, is_new=True)

    def filed_under(self, keys: Sequence[int]) -> Mapping[int, int]:
        own = self.indexes.filed
        return {**self._stored.filed_under(keys), **{key: own[key] for key in keys if key in own}}

    def entries(self, keys: Sequence[int]) -> Mapping[int, Entry]:
        own = self.indexes.entries
        return {**self._stored.entries(keys), **{key: own[key][1] for key in keys if key in own}}

    def turn(self, turn_id: int) -> Turn | None:
        if turn_id >= self._first_id:
            return self.turns[turn_id - self._first_id][1].turn
        return self._stored.turn(turn_id)

    def content(self, item: Item) -> Content | None:
        sent = (content for parsed, _, _ in reversed(self.turns) if (content := parsed.content(item)) is not None)
        return next(sent, None) or self._stored.content(item)

    def dropped_between(self, start: float, end: float) -> bool:
        return self._stored.dropped_between(start, end)


class HistoryBefore:
    """For judging a stored turn again: the history without the cache entries that it and its successors wrote."""

    def __init__(self, stored: StoredHistory, turn: Turn) -> None:
        self._stored, self._time = stored, turn.time
        self._own = {turn.layout.prefix.key(turn.layout.cached_end)} if turn.time is None else set()
        self.filed_under, self.turn, self.content = stored.filed_under, stored.turn, stored.content
        self.dropped_between = stored.dropped_between

    def entries(self, keys: Sequence[int]) -> Mapping[int, Entry]:
        return {
            key: entry
            for key, entry in self._stored.entries(keys).items()
            if key not in self._own and (self._time is None or entry.written is None or entry.written < self._time)
        }
