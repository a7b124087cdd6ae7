"""Sends the write path's statements straight to the driver, which costs a tenth of going through SQLAlchemy."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import IntEnum
from functools import cache
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

Parameters = Mapping[str, Any]
Sql = tuple[str, Parameters]
Rows = Sequence[tuple[Any, ...]]

_PARAMETER = re.compile(r":(\w+)")


class Lock(IntEnum):
    """Taken in this order, so that two writers never wait for each other."""

    SLOT = 1
    FINGERPRINT = 2
    THREAD = 3


@cache
def _by_position(text: str, names: tuple[str, ...]) -> tuple[str, Callable[[tuple[Any, ...]], Any]]:
    """SQLite's driver would search for each parameter's name anew in every row. The statement must have two or more."""
    return _PARAMETER.sub("?", text), itemgetter(*map(names.index, _PARAMETER.findall(text)))


class Channel:
    """This one serves a writer that has the store to itself until it commits, so each statement runs at once.

    `PostgresChannel` serves one that does not, and says what the methods that do nothing here are for.
    """

    def __init__(self, connection: sa.Connection) -> None:
        self._connection, self._cursor = connection, connection.connection.cursor()

    def begin_change(self, expected: Iterable[Sql], *, alone: bool) -> None:
        # Any wait for the lock happens here, where the transaction can still be started again.
        self._cursor.execute("BEGIN IMMEDIATE")

    def rows(self, sql: Sql) -> Rows:
        self._cursor.execute(*sql)
        return self._cursor.fetchall()

    def write(self, sql: Sql) -> None:
        self._cursor.execute(*sql)

    def insert(self, text: str, names: tuple[str, ...], rows: Rows) -> None:
        text, values_of = _by_position(text, names)
        self._cursor.executemany(text, list(map(values_of, rows)))

    def resume(self) -> None:
        pass

    def expect(self, questions: Iterable[Sql]) -> None:
        pass

    def claim_slot(self) -> None:
        pass

    def lock(self, kind: Lock, keys: Collection[int]) -> None:
        pass

    def require(self, condition: Sql) -> None:
        pass

    def publish(self, expected: Iterable[Sql] = ()) -> None:
        pass
