"""Plans that a report has made, kept as opaque values so that the next report need not replay the traffic again."""

import time

import sqlalchemy as sa

from breakwatch.core.words import utf8
from breakwatch.detector import key_of
from breakwatch.storage.engines.database import Database
from breakwatch.storage.engines.statements import insert_or_replace_in
from breakwatch.storage.format import schema

_KEPT_SECONDS = 86400
_SET = insert_or_replace_in(schema.plans)
_plan = schema.plans.c


def kept_plans(database: Database, name: str) -> bytes | None:
    with database.transaction() as connection:
        data: bytes | None = connection.scalar(sa.select(_plan.data).where(_plan.name == key_of(utf8(name))))
    return data


def keep_plans(database: Database, name: str, data: bytes) -> None:
    with database.change():
        database.execute(schema.plans.delete().where(_plan.made_at < time.time() - _KEPT_SECONDS))
        database.insert(_SET, [{"name": key_of(utf8(name)), "made_at": time.time(), "data": data}])
