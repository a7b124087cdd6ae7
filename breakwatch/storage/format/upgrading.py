"""Makes a new store, and has Alembic migrate an older one."""

import sqlalchemy as sa

from breakwatch.storage.errors import StoreError
from breakwatch.storage.format import schema


def revision_of(connection: sa.Connection, name: str) -> str | None:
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


def bring_up_to_date(connection: sa.Connection, name: str) -> None:
    """Under the store's write lock. It looks again, since another process may have been first."""
    if (revision := revision_of(connection, name)) is None:
        _create(connection)
    elif revision != schema.REVISION:
        from breakwatch import migrations  # Alembic takes half a second to import

        migrations.upgrade(connection)


def _create(connection: sa.Connection) -> None:
    schema.metadata.create_all(connection, checkfirst=False)
    schema.version.create(connection)
    connection.execute(schema.version.insert().values(version_num=schema.REVISION))
    connection.execute(schema.state.insert().values({c.name: 0 for c in schema.state.c if not c.nullable}))
