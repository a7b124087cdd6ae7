"""What a dialect must provide, and the readers that the dialects share.

No reader here raises. JSON of the wrong shape reads as empty or as an opaque part, because
the provider, not we, decides what a valid request is.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from breakwatch.core.exchange import Exchange
from breakwatch.core.words import safe_name
from breakwatch.providers.parts import Kind, Part, Role
from breakwatch.providers.reply import PRICED_TIERS, Reply

Json = dict[str, Any]

MARKER_KEYS = ("cache_control", "prompt_cache_breakpoint", "cachePoint")
BILLING_LINE = "x-anthropic-billing-header:"  # Claude Code opens its system text with it
VERTEX_PROJECT = r"(?:/projects/[^/]+/locations/[^/]+)?"
MEDIA_TOKENS = 1000  # bytes say nothing about the cost of an image or a file; this is a typical image
_MAX_COUNT = 2**31 - 1
_MAX_SECONDS = 1e7
_COUNT_AS_TEXT = re.compile(r"\s*\d{1,10}(?:\.\d*)?\s*", re.ASCII)
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
_UNITS = {"s": 1, "m": 60, "h": 3600}


@dataclass(slots=True)
class Options:
    """What a request says outside its prompt."""

    settings: dict[str, Any] = field(default_factory=dict)  # None where the provider's default applies
    others: dict[str, Any] = field(default_factory=dict)  # that are not known to bear on the cache
    automatic_marker: float | None = None  # the lifetime of a marker that the provider places itself
    explicit_only: bool = False  # the request turned the provider's own marker off
    lifetime: float = 0  # for markers that state none
    continues: str | None = None  # a response whose history the server holds
    conversation: str | None = None  # a conversation whose history the server holds
    inherits_setup: bool = False  # the server holds the tools and the system text too
    keeps_thinking: bool = False
    named_cache: bool = False  # reads come from a cache that the user manages
    least_after_cut: int = 0  # tokens that are left of a prompt which the server has cut to fit its context


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str
    paths: tuple[str, ...]  # patterns for the end of a URL's path. A group called `model` names the model
    fields: Mapping[str, Callable[[Any], Iterable[Part]]]  # members that hold prompt, in cache order; history last
    envelope: frozenset[str]  # the other members that are kept
    options: Callable[[Json, Mapping[str, str]], Options]
    fold: Callable[[list[Json]], Json]  # a stream's events -> the body that a plain response would have had
    reply: Callable[[Json], tuple[Reply, Iterable[Part]]]
    retrieval_path: str | None = None  # what follows one of `paths` in a GET that fetches a response by its id
    history_stand_ins: tuple[str, ...] = ()  # members with which a request needs no history of its own
    shares_path: Callable[[str], bool] = lambda url: False  # with requests that ask for no text
    passes_over: Callable[[Exchange], bool] = lambda exchange: False  # its response shows that it is such a request
    carries: Callable[[str, bytes], str | None] = lambda url, body: None  # another dialect, if the body is in one
    operation: str = "chat"  # its name in OpenTelemetry's GenAI conventions

    @property
    def history(self) -> str:
        return list(self.fields)[-1]


def obj(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def seq(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def count(*candidates: Any) -> int | None:
    """The first candidate that is a plausible token count. Some gateways, and protobuf's JSON, write them as text."""
    for value in candidates:
        if type(value) is int and 0 <= value <= _MAX_COUNT:
            return value
        if isinstance(value, str) and _COUNT_AS_TEXT.fullmatch(value):
            value = float(value)
        if type(value) is float and 0 <= value <= _MAX_COUNT:
            return int(value)
    return None


def duration(value: Any, unit: float = 1) -> float | None:
    """In seconds, if `value` is a plausible number of units that each last `unit` seconds."""
    return round(value * unit, 6) if type(value) in (int, float) and 0 < value < _MAX_SECONDS / unit else None


def total(uncached: int | None, read: int | None, write: int | None) -> int | None:
    """The whole prompt, for providers whose input count leaves the cached parts out."""
    return None if uncached is None else count(uncached + (read or 0) + (write or 0))


def dump(value: Any) -> str:
    """JSON with its key order kept: providers render schemas and arguments in the order sent."""
    return _encode(value)


def rest(value: Json, omit: Collection[str] = ()) -> str:
    """The members of an envelope object in a fixed order, less markers and those that say nothing."""
    kept = {
        key: member
        for key, member in sorted(value.items())
        if key not in omit and key not in MARKER_KEYS and member is not None and member is not False and member != []
    }
    return dump(kept) if kept else ""


def seconds(ttl: Any) -> float:
    """ "5m" as 300; 0 for anything else, which means the provider's default."""
    text = string(ttl)
    return int(text[:-1]) * _UNITS.get(text[-1], 0) if len(text) < 9 and text[:-1].isdecimal() else 0


def marker_of(value: Json) -> float | None:
    for key in MARKER_KEYS:
        if isinstance(marker := value.get(key), dict):
            return seconds(marker.get("ttl"))
    return None


def unless(value: Any, *defaults: Any) -> Any:
    """Stating a default equals leaving it out."""
    return None if value in defaults else value


def priced_tier(tier: Any) -> dict[str, str]:
    """For `Reply.others`, where the tier bears on the price and is not known to bear on the cache."""
    return {"service_tier": tier} if tier in PRICED_TIERS else {}


def role_of(value: Any) -> str:
    if value in ("assistant", "model"):
        return Role.ASSISTANT
    return Role.SYSTEM if value in ("system", "developer") else Role.USER


def text_part(role: str, text: str, meta: str = "") -> Part:
    billing = role == Role.SYSTEM and text.startswith(BILLING_LINE)
    return Part(role, Kind.BILLING if billing else Kind.TEXT, text, meta)


def tool_part(definition: Json, name: Any, marker: float | None = None) -> Part:
    kind = Kind.DEFERRED_TOOL if definition.get("defer_loading") else Kind.TOOL
    head = {key: definition[key] for key in ("name", "description") if key in definition}
    others = rest(definition, head)
    text = dump(head)[:-1] + ", " + others[1:] if head and others else others or dump(head)
    return Part(Role.TOOLS, kind, text, name=safe_name(name) or "unnamed", marker=marker)


def call_part(name: Any, call_id: Any, arguments: Any) -> Part:
    text = arguments if isinstance(arguments, str) else dump(arguments)
    meta = dump({"id": call_id, "name": name})
    return Part(Role.ASSISTANT, Kind.CALL, text, meta, name=safe_name(name) or "", identity=string(call_id))


def result_part(content: list[Part], meta: str) -> Part:
    """A tool's result is one position in the cache, however many pieces it has."""
    has_image = any(piece.kind == Kind.IMAGE for piece in content)
    return Part(
        Role.USER,
        Kind.RESULT_WITH_IMAGE if has_image else Kind.RESULT,
        "\n".join([piece.text for piece in content]),
        meta,
        marker=next((piece.marker for piece in content if piece.marker is not None), None),
        hidden_tokens=sum(piece.hidden_tokens for piece in content),
    )


def thinking_part(text: Any, signature: Any) -> Part:
    sealed = string(signature)
    hidden = 0 if text else len(sealed) // 16
    return Part(Role.ASSISTANT, Kind.THINKING, string(text), sealed, identity=sealed, hidden_tokens=hidden)


def opaque_part(role: str, value: Any, kind: str = Kind.OTHER, omit: Collection[str] = ()) -> Part:
    text = rest(value, omit) if isinstance(value, dict) else dump(value)
    return Part(role, kind, text, hidden_tokens=MEDIA_TOKENS if kind in (Kind.IMAGE, Kind.FILE) else 0)


def content_parts(content: Any, role: str, read: Callable[[Json, str], Part], path: str = ".content") -> list[Part]:
    """A string and a list of one text block give the same part, with the same path."""
    if not isinstance(content, list):
        content = [] if content is None or content == "" else [content]
    parts = []
    for index, element in enumerate(content):
        if isinstance(element, dict):
            part = read(element, role)
            if (marker := marker_of(element)) is not None:
                part.marker = marker
        else:
            part = text_part(role, element) if isinstance(element, str) else opaque_part(role, element)
        if path:
            part.path = path if len(content) == 1 and part.kind == Kind.TEXT else f"{path}[{index}]"
        parts.append(part)
    return parts


class Pieces:
    """Joins the deltas of a stream in linear time."""

    def __init__(self) -> None:
        self._pieces: dict[Any, dict[str, list[str]]] = {}

    def add(self, index: Any, member: str, piece: Any) -> None:
        if isinstance(piece, str):
            self._pieces.setdefault(count(index), {}).setdefault(member, []).append(piece)

    def joined(self) -> Iterator[tuple[int | None, dict[str, str]]]:
        for index, members in self._pieces.items():
            yield index, {member: "".join(pieces) for member, pieces in members.items()}
