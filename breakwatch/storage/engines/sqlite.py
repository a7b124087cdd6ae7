"""A store in a SQLite file, or in memory."""

import os
import shutil
import sqlite3
import tempfile
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite
from sqlalchemy.pool import NullPool

from breakwatch.core.addresses import MEMORY
from breakwatch.storage.engines.channel import Channel
from breakwatch.storage.errors import NoStore, OlderStore, RowRefused, StoreBusy, StoreError
from breakwatch.storage.format import schema

_FULL_BELOW_BYTES = 2**18  # too little for SQLite's index of its log and a few pages
# Beside a host that is recording, a copy is out of date at once. A report that renewed it each time would never end.
_COPY_SECONDS = 5
_COPY_USES = 200  # times as long as the copying took, which is a small part of the migration


class Sqlite:
    insert = staticmethod(sqlite.insert)
    has_parallel_writers = has_lateral_joins = False
    own_slot = sa.literal_column("0", sa.BigInteger)

    def __init__(self, path: str) -> None:
        self.name = path
        self._path = None if path == MEMORY else Path(path).absolute()
        self._is_read_only = False
        self._opened: tuple[object, ...] = ()
        self._remove_copy: Callable[[], object] | None = None
        self._copy_serves_until = 0.0

    def connect(self, *, create: bool) -> sa.Connection:
        driver = self._open(create=create)
        engine = sa.create_engine(
            "sqlite://", creator=lambda: driver, poolclass=NullPool, paramstyle="named", hide_parameters=True
        )
        return engine.connect()

    def _open(self, *, create: bool) -> sqlite3.Connection:
        if (path := self._path) is None:
            return sqlite3.connect(MEMORY, isolation_level=None, check_same_thread=False)
        if not path.exists():
            if not create:
                raise NoStore(f"{self.name}: nothing has been recorded here yet")
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Made here because SQLite's own mode is 0644. Its -wal and -shm files copy this one's.
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        self._discard_copy()
        can_write = _can_write(path)
        needs_copy = not create and (_is_older(path) if can_write else _peek_revision(path) != schema.REVISION)
        self._is_read_only = needs_copy or not (create or can_write)
        self._opened = self._identity(path)
        if needs_copy:
            return self._open_copy(path, can_write)
        # Even to read, SQLite makes files beside a store unless it is told that nothing will change.
        return _connect(path, _read_only(path) if self._is_read_only else "")

    def _open_copy(self, path: Path, can_write: bool) -> sqlite3.Connection:
        """An older format must be migrated, and a log without its index recovered, before either can be read."""
        started = time.monotonic()
        copy = Path(tempfile.mkdtemp(prefix="breakwatch-"), "store.db")
        self._remove_copy = weakref.finalize(self, shutil.rmtree, copy.parent, ignore_errors=True)
        if can_write:  # a host may be writing to it
            with closing(_connect(path)) as source, closing(_connect(copy)) as target:
                source.backup(target)
        else:
            shutil.copyfile(path, copy)
            if _has_log(path):
                shutil.copyfile(_log_of(path), _log_of(copy))
        self._copy_serves_until = time.monotonic() + _COPY_SECONDS + _COPY_USES * (time.monotonic() - started)
        return _connect(copy)

    def _discard_copy(self) -> None:
        if self._remove_copy:
            self._remove_copy()
        self._remove_copy, self._copy_serves_until = None, 0

    def _identity(self, path: Path) -> tuple[object, ...]:
        """Changes when the file is replaced, and for a read-only one when anybody writes to it."""
        status = path.stat()
        if self._is_read_only:
            return status.st_ino, status.st_mtime_ns, _has_log(path) and self.last_written_at()
        return (status.st_ino,)

    def require_migratable(self, connection: sa.Connection, *, is_wanted: bool) -> None:
        if not (is_wanted or self._remove_copy):
            raise OlderStore(self.name)

    def adopt(self, connection: sa.Connection) -> None:
        if self._is_read_only:
            return
        with closing(connection.connection.cursor()) as cursor:
            if cursor.execute("PRAGMA journal_mode").fetchone()[0] not in ("wal", "memory"):
                cursor.executescript("PRAGMA page_size=8192; PRAGMA auto_vacuum=INCREMENTAL; PRAGMA journal_mode=WAL")
            cursor.executescript(
                "PRAGMA synchronous=NORMAL; PRAGMA journal_size_limit=4194304; PRAGMA secure_delete=ON"
            )

    def channel(self, connection: sa.Connection) -> Channel:
        return Channel(connection)

    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        # Any wait for a lock happens here, where the transaction can still be started again. One that reads first
        # and then writes would fail at once if another got in between.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
        if not write:
            connection.exec_driver_sql("PRAGMA schema_version").close()

    def require_writable(self) -> None:
        if self._is_read_only:
            raise OlderStore(self.name) if self._path and _can_write(self._path) else self._cannot_write()

    def must_reconnect(self) -> bool:
        try:
            is_replaced = self._path is not None and self._identity(self._path) != self._opened
        except FileNotFoundError:
            return True
        return is_replaced and time.monotonic() >= self._copy_serves_until

    def explain(self, error: BaseException) -> StoreError | None:
        if not isinstance(error, sqlite3.Error):
            return None
        code = getattr(error, "sqlite_errorname", "")
        if code.startswith("SQLITE_BUSY"):
            return StoreBusy(f"{self.name}: {error}")
        if isinstance(error, sqlite3.IntegrityError | sqlite3.DataError):
            return RowRefused(f"{self.name}: {error}")
        if self._path and code.startswith(("SQLITE_IOERR", "SQLITE_FULL", "SQLITE_CANTOPEN", "SQLITE_READONLY")):
            if not _can_write(self._path):
                return self._cannot_write()
            if code.startswith("SQLITE_IOERR"):
                return StoreError(f"{self.name}: {error} ({code}). Check the disk, and any quota or file size limit")
        return StoreError(f"{self.name}: {error}")

    def _cannot_write(self) -> StoreError:
        if self._path and _is_full(self._path):
            return StoreError(f"{self.name}: the disk is full. Free some space on it")
        return StoreError(f"{self.name}: it or its folder is read-only")

    def among(self, column: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
        return column.in_(sa.select(sa.column("value")).select_from(sa.func.json_each(sa.bindparam("keys"))))

    def table_of_keys(self) -> Any:
        return sa.func.json_each(sa.bindparam("keys")).table_valued("value")

    def keys(self, keys: Sequence[int]) -> Any:
        return str(list(keys))

    def size(self, connection: sa.Connection) -> int:
        used = "SELECT (page_count - freelist_count) * page_size"
        tables = "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        return int(connection.exec_driver_sql(f"{used} {tables}").scalar_one())

    def release_space(self, connection: sa.Connection) -> None:
        with closing(connection.connection.cursor()) as cursor:
            cursor.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(PASSIVE)")

    def last_written_at(self) -> float:
        try:
            return _log_of(self._path).stat().st_mtime if self._path else 0
        except OSError:
            return 0

    def make_durable(self) -> None:
        """Commits do not wait for the disk, which keeps the write lock short. The log holds no lock to disturb."""
        if self._path is not None:
            with suppress(FileNotFoundError), _log_of(self._path).open("rb+") as log:
                os.fsync(log.fileno())


def _connect(path: Path, query: str = "") -> sqlite3.Connection:
    address = f"{path.as_uri()}?{query}"
    return sqlite3.connect(address, timeout=0, isolation_level=None, check_same_thread=False, uri=True)


def _log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def _has_log(path: Path) -> bool:
    """An empty one, which a writer leaves on a full disk, holds nothing, and reading it would take space."""
    try:
        return _log_of(path).stat().st_size > 0
    except OSError:
        return False


def _read_only(path: Path) -> str:
    return "mode=ro" if _has_log(path) else "immutable=1"


def _revision_in(path: Path, query: str = "") -> str | None:
    with closing(_connect(path, query)) as probe:
        if not probe.execute("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'").fetchall():
            return None
        return next((row[0] for row in probe.execute("SELECT * FROM alembic_version").fetchall()), None)


def _is_older(path: Path) -> bool:
    return str(_revision_in(path) or schema.REVISION) < schema.REVISION


def _peek_revision(path: Path) -> str | None:
    """Without changing or making any file. None if it cannot be read so."""
    with suppress(sqlite3.Error):
        return _revision_in(path, _read_only(path))
    return None


def _is_full(path: Path) -> bool:
    try:
        return shutil.disk_usage(path.parent).free < _FULL_BELOW_BYTES
    except OSError:
        return False


def _can_write(path: Path) -> bool:
    return os.access(path, os.W_OK) and os.access(path.parent, os.W_OK) and not _is_full(path)
