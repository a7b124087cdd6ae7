"""A judgement as the columns of `turns` and the rows of `findings`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from operator import itemgetter
from typing import Any

import msgspec

from breakwatch.core.leads import SEPARATOR
from breakwatch.core.verdict import Finding, alarms, place_of
from breakwatch.detector import Account, Judgement, Parsed, Streak
from breakwatch.providers import Role
from breakwatch.storage.engines.statements import insert_into
from breakwatch.storage.format import encodings, schema
from breakwatch.storage.format.encodings import TurnRecord, UsageRecord
from breakwatch.storage.tables.contents import ContentWriter, decode

INSERT_FINDINGS = insert_into(schema.findings)

# Those in which the turns of a streak differ, in the order in which `steady_rows` gives them.
OWN_COLUMNS = (
    *("id", "parent", "fingerprint", "response_id"),
    *("at", "time", "filed_at", "hour"),
    *("input", "read", "write", "reusable"),
    *("events", "record"),
    *Account._fields,
)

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
    trees = [contents.put_field(field, parsed) for field in (*turn.fields, turn.parent_history) if field]
    pieces = judgement.pieces and contents.put_pieces(
        (i for field in turn.fields for i in field.items), judgement.pieces
    )
    record = TurnRecord(
        [field for _, field in trees],
        encodings.reply_record(turn.reply),
        turn.opening_replies,
        status,
        error,
        encodings.view_record(turn.view) if turn.view else None,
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
        "is_skimmed": turn.is_skimmed,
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
        "duplicate": int(judgement.parent is not None and judgement.parent.is_duplicated_by(judgement.turn)),
        "unseen": " ".join(verdict.unseen) or None,
        "events": None if judgement.events is None else SEPARATOR.join(judgement.events),
        "alarm": bool(alarming := alarms(verdict)),
        "avoidable": sum(each.lost for each in alarming),
    }


def steady_rows(
    first: dict[str, Any], shared: Sequence[str], streak: Streak, fingerprints: Mapping[int, int]
) -> Iterator[tuple[Any, ...]]:
    """Gives each of the streak's later turns its `OWN_COLUMNS`, and then the `shared` ones of the first turn's row."""
    record = decode(first["record"], TurnRecord)
    reply, view = record.reply, record.view
    assert view
    reply.fingerprints = ()
    common = itemgetter(*shared)(first | {"status": "hit", "lost": 0, "avoidable": 0, "alarm": False})
    for turn in streak.turns.values():
        call, usage, time = turn.call, turn.call.usage, turn.call.time
        reply.id, reply.written_long, reply.prompt_usd = call.response_id, call.written_long, call.stated_usd
        reply.usage = UsageRecord(usage.input, usage.read, usage.write, usage.output, False, usage.more_output)
        view.call, view.follows, view.preceded_by = call.view.call, call.follows, call.view.preceded_by
        yield (
            *(turn.id, turn.parent, fingerprints[turn.id], call.response_id),
            *(time, time, time, int(time // 3600)),
            *(usage.input, usage.read, usage.write, usage.read),
            *(SEPARATOR.join(turn.events), msgspec.msgpack.encode(record)),
            *turn.bill,
            *common,
        )


def finding_rows(judgement: Judgement) -> list[dict[str, Any]]:
    return [
        {name: getattr(finding, name) for name in _OF_FINDING}
        | {"turn": judgement.turn.id, "rank": rank, "place": place_of(finding), "terms": json.dumps(finding.terms)}
        for rank, finding in enumerate(judgement.verdict.findings)
    ]
