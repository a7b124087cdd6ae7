"""Removes the oldest conversations, then the content that nothing refers to, in short steps beside the writers.

A sweep begins by raising `state.sweeps`, which makes every writer forget what it believed to be stored. From then on
a writer stamps each object that it needs with the new number, or writes it again. The sweep marks what the stored turns
refer to, and removes what is neither marked nor stamped. A lease keeps two sweeps from running at once.
"""

import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

import sqlalchemy as sa

from breakwatch.storage import format, schema, totals
from breakwatch.storage.database import Database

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
    database.connection.execute(schema.state.update().values(max_mb=megabytes))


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
            with self._database.transaction(write=True) as connection:
                connection.execute(
                    schema.state.update().where(_state.pruning_until == self._lease).values(pruning_until=0)
                )
            self._database.release_space()
        except _LeaseLost:
            self.was_refused = True

    def _turn_count(self) -> int:
        with self._database.transaction() as connection:
            return int(connection.scalar(sa.select(sa.func.sum(_thread.turns))) or 0)

    def _renew(self) -> sa.Connection:
        """The first act of every step that writes."""
        connection, now = self._database.connection, time.time()
        is_free = (_state.pruning_until < now) | (_state.pruning_until == self._lease)
        is_ours = _state.pruning_until == self._lease if self._lease else is_free
        update = schema.state.update().where(is_ours).values(pruning_until=now + _LEASE_SECONDS)
        if not connection.execute(update).rowcount:
            raise _LeaseLost
        self._lease = now + _LEASE_SECONDS
        return connection

    def _make_writers_forget(self) -> int:
        update = schema.state.update().values(sweeps=_state.sweeps + 1).returning(_state.sweeps)
        return int(self._renew().execute(update).scalar_one())

    def _remove(self, which: sa.ColumnElement[bool], quota: float) -> Iterator[None]:
        oldest = (
            sa.select(_thread.thread, _thread.turns).where(which).order_by(_thread.last_at).limit(_THREADS_PER_STEP)
        )
        while quota > 0:
            with self._database.transaction(write=True):
                connection, chosen, count = self._renew(), [], 0
                for thread, turns in connection.execute(oldest).all():
                    if count < min(quota, _STEP):
                        chosen.append(thread)
                        count += turns
                if not chosen:
                    return
                self._make_writers_forget()
                doomed = _turn.thread.in_(chosen)
                totals.subtract(self._database, doomed)
                connection.execute(
                    schema.findings.delete().where(schema.findings.c.turn.in_(sa.select(_turn.id).where(doomed)))
                )
                connection.execute(schema.turns.delete().where(doomed))
                first = sa.func.coalesce(sa.select(sa.func.min(_turn.at)).scalar_subquery(), time.time())
                connection.execute(schema.gaps.delete().where(schema.gaps.c.last_at < first))
                writers = schema.writers.c
                connection.execute(schema.writers.delete().where(writers.since < first, writers.expires < time.time()))
            quota -= count
            self.conversations, self.turns = self.conversations + len(chosen), self.turns + count
            yield

    def _sweep(self) -> Iterator[None]:
        self._marked, self._marked_to = set(), 0
        with self._database.transaction(write=True):
            self._sweep_number = self._make_writers_forget()
        while True:
            if self._lease < time.time() + _LEASE_SECONDS / 2:
                with self._database.transaction(write=True):
                    self._renew()
            with self._database.transaction():
                if not self._mark_next_turns():
                    break
            yield
        yield from self._in_ranges(schema.objects, _object.id, self._sweep_objects)
        self._marked = set()
        for table in (schema.anchors, schema.entries, schema.orphans):
            yield from self._in_ranges(table, table.c.key, self._sweep_keys)

    def _in_ranges(self, table: sa.Table, key: sa.Column[Any], act: Any) -> Iterator[None]:
        start = -1
        while True:
            with self._database.transaction(write=True):
                keys = self._renew().scalars(sa.select(key).where(key > start).order_by(key).limit(_STEP)).all()
                if keys:
                    act(table, key.between(keys[0], start := keys[-1]))
            if len(keys) < _STEP:
                return
            yield

    def _sweep_objects(self, table: sa.Table, in_range: sa.ColumnElement[bool]) -> None:
        connection = self._database.connection
        rows = connection.execute(
            sa.select(_object.id, _object.hash).where(in_range, _object.sweep < self._sweep_number)
        )
        connection.execute(
            table.delete().where(_object.id.in_([row[0] for row in rows if _part_of(row[1]) not in self._marked]))
        )

    def _sweep_keys(self, table: sa.Table, in_range: sa.ColumnElement[bool]) -> None:
        self._database.connection.execute(table.delete().where(in_range, ~sa.exists().where(_turn.id == table.c.turn)))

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
        fresh = [key for key in set(format.split(b"".join(refs))) if _part_of(key) not in self._marked]
        self._marked.update(map(_part_of, fresh))
        return fresh


class _LeaseLost(Exception):
    pass


def _part_of(key: bytes) -> int:
    return int.from_bytes(key[-7:])
