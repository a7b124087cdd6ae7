"""A store on a PostgreSQL server. Its tables have a schema of their own, so they can share the host's database."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import sqlalchemy as sa
from sqlalchemy.pool import NullPool

from breakwatch.storage.engines.channel import Channel
from breakwatch.storage.errors import OlderStore, RowRefused, StoreBusy, StoreConflict, StoreError, StoreUnreachable
from breakwatch.storage.format import schema

_TURN_BYTES = 1000  # a turn's row, with its findings and its share of the totals
_KEYS_BYTES = 1000  # its rows in the detector's indexes, which go with its content
# A network that goes silent must end in an error, not in a sidecar that waits for ever.
_NETWORK = {"connect_timeout": "3", "keepalives_idle": "10", "tcp_user_timeout": "15000"}

_MAY_USE_SCHEMA = "SELECT has_schema_privilege(to_regnamespace('breakwatch'), 'USAGE')"  # null if there is none
_HAS_STORE = "SELECT to_regclass('breakwatch.turns') IS NOT NULL"
_OWNS_STORE = "SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = to_regclass('breakwatch.turns')"
_MAY_MAKE_STORE = (
    "SELECT coalesce(has_schema_privilege(to_regnamespace('breakwatch'), 'CREATE'), "
    "has_database_privilege(current_database(), 'CREATE'))"
)
_SEE_GRANTS = "docs/production.md lists the grants"

# By the start of the SQLSTATE code. A connection that fails or is lost has none.
_ERRORS: dict[tuple[str, ...], type[StoreError]] = {
    ("55P03",): StoreBusy,  # a lock's timeout
    ("40",): StoreConflict,
    ("22", "23", "54"): RowRefused,  # a bad value, a constraint, a value too large to index
    ("08", "57P", "25P03"): StoreUnreachable,  # the server is going or has gone, or it closed an idle session
}


class Postgres:
    has_parallel_writers = has_lateral_joins = True
    own_slot = sa.literal_column("current_setting('breakwatch.slot')::bigint", sa.BigInteger)

    def __init__(self, url: sa.URL) -> None:
        from sqlalchemy.dialects import postgresql

        self.insert = postgresql.insert
        self.name = sa.URL.create("postgresql", host=url.host, port=url.port, database=url.database).render_as_string()
        self._url = url.set(drivername="postgresql+psycopg", query={**_NETWORK, **url.query})

    def connect(self, *, create: bool) -> sa.Connection:
        try:
            # A pooler in transaction mode would show one process's prepared statements to another.
            options = {"prepare_threshold": None, "autocommit": True}  # `begin` and the channel send their own BEGIN
            engine = sa.create_engine(self._url, poolclass=NullPool, hide_parameters=True, connect_args=options)
        except ImportError:
            raise StoreError(f"{self.name}: install breakwatch with its `postgres` extra") from None
        except (sa.exc.ArgumentError, ValueError):
            raise StoreError(f"{self.name}: the hosts and ports in the URL cannot be read") from None
        from breakwatch.storage.engines.postgres_channel import agree_on_encoding

        # Ahead of SQLAlchemy's own first queries, which fail on a SQL_ASCII connection.
        sa.event.listen(engine, "connect", lambda driver, _: agree_on_encoding(driver), insert=True)
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(engine.connect())
            # A schema that the role may not use is left out of the search path, so the store would look empty.
            if _ask(connection, _MAY_USE_SCHEMA) is False:
                raise StoreError(f"{self.name}: this role needs USAGE on the schema breakwatch. {_SEE_GRANTS}")
            on_failure.pop_all()
        return connection

    def require_migratable(self, connection: sa.Connection, *, is_wanted: bool) -> None:
        if not (is_wanted and _ask(connection, _OWNS_STORE)):
            raise OlderStore(self.name)

    def adopt(self, connection: sa.Connection) -> None:
        if _ask(connection, _HAS_STORE):
            return
        if not _ask(connection, _MAY_MAKE_STORE):
            raise StoreError(
                f"{self.name}: there is no store here, and this role may not create one. "
                f"Run `breakwatch upgrade` as a role that may. {_SEE_GRANTS}"
            )
        with connection.begin():
            self.begin(connection, write=True)
            # IF NOT EXISTS would need the right to create schemas even where this one exists.
            if not connection.exec_driver_sql("SELECT to_regnamespace('breakwatch')").scalar():
                connection.exec_driver_sql("CREATE SCHEMA IF NOT EXISTS breakwatch")

    def channel(self, connection: sa.Connection) -> Channel:
        from breakwatch.storage.engines.postgres_channel import PostgresChannel  # it needs the `postgres` extra

        return PostgresChannel(connection)

    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        from breakwatch.storage.engines.postgres_channel import IDLE_LIMIT, SETTINGS, STORE_LOCK

        level = "READ COMMITTED" if write else "REPEATABLE READ READ ONLY"
        alone = f", {IDLE_LIMIT}; SELECT pg_advisory_xact_lock({STORE_LOCK})" if write else ""
        connection.exec_driver_sql(f"BEGIN ISOLATION LEVEL {level}; SELECT {SETTINGS}{alone}")

    def require_writable(self) -> None:
        """The server says so itself."""

    def must_reconnect(self) -> bool:
        return False

    def explain(self, error: BaseException) -> StoreError | None:
        if not type(error).__module__.startswith("psycopg"):
            return None
        code = getattr(error, "sqlstate", None)
        kind = next((kind for starts, kind in _ERRORS.items() if (code or "").startswith(starts)), StoreError)
        if code is None and type(error).__name__ in ("OperationalError", "ConnectionTimeout"):
            kind = StoreUnreachable
        reason = str(error).partition("\n")[0]  # PostgreSQL goes on to quote the row
        return kind(f"{self.name}: {reason}")

    def among(self, column: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
        return column == sa.any_(sa.cast(sa.bindparam("keys"), sa.ARRAY(sa.BigInteger)))

    def table_of_keys(self) -> Any:
        keys = sa.func.unnest(sa.cast(sa.bindparam("keys"), sa.ARRAY(sa.BigInteger)))
        return keys.table_valued("value").render_derived()

    def keys(self, keys: Sequence[int]) -> Any:
        return list(keys)

    def size(self, connection: sa.Connection) -> int:
        """Counted from the rows: PostgreSQL's files do not shrink, so their size would never come under a cap."""
        of_turns = sa.func.sum(sa.case((schema.HAS_CONTENT, _TURN_BYTES + _KEYS_BYTES), else_=_TURN_BYTES))
        return sum(
            int(connection.scalar(sa.select(part)) or 0) for part in (sa.func.sum(schema.OBJECT_BYTES), of_turns)
        )

    def release_space(self, connection: sa.Connection) -> None:
        """Autovacuum makes the space reusable."""

    def last_written_at(self) -> float:
        return 0

    def make_durable(self) -> None:
        """A commit has waited for the disk already."""


def _ask(connection: sa.Connection, query: str) -> Any:
    with connection.begin():
        return connection.exec_driver_sql(query).scalar()
