"""Records the requests that have no turn, or whose turn has only their usage."""

from collections.abc import Iterable

import sqlalchemy as sa

from breakwatch.storage.engines.database import Database
from breakwatch.storage.format import schema
from breakwatch.storage.rows import Gap

_gap, _writer = schema.gaps.c, schema.writers.c


def add_gaps(database: Database, gaps: Iterable[Gap]) -> None:
    # All writers lock the rows in one order, so that they cannot deadlock.
    for gap in sorted(gaps, key=lambda gap: (gap.first_at // 60, gap.kind, gap.reason, gap.folder)):
        _add(database, gap, minute=int(gap.first_at // 60))


def note_pruned(database: Database, turns: sa.ColumnElement[bool]) -> None:
    """Call before the turns go. One row for each project counts all that was ever pruned, and replaces the other gaps
    of that time."""
    turn = schema.turns.c
    query = sa.select(sa.func.count(), sa.func.min(turn.at), sa.func.max(turn.at), turn.folder).where(turns)
    for count, first_at, last_at, folder in database.connection.execute(query.group_by(turn.folder)).all():
        is_replaced = _gap.kind != "pruned", _gap.folder == (folder or ""), _gap.last_at <= last_at
        database.execute(schema.gaps.delete().where(*is_replaced))
        database.execute(schema.writers.delete().where(_writer.since <= last_at, _writer.expires < last_at))
        _add(database, Gap("pruned", "", count, first_at, last_at, folder or ""), minute=0)


def _add(database: Database, gap: Gap, minute: int) -> None:
    insert = database.engine.insert(schema.gaps).values(minute=minute, **gap._asdict())
    merged = {
        "requests": _gap.requests + gap.requests,
        "first_at": sa.case((_gap.first_at > gap.first_at, gap.first_at), else_=_gap.first_at),
        "last_at": sa.case((_gap.last_at < gap.last_at, gap.last_at), else_=_gap.last_at),
    }
    database.execute(insert.on_conflict_do_update(index_elements=schema.gaps.primary_key, set_=merged))
