"""Writes a batch of new turns to a store."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from breakwatch.core.exchange import ContentMode
from breakwatch.detector import Judgement, Parsed, Steady, Turn
from breakwatch.storage.engines.channel import Lock
from breakwatch.storage.engines.choice import Engine
from breakwatch.storage.engines.statements import Question, Statement, parameters
from breakwatch.storage.format import schema
from breakwatch.storage.reading.history import StoredHistory
from breakwatch.storage.tables import state, totals
from breakwatch.storage.tables.contents import ContentWriter
from breakwatch.storage.writing.batch import Batch, first_questions
from breakwatch.storage.writing.columns import (
    INSERT_FINDINGS,
    OWN_COLUMNS,
    finding_rows,
    request_columns,
    steady_rows,
    verdict_columns,
)

_turn = schema.turns.c
_NOT_IN_TRANSCRIPTS = "first_byte duration run_id traceparent origin span tags library_frame".split()

# By fingerprint, each turn's id if a whole record may replace it: `scan` skimmed it, in the same content mode.
Stored = dict[int, int | None]


@cache
def _insert_turns(columns: tuple[str, ...]) -> Statement:
    return lambda engine: schema.turns.insert().values({**parameters(columns), "slot": engine.own_slot}).inline()


def _other_columns_in_use(rows: list[dict[str, Any]]) -> list[str]:
    """SQLite's driver is slow to bind a null, and a transcript's turns have many."""
    has_any = any(row[name] is not None for row in rows for name in _NOT_IN_TRANSCRIPTS)
    return [name for name in rows[0] if name not in OWN_COLUMNS and (has_any or name not in _NOT_IN_TRANSCRIPTS)]


def _with_fingerprints(engine: Engine) -> Any:
    skimmed = sa.case((_turn.is_skimmed & schema.HAS_CONTENT, _turn.id))
    return sa.select(_turn.fingerprint, skimmed, _turn.has_text, _turn.is_opaque).where(engine.among(_turn.fingerprint))


def _none_with_fingerprints(engine: Engine) -> Any:
    return sa.select(~_with_fingerprints(engine).exists())


def _stored_of(fingerprints: Sequence[int], mode: ContentMode) -> Question[Stored]:
    def answer(rows: Iterable[Sequence[Any]]) -> Stored:
        flags = [mode == "text", mode == "opaque"]
        return {fingerprint: skimmed if kept == flags else None for fingerprint, skimmed, *kept in rows}

    return Question(_with_fingerprints, {"keys": fingerprints}, answer)


class Writer:
    def __init__(self, history: StoredHistory, mode: ContentMode) -> None:
        self.history, self._database, self._mode = history, history.database, mode
        self.contents = ContentWriter(history.database, history.contents)

    @property
    def bytes_written(self) -> int:
        return self.contents.bytes_written

    @contextmanager
    def transaction(self, turns: Sequence[Turn | Steady], fingerprints: Sequence[int] | None) -> Iterator[Batch]:
        """Gives an empty batch to judge `turns` into. `fingerprints` are those that `already_stored` will be given."""
        database, ids = self._database, state.new_ids(len(turns), fingerprints or ())

        def expected() -> Iterator[Question[Any]]:
            yield state.STATE
            yield ids
            yield from first_questions(turns)
            yield from [_stored_of(fingerprints, self._mode)] if fingerprints else []

        with self.forgetting_on_failure(), database.change(expected()):
            batch = self.empty_batch(database.answer(ids) if database.engine.has_parallel_writers else None)
            batch.look_for_other_records(turns)
            yield batch
        batch.turns.clear()  # their histories refer back to it, so the bodies would wait for the garbage collector

    @contextmanager
    def forgetting_on_failure(self) -> Iterator[None]:
        """What was remembered as stored may not be."""
        try:
            yield
        except BaseException:
            self.contents.forget()
            self.history.forget_turns()
            raise

    def empty_batch(self, ids: Iterable[int] | None = ()) -> Batch:
        """On the store as it is now."""
        now = self.history.refresh()
        self.contents.begin(now.sweeps)
        return Batch(self.history, now, ids)

    def already_stored(self, fingerprints: Sequence[int]) -> Stored:
        return self._database.answer(_stored_of(fingerprints, self._mode))

    def add(self, batch: Batch, now: float, *, unless_stored: bool) -> None:
        """With `unless_stored`, it is a conflict if another writer has stored one of them meanwhile."""
        database = self._database
        batch.end_streak()
        if not batch.turns:
            batch.indexes.send(database)
            return
        judgements = [judged.judgement for _, judged, _ in batch.turns.values()]
        named = {
            turn_id: self._new_row(parsed, judged.judgement, fingerprint, now)
            for turn_id, (parsed, judged, fingerprint) in batch.turns.items()
        }
        columns = *OWN_COLUMNS, *(shared := _other_columns_in_use(list(named.values())))
        rows = list(map(itemgetter(*columns), named.values()))
        for streak in batch.streaks:
            rows += steady_rows(named[streak.first.turn.id], shared, streak, batch.steady)
        rows.sort()  # by id
        findings = [row for judgement in judgements for row in finding_rows(judgement)]
        database.channel.claim_slot()
        if unless_stored:
            fingerprints = [*(row["fingerprint"] for row in named.values()), *batch.steady.values()]
            database.lock(Lock.FINGERPRINT, fingerprints)
            database.require(_none_with_fingerprints, keys=fingerprints)
        database.lock(Lock.THREAD, [row["thread"] for row in named.values()])
        self.contents.send()
        batch.indexes.send(database)
        database.insert_values(_insert_turns(columns), columns, rows)
        database.insert(INSERT_FINDINGS, findings)
        totals.add(database, [*batch.turns, *batch.steady], have_findings=bool(findings))
        state.count_commit(database, rows[-1][0], batch.latest_time)
        for judgement in judgements:
            turn, parent = judgement.turn, judgement.parent and judgement.parent.turn
            # A parent is seldom needed again, and it would crowd out other conversations.
            self.history.remember(turn, instead_of=parent if parent and parent.thread == turn.thread else None)

    def _new_row(self, parsed: Parsed, judgement: Judgement, fingerprint: int, now: float) -> dict[str, Any]:
        turn = judgement.turn
        at = now if turn.time is None else turn.time
        return {
            **request_columns(self.contents, judgement, parsed),
            **verdict_columns(judgement),
            "id": turn.id,
            "fingerprint": fingerprint,
            "at": at,
            "hour": int(at // 3600),
            "time": turn.time,
            "filed_at": turn.filed_at,
        }
