"""One connection to a store: opening it safely, transactions, and errors that a user can read."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from breakwatch.core import threads
from breakwatch.storage.engines.channel import Channel, Lock, Parameters, Rows, Sql
from breakwatch.storage.engines.choice import engine_for
from breakwatch.storage.engines.statements import Answer, Question, Statement
from breakwatch.storage.errors import NoStore, StoreBusy, StoreConflict, StoreError, StoreUnreachable
from breakwatch.storage.format import schema

LOCK_WAIT_SECONDS = 2
_LOCK_POLL_SECONDS = 0.003
_MAX_CONFLICTS = 20
_compiled: dict[tuple[Statement, type], tuple[str, dict[str, Any]]] = {}


class Database:
    """Connects on first use and again after any error, so recording resumes when a fault ends.

    With `create`, it makes the store or migrates it. Without, it leaves the format alone, since a migration would cut
    off the hosts that record with an older release.
    """

    def __init__(self, location: str, *, create: bool, patience: float = LOCK_WAIT_SECONDS) -> None:
        self.location = location
        self.patience = patience  # for how many seconds to go on asking for a lock that others hold
        self.engine = engine_for(location)
        self.name = self.engine.name
        self.connections = 0  # how many were opened; a new one may lead to a new file
        self.revision_found: str | None = None  # when it was last opened, before any migration
        self._create = create
        self._connection: sa.Connection | None = None
        self._channel: Channel | None = None
        self._lock = threads.new_reentrant_lock()
        self._depth = 0

    @property
    def connection(self) -> sa.Connection:
        """For reading. A write goes through `write`, `insert` or `execute`."""
        assert self._connection is not None, "used outside a transaction"
        self.channel.resume()
        return self._connection

    @property
    def channel(self) -> Channel:
        assert self._channel is not None, "used outside a transaction"
        return self._channel

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """For reading. One inside another joins it."""
        with self._held(lambda connection: self.engine.begin(connection, write=False)):
            yield self.connection

    @contextmanager
    def change(self, expected: Iterable[Question[Any]] = (), *, alone: bool = False) -> Iterator[None]:
        """For writing. Its reads may not see its own writes before `publish`, which is also its last act.

        `expected` are the first questions that it will ask. With `alone`, no other writer commits while it does.
        """

        def begin(connection: sa.Connection) -> None:
            self.engine.require_writable()
            self.channel.begin_change(self._as_sql(expected), alone=alone)

        with self._held(begin):
            yield
            self.publish()

    @contextmanager
    def _held(self, begin: Callable[[sa.Connection], None]) -> Iterator[None]:
        with self._lock:
            if self._depth:
                yield
                return
            with self._errors(), ExitStack() as stack:
                deadline = time.monotonic() + self.patience
                while not self._enter(stack, begin, may_wait=time.monotonic() < deadline):
                    threads.sleep(_LOCK_POLL_SECONDS)
                yield

    def _enter(self, stack: ExitStack, begin: Callable[[sa.Connection], None], *, may_wait: bool) -> bool:
        """False if it is worth trying again."""
        is_reused = self._connection is not None and not self.engine.must_reconnect()
        try:
            with self._errors():
                if not is_reused:
                    self._open()
                stack.enter_context(self._begun(begin))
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
    def _begun(self, begin: Callable[[sa.Connection], None]) -> Iterator[None]:
        assert self._connection is not None
        self._depth += 1
        try:
            with self._connection.begin():
                begin(self._connection)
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
            self._channel = self.engine.channel(self._connection)
            with self._begun(partial(self.engine.begin, write=False)):
                found = _revision_of(self.connection, self.name)
            if found is None and not self._create:
                raise NoStore(f"{self.name}: nothing has been recorded here yet")
            if found not in (None, schema.REVISION):
                self.engine.require_migratable(self._connection, is_wanted=self._create)
            self.engine.adopt(self._connection)
            self.revision_found = found
            if found != schema.REVISION:
                with self._begun(partial(self.engine.begin, write=True)):
                    _bring_up_to_date(self.connection, self.name)
        except BaseException:
            self.close()
            raise

    def answer(self, question: Question[Answer]) -> Answer:
        return question.answer_of(self.channel.rows(self._sql(question.statement, question.parameters)))

    def expect(self, questions: Iterable[Question[Any]]) -> None:
        """Says what will be asked, which saves round trips and changes no answer."""
        self.channel.expect(self._as_sql(questions))

    def write(self, statement: Statement, **parameters: Any) -> None:
        self.channel.write(self._sql(statement, parameters))

    def insert(self, statement: Statement, rows: Sequence[Parameters]) -> None:
        """All rows have the same keys."""
        if rows:
            self.insert_values(statement, names := tuple(rows[0]), list(map(itemgetter(*names), rows)))

    def insert_values(self, statement: Statement, names: tuple[str, ...], rows: Rows) -> None:
        """The same for rows that have their values in the order of `names`, which are quicker to make."""
        if rows:
            self.channel.insert(self._sql(statement, {})[0], names, rows)

    def execute(self, statement: sa.ClauseElement) -> None:
        """A write that is too rare to be worth compiling once."""
        compiled = statement.compile(dialect=self._dialect, compile_kwargs={"render_postcompile": True})
        self.channel.write((str(compiled), compiled.params or {}))

    def lock(self, kind: Lock, keys: Collection[int]) -> None:
        """Until the writes are committed."""
        self.channel.lock(kind, keys)

    def require(self, condition: Statement, **parameters: Any) -> None:
        """Something that was read, and that must still hold when the writes that follow are made."""
        if self.engine.has_parallel_writers:
            self.channel.require(self._sql(condition, parameters))

    def publish(self, expected: Iterable[Question[Any]] = ()) -> None:
        """Later reads see the writes so far, and on a server so do other writers. Raises `StoreConflict`."""
        with self._errors():
            self.channel.publish(self._as_sql(expected))

    def _as_sql(self, questions: Iterable[Question[Any]]) -> Iterator[Sql]:
        return (self._sql(each.statement, each.parameters) for each in questions)

    def _sql(self, statement: Statement, parameters: Parameters) -> Sql:
        if (key := (statement, type(self.engine))) not in _compiled:
            compiled = statement(self.engine).compile(dialect=self._dialect)
            _compiled[key] = str(compiled), dict(compiled.params or {})
        text, constants = _compiled[key]
        values = {**constants, **parameters}
        if "keys" in parameters:
            values["keys"] = self.engine.keys(parameters["keys"])
        return text, values

    @property
    def _dialect(self) -> sa.Dialect:
        assert self._connection is not None
        return self._connection.dialect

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
            connection, self._connection, self._channel = self._connection, None, None
            if connection is not None:
                with suppress(sa.exc.SQLAlchemyError):
                    connection.close()


def despite_conflicts(attempt: Callable[[], Answer]) -> Answer:
    """Runs it again for as long as other writers get in between its reads and its writes, within reason."""
    for _ in range(_MAX_CONFLICTS):
        try:
            return attempt()
        except StoreConflict as conflict:
            reason = str(conflict)
    raise StoreBusy(reason)  # no longer a conflict, so that an attempt around this one is not made again


def _revision_of(connection: sa.Connection, name: str) -> str | None:
    """None for an empty database. Raises if the database is not one that this release may change."""
    tables = sa.inspect(connection).get_table_names()
    if not tables:
        return None
    if not {schema.version.name, schema.turns.name, schema.state.name} <= set(tables):
        raise StoreError(f"{name}: this is another program's database, so it was left as it is")
    revision = str(connection.scalar(sa.select(schema.version)))
    if not revision.isdecimal() or int(revision) > int(schema.REVISION):
        raise StoreError(f"{name}: this store was written by a newer breakwatch. Upgrade to use it")
    return revision


def _bring_up_to_date(connection: sa.Connection, name: str) -> None:
    """Under the store's write lock. It looks again, since another process may have been first."""
    if (revision := _revision_of(connection, name)) is None:
        _create(connection)
    elif revision != schema.REVISION:
        from breakwatch import migrations  # Alembic takes half a second to import

        migrations.upgrade(connection)


def _create(connection: sa.Connection) -> None:
    schema.metadata.create_all(connection, checkfirst=False)
    schema.version.create(connection)
    connection.execute(schema.version.insert().values(version_num=schema.REVISION))
    connection.execute(schema.state.insert().values({c.name: 0 for c in schema.state.c if not c.nullable}))
