"""Puts a new judgement of a stored turn in place of the old one, and keeps the running totals true."""

from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from breakwatch.detector import Judgement, Parsed, members_key
from breakwatch.storage.engines.channel import Lock
from breakwatch.storage.engines.choice import Engine
from breakwatch.storage.engines.statements import Question, Statement, number, parameters
from breakwatch.storage.format import encodings, schema
from breakwatch.storage.format.encodings import TurnRecord
from breakwatch.storage.tables import indexes, totals
from breakwatch.storage.tables.contents import decode
from breakwatch.storage.tables.indexes import IndexChanges, Moment
from breakwatch.storage.writing.columns import (
    INSERT_FINDINGS,
    content_columns,
    finding_rows,
    request_columns,
    verdict_columns,
)
from breakwatch.storage.writing.writer import Writer

_turn, _finding = schema.turns.c, schema.findings.c

Row = dict[str, Any]


class Replacement(NamedTuple):
    is_written: bool = False  # if only to the indexes
    affects_others: bool = False
    left_behind: Question[list[Moment]] | None = None  # children that others gave it while it moved to another thread
    left_workload: str | None = None  # of which it was an opening


class _Member(NamedTuple):
    id: int
    parent: int | None
    slot: int
    revision: int


def _row(engine: Engine) -> Any:
    return sa.select(schema.turns).where(_turn.id == number("id"))


def _findings(engine: Engine) -> Any:
    return sa.select(schema.findings).where(_finding.turn == number("id")).order_by(_finding.rank)


def _own_entries(engine: Engine) -> Any:
    entry = schema.entries.c
    at = sa.cast(sa.bindparam("at", 0.0), sa.Double)
    return sa.select(schema.entries).where(engine.among(entry.key), entry.at == at, entry.turn == number("turn"))


def _members(engine: Engine) -> Any:
    query = sa.select(*(_turn[name] for name in _Member._fields)).where(_turn.thread == number("thread"))
    return query.order_by(_turn.at, _turn.id)


def _children(engine: Engine) -> Any:
    return sa.select(_turn.filed_at, _turn.id).where(_turn.thread == number("thread"), engine.among(_turn.parent))


def _are_unchanged(engine: Engine) -> Any:
    count, revisions = sa.func.count() == number("count"), sa.func.sum(_turn.revision) == number("revisions")
    return sa.select(count & revisions).where(engine.among(_turn.id))


def _move(engine: Engine) -> Any:
    update = schema.turns.update().where(engine.among(_turn.id))
    return update.values(**parameters(["thread", "workload"]), revision=_turn.revision + 1)


@cache
def _update(columns: tuple[str, ...]) -> Statement:
    return lambda engine: schema.turns.update().where(_turn.id == number("turn")).values(parameters(columns))


def _delete_findings(engine: Engine) -> Any:
    return schema.findings.delete().where(_finding.turn == number("id"))


def questions_about(turn_id: int) -> list[Question[list[Row]]]:
    """Its row, and its findings."""

    def rows_of(statement: Statement, table: sa.Table) -> Question[list[Row]]:
        names = table.c.keys()
        return Question(statement, {"id": turn_id}, lambda rows: [dict(zip(names, row, strict=True)) for row in rows])

    return [rows_of(_row, schema.turns), rows_of(_findings, schema.findings)]


def replace(writer: Writer, judgement: Judgement, parsed: Parsed | None, *, is_completed: bool) -> Replacement:
    turn, database = judgement.turn, writer.history.database
    [stored], old_findings = map(database.answer, questions_about(turn.id))
    has_new_parent = judgement.verdict.parent not in (None, stored["parent"])
    has_lost_its_parent = stored["parent"] is not None and judgement.verdict.parent is None  # to pruning
    if has_lost_its_parent and not is_completed:
        return Replacement()
    columns, findings = verdict_columns(judgement), finding_rows(judgement)
    if columns.items() <= stored.items() and findings == old_findings and not is_completed:
        own = {"keys": list(judgement.entries), **Moment.of(turn)._asdict()}
        old_entries = database.answer(Question(_own_entries, own, lambda rows: {row[0]: row[3:] for row in rows}))
        database.lock(Lock.THREAD, [turn.thread])
        database.require(_are_unchanged, keys=[turn.id], count=1, revisions=stored["revision"])
        IndexChanges([judgement]).send(database)
        return Replacement(is_written=True, affects_others=old_entries != judgement.entries)

    record, envelope = decode(stored["record"], TurnRecord), encodings.split(stored["refs"])[0]
    if parsed:
        columns |= request_columns(writer.contents, judgement, parsed)
        columns["fingerprint"] = encodings.fingerprint_of(parsed.turn)
    elif has_new_parent or is_completed:  # with a new parent, the server may hold history for it
        writer.contents.keep(envelope)
        columns |= content_columns(writer.contents, judgement, None, envelope, record.status, record.error)
    has_moved = (turn.thread, turn.workload) != (stored["thread"], stored["workload"])
    moved = _with_descendants(writer, stored) if has_moved else [_Member(*(stored[name] for name in _Member._fields))]
    ids = [each.id for each in moved]

    database.lock(Lock.SLOT, [each.slot for each in moved])
    database.lock(Lock.THREAD, [stored["thread"], turn.thread])
    database.require(_are_unchanged, keys=ids, count=len(ids), revisions=sum(each.revision for each in moved))
    writer.contents.send()
    left_workload = stored["workload"] if has_moved and stored["thread"] == turn.id else None
    if left_workload:
        indexes.unfile(database, members_key(left_workload), Moment.of(turn))
    IndexChanges([judgement]).send(database)
    totals.subtract(database, ids)
    database.write(_move, keys=ids, thread=turn.thread, workload=turn.workload)
    database.write(_update(tuple(columns)), turn=turn.id, **columns)
    database.write(_delete_findings, id=turn.id)
    database.insert(INSERT_FINDINGS, findings)
    totals.add(database, ids)
    writer.history.note_correction(ids, stored["slot"])

    def unmoved(rows: Any) -> list[Moment]:
        return [Moment(*row) for row in rows if row[1] not in ids]

    left_behind = Question(_children, {"thread": stored["thread"], "keys": ids}, unmoved) if has_moved else None
    return Replacement(is_written=True, affects_others=True, left_behind=left_behind, left_workload=left_workload)


def _with_descendants(writer: Writer, stored: Row) -> list[_Member]:
    in_thread = Question(_members, {"thread": stored["thread"]}, lambda rows: list(map(_Member._make, rows)))
    found: dict[int | None, _Member] = {}
    for each in writer.history.database.answer(in_thread):
        if stored["id"] in (each.id, stored["thread"]) or each.parent in found:
            found[each.id] = each
    return list(found.values())
