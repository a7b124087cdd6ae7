"""What differs between SQLite and PostgreSQL. Both let one writer in at a time, so all else is the same."""

import json
import os
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite
from sqlalchemy.pool import NullPool

from breakwatch.settings import MEMORY, is_server
from breakwatch.storage import schema

LOCK_WAIT_SECONDS = 2


class StoreError(Exception):
    """The store cannot be used. The message names it and the cause, and holds no prompt or password."""


class StoreBusy(StoreError):
    """Another writer held the lock for too long."""


class NoStore(StoreError):
    """Nothing has been recorded there yet."""


class Engine(Protocol):
    name: str
    insert: Any

    def connect(self, *, create: bool) -> sa.Connection: ...

    def adopt(self, connection: sa.Connection) -> None:
        """Make the lasting settings, once the database is known to be empty or ours."""

    def begin(self, connection: sa.Connection, *, write: bool) -> None: ...

    def was_replaced(self) -> bool: ...

    def among(self, column: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
        """`column IN :keys`, as one statement for any number of integer keys."""

    def keys(self, keys: Sequence[int]) -> Any: ...

    def size(self, connection: sa.Connection) -> int:
        """The bytes in use, which fall when rows are deleted."""

    def release_space(self, connection: sa.Connection) -> None: ...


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


class Sqlite:
    insert = staticmethod(sqlite.insert)

    def __init__(self, path: str) -> None:
        self.name = path
        self._path = None if path == MEMORY else Path(path)
        self._inode: int | None = None

    def connect(self, *, create: bool) -> sa.Connection:
        if self._path is not None:
            if not self._path.exists():
                if not create:
                    raise NoStore(f"{self.name}: nothing has been recorded here yet")
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                # Made here because SQLite's own mode is 0644. Its -wal and -shm files copy this one's.
                os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
            self._inode = self._path.stat().st_ino
        return sa.create_engine(
            "sqlite://",
            creator=lambda: sqlite3.connect(
                self.name, LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False
            ),
            poolclass=NullPool,
            paramstyle="named",
            hide_parameters=True,
        ).connect()

    def adopt(self, connection: sa.Connection) -> None:
        raw: Any = connection.connection.driver_connection
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while raw.execute("PRAGMA journal_mode").fetchone()[0] not in ("wal", "memory"):
            try:
                raw.executescript("PRAGMA page_size=8192; PRAGMA auto_vacuum=INCREMENTAL; PRAGMA journal_mode=WAL")
                break
            except sqlite3.OperationalError as error:
                # The change of journal ignores the busy timeout.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        raw.executescript("PRAGMA synchronous=NORMAL; PRAGMA journal_size_limit=4194304; PRAGMA secure_delete=ON")

    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        # A transaction that reads first and then writes fails at once if another got in between.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")

    def was_replaced(self) -> bool:
        try:
            return self._path is not None and self._path.stat().st_ino != self._inode
        except FileNotFoundError:
            return True

    def among(self, column: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
        return column.in_(sa.select(sa.column("value")).select_from(sa.func.json_each(sa.bindparam("keys"))))

    def keys(self, keys: Sequence[int]) -> Any:
        return json.dumps(keys)

    def size(self, connection: sa.Connection) -> int:
        used = "SELECT (page_count - freelist_count) * page_size"
        tables = "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        return int(connection.exec_driver_sql(f"{used} {tables}").scalar_one())

    def release_space(self, connection: sa.Connection) -> None:
        raw: Any = connection.connection.driver_connection
        raw.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(PASSIVE)")


class Postgres:
    """The tables live in a schema of their own, so they can share a database with the host's."""

    _WRITER_LOCK = 0x627265616B  # "break"
    _ROW_BYTES = 80  # a row's header and its index entry
    _TURN_BYTES = 2000  # a turn's row, with its keys and its share of the totals
    # A network that goes silent must end in an error, not in a worker that waits for ever.
    _NETWORK = (("connect_timeout", "3"), ("keepalives_idle", "10"), ("tcp_user_timeout", "15000"))

    def __init__(self, url: sa.URL) -> None:
        from sqlalchemy.dialects import postgresql

        self.insert = postgresql.insert
        self.name = sa.URL.create("postgresql", host=url.host, port=url.port, database=url.database).render_as_string()
        self._url = url.set(drivername="postgresql+psycopg", query={**dict(self._NETWORK), **url.query})

    def connect(self, *, create: bool) -> sa.Connection:
        try:
            engine = sa.create_engine(self._url, poolclass=NullPool, hide_parameters=True)
        except ImportError:
            raise StoreError(f"{self.name}: install breakwatch with its `postgres` extra") from None
        return engine.connect()

    def adopt(self, connection: sa.Connection) -> None:
        with connection.begin():
            self.begin(connection, write=False)
            exists = connection.exec_driver_sql("SELECT to_regnamespace('breakwatch')").scalar()
        if not exists:
            with connection.begin():
                self.begin(connection, write=True)
                connection.exec_driver_sql("CREATE SCHEMA IF NOT EXISTS breakwatch")

    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        # Settings are local to the transaction so that they hold behind a connection pooler.
        statements = ["SET LOCAL search_path = breakwatch", f"SET LOCAL lock_timeout = '{LOCK_WAIT_SECONDS}s'"]
        if write:
            statements += [
                "SET LOCAL idle_in_transaction_session_timeout = '30s'",  # a frozen host must not stop the fleet
                "SET LOCAL synchronous_commit = off",
                f"SELECT pg_advisory_xact_lock({self._WRITER_LOCK})",
            ]
        else:
            statements.insert(0, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        connection.exec_driver_sql("; ".join(statements))

    def was_replaced(self) -> bool:
        return False

    def among(self, column: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
        return column == sa.any_(sa.cast(sa.bindparam("keys"), sa.ARRAY(sa.BigInteger)))

    def keys(self, keys: Sequence[int]) -> Any:
        return "{" + ",".join(map(str, keys)) + "}"

    def size(self, connection: sa.Connection) -> int:
        """Counted from the rows: PostgreSQL's files do not shrink, so their size would never come under a cap."""
        objects = schema.objects.c
        content = sa.func.sum(sa.func.length(objects.data) + sa.func.length(objects.refs) + self._ROW_BYTES)
        turns = connection.scalar(sa.select(sa.func.count()).select_from(schema.turns)) or 0
        return int(connection.scalar(sa.select(content)) or 0) + turns * self._TURN_BYTES

    def release_space(self, connection: sa.Connection) -> None:
        """Autovacuum makes the space reusable."""
