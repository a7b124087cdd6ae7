"""Rebuilds stored turns as exchanges that are judged as the originals were."""

import json
from collections.abc import Collection
from typing import Any

import msgspec
import sqlalchemy as sa
from cachetools import Cache

from breakwatch.core.credentials import MASK_START
from breakwatch.core.exchange import Exchange
from breakwatch.detector import Item, Source, Turn, key_of, memo
from breakwatch.providers import Json, wire
from breakwatch.storage.engines.database import Database
from breakwatch.storage.format import encodings, schema
from breakwatch.storage.format.encodings import EnvelopeRecord, TurnRecord
from breakwatch.storage.reading.history import StoredHistory
from breakwatch.storage.tables.contents import Damaged, decode

_MAX_REMEMBERED_TOKENS = 20_000_000
_ITEM_OVERHEAD_TOKENS = 30
_STAMPED = "at", "duration", "response_id", "model", "input", "read"


class Exporter:
    def __init__(self, history: StoredHistory) -> None:
        self._history = history
        # Each turn of a conversation repeats its items.
        self._sources: Cache[bytes, tuple[Item, Source]] = memo(_MAX_REMEMBERED_TOKENS, _size_of)

    def exchange_of(self, turn_id: int) -> Exchange | None:
        """None if the turn has been pruned, is damaged, or has no text."""
        with self._history.database.transaction() as connection:
            row = connection.execute(sa.select(schema.turns).where(schema.turns.c.id == turn_id)).first()
            if row is None or (turn := next(self._history.load([turn_id]), None)) is None:
                return None
            record = decode(row.record, TurnRecord)
            if (envelope := self._envelope_in(row.refs)).members is None:
                return None
            turn = turn.without_messages() if turn.is_skimmed else turn  # a fold is nothing that was sent
            try:
                request = self.request_of(turn, json.loads(envelope.members))
            except Damaged:
                self._history.damaged.add(turn_id)
                return None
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

    # These are used inside a transaction, and raise `Damaged`.

    def envelope_of(self, turn: Turn) -> EnvelopeRecord:
        query = sa.select(schema.turns.c.refs).where(schema.turns.c.id == turn.id)
        return self._envelope_in(self._history.database.connection.scalar(query))

    def _envelope_in(self, refs: bytes | None) -> EnvelopeRecord:
        if not refs:
            raise Damaged
        key = encodings.split(refs)[0]
        return self._history.contents.envelopes([key])[key]

    def members_of(self, turn: Turn) -> Json:
        """The request's stored members that hold no prompt, such as its model."""
        members: Json = json.loads(self.envelope_of(turn).members or "{}")
        return members

    def request_of(self, turn: Turn, members: Json) -> bytes:
        sent = [
            (field, [self.source_of(item).value for item in field.items]) for field in turn.fields if not field.held
        ]
        fields = {field.name: items if field.is_list else items[0] for field, items in sent}
        return wire.join_request(members, fields)

    def source_of(self, item: Item) -> Source:
        if (found := self._sources.get(item.key)) is None:
            if not isinstance(content := self._history.contents.content(item), Source):
                raise Damaged
            found = self._sources[item.key] = item, content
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
