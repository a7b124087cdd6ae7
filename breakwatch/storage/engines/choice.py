"""What differs between SQLite and PostgreSQL."""

from collections.abc import Sequence
from typing import Any, Protocol

import sqlalchemy as sa

from breakwatch.core.addresses import MEMORY, is_server
from breakwatch.storage.engines.channel import Channel
from breakwatch.storage.engines.postgres import Postgres
from breakwatch.storage.engines.sqlite import Sqlite
from breakwatch.storage.errors import StoreError


class Engine(Protocol):
    name: str  # safe to print
    insert: Any
    has_parallel_writers: bool  # the store can change between a writer's reads and its commit
    has_lateral_joins: bool
    own_slot: sa.ColumnClause[int]  # the one that `Channel.claim_slot` took

    def connect(self, *, create: bool) -> sa.Connection: ...

    def require_migratable(self, connection: sa.Connection, *, is_wanted: bool) -> None:
        """Raises `OlderStore`, unless the connection leads to a copy, or a migration is wanted and allowed."""

    def adopt(self, connection: sa.Connection) -> None:
        """Make the lasting settings, once the database is known to be empty or ours."""

    def channel(self, connection: sa.Connection) -> Channel: ...

    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        """To read, or with `write` to change the tables themselves while every other writer waits."""

    def require_writable(self) -> None:
        """Raises `StoreError` if the connection leads to something that stands in for a read-only store."""

    def must_reconnect(self) -> bool:
        """Whether the last connection no longer leads to the store."""

    def explain(self, error: BaseException) -> StoreError | None:
        """A driver's error in words that a user can act on. None if it is not the driver's."""

    def among(self, column: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
        """`column IN :keys`, as one statement for any number of integer keys."""

    def table_of_keys(self) -> Any:
        """`:keys` as a table with one column, `value`."""

    def keys(self, keys: Sequence[int]) -> Any: ...

    def size(self, connection: sa.Connection) -> int:
        """The bytes in use, which fall when rows are deleted."""

    def release_space(self, connection: sa.Connection) -> None: ...

    def last_written_at(self) -> float:
        """By anybody, in seconds since the epoch. 0 if it is not known. It takes no lock, so any thread may ask."""

    def make_durable(self) -> None:
        """Wait until what has been committed is on the disk."""


def engine_for(location: str) -> Engine:
    if "://" not in location:
        return Sqlite(location)
    try:
        url = sa.make_url(location)
    except (sa.exc.ArgumentError, ValueError):
        raise StoreError("the database URL cannot be read") from None
    if not is_server(location):
        return Sqlite(url.database or MEMORY)
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise StoreError(f"{url.get_backend_name()} is not supported: use a file or a postgresql:// URL")
    return Postgres(url)
