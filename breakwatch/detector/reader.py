"""Reads an exchange into a turn, doing work only for the items that it has not seen before.

The body is cut into raw slices, one per item, without being decoded. A slice's hash finds the item in a memo. Only
a new item is parsed, so the cost of a long conversation's next turn is one pass in C over its bytes.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
from xxhash import xxh3_128_digest

from breakwatch.detector import dialects, framing, tokens
from breakwatch.detector.blocks import Block, Field, Item, Kind, Part, Role, digest_of, key_of, make_item, utf8
from breakwatch.detector.context import Context, setting_hash, setting_text
from breakwatch.detector.dialects.base import Dialect, Json, label
from breakwatch.detector.lineage import echo_of, echoes_of
from breakwatch.detector.memo import Memo
from breakwatch.detector.reply import Reply
from breakwatch.detector.rules import RuleBook
from breakwatch.detector.scrub import TOO_DEEP, scrub
from breakwatch.detector.turn import Turn
from breakwatch.endpoints import Endpoint, endpoint_of
from breakwatch.exchange import BOUNDARY, MAX_BODY_BYTES, TOO_LARGE, Exchange, Label, Unreadable
from breakwatch.verdict import trace_id_of

MEMO_BLOCKS = 40_000
_BLOCK_TOKENS = 3  # the role and separators that a provider adds to each block
_SKETCH_CHARACTERS = 200

_NOTHING = msgspec.Raw(), msgspec.Raw(b"null")

Slice = msgspec.Raw | bytes


@dataclass(slots=True)
class Reading:
    """A turn, and the parts of its request that are not kept in memory afterwards."""

    turn: Turn
    envelope: Json
    headers: dict[str, str]  # those that bear on the verdict
    traceparent: str | None
    slices: dict[str, list[Slice]]  # by field, parallel to its items
    parsed: dict[bytes, tuple[str, Any]]  # the field and the JSON of the items that were new, by key
    _sent: dict[bytes, tuple[str, Slice]] | None = None

    def source(self, item: Item) -> tuple[str, Any] | None:
        """The field and the JSON of an item, if this request sent it."""
        if item.key in self.parsed:
            return self.parsed[item.key]
        if self._sent is None:
            self._sent = {
                sent.key: (field.name, raw)
                for field in self.turn.fields
                if not field.held
                for sent, raw in zip(field.items, self.slices[field.name], strict=True)
            }
        found = self._sent.get(item.key)
        return found and (found[0], _parse(found[1]))


class Reader:
    def __init__(self, rules: RuleBook, *, keeps_text: bool) -> None:
        self._rules = rules
        self._keeps_text = keeps_text
        self._items: Memo[bytes, Item] = Memo(MEMO_BLOCKS)
        self.known = self._items.get

    def read(self, exchange: Exchange) -> Reading | None:
        """None if the request asks for no text. Raises `Unreadable`."""
        if len(exchange.request) > MAX_BODY_BYTES:
            raise Unreadable(TOO_LARGE)
        dialect = dialects.dialect_for(exchange.dialect, exchange.url, exchange.request)
        try:
            return self._read(exchange, dialect)
        except RecursionError:
            raise Unreadable(TOO_DEEP) from None

    def _read(self, exchange: Exchange, dialect: Dialect) -> Reading | None:
        members = _members(exchange.request, dialect)
        history = list(dialect.fields)[-1]
        if history not in members and not members.keys() & {"prompt", "previous_response_id"} & dialect.envelope:
            is_shared_path = exchange.dialect in ("bedrock", "openai-responses") and "/converse" not in exchange.url
            if is_shared_path and "model" not in members:
                return None  # an embedding sent to InvokeModel, or another API's `/responses`
            raise Unreadable(f'the request has no "{history}"')
        envelope = {name: _parse(members[name]) for name in dialect.envelope if name in members}
        fields, slices, parsed = [], {}, dict[bytes, tuple[str, Any]]()
        for name in dialect.fields:
            if (found := _slices(name, members, envelope)) is not None:
                slices[name], is_list = found
                items = self._items_of(slices[name], dialect, name, exchange.labels, parsed)
                fields.append(Field(name, items, is_list))
        reply = _reply(exchange, dialect)
        context = self._context(exchange, dialect, envelope)
        turn = Turn(
            context=context,
            fields=fields,
            reply=reply,
            rules=self._rules.resolve(context.host, context.model, reply.model),
            time=exchange.time,
            first_byte=exchange.first_byte,
            label=label(exchange.conversation),
        )
        headers = {name: label(value, 1000) or "" for name, value in exchange.request_headers.items()}
        traceparent = headers.pop("traceparent", None)
        traceparent = exchange.traceparent or traceparent
        return Reading(turn, envelope, headers, traceparent if trace_id_of(traceparent) else None, slices, parsed)

    def _items_of(
        self, slices: list[Slice], dialect: Dialect, name: str, labels: Mapping[str, Label], parsed: dict[bytes, Any]
    ) -> list[Item]:
        # The same bytes are another item in another field, and are stored differently when no text is kept.
        seed = key_of(f"{dialect.name} {name} {self._keeps_text}".encode())
        keys = [xxh3_128_digest(raw, seed) for raw in slices]
        items = list(map(self._items.get, keys))
        for index in [index for index, item in enumerate(items) if item is None]:
            key = keys[index]
            if (item := self._items.get(key)) is None:
                value = _parse(slices[index])
                item = _item(key, dialect.fields[name](value), labels)
                parsed[item.key] = name, value
                self._items.put(key, item, len(item.blocks) or 1)
            items[index] = item
        return items  # type: ignore[return-value]

    def _context(self, exchange: Exchange, dialect: Dialect, envelope: Json) -> Context:
        headers = exchange.request_headers
        endpoint = endpoint_of(exchange.url) or Endpoint(dialect.name, "", "", None)
        options = dialect.options(envelope, headers)
        settings = {name: value for name, value in options.settings.items() if value is not None}
        return Context(
            dialect=dialect.name,
            url=label(endpoint.url, 1000) or "",
            host=label(endpoint.host) or "",
            model=label(endpoint.model or envelope.get("model") or envelope.get("modelId")),
            settings={name: setting_hash(name, value) for name, value in settings.items()},
            shown={name: setting_text(value) for name, value in settings.items()} if self._keeps_text else {},
            automatic_marker=options.automatic_marker,
            explicit_only=options.explicit_only,
            lifetime=options.lifetime,
            continues=options.continues,
            conversation=options.conversation,
            inherits_setup=options.inherits_setup,
            keeps_thinking=options.keeps_thinking,
            named_cache=options.named_cache,
            session=_id_hash(headers.get("x-claude-code-session-id") or headers.get("session-id")),
            agent=_id_hash(headers.get("x-claude-code-agent-id") or _child_thread(headers)),
        )


def _id_hash(identifier: str | None) -> int:
    return key_of(utf8(identifier)) if identifier else 0


def _child_thread(headers: Mapping[str, str]) -> str | None:
    """Codex gives its main thread the session's id."""
    return headers.get("thread-id") if headers.get("thread-id") != headers.get("session-id") else None


def _parse(raw: Slice) -> Any:
    try:
        return scrub(json.loads(bytes(raw)))
    except Unreadable:
        raise
    except ValueError as error:
        raise Unreadable(f"the request is not valid JSON ({type(error).__name__})") from None


@cache
def _body_decoder(name: str) -> msgspec.json.Decoder[Any]:
    dialect = dialects.BY_NAME[name]
    *others, history = [field.partition(".")[0] for field in dialect.fields]
    members: list[Any] = [(member, msgspec.Raw, msgspec.Raw()) for member in {*others, *dialect.envelope}]
    members.append((history, list[msgspec.Raw] | str | None, None))
    return msgspec.json.Decoder(msgspec.defstruct("Body", members, gc=False))


def _members(body: bytes, dialect: Dialect) -> dict[str, Any]:
    """The members that the dialect reads, undecoded. The history, which is most of the body, is already cut up."""
    try:
        members = msgspec.structs.asdict(_body_decoder(dialect.name).decode(body))
    except (msgspec.DecodeError, UnicodeDecodeError):
        # msgspec refuses lone surrogates and NaN, which JavaScript and Python clients do send.
        whole = _parse(body)
        if not isinstance(whole, dict):
            raise Unreadable("the request is not a JSON object") from None
        return {name: _encode(value) for name, value in whole.items() if value is not None}
    return {
        name: _encode(value) if isinstance(value, str) else value
        for name, value in members.items()
        if value is not None and (not isinstance(value, msgspec.Raw) or value not in _NOTHING)
    }


def _encode(value: Any) -> bytes:
    return json.dumps(value).encode()


_split_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


def _slices(name: str, members: dict[str, Any], envelope: Json) -> tuple[list[Slice], bool] | None:
    """A field's items, and whether it is a list. A nested field is taken out of the envelope."""
    outer, _, inner = name.partition(".")
    if inner:
        value = envelope[outer].pop(inner, None) if isinstance(envelope.get(outer), dict) else None
        return (list(map(_encode, value)), True) if isinstance(value, list) else None
    raw = members.get(name)
    if raw is None or isinstance(raw, list):
        return None if raw is None else (raw, True)
    if bytes(memoryview(raw)[:1]) != b"[":
        return [raw], False
    try:
        return list(_split_list(raw)), True
    except msgspec.DecodeError:
        return list(map(_encode, _parse(raw))), True


def _item(key: bytes, parts: Iterable[Part], labels: Mapping[str, Label]) -> Item:
    blocks: list[Block] = []
    markers = []
    for part in parts:
        if part.is_block:
            blocks.append(_block(part, labels))
        if part.marker is not None:
            markers.append((len(blocks), part.marker))
    if any(block.label for block in blocks):  # another process may store the same bytes without their labels
        key = xxh3_128_digest(key + msgspec.msgpack.encode([block.label for block in blocks]))
    return make_item(key, tuple(blocks), tuple(markers))


def _block(part: Part, labels: Mapping[str, Label]) -> Block:
    weight = _BLOCK_TOKENS + tokens.estimate(part.text) + part.hidden_tokens
    block = Block(part.digest, part.role, part.kind, weight, part.path, part.name, echo_of(part))
    if part.role != Role.SYSTEM or part.kind != Kind.TEXT:
        return block
    static, found, _ = part.text.partition(BOUNDARY)
    known = labels.get(block.digest.hex())
    return msgspec.structs.replace(
        block,
        head=digest_of(static) if found else b"",
        sketch=(key_of(utf8(static[:_SKETCH_CHARACTERS])), key_of(utf8(static[-_SKETCH_CHARACTERS:]))),
        label=known and Label(label(known.name) or "", known.dynamic, label(known.reason) or ""),
    )


def _reply(exchange: Exchange, dialect: Dialect) -> Reply:
    if exchange.error or exchange.status >= 300:
        return Reply(failed=True)
    if exchange.reply is not None:
        try:
            return msgspec.json.decode(exchange.reply, type=Reply)
        except msgspec.DecodeError as error:
            raise Unreadable(f"the exported reply is damaged ({error})") from None
    events, streamed = framing.events_of(exchange.response)
    body = dialect.fold(events) if streamed else next(iter(events), {})
    if body.get("error") and not body.get("usage"):
        return Reply(failed=True)
    reply, parts = dialect.reply(body)
    workspace = label(exchange.response_headers.get("anthropic-workspace-id"))
    return msgspec.structs.replace(
        reply,
        streamed=streamed,
        echoes=echoes_of([(part.kind, echo_of(part)) for part in parts if part.is_block]),
        route={**reply.route, "workspace": workspace} if workspace else reply.route,
    )
