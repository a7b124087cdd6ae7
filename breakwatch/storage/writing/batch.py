"""Turns that have been judged and not yet written, and the history that each turn is judged against."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from breakwatch.core.verdict import Verdict
from breakwatch.detector import (
    SAME_CALL_SECONDS,
    Content,
    Entry,
    Item,
    Judgement,
    Parsed,
    Pieces,
    Steady,
    Streak,
    Turn,
    first_lookups,
    is_same_call,
    members_key,
    same_call_keys,
    session_key,
)
from breakwatch.storage.engines.statements import Question
from breakwatch.storage.reading.history import StoredHistory, changed_since
from breakwatch.storage.rows import State
from breakwatch.storage.tables import indexes
from breakwatch.storage.tables.indexes import IndexChanges, Moment

_MAX_ALIKE = 8  # calls with the same figures at about the same time
_ABOVE_EVERY_ID = 2**63 - 1


class Judged(NamedTuple):
    judgement: Judgement
    history: "HistoryBefore"  # it knows what the judgement rests on


class Batch:
    """Later turns of a batch see the earlier ones through it. It only reads the store."""

    def __init__(self, stored: StoredHistory, state: State, ids: Iterable[int] | None = None) -> None:
        self.stored = stored
        self.turns: dict[int, tuple[Parsed, Judged, int]] = {}  # each with its fingerprint
        self.streaks: list[Streak] = []
        self.steady: dict[int, int] = {}  # the fingerprint of each turn that shares the judgement of its streak
        self._open_streak: Streak | None = None
        self.indexes = IndexChanges()
        self.latest_time = state.latest_time
        self.late: set[int] = set()  # those that started before a turn that was stored or judged earlier
        self.adopted: dict[int, str | None] = {}  # their new workloads, which are stored once they are judged again
        self._ids = count(state.last_turn + 1) if ids is None else iter(ids)
        self.next_id = next(self._ids, 0)
        self._keys_of_other_records: set[int] = set()

    def next_in_line(self, turn: Turn) -> Turn:
        """With the id and the place that it gets if it is added next."""
        self.end_streak()
        return turn.but(id=self.next_id, filed_at=self.latest_time if turn.time is None else turn.time)

    def add(self, parsed: Parsed, judged: Judged, fingerprint: int) -> None:
        turn = judged.judgement.turn
        self.turns[turn.id], self.next_id = (parsed, judged, fingerprint), next(self._ids, 0)
        self.indexes.add(judged.judgement)
        for each in judged.judgement.adopted:
            self.adopted[each.id] = turn.workload
            self.indexes.filed[members_key(turn.workload or "")].append(Moment.of(each))
        if turn.filed_at < self.latest_time:
            self.late.add(turn.id)
        self.latest_time = max(self.latest_time, turn.filed_at)

    def start_streak(self, streak: Streak) -> None:
        """With the turn that was added last."""
        self._open_streak = streak

    def add_steady(self, call: Steady, fingerprint: int) -> bool:
        """False if it must be judged: its parent is not the turn added last, or another source may have recorded it."""
        streak, filed = self._open_streak, self.indexes.filed
        if not (streak and streak.is_continued_by(call)):
            return False
        if not (self._keys_of_other_records.isdisjoint(call.keys) and filed.keys().isdisjoint(call.keys)):
            return False
        streak.add(call, self.next_id)
        self.steady[self.next_id], self.next_id = fingerprint, next(self._ids, 0)
        return True

    def end_streak(self) -> None:
        """Adds its turns to the indexes."""
        streak, self._open_streak = self._open_streak, None
        if streak and streak.turns:
            self.streaks.append(streak)
            self.indexes.add_streak(streak)
            self.latest_time = max(self.latest_time, next(reversed(streak.turns.values())).call.time)

    def look_for_other_records(self, turns: Sequence[Turn | Steady]) -> None:
        """Once for all the turns that will be given to `other_record_of`, since most have none."""
        self._keys_of_other_records = set().union(*map(self.stored.database.answer, _other_records(turns)))

    def other_record_of(self, turn: Turn) -> Turn | None:
        """The same call, as another source recorded it."""
        keys = [key for key in same_call_keys(turn) if key in self._keys_of_other_records or key in self.indexes.filed]
        for key in keys:
            nearby = HistoryBefore(self, turn.but(filed_at=turn.filed_at + SAME_CALL_SECONDS))
            for other in map(nearby.turn, nearby.latest_under(key, _MAX_ALIKE)):
                if other and is_same_call(other, turn):
                    return other
        return None

    def file_in_session(self, stored: Turn, like: Turn) -> None:
        """So that the next call from the source of `like` finds it."""
        if key := session_key(like):
            self.indexes.filed[key].append(Moment.of(stored))

    def content(self, item: Item) -> Content | None:
        requests = (parsed for parsed, _, _ in reversed(self.turns.values()))
        sent = (content for parsed in requests if (content := parsed.content(item)) is not None)
        return next(sent, None) or self.stored.content(item)

    def pieces(self, items: Sequence[Item]) -> Mapping[bytes, list[Pieces]]:
        unsent = {key: pieces for _, each, _ in self.turns.values() for key, pieces in each.judgement.pieces.items()}
        return {**self.stored.pieces([item for item in items if item.key not in unsent]), **unsent}


def _other_records(turns: Sequence[Turn | Steady]) -> Iterator[Question[set[int]]]:
    steady = [call for call in turns if isinstance(call, Steady)]
    keys = [key for turn in turns if isinstance(turn, Turn) for key in same_call_keys(turn)]
    yield indexes.in_use(keys + [call.keys.response for call in steady if call.keys.response])
    if times := [call.time for call in steady]:  # in a large store, many calls have the same figures by chance
        keys = [key for call in steady for key in (call.keys.figures, call.keys.figures_on_wire)]
        yield indexes.in_use(keys, min(times) - SAME_CALL_SECONDS, max(times) + SAME_CALL_SECONDS)


def first_questions(turns: Sequence[Turn | Steady]) -> Iterator[Question[Any]]:
    """What a batch asks about these new turns, if each continues a conversation and loses nothing."""
    yield from _other_records(turns)
    for turn in turns:
        if isinstance(turn, Turn) and turn.time is not None:
            yield from questions_about(turn, Moment(turn.time, _ABOVE_EVERY_ID))


def questions_about(turn: Turn, moment: Moment) -> Iterator[Question[Any]]:
    leads, *probes = first_lookups(turn)
    yield indexes.filed_under(leads, moment)
    yield from (indexes.entries(keys, moment) for keys in probes if keys)


class HistoryBefore:
    """The detector's `History` for one turn: the store's and the batch's turns that started before it.

    It keeps what it has answered, so that `doubts` can ask again once the turn is stored.
    """

    def __init__(self, batch: Batch, turn: Turn) -> None:
        self._batch, self._answer, self._moment = batch, batch.stored.database.answer, Moment.of(turn)
        # A new turn's id is above all that are stored, so its questions can be sent before it has one.
        self._in_store = Moment(turn.filed_at, _ABOVE_EVERY_ID) if turn.id == batch.next_id else self._moment
        self.dropped_between = batch.stored.dropped_between
        self._filed: dict[int, Moment | None] = {}
        self._latest: dict[tuple[int, int], list[Moment]] = {}
        self._entries: dict[int, Entry | None] = {}
        self._revisions: dict[int, int] = {}

    def turn(self, turn_id: int) -> Turn | None:
        turn, adopted = self._turn_as_judged(turn_id), self._batch.adopted
        return turn.but(workload=adopted[turn_id]) if turn and turn_id in adopted else turn

    def _turn_as_judged(self, turn_id: int) -> Turn | None:
        if turn_id in self._batch.turns:
            return self._batch.turns[turn_id][1].judgement.turn
        if turn_id in self._batch.steady:
            return next(streak for streak in reversed(self._batch.streaks) if turn_id in streak.turns).turn(turn_id)
        if (found := self._batch.stored.turn_and_revision(turn_id)) is None:
            return None
        turn, self._revisions[turn_id] = found
        return turn

    def _unsent_before(self, key: int) -> list[Moment]:
        return [moment for moment in self._batch.indexes.filed.get(key, ()) if moment < self._moment]

    def filed_under(self, keys: Sequence[int]) -> Mapping[int, int]:
        if new := [key for key in keys if key not in self._filed]:
            found = self._answer(indexes.filed_under(new, self._in_store))
            for key in self._batch.indexes.filed.keys() & new:
                if unsent := self._unsent_before(key):
                    found[key] = max(*unsent, found.get(key, unsent[0]))
            self._filed |= dict.fromkeys(new) | found
        return {key: moment.turn for key in keys if (moment := self._filed[key])}

    def latest_under(self, key: int, count: int) -> Sequence[int]:
        if (key, count) not in self._latest:
            moments = {*self._answer(indexes.latest_under(key, count, self._in_store)), *self._unsent_before(key)}
            self._latest[key, count] = sorted(moments, reverse=True)[:count]
        return [moment.turn for moment in self._latest[key, count]]

    def filed_next_under(self, keys: Sequence[int]) -> Mapping[int, int]:
        if self._moment.at >= self._batch.latest_time:
            return {}
        found = self._answer(indexes.filed_under(keys, self._in_store, later=True))
        for key in self._batch.indexes.filed.keys() & keys:
            if unsent := [moment for moment in self._batch.indexes.filed[key] if moment > self._moment]:
                found[key] = min(*unsent, found.get(key, Moment(math.inf, 0)))
        return {key: found[key].turn for key in keys if key in found}

    def entries(self, keys: Sequence[int]) -> Mapping[int, Entry]:
        if new := [key for key in keys if key not in self._entries]:
            found = self._answer(indexes.entries(new, self._in_store))
            for key in self._batch.indexes.entries.keys() & new:
                versions = [each for each in self._batch.indexes.entries[key] if each[0] < self._moment]
                if versions := [*versions, *([found[key]] if key in found else [])]:
                    found[key] = max(versions, key=lambda version: version[0])
            self._entries |= dict.fromkeys(new) | {key: entry for key, (_, entry) in found.items()}
        return {key: entry for key in keys if (entry := self._entries[key])}

    def doubt_about(self, keys: Sequence[int]) -> Question[bool]:
        """Whether other turns are now filed under these keys."""
        filed = {key: moment for key in keys if (moment := self._filed.get(key))}
        return indexes.filed_under(keys, self._moment).then(filed.__ne__)

    def doubts(self, verdict: Verdict) -> Iterator[Question[bool]]:
        """Each asks whether an answer has changed in a way that could change the verdict."""
        moment = self._moment
        yield self.doubt_about(list(self._filed))
        for (key, count_asked), latest in self._latest.items():
            yield indexes.latest_under(key, count_asked, moment).then(latest.__ne__)

        def telling(entry: Entry) -> object:
            if verdict.evidence == "reported" and not verdict.tokens.lost:  # only what it passes on to later turns
                return entry.pending(moment.at), entry.idle(moment.at) <= entry.lifetime, entry.lifetime
            # Every turn renews a shared entry, and that seldom matters.
            return entry if any(each.cause == "expired" for each in verdict.findings) else entry._replace(used=None)

        entries = {key: telling(entry) for key, entry in self._entries.items() if entry}
        asked = indexes.entries(list(self._entries), moment)
        yield asked.then(lambda now: entries != {key: telling(entry) for key, (_, entry) in now.items()})
        if revisions := {key: each for key, each in self._revisions.items() if key != moment.turn}:
            yield changed_since(revisions).then(bool)
