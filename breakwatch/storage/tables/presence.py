"""Notices writers that died with requests in hand, so that reports can say that something is missing.

On its own machine a dead writer leaves a file: see `pending`. A machine can vanish, so on a server a writer also keeps
a row, and renews it for as long as it holds work. Either trace becomes a gap of the kind "interrupted".
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import sqlalchemy as sa

from breakwatch.core import pending
from breakwatch.core.addresses import is_server
from breakwatch.storage.engines.database import Database
from breakwatch.storage.format import schema
from breakwatch.storage.rows import Gap

LEASE_SECONDS = 90  # longer than a writer waits for a store that is failing
_RENEW_SECONDS = 20
_ANNOUNCE_SECONDS = 1  # a shorter request is not worth a transaction of its own

_writer = schema.writers.c


def interruptions(location: str, connection: sa.Connection | None = None, since: float | None = None) -> list[Gap]:
    """The dead writers, as one gap or none. A writer can die before its store has been made."""
    found = {each.writer: each.since for each in pending.abandoned(location)}
    if connection is not None:
        lapsed = sa.select(_writer.id, _writer.since).where(_writer.expires < time.time())
        found.update({row.id: row.since for row in connection.execute(lapsed)})
    times = [each for each in found.values() if each >= (since or 0)]
    return [Gap("interrupted", pending.INTERRUPTED, len(times), min(times), max(times))] if times else []


class Presence:
    """One writer's row."""

    def __init__(self, location: str, writer_id: int) -> None:
        self._id, self._is_shared = writer_id, is_server(location)
        self._renewed_at: float | None = None  # None while there is no row
        self._has_collected = False

    def due(self, oldest_call_started: float | None) -> float:
        """When the row must next be written, if no turn is stored before then."""
        if self._renewed_at is not None:
            return 0 if oldest_call_started is None else self._renewed_at + _RENEW_SECONDS
        if self._is_shared and oldest_call_started is not None:
            return oldest_call_started + _ANNOUNCE_SECONDS
        return math.inf

    @contextmanager
    def updated(self, database: Database, *, holds_work: bool) -> Iterator[Callable[[], None]]:
        """Gives a function to call inside a write transaction, which must be committed before the block ends."""
        now, needs_row = time.monotonic(), holds_work and self._is_shared
        is_fresh = self._renewed_at is not None and now - self._renewed_at < _RENEW_SECONDS
        files = [] if self._has_collected else list(pending.abandoned(database.location))

        def write() -> None:
            for file in files:  # into rows that have lapsed, so that other machines see them and the files can go
                _set_row(database, file.writer, file.since, expires=0)
            if needs_row and not is_fresh:
                _set_row(database, self._id, time.time(), expires=time.time() + LEASE_SECONDS)
            elif not needs_row and self._renewed_at is not None:
                database.execute(schema.writers.delete().where(_writer.id == self._id))

        yield write
        if not (needs_row and is_fresh):
            self._renewed_at = now if needs_row else None
        self._has_collected = True
        for file in files:
            with suppress(OSError):
                file.path.unlink()


def _set_row(database: Database, writer_id: int, since: float, *, expires: float) -> None:
    values = {"since": since, "expires": expires}
    insert = database.engine.insert(schema.writers).values(id=writer_id, **values).inline()
    database.execute(insert.on_conflict_do_update(index_elements=["id"], set_=values))
