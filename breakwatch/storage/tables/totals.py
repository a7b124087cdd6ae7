"""Running totals. Each is defined once, as a query over turns, which adds to it, takes from it and stands in for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from breakwatch.storage.engines.choice import Engine
from breakwatch.storage.engines.database import Database
from breakwatch.storage.format import schema

_turn, _finding = schema.turns.c, schema.findings.c
_SMALLEST = frozenset({"first_at"})
_LARGEST = frozenset("last_at last_turn label model service release static_hash family sub_agent tools".split())
_LACKS_DOLLARS = _turn.input_usd.is_(None) | (_turn.lost_usd.is_(None) & (_turn.lost > sa.literal_column("0")))
_SECOND = _turn.at - _turn.hour * 3600


def _count(condition: sa.ColumnElement[bool]) -> sa.ColumnElement[Any]:
    return sa.case((condition, sa.literal_column("1")), else_=sa.literal_column("0"))


def _number(column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    return sa.func.coalesce(column, sa.literal_column("0"))


def _text(column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    return sa.func.coalesce(column, sa.literal_column("''"))


def _dollars_for(tokens: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    """Their share of what the turn's lost tokens cost."""
    return _number(_turn.lost_usd * tokens / sa.func.nullif(_turn.lost, sa.literal_column("0"), type_=sa.Double))


# What one turn gives to each column. Unknown text is '', because it may be part of a primary key.
_OF_TURN: dict[str, sa.ColumnElement[Any]] = {
    **{name: _turn[name] for name in ("hour", "thread", "status", "family", "sub_agent", "tools", "slot")},
    **{name: _turn[name] for name in ("served", "fresh", "unknown", "output", "duplicate", "tags")},
    **{
        name: _text(_turn[name])
        for name in ("label", "model", "service", "release", "static_hash", "workload", "folder")
    },
    **{name: _number(_turn[name]) for name in ("input", "read", "reusable", "lost", "lost_usd", "input_usd")},
    **{name: _number(_turn[name]) for name in ("write", "read_usd", "fresh_usd", "unknown_usd", "output_usd")},
    "uncached_usd": _number(_turn.uncached_usd),
    "avoidable_usd": _dollars_for(_turn.avoidable),
    "turns": sa.literal_column("1"),
    "alarms": _count(_turn.alarm),
    "predicted": _count(_turn.evidence == sa.literal_column("'predicted'")),
    "unpriced": sa.case((_turn.lost_usd.is_(None), _number(_turn.lost)), else_=sa.literal_column("0")),
    "unpriced_turns": _count(_LACKS_DOLLARS & (_turn.status != sa.literal_column("'failed'"))),
    "unpriced_output": sa.case((_turn.output_usd.is_(None), _turn.output), else_=sa.literal_column("0")),
    "unlabelled_thread": sa.case((_turn.label.is_(None), _turn.thread)),
    # Its start. In every time zone, a day begins on a quarter of an hour.
    "quarter_hour": _turn.hour * 3600 + sa.case(*((start <= _SECOND, start) for start in (2700, 1800, 900)), else_=0),
    "first_at": _turn.at,
    "last_at": _turn.at,
    "last_turn": _turn.id,
}
_OF_FINDING: dict[str, sa.ColumnElement[Any]] = {
    **_OF_TURN,
    "lost": _finding.lost,
    "avoidable": _finding.lost * _count(_finding.avoidable),
    "lost_usd": _dollars_for(_finding.lost),
    "unpriced": _finding.lost * _count(_turn.lost_usd.is_(None)),
    "cause": _finding.cause,
    "pattern": _text(_finding.pattern),
    "place": _finding.place,
    "leading": _count(_finding.lost > sa.literal_column("0")),
}


def is_sum(name: str) -> bool:
    return name not in _SMALLEST and name not in _LARGEST


def combined(name: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    """The aggregate that makes one value of many for the column called `name`."""
    if not is_sum(name):
        return (sa.func.min if name in _SMALLEST else sa.func.max)(column)
    is_money = name.endswith("_usd")
    return sa.func.sum(column) if is_money else sa.cast(sa.func.sum(column), sa.BigInteger)


@dataclass(frozen=True, eq=False)
class Rollup:
    table: sa.Table
    source: sa.FromClause
    parts: dict[str, sa.ColumnElement[Any]]

    def query(self, *where: sa.ColumnElement[bool], sign: int = 1) -> sa.Select[Any]:
        """The table's rows as they would be if only these turns were stored."""
        columns = []
        for column in self.table.c:
            value = self.parts[column.name] if column.primary_key else combined(column.name, self.parts[column.name])
            is_negated = sign < 0 and not column.primary_key and is_sum(column.name)
            columns.append((-value if is_negated else value).label(column.name))
        keys = [self.parts[column.name] for column in self.table.primary_key]
        return sa.select(*columns).select_from(self.source).where(*where).group_by(*keys)

    def change(self, engine: Engine, where: sa.ColumnElement[bool], sign: int = 1) -> Any:
        insert = engine.insert(self.table).from_select(self.table.c.keys(), self.query(where, sign=sign))
        merged = {}
        for old in self.table.c:
            new = insert.excluded[old.name]
            if not is_sum(old.name):
                merged[old.name] = sa.case((new < old if old.name in _SMALLEST else new > old, new), else_=old)
            else:
                merged[old.name] = old + new
        keys = self.table.primary_key.columns.keys()
        return insert.on_conflict_do_update(
            index_elements=keys, set_={name: merged[name] for name in merged if name not in keys}
        )

    def add(self, engine: Engine) -> Any:
        return self.change(engine, engine.among(_turn.id))

    def subtract(self, engine: Engine) -> Any:
        return self.change(engine, engine.among(_turn.id), sign=-1)

    def drop_empty(self, engine: Engine) -> Any:
        keys = list(self.table.primary_key)
        touched = self.query(engine.among(_turn.id)).with_only_columns(*(self.parts[key.name] for key in keys))
        return self.table.delete().where(sa.tuple_(*keys).in_(touched), self.table.c.turns == 0)


HOURS = Rollup(schema.hours, schema.turns, _OF_TURN)
CAUSES = Rollup(
    schema.causes, schema.turns.join(schema.findings, (_finding.turn == _turn.id) & ~_finding.side_effect), _OF_FINDING
)
THREADS = Rollup(schema.threads, schema.turns, _OF_TURN)
PREFIXES = Rollup(schema.prefixes, schema.turns, _OF_TURN)
ALL = (HOURS, CAUSES, THREADS, PREFIXES)


def add(database: Database, turn_ids: Sequence[int], *, have_findings: bool = True) -> None:
    for rollup in ALL:
        if have_findings or rollup is not CAUSES:
            database.write(rollup.add, keys=turn_ids)


def subtract(database: Database, turn_ids: Sequence[int]) -> None:
    """Call before the turns change or go."""
    for rollup in ALL:
        database.write(rollup.subtract, keys=turn_ids)
        database.write(rollup.drop_empty, keys=turn_ids)
