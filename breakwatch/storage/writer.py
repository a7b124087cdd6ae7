"""Writes judgements to a store: new turns a batch at a time, and a stored turn's new verdict."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import msgspec
import sqlalchemy as sa

from breakwatch.core.verdict import alarms, place_of
from breakwatch.detector import Judgement, Parsed, Turn
from breakwatch.providers import Role
from breakwatch.storage import format, indexes, schema, totals
from breakwatch.storage.batch import Batch
from breakwatch.storage.contents import ContentWriter, decode
from breakwatch.storage.engines import Engine
from breakwatch.storage.format import TurnRecord
from breakwatch.storage.history import StoredHistory
from breakwatch.storage.rows import Gap
from breakwatch.storage.statements import insert_into

_INSERT_TURNS, _INSERT_FINDINGS = insert_into(schema.turns), insert_into(schema.findings)
_turn = schema.turns.c


def _set_last_turn(engine: Engine) -> Any:
    return schema.state.update().values(last_turn=sa.bindparam("last", 0))


def _stored_fingerprints(engine: Engine) -> Any:
    return sa.select(_turn.fingerprint).where(engine.among(_turn.fingerprint))


class Writer:
    def __init__(self, history: StoredHistory) -> None:
        self._history, self._database = history, history.database
        self._contents = ContentWriter(history.database, history.contents)

    @property
    def bytes_written(self) -> int:
        return self._contents.bytes_written

    @contextmanager
    def transaction(self) -> Iterator[Batch]:
        """All that is written inside it is stored, or none. Gives an empty batch to judge into."""
        try:
            with self._database.transaction(write=True):
                state = self._history.refresh()
                self._contents.begin(state.sweeps)
                yield Batch(self._history, state.last_turn + 1)
        except BaseException:
            self._contents.forget()
            self._history.forget_turns()
            raise

    def already_stored(self, fingerprints: Sequence[int]) -> set[int]:
        keys = self._database.engine.keys(fingerprints)
        return {row[0] for row in self._database.rows(_stored_fingerprints, keys=keys)}

    def add(self, batch: Batch, now: float) -> list[int]:
        """Gives the stored turns that were waiting for one of these as their parent."""
        if not batch.turns:
            return []
        database, judgements = self._database, [judgement for _, judgement, _ in batch.turns]
        rows = [self._new_row(*each, now) for each in batch.turns]
        self._contents.send()
        database.each(_INSERT_TURNS, rows)
        database.each(_INSERT_FINDINGS, [row for judgement in judgements for row in _finding_rows(judgement)])
        batch.indexes.send(database)
        totals.add_range(database, rows[0]["id"], rows[-1]["id"])
        database.rows(_set_last_turn, last=rows[-1]["id"])
        for judgement in judgements:
            turn, parent = judgement.turn, judgement.parent and judgement.parent.turn
            # A parent is seldom needed again, and it would crowd out other conversations.
            self._history.remember(turn, instead_of=parent if parent and parent.thread == turn.thread else None)
        return indexes.take_waiting_for(database, list(batch.indexes.filed))

    def _new_row(self, parsed: Parsed, judgement: Judgement, fingerprint: int, now: float) -> dict[str, Any]:
        turn, exchange = judgement.turn, parsed.exchange
        at = now if turn.time is None else turn.time
        return {
            **self._content_columns(turn, parsed, self._contents.put_envelope(parsed), exchange.status, exchange.error),
            **_verdict_columns(judgement),
            "id": turn.id,
            "fingerprint": fingerprint,
            "at": at,
            "hour": int(at // 3600),
            "time": turn.time,
            "first_byte": turn.first_byte,
            "duration": exchange.duration,
            "label": turn.provenance.conversation,
            "run_id": turn.provenance.run_id,
            "traceparent": turn.provenance.traceparent,
            "has_text": parsed.keeps_text,
            "family": turn.family,
            "sub_agent": 1 if turn.context.agent else 0,
            "tools": turn.layout.roles.count(Role.TOOLS),
        }

    def _content_columns(
        self, turn: Turn, parsed: Parsed | None, envelope: bytes, status: int, error: str | None
    ) -> dict[str, bytes]:
        fields = [self._contents.put_field(field, parsed) for field in turn.fields]
        reply = format.reply_record(turn.reply)
        record = TurnRecord([field for _, field in fields], reply, turn.opening_replies, status, error)
        return {"refs": b"".join([envelope, *(root for root, _ in fields)]), "record": msgspec.msgpack.encode(record)}

    def replace(self, judgement: Judgement) -> None:
        """Replaces a stored verdict that had another parent, and takes the turn's descendants to its new thread."""
        turn, database, run = judgement.turn, self._database, self._database.connection.execute
        stored = run(sa.select(_turn.refs, _turn.record, _turn.thread, _turn.parent).where(_turn.id == turn.id)).one()
        if judgement.verdict.parent in (None, stored.parent):
            return
        record, envelope = decode(stored.record, TurnRecord), format.split(stored.refs)[0]
        self._contents.keep(envelope)
        content = self._content_columns(turn, None, envelope, record.status, record.error)
        moved = [turn.id] if turn.thread == stored.thread else self._with_descendants(turn.id, stored.thread)
        is_moved = _turn.id.in_(sa.bindparam("moved", moved, expanding=True, literal_execute=True))
        totals.subtract(database, is_moved)
        self._contents.send()
        run(schema.turns.update().where(is_moved).values(thread=turn.thread))
        run(schema.turns.update().where(_turn.id == turn.id).values({**content, **_verdict_columns(judgement)}))
        run(schema.findings.delete().where(schema.findings.c.turn == turn.id))
        database.each(_INSERT_FINDINGS, _finding_rows(judgement))
        (changes := indexes.IndexChanges()).add(judgement, is_new=False)
        changes.send(database)
        totals.add(database, is_moved)
        run(schema.state.update().values(corrections=schema.state.c.corrections + 1))
        self._history.forget_turns()

    def _with_descendants(self, turn_id: int, thread: int) -> list[int]:
        in_thread = sa.select(_turn.id, _turn.parent).where(_turn.thread == thread).order_by(_turn.at, _turn.id)
        found = {turn_id}
        for child, parent in self._database.connection.execute(in_thread):
            if parent in found or thread == turn_id:
                found.add(child)
        return sorted(found)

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


def _finding_rows(judgement: Judgement) -> list[dict[str, Any]]:
    return [
        {**asdict(finding), "turn": judgement.turn.id, "rank": rank, "place": place_of(finding)}
        for rank, finding in enumerate(judgement.verdict.findings)
    ]


def _verdict_columns(judgement: Judgement) -> dict[str, Any]:
    verdict = judgement.verdict
    copied = "parent provider model response_id service release static_hash status evidence lost_usd"
    return {
        **{name: getattr(verdict, name) for name in (*copied.split(), "provider_reason", "provider_agrees")},
        **{name: getattr(verdict.tokens, name) for name in ("input", "read", "write", "reusable", "lost")},
        "thread": judgement.turn.thread,
        "sibling": judgement.sibling and judgement.sibling.id,
        "horizon": judgement.parent and judgement.parent.end,
        "input_usd": judgement.input_usd,
        "alarm": bool(alarms(verdict)),
    }
