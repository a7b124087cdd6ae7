"""Parses an exchange into a turn, doing work only for the items that it has not seen before.

An item is found in a memo by the hash of its undecoded bytes. So the cost of a long conversation's next turn is one
pass in C over the body, and the parsing of its newest messages.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from breakwatch.core.exchange import BOUNDARY, ContentMode, Exchange, Provenance, SectionLabel, checked_tags
from breakwatch.core.verdict import trace_id_of
from breakwatch.core.words import safe_name
from breakwatch.detector import hashes
from breakwatch.detector.blocks import Block, Field, Item
from breakwatch.detector.lazy import lazy
from breakwatch.detector.memos import memo
from breakwatch.detector.parse import names
from breakwatch.detector.parse.context import context_of
from breakwatch.detector.parse.sections import Content, Outline, Source, outline_of
from breakwatch.detector.parse.shapes import shapes_of
from breakwatch.detector.parse.tokens import estimate_tokens
from breakwatch.detector.parse.turn import Turn
from breakwatch.providers import Kind, Part, Role, Said, Usage, wire
from breakwatch.providers.rules import RuleBook

_MAX_REMEMBERED_BLOCKS = 40_000
_BLOCK_TOKENS = 3  # the role and separators that a provider adds to each block
_MAX_HEADER = 1000
_MAX_SAID = 16
_MAX_SHAPED_ANSWER = 32_000  # characters


@dataclass(frozen=True, eq=False)
class Parsed:
    """A turn that is yet to be judged, with the exchange and the text that are not kept in memory afterwards."""

    turn: Turn
    exchange: Exchange
    mode: ContentMode
    _request: wire.RawRequest
    _new_items: dict[bytes, Source]  # those that had to be decoded anyway

    @property
    def envelope(self) -> dict[str, Any] | None:
        """The request's members that hold no prompt. None if text is not kept."""
        return self._request.envelope if self.mode == "text" else None

    @property
    def headers(self) -> dict[str, str]:
        """Those that bear on the verdict."""
        sent = self.exchange.request_headers
        return {name: safe_name(value, _MAX_HEADER) or "" for name, value in sent.items() if name != "traceparent"}

    def source(self, item: Item) -> Source | None:
        """None if this request did not send the item."""
        if (source := self._new_items.get(item.key)) is None and item.key in self._slices:
            field, raw = self._slices[item.key]
            source = Source(self.turn.context.dialect, field, wire.decode(raw))
        return source

    def content(self, item: Item) -> Content | None:
        """What may be kept of it."""
        if item.key in self._outlines:
            return self._outlines[item.key]
        if (source := self.source(item)) is None or self.mode == "text":
            return source
        return self._outlines.setdefault(item.key, outline_of(item, source, self.mode))

    @lazy
    def _outlines(self) -> dict[bytes, Outline]:
        return {}

    @lazy
    def _slices(self) -> dict[bytes, tuple[str, wire.Slice]]:
        return {
            item.key: (field.name, raw)
            for field in self.turn.fields
            for item, raw in zip(field.items, self._request.fields[field.name].slices, strict=True)
        }


class Parser:
    def __init__(self, rules: RuleBook, mode: ContentMode) -> None:
        self._rules = rules
        self._mode, self._keeps_text = mode, mode == "text"
        self._items = memo(_MAX_REMEMBERED_BLOCKS, _block_count)

    def remembered(self, key: bytes) -> Item | None:
        return self._items.get(key)

    def parse(self, exchange: Exchange) -> Parsed | None:
        """None if the request asks for no text. Raises `Unreadable`."""
        if (request := wire.split_request(exchange)) is None:
            return None
        new_items: dict[bytes, Source] = {}
        fields = [
            Field(name, self._items_of(request, name, exchange.labels, new_items), raw.is_list)
            for name, raw in request.fields.items()
        ]
        reply, said = wire.read_response(exchange, request.dialect)
        if exchange.is_retrieval and reply.usage.input is None:  # it is still running
            return None
        context = context_of(request, exchange, reply, keeps_text=self._keeps_text)
        if context.has("generate", False) and not reply.usage.input:  # a warm-up's zeros say nothing of the cache
            reply = replace(reply, usage=Usage())
        rules = self._rules.resolve(context.host, context.model, reply.model).as_shown_by(reply.usage)
        if blocks := [part for part in said if part.is_block]:
            fingerprints = [(part.kind, hashes.reply_fingerprint(part)) for part in blocks]
            reply = replace(reply, fingerprints=hashes.lookup_fingerprints(fingerprints))
            if reply.holds_answer and rules.caching == "prefix":
                reply = replace(reply, said=tuple(map(_said, blocks[:_MAX_SAID])))
        turn = Turn(
            context=context,
            fields=fields,
            reply=reply,
            rules=rules,
            time=exchange.time,
            first_byte=exchange.first_byte,
            provenance=_provenance(exchange, keeps_text=self._keeps_text),
            view=exchange.view,
        )
        return Parsed(turn, exchange, self._mode, request, new_items)

    def _items_of(
        self, request: wire.RawRequest, field: str, labels: Mapping[str, SectionLabel], new_items: dict[bytes, Source]
    ) -> list[Item]:
        dialect, slices, remembered = request.dialect, request.fields[field].slices, self._items
        items = []
        for key, raw in zip(hashes.item_keys(slices, dialect.name, field, self._mode), slices, strict=True):
            try:
                items.append(remembered[key])
            except KeyError:
                source = Source(dialect.name, field, wire.decode(raw))
                item = remembered[key] = _item(key, source.parts(), labels, self._mode)
                new_items[item.key] = source
                items.append(item)
        return items


def _said(part: Part) -> Said:
    shapes = shapes_of(part.text) if len(part.text) <= _MAX_SHAPED_ANSWER else ()
    return Said(part.kind, hashes.key_of(hashes.block_digest(part)), shapes)


def _block_count(item: Item) -> int:
    return len(item.blocks) or 1


def _provenance(exchange: Exchange, *, keeps_text: bool) -> Provenance:
    given = exchange.provenance
    traceparent = given.traceparent or exchange.request_headers.get("traceparent")
    return given._replace(
        conversation=safe_name((exchange.titled if keeps_text else None) or given.conversation),
        service=safe_name(given.service),
        release=safe_name(given.release),
        origin=safe_name(given.origin, 400),
        span=safe_name(given.span),
        tags=checked_tags(given.tags),
        exported_workload=safe_name(given.exported_workload, 40),
        traceparent=traceparent if trace_id_of(traceparent) else None,
    )


def _item(key: bytes, parts: Iterable[Part], labels: Mapping[str, SectionLabel], mode: ContentMode) -> Item:
    blocks: list[Block] = []
    markers = []
    for part in parts:
        if part.is_block:
            blocks.append(_block(part, labels, mode))
        if part.marker is not None:
            markers.append((len(blocks), part.marker))
    if any(block.label for block in blocks):
        key = hashes.labelled_item_key(key, [block.label for block in blocks])
    return Item.of(key, tuple(blocks), tuple(markers))


def _block(part: Part, labels: Mapping[str, SectionLabel], mode: ContentMode) -> Block:
    digest, estimate = hashes.block_digest(part), _BLOCK_TOKENS + estimate_tokens(part.text) + part.hidden_tokens
    name = names.veiled(part.name) if mode == "opaque" else part.name
    block = Block(digest, part.role, part.kind, estimate, part.path, name, hashes.reply_fingerprint(part))
    if part.role != Role.SYSTEM or part.kind != Kind.TEXT:
        return block
    static, boundary, _ = part.text.partition(BOUNDARY)
    label = labels.get(digest.hex())
    return msgspec.structs.replace(
        block,
        static_digest=hashes.digest_of(static) if boundary else b"",
        end_hashes=hashes.end_hashes(static),
        label=label and SectionLabel(safe_name(label.name) or "", label.dynamic, safe_name(label.reason) or ""),
    )


def label_key(system_text: str) -> str:
    """What `Exchange.labels` knows a block of system text by."""
    return hashes.block_digest(Part(Role.SYSTEM, Kind.TEXT, system_text)).hex()
