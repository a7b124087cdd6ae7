"""One connection to a store: opening it safely, transactions, and errors that a user can read."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from breakwatch.core import threads
from breakwatch.storage import schema
from breakwatch.storage.engines import Engine, engine_for
from breakwatch.storage.errors import NoStore, StoreBusy, StoreError, StoreUnreachable

Statement = Callable[[Engine], sa.ClauseElement]

LOCK_WAIT_SECONDS = 2
_LOCK_POLL_SECONDS = 0.003
_compiled: dict[tuple[Statement, type], tuple[str, dict[str, Any]]] = {}


class Database:
    """Connects on first use and again after any error, so recording resumes when a fault ends."""

    def __init__(self, location: str, *, create: bool, patience: float = LOCK_WAIT_SECONDS) -> None:
        self.location = location
        self.patience = patience  # for how many seconds to go on asking for a lock that others hold
        self.engine = engine_for(location)
        self.name = self.engine.name
        self.connections = 0  # how many were opened; a new one may lead to a new file
        self._create = create
        self._connection: sa.Connection | None = None
        self._cursor: Any = None
        self._lock = threads.new_reentrant_lock()
        self._depth = 0

    @property
    def connection(self) -> sa.Connection:
        assert self._connection is not None, "used outside a transaction"
        return self._connection

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sa.Connection]:
        """One inside another joins it."""
        with self._lock:
            if self._depth:
                yield self.connection
                return
            with self._errors(), ExitStack() as stack:
                deadline = time.monotonic() + self.patience
                while not self._enter(stack, write=write, may_wait=time.monotonic() < deadline):
                    threads.sleep(_LOCK_POLL_SECONDS)
                yield self.connection

    def _enter(self, stack: ExitStack, *, write: bool, may_wait: bool) -> bool:
        """False if it is worth trying again."""
        is_reused = self._connection is not None and not self.engine.must_reconnect()
        try:
            with self._errors():
                if not is_reused:
                    self._open()
                if write:
                    self.engine.require_writable()
                stack.enter_context(self._begin(write=write))
        except StoreBusy:
            if not may_wait:
                raise
            return False
        except StoreUnreachable:
            if not is_reused:  # servers, poolers and firewalls all close connections that stand idle
                raise
            return False
        return True

    @contextmanager
    def _begin(self, *, write: bool) -> Iterator[None]:
        self._depth += 1
        try:
            with self.connection.begin():
                self.engine.begin(self.connection, write=write)
                yield
        finally:
            self._depth -= 1

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except Exception as error:
            cause = getattr(error, "orig", None) or error
            explained = self.engine.explain(cause)
            if explained is None and self._connection is None and isinstance(cause, OSError):
                explained = StoreError(f"{self.name}: {cause.strerror}")
            if explained is None:
                raise
            if not isinstance(explained, StoreBusy):
                self.close()
            raise explained from None

    def _open(self) -> None:
        self.close()
        self._connection = self.engine.connect(create=self._create)
        self.connections += 1
        try:
            self._cursor = self._connection.connection.cursor()
            with self._begin(write=False):
                revision = self._revision()
            if revision is None and not self._create:
                raise NoStore(f"{self.name}: nothing has been recorded here yet")
            self.engine.adopt(self._connection)
            if revision != schema.REVISION:
                with self._begin(write=True):
                    self._bring_up_to_date()
        except BaseException:
            self.close()
            raise

    def _revision(self) -> str | None:
        """None for an empty database. Raises if the database is not one that this version may change."""
        tables = sa.inspect(self.connection).get_table_names()
        if not tables:
            return None
        if not {schema.version.name, schema.turns.name, schema.state.name} <= set(tables):
            raise StoreError(f"{self.name}: this is another program's database, so it was left as it is")
        revision = str(self.connection.scalar(sa.select(schema.version)))
        # Revisions are numbered in order.
        if not revision.isdecimal() or int(revision) > int(schema.REVISION):
            raise StoreError(f"{self.name}: this store was written by a newer breakwatch. Upgrade to use it")
        return revision

    def _bring_up_to_date(self) -> None:
        revision = self._revision()  # again, under the lock: another process may have been first
        if revision is None:
            # Alembic takes half a second to import and keeps global state, so a new store is made without it.
            schema.metadata.create_all(self.connection, checkfirst=False)
            schema.version.create(self.connection)
            self.connection.execute(schema.version.insert().values(version_num=schema.REVISION))
            self.connection.execute(schema.state.insert().values({c.name: 0 for c in schema.state.c if not c.nullable}))
        elif revision != schema.REVISION:
            from breakwatch import migrations

            migrations.upgrade(self.connection)

    def rows(self, statement: Statement, **parameters: Any) -> list[tuple[Any, ...]]:
        """Runs a statement of the write path. Compiled once and sent straight to the driver, it costs a tenth."""
        text, constants = self._compile(statement)
        self._cursor.execute(text, {**constants, **parameters})
        return self._cursor.fetchall() if self._cursor.description else []

    def each(self, statement: Statement, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            self._cursor.executemany(self._compile(statement)[0], rows)

    def _compile(self, statement: Statement) -> tuple[str, dict[str, Any]]:
        key = statement, type(self.engine)
        if key not in _compiled:
            compiled = statement(self.engine).compile(dialect=self.connection.dialect)
            _compiled[key] = str(compiled), dict(compiled.params or {})
        return _compiled[key]

    def size(self) -> int:
        with self.transaction() as connection:
            return self.engine.size(connection)

    def release_space(self) -> None:
        with self._lock, self._errors():
            if self._connection is not None:
                self.engine.release_space(self._connection)

    def make_durable(self) -> None:
        self.engine.make_durable()

    def close(self) -> None:
        with self._lock:
            connection, self._connection, self._cursor = self._connection, None, None
            if connection is not None:
                with suppress(sa.exc.SQLAlchemyError):
                    connection.close()
