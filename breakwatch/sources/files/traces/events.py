"""Content that was sent as log events, joined to its span. Either may come first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from breakwatch.providers import Json, obj, seq, string
from breakwatch.sources.files.reading import encoded
from breakwatch.sources.files.traces.content import is_call
from breakwatch.sources.files.traces.spans import Event, Span

_MAX_CALLS = 5_000
_MAX_BYTES = 32 * 2**20
_DETAILS, _CHOICE = "gen_ai.client.inference.operation.details", "gen_ai.choice"
_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "developer", "user", "assistant", "tool")}
_CONTENT = "gen_ai.system_instructions", "gen_ai.tool.definitions", "gen_ai.input.messages", "gen_ai.output.messages"


@dataclass
class _Held:
    span: Span | None = None
    batches: dict[int, list[Event]] = field(default_factory=dict)  # by their hash, since a batch may be sent again
    size: int = 0


class Events:
    """Holds the latest calls' events, and the spans that have no content of their own."""

    def __init__(self) -> None:
        self._held: dict[tuple[str, str], _Held] = {}
        self._size = 0

    def joined(self, spans: Iterable[Span], events: Iterable[Event]) -> Iterator[Span]:
        """The spans, and once more each earlier span whose content has now come."""
        by_span: dict[tuple[str, str], list[Event]] = defaultdict(list)
        for event in events:
            if event.span and event.name in (_DETAILS, _CHOICE, *_ROLES):
                by_span[event.trace, event.span].append(event)
        for key, batch in by_span.items():
            held, text = self._held.setdefault(key, _Held()), encoded(batch)
            if held.batches.setdefault(hash(text), batch) is batch:
                self._grow(held, len(text))
            if held.span and (content := _content(held)):
                yield held.span._replace(attributes=content | held.span.attributes)
        for span in spans:
            if is_call(span) and not span.has_failed and span.get("gen_ai.input.messages", "input.value") is None:
                held = self._held.setdefault((span.trace, span.id), _Held())
                held.span = span
                self._grow(held, len(encoded(span.attributes)))
                yield span._replace(attributes=_content(held) | span.attributes)
            else:
                yield span
        while len(self._held) > _MAX_CALLS or self._size > _MAX_BYTES:
            self._size -= self._held.pop(next(iter(self._held))).size

    def _grow(self, held: _Held, size: int) -> None:
        held.size += size
        self._size += size


def _content(held: _Held) -> Json:
    """Empty until the reply's event, which is the last, has come. Part of a prompt would look like an edit."""
    events = [event for batch in held.batches.values() for event in batch]
    if details := next((each for each in events if each.name == _DETAILS), None):
        return {name: details.attributes[name] for name in _CONTENT if name in details.attributes}
    asked = [(_ROLES[each.name], obj(each.body)) for each in events if each.name in _ROLES]
    said = [_message("assistant", obj(obj(each.body).get("message"))) for each in events if each.name == _CHOICE]
    if not said or not any(body.get("content") for _, body in asked):  # with capture off, the events are still sent
        return {}
    return {"gen_ai.input.messages": [_message(*each) for each in asked], "gen_ai.output.messages": said}


def _message(role: str, body: Json) -> Json:
    content = body.get("content")
    blocks = [{"text": content}] if content and isinstance(content, str) else map(obj, seq(content))
    parts: list[Any] = [_part(each) for each in blocks if each.keys().isdisjoint(("cachePoint", "toolUse"))]
    if role == "tool":
        parts = [{"type": "tool_call_response", "id": body.get("id"), "response": parts}]
    for call in map(obj, seq(body.get("tool_calls"))):
        parts.append({**(obj(call.get("function")) or call), "type": "tool_call", "id": call.get("id")})
    return {"role": string(body.get("role")) or role, "parts": parts}


def _part(block: Json) -> Json:
    if "text" in block:
        return {"type": "text", "content": block["text"]}
    return {name: value for name, value in block.items() if name != "cache_control"}
