"""Turns that have been judged and not yet written, and the history that each turn is judged against."""

import math
from collections.abc import Mapping, Sequence

from breakwatch.detector import (
    SAME_CALL_SECONDS,
    Content,
    Entry,
    Item,
    Judgement,
    Parsed,
    Pieces,
    Turn,
    is_same_call,
    same_call_keys,
    session_key,
)
from breakwatch.storage import indexes
from breakwatch.storage.history import StoredHistory
from breakwatch.storage.indexes import IndexChanges, Moment
from breakwatch.storage.rows import State

_MAX_ALIKE = 8  # calls with the same figures at about the same time


class Batch:
    """Later turns of a batch see the earlier ones through it. It only reads the store."""

    def __init__(self, stored: StoredHistory, state: State) -> None:
        self.stored = stored
        self.turns: list[tuple[Parsed, Judgement, int]] = []  # each with its fingerprint
        self.indexes = IndexChanges()
        self.latest_time = state.latest_time
        self.late: list[Judgement] = []  # those that started before a turn that was stored or judged earlier
        self._state, self._first_id = state, state.last_turn + 1

    def next_in_line(self, turn: Turn) -> Turn:
        """With the id and the place that it gets if it is added next."""
        filed_at = self.latest_time if turn.time is None else turn.time
        return turn.but(id=self._first_id + len(self.turns), filed_at=filed_at)

    def add(self, parsed: Parsed, judgement: Judgement, fingerprint: int) -> None:
        self.turns.append((parsed, judgement, fingerprint))
        self.indexes.add(judgement)
        if judgement.turn.filed_at < self.latest_time:
            self.late.append(judgement)
        self.latest_time = max(self.latest_time, judgement.turn.filed_at)

    def emptied(self) -> "Batch":
        """What follows this batch once it has been written."""
        return Batch(
            self.stored,
            self._state._replace(last_turn=self._first_id + len(self.turns) - 1, latest_time=self.latest_time),
        )

    def turn(self, turn_id: int) -> Turn | None:
        if 0 <= (index := turn_id - self._first_id) < len(self.turns):
            return self.turns[index][1].turn
        return self.stored.turn(turn_id)

    def other_record_of(self, turn: Turn) -> Turn | None:
        """The same call, as another source recorded it."""
        if not (keys := same_call_keys(turn)):
            return None
        nearby = HistoryBefore(self, turn.but(filed_at=turn.filed_at + SAME_CALL_SECONDS))
        for key in nearby.filed_under(keys):
            for other in map(self.turn, nearby.latest_under(key, _MAX_ALIKE)):
                if other and is_same_call(other, turn):
                    return other
        return None

    def file_in_session(self, stored: Turn, like: Turn) -> None:
        """So that the next call from the source of `like` finds it."""
        if key := session_key(like):
            self.indexes.filed[key].append(Moment.of(stored))

    def content(self, item: Item) -> Content | None:
        sent = (content for parsed, _, _ in reversed(self.turns) if (content := parsed.content(item)) is not None)
        return next(sent, None) or self.stored.content(item)

    def pieces(self, items: Sequence[Item]) -> Mapping[bytes, list[Pieces]]:
        unsent = {key: pieces for _, judgement, _ in self.turns for key, pieces in judgement.pieces.items()}
        return {**self.stored.pieces([item for item in items if item.key not in unsent]), **unsent}


class HistoryBefore:
    """The detector's `History` for one turn: the store's and the batch's turns that started before it."""

    def __init__(self, batch: Batch, turn: Turn) -> None:
        self._batch, self._database, self._moment = batch, batch.stored.database, Moment.of(turn)
        self.turn, self.dropped_between = batch.turn, batch.stored.dropped_between

    def _unsent_before(self, key: int) -> list[Moment]:
        return [moment for moment in self._batch.indexes.filed.get(key, ()) if moment < self._moment]

    def filed_under(self, keys: Sequence[int]) -> Mapping[int, int]:
        found = indexes.filed_under(self._database, keys, self._moment)
        for key in self._batch.indexes.filed.keys() & keys:
            if unsent := self._unsent_before(key):
                found[key] = max(*unsent, found.get(key, unsent[0]))
        return {key: found[key].turn for key in keys if key in found}

    def latest_under(self, key: int, count: int) -> Sequence[int]:
        moments = [*indexes.latest_under(self._database, key, count, self._moment), *self._unsent_before(key)]
        return [moment.turn for moment in sorted(moments, reverse=True)[:count]]

    def filed_next_under(self, keys: Sequence[int]) -> Mapping[int, int]:
        if self._moment.at >= self._batch.latest_time:
            return {}
        found = indexes.filed_under(self._database, keys, self._moment, later=True)
        for key in self._batch.indexes.filed.keys() & keys:
            if unsent := [moment for moment in self._batch.indexes.filed[key] if moment > self._moment]:
                found[key] = min(*unsent, found.get(key, Moment(math.inf, 0)))
        return {key: found[key].turn for key in keys if key in found}

    def entries(self, keys: Sequence[int]) -> Mapping[int, Entry]:
        found = indexes.entries(self._database, keys, self._moment)
        for key in self._batch.indexes.entries.keys() & keys:
            versions = [each for each in self._batch.indexes.entries[key] if each[0] < self._moment]
            if versions := [*versions, *([found[key]] if key in found else [])]:
                found[key] = max(versions, key=lambda version: version[0])
        return {key: entry for key, (_, entry) in found.items()}
