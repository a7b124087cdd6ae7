"""SQLite connections that a fork can close at once.

A child that inherits an open connection believes that it holds file locks which it does not, and can then lose what
it writes. One that is forked in the middle of a call into SQLite may inherit a held mutex too. So each call passes a
gate, and a fork waits only for the call in progress, rolls back and closes every connection, and goes ahead. The
writer's next call fails, and it writes its batch again. Nobody waits for the store's lock inside the gate.
"""

import functools
import os
import sqlite3
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from breakwatch.core import threads

_gate = threads.new_reentrant_lock()
_fork_waits = threads.new_reentrant_lock()  # the gate is not fair, so a writer could keep a fork out
_open: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class ClosedForFork(sqlite3.OperationalError):
    pass


def _gated(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        with _fork_waits:
            _gate.acquire()
        try:
            if getattr(self, "connection", self).was_closed_for_fork:
                raise ClosedForFork("the process forked")
            return method(self, *arguments, **options)
        finally:
            _gate.release()

    return call


def _gated_unless_closed(method: Callable[..., Any]) -> Any:
    """For cleaning up, which the fork has done already."""
    gated = _gated(method)

    def call(self: Any) -> None:
        with suppress(ClosedForFork):
            gated(self)

    return call


class _Cursor(sqlite3.Cursor):
    execute = _gated(sqlite3.Cursor.execute)
    executemany = _gated(sqlite3.Cursor.executemany)
    executescript = _gated(sqlite3.Cursor.executescript)
    fetchone = _gated(sqlite3.Cursor.fetchone)
    fetchmany = _gated(sqlite3.Cursor.fetchmany)
    fetchall = _gated(sqlite3.Cursor.fetchall)
    close = _gated_unless_closed(sqlite3.Cursor.close)


class Connection(sqlite3.Connection):
    was_closed_for_fork = False
    path: Path

    commit = _gated(sqlite3.Connection.commit)
    create_function = _gated(sqlite3.Connection.create_function)
    rollback = _gated_unless_closed(sqlite3.Connection.rollback)
    close = _gated_unless_closed(sqlite3.Connection.close)

    @_gated
    def cursor(self) -> sqlite3.Cursor:
        cursor = super().cursor(_Cursor)
        self.cursors.add(cursor)
        return cursor

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.cursors: weakref.WeakSet[sqlite3.Cursor] = weakref.WeakSet()

    def close_for_fork(self) -> None:
        with suppress(sqlite3.Error):  # it may be closed already
            for cursor in list(self.cursors):  # an unfinished statement would keep the file open
                cursor.close()
            self.rollback()
            # The last connection to close copies the log into the file and waits for the disk, unless it is read-only.
            with closing(sqlite3.connect(f"{self.path.as_uri()}?mode=ro", timeout=0, uri=True)) as last:
                last.execute("PRAGMA schema_version").fetchall()
                self.close()
        self.close()
        self.was_closed_for_fork = True


def connect(path: Path, query: str = "") -> Connection:
    with _fork_waits, _gate:
        connection = sqlite3.connect(
            f"{path.as_uri()}?{query}",
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            factory=Connection,
            uri=True,
        )
        connection.path = path
        _open.add(connection)
    return connection


def _before_fork() -> None:
    _fork_waits.acquire()
    _gate.acquire()
    while _open:
        _open.pop().close_for_fork()


def _after_fork() -> None:
    with suppress(RuntimeError):  # this module was imported while the fork was under way
        _gate.release()
        _fork_waits.release()


def _after_fork_in_child() -> None:
    global _gate, _fork_waits
    _gate, _fork_waits = threads.new_reentrant_lock(), threads.new_reentrant_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
