"""Writes a batch of new turns to a store."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from breakwatch.detector import Judgement, Parsed
from breakwatch.storage import schema, totals
from breakwatch.storage.batch import Batch
from breakwatch.storage.columns import INSERT_FINDINGS, finding_rows, request_columns, verdict_columns
from breakwatch.storage.contents import ContentWriter
from breakwatch.storage.engines import Engine
from breakwatch.storage.history import StoredHistory
from breakwatch.storage.rows import Gap
from breakwatch.storage.statements import insert_into

_INSERT_TURNS = insert_into(schema.turns)
_turn = schema.turns.c


def _set_last_turn(engine: Engine) -> Any:
    return schema.state.update().values(last_turn=sa.bindparam("last", 0), latest_time=sa.bindparam("time", 0.0))


def _stored_fingerprints(engine: Engine) -> Any:
    return sa.select(_turn.fingerprint).where(engine.among(_turn.fingerprint))


class Writer:
    def __init__(self, history: StoredHistory) -> None:
        self._history, self._database = history, history.database
        self.contents = ContentWriter(history.database, history.contents)

    @property
    def bytes_written(self) -> int:
        return self.contents.bytes_written

    @contextmanager
    def transaction(self) -> Iterator[Batch]:
        """All that is written inside it is stored, or none. Gives an empty batch to judge into."""
        try:
            with self._database.transaction(write=True):
                state = self._history.refresh()
                self.contents.begin(state.sweeps)
                yield Batch(self._history, state)
        except BaseException:
            self.contents.forget()
            self._history.forget_turns()
            raise

    def already_stored(self, fingerprints: Sequence[int]) -> set[int]:
        keys = self._database.engine.keys(fingerprints)
        return {row[0] for row in self._database.rows(_stored_fingerprints, keys=keys)}

    def add(self, batch: Batch, now: float) -> None:
        batch.indexes.send(self._database)
        if not batch.turns:
            return
        database, judgements = self._database, [judgement for _, judgement, _ in batch.turns]
        rows = [self._new_row(*each, now) for each in batch.turns]
        self.contents.send()
        database.each(_INSERT_TURNS, rows)
        database.each(INSERT_FINDINGS, [row for judgement in judgements for row in finding_rows(judgement)])
        totals.add_range(database, rows[0]["id"], rows[-1]["id"])
        database.rows(_set_last_turn, last=rows[-1]["id"], time=batch.latest_time)
        for judgement in judgements:
            turn, parent = judgement.turn, judgement.parent and judgement.parent.turn
            # A parent is seldom needed again, and it would crowd out other conversations.
            self._history.remember(turn, instead_of=parent if parent and parent.thread == turn.thread else None)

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

    def add_gaps(self, gaps: Iterable[Gap]) -> None:
        table = schema.gaps
        for gap in gaps:
            insert = self._database.engine.insert(table).values(minute=int(gap.first_at // 60), **gap._asdict())
            merged = {
                "requests": table.c.requests + gap.requests,
                "first_at": sa.case((table.c.first_at > gap.first_at, gap.first_at), else_=table.c.first_at),
                "last_at": sa.case((table.c.last_at < gap.last_at, gap.last_at), else_=table.c.last_at),
            }
            upsert = insert.on_conflict_do_update(index_elements=table.primary_key, set_=merged)
            self._database.connection.execute(upsert)
