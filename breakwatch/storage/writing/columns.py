"""A judgement as the columns of `turns` and the rows of `findings`."""

import json
from dataclasses import fields
from typing import Any

import msgspec

from breakwatch.core.leads import SEPARATOR
from breakwatch.core.verdict import Finding, alarms, place_of
from breakwatch.detector import Judgement, Parsed
from breakwatch.providers import Role
from breakwatch.storage.engines.statements import insert_into
from breakwatch.storage.format import encodings, schema
from breakwatch.storage.format.encodings import TurnRecord
from breakwatch.storage.tables.contents import ContentWriter

INSERT_FINDINGS = insert_into(schema.findings)

_OF_VERDICT = "parent provider model response_id service release static_hash status evidence workload".split()
_OF_FINDING = [field.name for field in fields(Finding)]


def content_columns(
    contents: ContentWriter,
    judgement: Judgement,
    parsed: Parsed | None,
    envelope: bytes,
    status: int,
    error: str | None,
) -> dict[str, bytes]:
    """Has `contents` store what they refer to."""
    turn = judgement.turn
    trees = [contents.put_field(field, parsed) for field in turn.fields]
    pieces = judgement.pieces and contents.put_pieces(
        (i for field in turn.fields for i in field.items), judgement.pieces
    )
    record = TurnRecord(
        [field for _, field in trees],
        encodings.reply_record(turn.reply),
        turn.opening_replies,
        status,
        error,
        encodings.view_record(turn.view),
    )
    refs = b"".join([envelope, *(root for root, _ in trees), pieces or b""])
    return {"refs": refs, "record": msgspec.msgpack.encode(record)}


def request_columns(contents: ContentWriter, judgement: Judgement, parsed: Parsed) -> dict[str, Any]:
    """All that comes from the exchange, but for its time."""
    turn, exchange, provenance = judgement.turn, parsed.exchange, judgement.turn.provenance
    return {
        **content_columns(contents, judgement, parsed, contents.put_envelope(parsed), exchange.status, exchange.error),
        "first_byte": turn.first_byte,
        "duration": exchange.duration,
        "tags": json.dumps(provenance.tags) if provenance.tags else None,
        "label": provenance.conversation,
        "origin": provenance.origin,
        "library_frame": provenance.library_frame,
        "span": provenance.span,
        "folder": provenance.folder,
        "run_id": provenance.run_id,
        "traceparent": provenance.traceparent,
        "has_text": parsed.mode == "text",
        "is_opaque": parsed.mode == "opaque",
        "family": turn.family,
        "sub_agent": 1 if turn.context.agent else 0,
        "tools": turn.layout.roles.count(Role.TOOLS),
    }


def verdict_columns(judgement: Judgement) -> dict[str, Any]:
    verdict = judgement.verdict
    return {
        **{name: getattr(verdict, name) for name in (*_OF_VERDICT, "provider_reason", "provider_agrees")},
        **{name: getattr(verdict.tokens, name) for name in ("input", "read", "write", "reusable", "lost")},
        **judgement.bill._asdict(),
        "thread": judgement.turn.thread,
        "sibling": judgement.turn.sibling,
        "horizon": judgement.parent and judgement.parent.end,
        "unseen": " ".join(verdict.unseen) or None,
        "events": None if judgement.events is None else SEPARATOR.join(judgement.events),
        "alarm": bool(alarming := alarms(verdict)),
        "avoidable": sum(each.lost for each in alarming),
    }


def finding_rows(judgement: Judgement) -> list[dict[str, Any]]:
    return [
        {name: getattr(finding, name) for name in _OF_FINDING}
        | {"turn": judgement.turn.id, "rank": rank, "place": place_of(finding), "terms": json.dumps(finding.terms)}
        for rank, finding in enumerate(judgement.verdict.findings)
    ]
