"""Makes a new store, and brings an older one up to date without locking older releases out of it.

Format 0001 is migrated to 0002 by Alembic. The release that brought 0002 refuses any other revision, so each later
change is a *step* of additions, and is recorded in a table that this release does not read. A step adds tables, and
columns that are nullable or have a default. So an older release goes on writing rows without them, and every release
ignores the steps that it does not know.
"""

import importlib
import sys
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.schema import CreateColumn

from breakwatch.core import threads
from breakwatch.storage.errors import StoreError
from breakwatch.storage.format import schema

_MIGRATIONS = "breakwatch.migrations"

# In order. A released step is never edited.
STEPS: tuple[tuple[sa.Table | sa.Column[Any], ...], ...] = (
    (
        schema.additions,
        schema.plans,
        schema.turns.c.is_opaque,
        schema.turns.c.avoidable,
        schema.findings.c.lost,
        schema.findings.c.lead,
        schema.turns.c.events,
        schema.turns.c.library_frame,
    ),
)


class Format(NamedTuple):
    revision: str
    steps: int

    @property
    def is_current(self) -> bool:
        return self.steps >= len(STEPS)


def format_of(connection: sa.Connection, name: str) -> Format | None:
    """None for an empty database. Raises if the database is not one that this release may change."""
    tables = sa.inspect(connection).get_table_names()
    if not tables:
        return None
    if not {schema.version.name, schema.turns.name, schema.state.name} <= set(tables):
        raise StoreError(f"{name}: this is another program's database, so it was left as it is")
    revision = str(connection.scalar(sa.select(schema.version)))
    if not revision.isdecimal() or int(revision) > int(schema.REVISION):
        raise StoreError(f"{name}: this store was written by a newer breakwatch. Upgrade to use it")
    count = sa.select(sa.func.count()).select_from(schema.additions)
    return Format(revision, connection.scalar(count) or 0 if schema.additions.name in tables else 0)


def bring_up_to_date(connection: sa.Connection, name: str) -> None:
    """Under the store's write lock. It looks again, since another process may have been first."""
    if (found := format_of(connection, name)) is None:
        _create(connection)
        return
    if found.revision != schema.REVISION:
        if threads.is_own() and _MIGRATIONS not in sys.modules:  # it has appeared since the libraries were loaded
            raise StoreError(f"{name}: this store has an old format. Run `breakwatch info` on it, which upgrades it")
        load_migrations().upgrade(connection)
    for number, step in enumerate(STEPS[found.steps :], found.steps + 1):
        for addition in step:
            _add(connection, addition)
        connection.execute(schema.additions.insert().values(step=number))


def load_migrations() -> Any:
    """Alembic takes half a second to import, which a store that needs no migration is spared."""
    return importlib.import_module(_MIGRATIONS)


def _create(connection: sa.Connection) -> None:
    schema.metadata.create_all(connection, checkfirst=False)
    schema.version.create(connection)
    connection.execute(schema.version.insert().values(version_num=schema.REVISION))
    connection.execute(schema.state.insert().values({c.name: 0 for c in schema.state.c if not c.nullable}))
    connection.execute(schema.additions.insert(), [{"step": number + 1} for number in range(len(STEPS))])


def _add(connection: sa.Connection, addition: sa.Table | sa.Column[Any]) -> None:
    if isinstance(addition, sa.Table):
        addition.create(connection)
    else:
        column = CreateColumn(addition).compile(dialect=connection.dialect)
        connection.exec_driver_sql(f"ALTER TABLE {addition.table.name} ADD COLUMN {column}")
