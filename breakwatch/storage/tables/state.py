"""The counters that say how far a store has got."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from breakwatch.storage.engines.choice import Engine
from breakwatch.storage.engines.database import Database
from breakwatch.storage.engines.statements import Question, number
from breakwatch.storage.format import schema
from breakwatch.storage.rows import State

_slot = schema.slots.c


def _state(engine: Engine) -> Any:
    sums = {name: sa.cast(sa.func.sum(_slot[name]), sa.BigInteger) for name in ("commits", "corrections")}
    largest = {name: sa.func.max(_slot[name]) for name in ("last_turn", "latest_time")}
    columns = {**sums, **largest, "sweeps": sa.select(schema.state.c.sweeps).scalar_subquery()}
    return sa.select(*(sa.func.coalesce(columns[name], 0) for name in State._fields))


STATE = Question(_state, {}, lambda rows: State(*rows[0]))


def _next_ids(engine: Engine) -> Any:
    fingerprint = schema.turns.c.fingerprint
    stored = sa.select(sa.func.count(fingerprint.distinct())).where(engine.among(fingerprint)).scalar_subquery()
    return sa.select(schema.turn_ids.next_value()).select_from(sa.func.generate_series(1, number("count") - stored))


def new_ids(count: int, unless_stored: Sequence[int]) -> Question[list[int]]:
    """Where writers work in parallel. One that is not used leaves a gap, so none is taken for a stored fingerprint."""
    return Question(_next_ids, {"count": count, "keys": unless_stored}, lambda rows: sorted(row[0] for row in rows))


def _count_commit(engine: Engine) -> Any:
    first = {"slot": engine.own_slot, "commits": 1, "corrections": 0}
    insert = engine.insert(schema.slots).values(
        **first, last_turn=number("last"), latest_time=sa.bindparam("time", 0.0)
    )
    new = insert.excluded
    larger = {
        name: sa.case((new[name] > _slot[name], new[name]), else_=_slot[name]) for name in ("last_turn", "latest_time")
    }
    return insert.inline().on_conflict_do_update(index_elements=["slot"], set_={"commits": _slot.commits + 1, **larger})


def count_commit(database: Database, last_turn: int, latest_time: float) -> None:
    database.write(_count_commit, last=last_turn, time=latest_time)


def _count_correction(engine: Engine) -> Any:
    return schema.slots.update().where(_slot.slot == number("its_slot")).values(corrections=_slot.corrections + 1)


def count_correction(database: Database, slot: int) -> None:
    database.write(_count_correction, its_slot=slot)
