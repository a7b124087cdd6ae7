"""Takes the bodies of an exchange apart, and puts a request together again.

A request is cut into raw slices, one for each tool, system entry and message, without being decoded. So the caller can
hash a slice, and decode only those that it has not seen.
"""

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from breakwatch.core.exchange import MAX_BODY_BYTES, TOO_LARGE, Exchange, Unreadable
from breakwatch.core.words import safe_name
from breakwatch.providers import framing
from breakwatch.providers.dialects import DIALECTS
from breakwatch.providers.dialects.base import Dialect, Json, Options, obj, seq, string
from breakwatch.providers.endpoints import ROUTE_HEADERS, Endpoint, endpoint_of
from breakwatch.providers.framing import loads as loads
from breakwatch.providers.parts import Part, Role
from breakwatch.providers.reply import Reply
from breakwatch.providers.scrub import TOO_DEEP, digest_of_media, scrub

Slice = msgspec.Raw | bytes

_TAG_WORDS = " breakwatch verify]"
RUN_TAG = f"[{{}}{_TAG_WORDS}\n"  # opens each prompt that `verify` sends, with a run's 8 hexadecimal digits

# Finds such a tag on a line of its own, in a text or in the JSON of a tool.
_ANY_RUN_TAG = re.compile(rf'(?:^|"description": ")\[[0-9a-f]{{8}}{_TAG_WORDS}(?:\n|\\n)', re.MULTILINE)
_NOTHING = msgspec.Raw(), msgspec.Raw(b"null")
_MAX_MEMBERS = 64
_CREDENTIAL = re.compile(r"api.?key|secret|password|authorization|credential|_token$", re.IGNORECASE)
_MAY_OPEN_EARLY = "text", "message", "model_output", "mcp_list_tools"  # kinds of block
_SENT_WITH_OUTPUT = frozenset({"candidates", "contentBlockStart", "contentBlockDelta"})  # on Gemini and Converse
_further_members: dict[str, frozenset[str]] = {}  # by dialect
_split_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


class RawField(NamedTuple):
    """A member of the request that holds prompt."""

    slices: list[Slice]
    is_list: bool


class RawRequest(NamedTuple):
    dialect: Dialect
    endpoint: Endpoint  # with the model that the URL or the body names
    fields: dict[str, RawField]  # in cache order
    envelope: Json  # the other members that the dialect keeps
    options: Options


def split_request(exchange: Exchange, body: bytes = b"") -> RawRequest | None:
    """None if the request asks for no text, or is a copy of one of `verify`'s. `body` takes the place of its own.

    Raises `Unreadable`.
    """
    body = body or exchange.request
    if (addressed := DIALECTS[exchange.dialect]).passes_over(exchange):
        return None
    if len(body) > MAX_BODY_BYTES:
        raise Unreadable(TOO_LARGE)
    if exchange.is_retrieval:
        return RawRequest(addressed, _endpoint(exchange, addressed), {}, {}, Options())
    dialect = DIALECTS[addressed.carries(exchange.url, body) or addressed.name]
    try:
        members = _members(body, dialect)
    except RecursionError:
        raise Unreadable(TOO_DEEP) from None
    members |= exchange.items or {}
    history = dialect.history
    if members.keys().isdisjoint((history, *dialect.history_stand_ins)):
        if "model" not in members and addressed.shares_path(exchange.url):
            return None
        raise Unreadable(f'the request has no "{history}"')
    envelope = {name: decode(members[name]) for name in sorted(dialect.envelope & members.keys())}
    fields = {name: found for name in dialect.fields if (found := _field(name, members, envelope)) is not None}
    if _TAG_WORDS.encode() in body and not exchange.is_experiment and _has_run_tag(dialect, fields):
        return None
    endpoint = _endpoint(exchange, dialect)
    endpoint = endpoint._replace(model=safe_name(endpoint.model or envelope.get("model") or envelope.get("modelId")))
    options = dialect.options(envelope, exchange.request_headers)
    further = members.keys() - dialect.envelope - {name.partition(".")[0] for name in dialect.fields}
    names = [name for name in sorted(further) if not _CREDENTIAL.search(name)][:_MAX_MEMBERS]
    options.others |= {safe_name(name, _MAX_MEMBERS) or "": decode(members[name]) for name in names}
    return RawRequest(dialect, endpoint, fields, envelope, options)


def _has_run_tag(dialect: Dialect, fields: Mapping[str, RawField]) -> bool:
    """True if `verify` sent the request. A gateway may have put its own text first, so all the setup is searched.

    A user could type the tag, so a message counts only where there is no system text for `verify` to have tagged.
    """
    parts = (part for name in fields for raw in fields[name].slices for part in dialect.fields[name](decode(raw)))
    has_system = False
    for part in parts:
        if part.role not in (Role.TOOLS, Role.SYSTEM):
            return not has_system and bool(_ANY_RUN_TAG.match(part.text))
        if _ANY_RUN_TAG.search(part.text):
            return True
        has_system |= part.role == Role.SYSTEM
    return False


def _endpoint(exchange: Exchange, dialect: Dialect) -> Endpoint:
    return endpoint_of(exchange.url) or Endpoint(dialect.name, "", "", None)


def join_request(envelope: Json, fields: Mapping[str, Any]) -> bytes:
    """The reverse of `split_request`, from decoded values."""
    request = dict(envelope)
    for name, value in fields.items():
        outer, _, inner = name.partition(".")
        request[outer] = {**request[outer], inner: value} if inner else value
    return json.dumps(request, separators=(",", ":")).encode()


def decode(raw: Slice) -> Any:
    """Without credentials and media bytes. Raises `Unreadable`."""
    try:
        return scrub(loads(raw))
    except Unreadable:
        raise
    except RecursionError:
        raise Unreadable(TOO_DEEP) from None
    except ValueError as error:
        raise Unreadable(f"the request is not valid JSON ({type(error).__name__})") from None


@lru_cache(maxsize=64)
def _body_decoder(name: str, further: frozenset[str]) -> msgspec.json.Decoder[Any]:
    dialect = DIALECTS[name]
    *others, history = [field.partition(".")[0] for field in dialect.fields]
    names = {f"_{number}": each for number, each in enumerate({*others, *dialect.envelope, *further} - {history})}
    members: list[Any] = [(each, msgspec.Raw, msgspec.Raw()) for each in names]
    members.append((history, list[msgspec.Raw] | str | None, None))
    return msgspec.json.Decoder(msgspec.defstruct("Body", members, rename=names, forbid_unknown_fields=True, gc=False))


def _decode_members(body: bytes, dialect: Dialect) -> dict[str, Any]:
    """In one pass, once the names of the members that this process's clients send are known."""
    known = _further_members.get(dialect.name, frozenset())
    try:
        decoded = _body_decoder(dialect.name, known).decode(body)
    except msgspec.ValidationError:
        members = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        if len(names := known.union(filter(str.isidentifier, members))) <= _MAX_MEMBERS:
            _further_members[dialect.name] = names
        return members
    return dict(zip(decoded.__struct_encode_fields__, msgspec.structs.astuple(decoded), strict=True))


def _members(body: bytes, dialect: Dialect) -> dict[str, Any]:
    """Undecoded. The history, which is most of the body, may already be cut up."""
    try:
        members = _decode_members(body, dialect)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # msgspec refuses lone surrogates and NaN, which JavaScript and Python clients do send.
        whole = decode(body)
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


def _field(name: str, members: dict[str, Any], envelope: Json) -> RawField | None:
    """A nested field, such as `toolConfig.tools`, is taken out of the envelope."""
    outer, _, inner = name.partition(".")
    if inner:
        value = envelope[outer].pop(inner, None) if isinstance(envelope.get(outer), dict) else None
        return RawField(list(map(_encode, value)), True) if isinstance(value, list) else None
    raw = members.get(name)
    if raw is None:
        return None
    if isinstance(raw, list):
        return RawField(raw, True)
    if name == "images":  # once cut out, a bare string no longer shows that it is media
        return RawField([_encode(digest_of_media(image)) for image in seq(decode(raw))], True)
    if bytes(memoryview(raw)[:1]) != b"[":
        return RawField([raw], False)
    try:
        return RawField(list(_split_list(raw)), True)
    except (msgspec.DecodeError, RecursionError):
        return RawField(list(map(_encode, decode(raw))), True)


def read_response(exchange: Exchange, dialect: Dialect) -> tuple[Reply, Iterable[Part]]:
    """The reply, and what the model said in it. Raises `Unreadable`."""
    if exchange.error or exchange.status >= 300:
        return Reply(failed=True), ()
    if exchange.reply_summary is not None:
        return _from_summary(exchange.reply_summary), ()
    dialect = DIALECTS[exchange.response_dialect or dialect.name]
    events, streamed = framing.events_of(exchange.response)
    body = dialect.fold(events) if streamed else next(iter(events), {})
    if body.get("error") and not body.get("usage"):
        return Reply(failed=True), ()
    reply, parts = dialect.reply(body)
    named = {name: safe_name(exchange.response_headers.get(header)) for header, name in ROUTE_HEADERS.items()}
    route = {**reply.route, **{name: value for name, value in named.items() if value}}
    is_unreadable = not events and bool(exchange.response.strip())
    wait = reply.wait or exchange.first_token
    return reply.but(streamed=streamed, route=route, is_unreadable=is_unreadable, wait=wait), parts


def has_output(start: bytes) -> bool:
    """Whether the start of a stream, in any dialect, holds something that the model generated."""
    if start.startswith(b"["):  # Gemini's stream as one array, which cannot be decoded until it ends
        return b'"candidates"' in start
    events, streamed = framing.events_of(start)
    return any((streamed and _is_output(event)) or event.get("done") is False for event in events)


def _is_output(event: Json) -> bool:
    """Reasoning counts, even if hidden: only the opening of its block then shows that the prompt has been read."""
    if opened := obj(event.get("content_block") or event.get("item") or event.get("step")):
        return opened.get("type") not in _MAY_OPEN_EARLY
    deltas = [obj(owner).get("delta") for owner in (event, *seq(event.get("choices")))]
    pieces = [piece for delta in deltas for name, piece in obj(delta).items() if name not in ("role", "type")]
    return any(pieces) or any(map(string, deltas)) or not _SENT_WITH_OUTPUT.isdisjoint(event)


def _from_summary(summary: bytes) -> Reply:
    try:
        members = msgspec.json.decode(summary, type=dict[str, Any])
        return msgspec.convert({**members, "fingerprints": members.get("echoes", ())}, Reply)  # its name in exports
    except msgspec.DecodeError as error:
        raise Unreadable(f"the exported reply is damaged ({error})") from None
