"""Makes the plain statements of the write path, which `Database.rows` and `Database.each` compile once."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from breakwatch.storage.database import Statement
from breakwatch.storage.engines import Engine


def parameters(names: Iterable[str]) -> dict[str, Any]:
    return {name: sa.bindparam(name, None) for name in names}


def insert_into(table: sa.Table) -> Statement:
    return lambda engine: table.insert().values(parameters(table.c.keys())).inline()


def insert_or_replace_in(table: sa.Table) -> Statement:
    def statement(engine: Engine) -> Any:
        insert = engine.insert(table).values(parameters(table.c.keys())).inline()
        keys = table.primary_key.columns.keys()
        others = {column.name: column for column in insert.excluded if column.name not in keys}
        if not others:
            return insert.on_conflict_do_nothing()
        return insert.on_conflict_do_update(index_elements=keys, set_=others)

    return statement
