"""Rebuilds stored turns as exchanges that are judged as the originals were."""

import json
from collections.abc import Collection
from typing import Any

import msgspec
import sqlalchemy as sa

from breakwatch.core.credentials import MASK_START
from breakwatch.core.exchange import Exchange
from breakwatch.detector import Item, Source, key_of, memo
from breakwatch.providers import wire
from breakwatch.storage.engines.database import Database
from breakwatch.storage.format import encodings, schema
from breakwatch.storage.format.encodings import TurnRecord
from breakwatch.storage.reading.history import StoredHistory
from breakwatch.storage.tables.contents import Damaged, decode

_MAX_REMEMBERED_TOKENS = 20_000_000
_ITEM_OVERHEAD_TOKENS = 30
_STAMPED = "at", "duration", "response_id", "model", "input", "read"


class Exporter:
    def __init__(self, history: StoredHistory) -> None:
        self._history = history
        self._values = memo(_MAX_REMEMBERED_TOKENS, _size_of)  # each turn of a conversation repeats its items

    def exchange_of(self, turn_id: int) -> Exchange | None:
        """None if the turn has been pruned, is damaged, or has no text."""
        with self._history.database.transaction() as connection:
            row = connection.execute(sa.select(schema.turns).where(schema.turns.c.id == turn_id)).first()
            if row is None or (turn := next(self._history.load([turn_id]), None)) is None:
                return None
            key, record = encodings.split(row.refs)[0], decode(row.record, TurnRecord)
            envelope = self._history.contents.envelopes([key])[key]
            if envelope.members is None:
                return None
            try:
                values = [(field, list(map(self._value_of, field.items))) for field in turn.fields if not field.held]
            except Damaged:
                self._history.damaged.add(turn_id)
                return None
        fields = {field.name: items if field.is_list else items[0] for field, items in values}
        request = wire.join_request(json.loads(envelope.members), fields)
        return Exchange(
            url=turn.context.url,
            dialect=turn.context.dialect,
            request=request,
            request_headers=envelope.headers,
            status=record.status,
            error=record.error,
            time=row.time,
            first_byte=row.first_byte,
            duration=row.duration,
            provenance=turn.provenance._replace(exported_workload=turn.workload),
            labels={each.block.digest.hex(): each.block.label for each in turn.layout.setup if each.block.label},
            view=turn.view,
            exported_others=turn.context.others,
            exported_row=(row.id, _stamp_of(row)) if MASK_START.encode() in request else None,
            reply_summary=msgspec.json.encode(encodings.reply_record(turn.reply)),
        )

    def _value_of(self, item: Item) -> Any:
        if (found := self._values.get(item.key)) is None:
            if not isinstance(content := self._history.contents.content(item), Source):
                raise Damaged
            found = self._values[item.key] = item, content.value
        return found[1]


def still_stored(database: Database, exported: Collection[tuple[int, int]]) -> set[tuple[int, int]]:
    """Which of these ids and stamps are this store's own turns.

    A masked request has another fingerprint than its original. An export cannot carry the original's, because a guessed
    password could be checked against it.
    """
    turn = schema.turns.c
    query = sa.select(turn.id, *(turn[name] for name in _STAMPED)).where(turn.id.in_([id for id, _ in exported]))
    with database.transaction() as connection:
        return {(row.id, _stamp_of(row)) for row in connection.execute(query)}.intersection(exported)


def _stamp_of(row: sa.Row[Any]) -> int:
    return key_of(repr([getattr(row, name) for name in _STAMPED]).encode())


def _size_of(remembered: tuple[Item, Any]) -> int:
    return sum(remembered[0].run.estimates) + _ITEM_OVERHEAD_TOKENS
