"""Removes the oldest conversations, then the content that nothing refers to, in short steps beside the writers.

A sweep begins by raising `state.sweeps`, which makes every writer forget what it believed to be stored. From then on
a writer stamps each object that it needs with the new number, or writes it again. The sweep marks what the stored turns
refer to, and removes what is neither marked nor stamped. A writer that read the old number cannot commit, and starts
again. A lease keeps two sweeps from running at once.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import sqlalchemy as sa

from breakwatch.storage.engines.choice import Engine
from breakwatch.storage.engines.database import Database, despite_conflicts
from breakwatch.storage.engines.statements import Answer, number
from breakwatch.storage.format import encodings, schema
from breakwatch.storage.tables import totals

DEFAULT_CAP_MB = 500
_STEP = 2000
_TURNS_PER_STEP = 200
_THREADS_PER_STEP = 50
_LEASE_SECONDS = 30
_MAX_ROUNDS = 8
_turn, _thread, _object, _state = schema.turns.c, schema.threads.c, schema.objects.c, schema.state.c


def cap_of(database: Database) -> float:
    """In megabytes. It is the store's own, so that a host left at the default cannot prune a fleet's history."""
    with database.transaction() as connection:
        return connection.scalar(sa.select(_state.max_mb)) or DEFAULT_CAP_MB


def set_cap(database: Database, megabytes: float) -> None:
    database.execute(schema.state.update().values(max_mb=megabytes))


def _lease_is(engine: Engine) -> Any:
    return sa.select(_state.pruning_until == sa.cast(sa.bindparam("lease", 0.0), sa.Double))


def _threads_have(engine: Engine) -> Any:
    return sa.select(sa.func.count() == number("turns")).where(engine.among(_turn.thread))


def _delete_findings(engine: Engine) -> Any:
    return schema.findings.delete().where(engine.among(schema.findings.c.turn))


def _delete_turns(engine: Engine) -> Any:
    return schema.turns.delete().where(engine.among(_turn.id))


def _delete_objects(engine: Engine) -> Any:
    return schema.objects.delete().where(engine.among(_object.id), _object.sweep < number("sweep"))


class Pruning:
    """Iterate over `steps()`. No transaction is open between two steps."""

    def __init__(self, database: Database, *, before: float | None = None, max_bytes: float = math.inf) -> None:
        self._database, self._before, self._max_bytes = database, before, max_bytes
        self._lease = 0.0
        self._marked: set[int] = set()  # by part of the hash: a clash only keeps an object for longer
        self._marked_to = self._sweep_number = 0
        self.conversations = self.turns = 0
        self.was_refused = False  # another process holds the lease

    def steps(self) -> Iterator[None]:
        try:
            if self._before is not None:
                yield from self._remove(_thread.last_at < self._before, math.inf)
                yield from self._sweep()
            elif self._database.size() > self._max_bytes:
                yield from self._sweep()  # an earlier pruning may have been cut short
            for _ in range(_MAX_ROUNDS):
                size, removed = self._database.size(), self.turns
                if size <= self._max_bytes:
                    break
                yield from self._remove(sa.true(), self._turn_count() * (1 - 0.95 * self._max_bytes / size))
                yield from self._sweep()
                if removed == self.turns:
                    break
            with self._database.change():
                is_ours = _state.pruning_until == self._lease
                self._database.execute(schema.state.update().where(is_ours).values(pruning_until=0))
            self._database.release_space()
        except _LeaseLost:
            self.was_refused = True

    def _turn_count(self) -> int:
        with self._database.transaction() as connection:
            return int(connection.scalar(sa.select(sa.func.sum(_thread.turns))) or 0)

    def _step(self, act: Callable[[], Answer], *, alone: bool = True) -> Answer:
        """Renews the lease, and commits that with what `act` writes."""

        def attempt() -> tuple[Answer, float]:
            with (database := self._database).change(alone=alone):
                held, now = database.connection.scalar(sa.select(_state.pruning_until)) or 0, time.time()
                if held != self._lease and (self._lease or held >= now):
                    raise _LeaseLost
                database.require(_lease_is, lease=held)
                database.execute(schema.state.update().values(pruning_until=now + _LEASE_SECONDS))
                return act(), now + _LEASE_SECONDS

        result, self._lease = despite_conflicts(attempt)
        return result

    def _remove(self, which: sa.ColumnElement[bool], quota: float) -> Iterator[None]:
        while quota > 0:
            threads, turns = self._step(partial(self._remove_oldest, which, min(quota, _STEP)))
            if not threads:
                return
            quota -= turns
            self.conversations, self.turns = self.conversations + threads, self.turns + turns
            yield

    def _remove_oldest(self, which: sa.ColumnElement[bool], quota: float) -> tuple[int, int]:
        """Gives how many conversations and turns it removed."""
        database, chosen, count = self._database, [], 0
        oldest = sa.select(_thread.thread, _thread.turns).where(which).order_by(_thread.last_at)
        for thread, turns in database.connection.execute(oldest.limit(_THREADS_PER_STEP)).all():
            if count < quota:
                chosen.append(thread)
                count += turns
        if not chosen:
            return 0, 0
        doomed = list(database.connection.scalars(sa.select(_turn.id).where(_turn.thread.in_(chosen))))
        database.require(_threads_have, keys=chosen, turns=len(doomed))  # one may be going on at this moment
        database.execute(schema.state.update().values(sweeps=_state.sweeps + 1))
        totals.subtract(database, doomed)
        database.execute(schema.plans.delete())
        database.write(_delete_findings, keys=doomed)
        database.write(_delete_turns, keys=doomed)
        first = sa.func.coalesce(sa.select(sa.func.min(_turn.at)).scalar_subquery(), time.time())
        database.execute(schema.gaps.delete().where(schema.gaps.c.last_at < first))
        writers = schema.writers.c
        database.execute(schema.writers.delete().where(writers.since < first, writers.expires < time.time()))
        return len(chosen), len(doomed)

    def _begin_sweep(self) -> int:
        sweep = int(self._database.connection.scalar(sa.select(_state.sweeps)) or 0) + 1
        self._database.execute(schema.state.update().values(sweeps=sweep, last_sweep=sweep))
        return sweep

    def _sweep(self) -> Iterator[None]:
        self._marked, self._marked_to = set(), 0
        self._sweep_number = self._step(self._begin_sweep)
        while True:
            if self._lease < time.time() + _LEASE_SECONDS / 2:
                self._step(lambda: None, alone=False)
            with self._database.transaction():
                if not self._mark_next_turns():
                    break
            yield
        yield from self._in_ranges(_object.id, self._sweep_objects, alone=True)
        self._marked = set()
        for table in (schema.anchors, schema.entries, schema.orphans):
            yield from self._in_ranges(table.c.key, partial(self._sweep_keys, table), alone=False)

    def _in_ranges(
        self, key: sa.Column[Any], act: Callable[[sa.ColumnElement[bool]], None], *, alone: bool
    ) -> Iterator[None]:
        def next_range(start: int) -> list[int]:
            keys = list(self._database.connection.scalars(sa.select(key).where(key > start).order_by(key).limit(_STEP)))
            if keys:
                act(key.between(keys[0], keys[-1]))
            return keys

        start = -1
        while len(keys := self._step(partial(next_range, start), alone=alone)) == _STEP:
            start = keys[-1]
            yield

    def _sweep_objects(self, in_range: sa.ColumnElement[bool]) -> None:
        query = sa.select(_object.id, _object.hash).where(in_range, _object.sweep < self._sweep_number)
        unmarked = [row[0] for row in self._database.connection.execute(query) if _part_of(row[1]) not in self._marked]
        self._database.write(_delete_objects, keys=unmarked, sweep=self._sweep_number)

    def _sweep_keys(self, table: sa.Table, in_range: sa.ColumnElement[bool]) -> None:
        self._database.execute(table.delete().where(in_range, ~sa.exists().where(_turn.id == table.c.turn)))

    def _mark_next_turns(self) -> bool:
        """True if more are waiting. Waiting for a step that finds none would never end beside a busy writer."""
        query = (
            sa.select(_turn.id, _turn.refs).where(_turn.id > self._marked_to).order_by(_turn.id).limit(_TURNS_PER_STEP)
        )
        rows = self._database.connection.execute(query).all()
        pending = self._newly_marked(row.refs for row in rows)
        while pending:
            some, pending = pending[-_STEP:], pending[:-_STEP]
            pending += self._newly_marked(
                self._database.connection.scalars(sa.select(_object.refs).where(_object.hash.in_(some)))
            )
        self._marked_to = rows[-1].id if rows else self._marked_to
        return len(rows) == _TURNS_PER_STEP

    def _newly_marked(self, refs: Iterable[bytes]) -> list[bytes]:
        fresh = [key for key in set(encodings.split(b"".join(refs))) if _part_of(key) not in self._marked]
        self._marked.update(map(_part_of, fresh))
        return fresh


class _LeaseLost(Exception):
    pass


def _part_of(key: bytes) -> int:
    return int.from_bytes(key[-7:])
