"""The detector's indexes: the turns under each key, the provider's cache, and turns that lack their parent.

A row's *moment* is when its turn started, and then the turn's id. Every lookup is for a moment, so that it gives the
same answer in whatever order the turns were stored.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import sqlalchemy as sa

from breakwatch.detector import Entry, Judgement, Streak, Turn
from breakwatch.storage.engines.channel import Rows
from breakwatch.storage.engines.choice import Engine
from breakwatch.storage.engines.database import Database
from breakwatch.storage.engines.statements import Question, Statement, insert_or_replace_in, number
from breakwatch.storage.format import schema

_MAX_WAITING = 500
_FILE, _SET_ENTRIES, _AWAIT = map(insert_or_replace_in, (schema.anchors, schema.entries, schema.orphans))


class Moment(NamedTuple):
    at: float
    turn: int

    @classmethod
    def of(cls, turn: Turn) -> "Moment":
        return cls(turn.filed_at, turn.id)


class Use(NamedTuple):
    """Of a cache entry, by a turn."""

    moment: Moment
    entry: Entry  # as the turn left it
    is_unsure: bool  # the turn lost tokens, or has no usage to show that it did not
    has_expired: bool  # a finding of its says that an entry had


def _beyond(table: Any, *, later: bool) -> tuple[Any, list[Any]]:
    """The condition and the order that lead away from the moment `:at, :turn`."""
    moment = sa.tuple_(table.c.at, table.c.turn)
    bound = sa.tuple_(sa.cast(sa.bindparam("at", 0.0), sa.Double), number("turn"))
    return (
        (moment > bound, [table.c.at, table.c.turn])
        if later
        else (moment < bound, [table.c.at.desc(), table.c.turn.desc()])
    )


def _nearest_in(table: sa.Table, *, later: bool) -> Statement:
    """For each of `:keys`, the row that is next to the moment. Outer joins make the keys lead the plan."""

    def statement(engine: Engine) -> Any:
        keys, other = engine.table_of_keys(), table.alias("other")
        is_beyond, order = _beyond(other, later=later)
        nearest = sa.select(other).where(other.c.key == keys.c.value, is_beyond).order_by(*order)
        nearest = nearest.limit(sa.literal_column("1")).correlate(keys)
        if engine.has_lateral_joins:  # given the other form, PostgreSQL reads every row under a key
            row = nearest.lateral()
            return sa.select(row).select_from(keys.outerjoin(row, sa.true()))
        moment = nearest.with_only_columns(other.c.at, other.c.turn).scalar_subquery()
        is_nearest = (table.c.key == keys.c.value) & (sa.tuple_(table.c.at, table.c.turn) == moment)
        return sa.select(table).select_from(keys.outerjoin(table, is_nearest))

    return statement


_FILED, _FILED_NEXT = (_nearest_in(schema.anchors, later=later) for later in (False, True))
_ENTRIES, _ENTRIES_NEXT = (_nearest_in(schema.entries, later=later) for later in (False, True))


def _several_under_one_key(*, later: bool) -> Statement:
    is_beyond, order = _beyond(schema.anchors, later=later)
    query = sa.select(schema.anchors.c.at, schema.anchors.c.turn).where(
        schema.anchors.c.key == number("key"), is_beyond
    )
    return lambda engine: query.order_by(*order).limit(sa.bindparam("count", 0))


_LATEST, _NEXT = (_several_under_one_key(later=later) for later in (False, True))


def _next_uses(engine: Engine) -> Any:
    turn, finding, query = schema.turns.c, schema.findings.c, cast(sa.Select[Any], _ENTRIES_NEXT(engine))
    user, one = query.selected_columns.turn, sa.literal_column("1", sa.Integer)
    is_unsure = sa.select(one).where(turn.id == user, (turn.evidence == "predicted") | (turn.lost > 0))
    has_expired = sa.select(one).where(finding.turn == user, finding.cause == "expired")
    # Not EXISTS, for which PostgreSQL may collect every such row first.
    tests = (each.limit(one).correlate_except(schema.turns, schema.findings) for each in (is_unsure, has_expired))
    return query.add_columns(*(each.scalar_subquery().is_not(None) for each in tests))


def _in_use(engine: Engine) -> Any:
    keys, anchor = engine.table_of_keys(), schema.anchors.c
    start, end = (sa.cast(sa.bindparam(name, 0.0), sa.Double) for name in ("start", "end"))
    filed = sa.select(anchor.key).where(anchor.key == keys.c.value, anchor.at.between(start, end))
    first = filed.limit(sa.literal_column("1")).correlate(keys)
    return sa.select(keys.c.value).where(first.scalar_subquery().is_not(None))


def _waiting(engine: Engine) -> Any:
    orphan, turn = schema.orphans.c, schema.turns.c
    query = sa.select(orphan.key, turn.filed_at, turn.id).join_from(
        schema.orphans, schema.turns, turn.id == orphan.turn
    )
    return query.where(engine.among(orphan.key)).limit(sa.literal_column(str(_MAX_WAITING)))


def _stop_waiting(engine: Engine) -> Any:
    return schema.orphans.delete().where(engine.among(schema.orphans.c.key), schema.orphans.c.turn == number("orphan"))


def _unfile(engine: Engine) -> Any:
    anchor = schema.anchors.c
    at = sa.cast(sa.bindparam("at", 0.0), sa.Double)
    return schema.anchors.delete().where(anchor.key == number("key"), anchor.at == at, anchor.turn == number("turn"))


def _around(moment: Moment, keys: Sequence[int]) -> dict[str, Any]:
    return {"keys": keys, "at": moment.at, "turn": moment.turn}


def _moments(rows: Rows) -> list[Moment]:
    return list(map(Moment._make, rows))


def _moments_by_key(rows: Rows) -> dict[int, Moment]:
    return {key: Moment(at, turn) for key, at, turn in rows if key is not None}


def _entries_by_key(rows: Rows) -> dict[int, tuple[Moment, Entry]]:
    return {key: (Moment(at, turn), Entry(*entry)) for key, at, turn, *entry in rows if key is not None}


def _uses_by_key(rows: Rows) -> dict[int, Use]:
    return {row[0]: Use(Moment(*row[1:3]), Entry(*row[3:-2]), *row[-2:]) for row in rows if row[0] is not None}


def filed_under(keys: Sequence[int], moment: Moment, *, later: bool = False) -> Question[dict[int, Moment]]:
    return Question(_FILED_NEXT if later else _FILED, _around(moment, keys), _moments_by_key)


def in_use(keys: Sequence[int], start: float = -math.inf, end: float = math.inf) -> Question[set[int]]:
    """Those of the keys under which a turn is filed that started between two times."""
    return Question(_in_use, {"keys": keys, "start": start, "end": end}, lambda rows: {row[0] for row in rows})


def latest_under(key: int, count: int, moment: Moment) -> Question[list[Moment]]:
    return Question(_LATEST, {"key": key, "count": count, **moment._asdict()}, _moments)


def next_under(key: int, count: int, moment: Moment) -> Question[list[Moment]]:
    return Question(_NEXT, {"key": key, "count": count, **moment._asdict()}, _moments)


def entries(keys: Sequence[int], moment: Moment) -> Question[dict[int, tuple[Moment, Entry]]]:
    return Question(_ENTRIES, _around(moment, keys), _entries_by_key)


def next_uses(keys: Sequence[int], moment: Moment) -> Question[dict[int, Use]]:
    return Question(_next_uses, _around(moment, keys), _uses_by_key)


def waiting_for(keys: Sequence[int]) -> Question[list[tuple[int, Moment]]]:
    """The turns that lack a parent which would be filed under one of `keys`, each with that key."""
    return Question(_waiting, {"keys": keys}, lambda rows: [(key, Moment(at, turn)) for key, at, turn in rows])


def stop_waiting(database: Database, turn_id: int, keys: Sequence[int]) -> None:
    database.write(_stop_waiting, keys=keys, orphan=turn_id)


def unfile(database: Database, key: int, moment: Moment) -> None:
    database.write(_unfile, key=key, **moment._asdict())


class IndexChanges:
    """What judgements add to the indexes, until it is sent."""

    def __init__(self, judgements: Iterable[Judgement] = ()) -> None:
        self.filed: dict[int, list[Moment]] = defaultdict(list)
        self.entries: dict[int, list[tuple[Moment, Entry]]] = defaultdict(list)
        self._waiting: set[tuple[int, int]] = set()
        for judgement in judgements:
            self.add(judgement)

    def add(self, judgement: Judgement) -> None:
        moment = Moment.of(judgement.turn)
        for key in set(judgement.keys):
            self.filed[key].append(moment)
        for key, entry in judgement.entries.items():
            self.entries[key].append((moment, entry))
        self._waiting.update((key, moment.turn) for key in judgement.missing_parent_keys)

    def add_streak(self, streak: Streak) -> None:
        """For all but its first turn, which has a judgement."""
        for turn, keys in streak.filed():
            moment = Moment(turn.call.time, turn.id)
            for key in keys:
                self.filed[key].append(moment)
        for turn in streak.renewals():
            for key, entry in streak.first.entries.items():
                self.entries[key].append((Moment(turn.call.time, turn.id), entry._replace(used=turn.call.time)))

    def send(self, database: Database) -> None:
        filed = [(key, at, turn) for key, moments in self.filed.items() for at, turn in moments]
        database.insert_values(_FILE, ("key", "at", "turn"), filed)
        database.insert_values(_AWAIT, ("key", "turn"), list(self._waiting))
        used = [(key, *moment, *entry) for key, versions in self.entries.items() for moment, entry in versions]
        database.insert_values(_SET_ENTRIES, ("key", *Moment._fields, *Entry._fields), used)
