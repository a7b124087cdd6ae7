"""The detector's indexes: the turns under each key, the provider's cache, and turns that lack their parent.

A row's *moment* is when its turn started, and then the turn's id. Every lookup is for a moment, so that it gives the
same answer in whatever order the turns were stored.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from breakwatch.detector import Entry, Judgement, Turn
from breakwatch.storage import schema
from breakwatch.storage.database import Database, Statement
from breakwatch.storage.engines import Engine
from breakwatch.storage.statements import insert_or_replace_in

_FILE, _SET_ENTRIES, _AWAIT = map(insert_or_replace_in, (schema.anchors, schema.entries, schema.orphans))


class Moment(NamedTuple):
    at: float
    turn: int

    @classmethod
    def of(cls, turn: Turn) -> "Moment":
        return cls(turn.filed_at, turn.id)


def _beyond(table: Any, *, later: bool) -> tuple[Any, list[Any]]:
    """The condition and the order that lead away from the moment `:at, :turn`."""
    moment = sa.tuple_(table.c.at, table.c.turn)
    bound = sa.tuple_(sa.cast(sa.bindparam("at", 0.0), sa.Double), sa.bindparam("turn", 0, sa.BigInteger))
    return (
        (moment > bound, [table.c.at, table.c.turn])
        if later
        else (moment < bound, [table.c.at.desc(), table.c.turn.desc()])
    )


def _nearest_in(table: sa.Table, *, later: bool) -> Statement:
    """For each of `:keys`, the row that is next to the moment."""

    def statement(engine: Engine) -> Any:
        keys, other = engine.table_of_keys(), table.alias("other")
        is_beyond, order = _beyond(other, later=later)
        nearest = sa.select(other.c.at, other.c.turn).where(other.c.key == keys.c.value, is_beyond).order_by(*order)
        first = nearest.limit(sa.literal_column("1")).correlate(keys).scalar_subquery()
        is_nearest = (table.c.key == keys.c.value) & (sa.tuple_(table.c.at, table.c.turn) == first)
        return sa.select(table).select_from(keys.outerjoin(table, is_nearest))  # outer, so that the keys lead the plan

    return statement


_FILED, _FILED_NEXT = (_nearest_in(schema.anchors, later=later) for later in (False, True))
_ENTRIES, _ENTRIES_NEXT = (_nearest_in(schema.entries, later=later) for later in (False, True))


def _latest(engine: Engine) -> Any:
    anchor = schema.anchors.c
    is_before, order = _beyond(schema.anchors, later=False)
    query = sa.select(anchor.at, anchor.turn).where(anchor.key == sa.bindparam("key", 0, sa.BigInteger), is_before)
    return query.order_by(*order).limit(sa.bindparam("count", 0))


def _take_waiting(engine: Engine) -> Any:
    return schema.orphans.delete().where(engine.among(schema.orphans.c.key)).returning(schema.orphans.c.turn)


def _rows(database: Database, statement: Statement, keys: Sequence[int], moment: Moment) -> list[tuple[Any, ...]]:
    rows = database.rows(statement, keys=database.engine.keys(keys), **moment._asdict()) if keys else []
    return [row for row in rows if row[0] is not None]


def filed_under(database: Database, keys: Sequence[int], moment: Moment, *, later: bool = False) -> dict[int, Moment]:
    return {key: Moment(at, turn) for key, at, turn in _rows(database, _FILED_NEXT if later else _FILED, keys, moment)}


def latest_under(database: Database, key: int, count: int, moment: Moment) -> list[Moment]:
    return [Moment(*row) for row in database.rows(_latest, key=key, count=count, **moment._asdict())]


def entries(
    database: Database, keys: Sequence[int], moment: Moment, *, later: bool = False
) -> dict[int, tuple[Moment, Entry]]:
    rows = _rows(database, _ENTRIES_NEXT if later else _ENTRIES, keys, moment)
    return {key: (Moment(at, turn), Entry(*entry)) for key, at, turn, *entry in rows}


def take_waiting_for(database: Database, keys: Sequence[int]) -> list[int]:
    """The turns that were waiting for a parent filed under one of `keys`. They wait no longer."""
    return sorted({row[0] for row in database.rows(_take_waiting, keys=database.engine.keys(keys))})


def unfile(database: Database, key: int, moment: Moment) -> None:
    anchor = schema.anchors.c
    is_row = anchor.key == key, anchor.at == moment.at, anchor.turn == moment.turn
    database.connection.execute(schema.anchors.delete().where(*is_row))


class IndexChanges:
    """What judgements add to the indexes, until it is sent."""

    def __init__(self, judgements: Iterable[Judgement] = ()) -> None:
        self.filed: dict[int, list[Moment]] = defaultdict(list)
        self.entries: dict[int, list[tuple[Moment, Entry]]] = defaultdict(list)
        self._waiting: dict[int, int] = {}
        for judgement in judgements:
            self.add(judgement)

    def add(self, judgement: Judgement) -> None:
        moment = Moment.of(judgement.turn)
        for key in set(judgement.keys):
            self.filed[key].append(moment)
        for key, entry in judgement.entries.items():
            self.entries[key].append((moment, entry))
        self._waiting.update(dict.fromkeys(judgement.missing_parent_keys, moment.turn))

    def send(self, database: Database) -> None:
        filed = [{"key": key, "at": at, "turn": turn} for key, moments in self.filed.items() for at, turn in moments]
        database.each(_FILE, filed)
        database.each(_AWAIT, [{"key": key, "turn": turn} for key, turn in self._waiting.items()])
        used = [
            {"key": key, **moment._asdict(), **entry._asdict()}
            for key, versions in self.entries.items()
            for moment, entry in versions
        ]
        database.each(_SET_ENTRIES, used)
