"""Rebuilds a stored turn as an exchange that is judged as the original was."""

import json

import msgspec
import sqlalchemy as sa

from breakwatch.exchange import Exchange
from breakwatch.storage import objects, schema
from breakwatch.storage.archive import Archive, Damaged, TurnRecord


def exchange_of(archive: Archive, turn_id: int) -> Exchange | None:
    """None if the turn has been pruned, is damaged, or has no text."""
    with archive.database.transaction() as connection:
        row = connection.execute(sa.select(schema.turns).where(schema.turns.c.id == turn_id)).first()
        if row is None or (turn := archive.load(turn_id)) is None:
            return None
        setup, record = archive.setup(objects.split(row.refs)[0]), msgspec.msgpack.decode(row.record, type=TurnRecord)
        if setup.envelope is None:
            return None
        request = json.loads(setup.envelope)
        for field in [field for field in turn.fields if not field.held]:
            try:
                values = [archive.json_of(item) for item in field.items]
            except Damaged:
                archive.damaged.add(turn_id)
                return None
            outer, _, inner = field.name.partition(".")
            (request[outer] if inner else request)[inner or outer] = values if field.is_list else values[0]
    return Exchange(
        url=turn.context.url,
        dialect=turn.context.dialect,
        request=json.dumps(request, separators=(",", ":")).encode(),
        request_headers=setup.headers,
        status=record.status,
        error=record.error,
        time=row.time,
        first_byte=row.first_byte,
        duration=row.duration,
        conversation=row.label,
        service=row.service,
        release=row.release,
        traceparent=row.traceparent,
        labels={slot.block.digest.hex(): slot.block.label for slot in turn.layout.setup if slot.block.label},
        reply=msgspec.json.encode(turn.reply),
    )
