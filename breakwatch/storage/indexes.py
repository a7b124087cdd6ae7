"""The detector's indexes: the turn under each lineage key, the provider's cache, and turns that lack their parent."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from breakwatch.detector import Entry, Judgement
from breakwatch.storage import schema
from breakwatch.storage.database import Database
from breakwatch.storage.engines import Engine
from breakwatch.storage.statements import insert_or_replace_in

_FILE, _SET_ENTRIES, _AWAIT = map(insert_or_replace_in, (schema.anchors, schema.entries, schema.orphans))


def _filed(engine: Engine) -> sa.Select[Any]:
    return sa.select(schema.anchors).where(engine.among(schema.anchors.c.key))


def _entries(engine: Engine) -> sa.Select[Any]:
    columns = schema.entries.c
    return sa.select(columns.key, *(columns[name] for name in Entry._fields)).where(engine.among(columns.key))


def _take_waiting(engine: Engine) -> Any:
    return schema.orphans.delete().where(engine.among(schema.orphans.c.key)).returning(schema.orphans.c.turn)


def filed_under(database: Database, keys: Sequence[int]) -> dict[int, int]:
    return dict(database.rows(_filed, keys=database.engine.keys(keys)))


def entries(database: Database, keys: Sequence[int]) -> dict[int, Entry]:
    return {row[0]: Entry(*row[1:]) for row in database.rows(_entries, keys=database.engine.keys(keys))}


def take_waiting_for(database: Database, keys: Sequence[int]) -> list[int]:
    """The turns that were waiting for a parent filed under one of `keys`. They wait no longer."""
    return sorted({row[0] for row in database.rows(_take_waiting, keys=database.engine.keys(keys))})


class IndexChanges:
    """What judgements add to the indexes, until it is sent."""

    def __init__(self) -> None:
        self.filed: dict[int, int] = {}
        self.entries: dict[int, tuple[int, Entry]] = {}
        self._waiting: dict[int, int] = {}

    def add(self, judgement: Judgement, *, is_new: bool) -> None:
        turn = judgement.turn.id
        if is_new:  # an old turn must not displace newer ones
            self.filed.update(dict.fromkeys(judgement.keys, turn))
        self.entries.update({key: (turn, entry) for key, entry in judgement.entries.items()})
        self._waiting.update(dict.fromkeys(judgement.missing_parent_keys, turn))

    def send(self, database: Database) -> None:
        database.each(_FILE, [{"key": key, "turn": turn} for key, turn in self.filed.items()])
        database.each(_AWAIT, [{"key": key, "turn": turn} for key, turn in self._waiting.items()])
        entries = [{"key": key, "turn": turn, **entry._asdict()} for key, (turn, entry) in self.entries.items()]
        database.each(_SET_ENTRIES, entries)
