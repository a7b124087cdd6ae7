"""Makes a store smaller, in short steps beside the writers.

The oldest turns let go of their content first, and keep their figures, so that the bill stays whole. Whole
conversations go only when the user asks, or when figures nearly fill the store. A gap then records what went.

A sweep begins by raising `state.sweeps`, which makes every writer forget what it believed to be stored. From then on
a writer stamps each object that it needs with the new number, or writes it again. The sweep marks what the stored turns
refer to, and removes what is neither marked nor stamped. A writer that read the old number cannot commit, and starts
again. A lease keeps two sweeps from running at once. A process that is ending pauses its sweep, and the next
one to prune goes on from there.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import sqlalchemy as sa

from breakwatch.storage.engines.choice import Engine
from breakwatch.storage.engines.database import Database, despite_conflicts
from breakwatch.storage.engines.statements import Answer, number
from breakwatch.storage.format import encodings, schema
from breakwatch.storage.tables import gaps, totals

DEFAULT_CAP_MB = 500
_STEP = 2000
_TURNS_PER_STEP = 200
_THREADS_PER_STEP = 50
_LEASE_SECONDS = 30
_MAX_ROUNDS = 8
_AIM = 0.95  # of the size that was asked for, since each round can only estimate what a turn frees
_TEXT_SHARE = 0.2  # of the store is left to content, without which no new turn could be judged
_turn, _thread, _object, _state = schema.turns.c, schema.threads.c, schema.objects.c, schema.state.c
_SWEPT = _object.id, schema.anchors.c.key, schema.entries.c.key, schema.orphans.c.key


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


def _empty_turns(engine: Engine) -> Any:
    nothing = sa.func.substr(_turn.refs, sa.literal_column("1"), sa.literal_column("0"))
    return schema.turns.update().where(engine.among(_turn.id)).values(refs=nothing, revision=_turn.revision + 1)


def _empty_findings(engine: Engine) -> Any:
    return (
        schema.findings.update().where(engine.among(schema.findings.c.turn)).values(before=sa.null(), after=sa.null())
    )


def _delete_objects(engine: Engine) -> Any:
    return schema.objects.delete().where(engine.among(_object.id), _object.sweep < number("sweep"))


class _Sweep(msgspec.Struct):
    """How far a sweep has got."""

    number: int = 0  # 0 until it begins
    # Objects are marked by part of their hash. A clash only keeps an object for longer.
    marked: set[int] = msgspec.field(default_factory=set)
    marked_to: int | None = 0  # a turn's id. None once all are marked
    table: int = 0  # of `_SWEPT`
    swept_to: int = -1  # a key of that table


_NEW_SWEEP = msgspec.msgpack.encode(_Sweep())


class Pruning:
    """Iterate over `steps()`. No transaction is open between two steps."""

    def __init__(self, database: Database, *, before: float | None = None, max_bytes: float = math.inf) -> None:
        self._database, self._before, self._max_bytes = database, before, max_bytes
        self._lease = 0.0
        self._progress = _Sweep()
        self.conversations = self.turns = 0  # that were removed
        self.emptied = 0  # turns that lost their content
        self.was_refused = False  # another process holds the lease

    def steps(self) -> Iterator[None]:
        try:
            if self._before is not None:
                yield from self._remove(_thread.last_at < self._before, math.inf)
                yield from self._sweep()
            elif unfinished := self._step(self._take_over):
                self._progress = unfinished
                yield from self._sweep()
            for _ in range(_MAX_ROUNDS):
                size, done = self._database.size(), self.turns + self.emptied
                if size <= self._max_bytes:
                    break
                yield from self._shrink(size)
                yield from self._sweep()
                if done == self.turns + self.emptied:
                    break
            with self._database.change():
                is_ours = _state.pruning_until == self._lease
                self._database.execute(schema.state.update().where(is_ours).values(pruning_until=0, paused_sweep=None))
            self._database.release_space()
        except _LeaseLost:
            self.was_refused = True

    def pause(self) -> None:
        """In place of the next step, for a process that is ending."""
        saved = msgspec.msgpack.encode(self._progress)
        with suppress(_LeaseLost):
            self._step(
                partial(self._database.execute, schema.state.update().values(paused_sweep=saved, pruning_until=0))
            )

    def _take_over(self) -> _Sweep | None:
        """The sweep that an earlier pruning left, by pausing or by dying."""
        state = self._database.connection.execute(sa.select(_state.paused_sweep, _state.last_sweep)).one()
        if state.paused_sweep is None:
            return None
        self._database.execute(schema.state.update().values(paused_sweep=_NEW_SWEEP))
        paused = msgspec.msgpack.decode(state.paused_sweep, type=_Sweep)
        return paused if paused.number == state.last_sweep else _Sweep()

    def _value_of(self, query: sa.Select[Any]) -> float:
        with self._database.transaction() as connection:
            return float(connection.scalar(query) or 0)

    def _shrink(self, size: int) -> Iterator[None]:
        excess, kept_text = size - _AIM * self._max_bytes, _TEXT_SHARE * self._max_bytes
        text = self._value_of(sa.select(sa.func.sum(schema.OBJECT_BYTES)))
        with_text = self._value_of(sa.select(sa.func.count()).where(schema.HAS_CONTENT))
        if with_text and text * _AIM > kept_text:
            yield from self._empty(math.ceil(with_text * min(excess, text - kept_text) / text))
        else:
            yield from self._remove(sa.true(), self._value_of(sa.select(sa.func.sum(_thread.turns))) * excess / size)

    def _empty(self, count: int) -> Iterator[None]:
        oldest = sa.select(_turn.id).join(schema.threads, _thread.thread == _turn.thread).where(schema.HAS_CONTENT)
        with self._database.transaction() as connection:
            ids = list(connection.scalars(oldest.order_by(_thread.last_at, _turn.id).limit(count)))
        for start in range(0, len(ids), _STEP):
            self._step(partial(self._empty_these, some := ids[start : start + _STEP]))
            self.emptied += len(some)
            yield

    def _empty_these(self, ids: list[int]) -> None:
        self._make_others_forget()
        self._database.write(_empty_turns, keys=ids)
        self._database.write(_empty_findings, keys=ids)

    def _make_others_forget(self) -> None:
        """Also notes that a sweep is owed, in case this process dies before it."""
        self._database.execute(schema.state.update().values(sweeps=_state.sweeps + 1, paused_sweep=_NEW_SWEEP))
        self._database.execute(schema.plans.delete())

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
        gaps.note_pruned(database, _turn.thread.in_(chosen))
        self._make_others_forget()
        totals.subtract(database, doomed)
        database.write(_delete_findings, keys=doomed)
        database.write(_delete_turns, keys=doomed)
        return len(chosen), len(doomed)

    def _begin_sweep(self) -> int:
        sweep = int(self._database.connection.scalar(sa.select(_state.sweeps)) or 0) + 1
        self._database.execute(schema.state.update().values(sweeps=sweep, last_sweep=sweep))
        return sweep

    def _sweep(self) -> Iterator[None]:
        progress = self._progress
        progress.number = progress.number or self._step(self._begin_sweep)
        while progress.marked_to is not None:
            if self._lease < time.time() + _LEASE_SECONDS / 2:
                self._step(lambda: None, alone=False)
            with self._database.transaction():
                progress.marked_to = self._mark_turns_after(progress.marked_to)
            yield
        while progress.table < len(_SWEPT):
            key = _SWEPT[progress.table]
            keys = self._step(partial(self._sweep_after, key, progress.swept_to), alone=key is _object.id)
            if len(keys) == _STEP:
                progress.swept_to = keys[-1]
            else:
                progress.marked, progress.table, progress.swept_to = set(), progress.table + 1, -1
            yield
        self._progress = _Sweep()

    def _sweep_after(self, key: sa.Column[Any], start: int) -> list[int]:
        keys = list(self._database.connection.scalars(sa.select(key).where(key > start).order_by(key).limit(_STEP)))
        if keys and key is _object.id:
            self._sweep_objects(key.between(keys[0], keys[-1]))
        elif keys:
            self._sweep_keys(key.table, key.between(keys[0], keys[-1]))
        return keys

    def _sweep_objects(self, in_range: sa.ColumnElement[bool]) -> None:
        query = sa.select(_object.id, _object.hash).where(in_range, _object.sweep < self._progress.number)
        unmarked = [
            row[0] for row in self._database.connection.execute(query) if _part_of(row[1]) not in self._progress.marked
        ]
        self._database.write(_delete_objects, keys=unmarked, sweep=self._progress.number)

    def _sweep_keys(self, table: sa.Table, in_range: sa.ColumnElement[bool]) -> None:
        self._database.execute(
            table.delete().where(in_range, ~sa.exists().where(_turn.id == table.c.turn, schema.HAS_CONTENT))
        )

    def _mark_turns_after(self, last: int) -> int | None:
        """None if no more are waiting. Waiting for a step that finds none would never end beside a busy writer."""
        query = sa.select(_turn.id, _turn.refs).where(_turn.id > last).order_by(_turn.id).limit(_TURNS_PER_STEP)
        rows = self._database.connection.execute(query).all()
        pending = self._newly_marked(row.refs for row in rows)
        while pending:
            some, pending = pending[-_STEP:], pending[:-_STEP]
            pending += self._newly_marked(
                self._database.connection.scalars(sa.select(_object.refs).where(_object.hash.in_(some)))
            )
        return rows[-1].id if len(rows) == _TURNS_PER_STEP else None

    def _newly_marked(self, refs: Iterable[bytes]) -> list[bytes]:
        fresh = [key for key in set(encodings.split(b"".join(refs))) if _part_of(key) not in self._progress.marked]
        self._progress.marked.update(map(_part_of, fresh))
        return fresh


class _LeaseLost(Exception):
    pass


def _part_of(key: bytes) -> int:
    return int.from_bytes(key[-7:])
