"""The spans and log events in an OTLP export request, as JSON."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from breakwatch.providers import Json, obj, seq, string
from breakwatch.sources.files.entry import BadEntry, ReadProblem
from breakwatch.sources.files.reading import time_of

_OWN_SCOPE = "breakwatch"  # verdicts that went into the traces may come back
_HEX_ID = re.compile(r"(?:[0-9a-f]{16}){1,2}")
_ERROR = (2, "STATUS_CODE_ERROR")


class Span(NamedTuple):
    line: int
    trace: str
    id: str
    parent: str
    name: str
    library: str
    start: float | None
    end: float | None
    attributes: Json
    resource: Json
    has_failed: bool
    is_whole: bool  # none of its attributes was dropped

    def get(self, *names: str) -> Any:
        """The first of these attributes that it has."""
        return next((self.attributes[name] for name in names if self.attributes.get(name) is not None), None)


class Event(NamedTuple):
    trace: str
    span: str
    name: str
    stamp: Any  # tells a message that is repeated from one that was sent again
    attributes: Json
    body: Any


def _value(value: Json) -> Any:
    if "intValue" in value:  # written as text
        with suppress(ValueError, TypeError, OverflowError):
            return int(value["intValue"])
    if "arrayValue" in value:
        return [_value(obj(each)) for each in seq(obj(value["arrayValue"]).get("values"))]
    if "kvlistValue" in value:
        return _attributes(obj(value["kvlistValue"]).get("values"))
    return next(iter(value.values()), None)


def _attributes(pairs: Any) -> Json:
    return {string(each.get("key")): _value(obj(each.get("value"))) for each in map(obj, seq(pairs))}


def _id(value: Any) -> str:
    """OTLP's JSON has ids in hex, and protobuf's own JSON has them in base64."""
    if _HEX_ID.fullmatch(text := string(value).lower().removeprefix("0x")):
        return text
    with suppress(ValueError):
        return base64.b64decode(string(value)[:24]).hex()
    return ""


def spans_in(request: Json, line: int) -> Iterator[Span | ReadProblem]:
    for group in map(obj, seq(request.get("resourceSpans"))):
        resource = _attributes(obj(group.get("resource")).get("attributes"))
        for scoped in map(obj, seq(group.get("scopeSpans") or group.get("instrumentationLibrarySpans"))):
            library = string(obj(scoped.get("scope") or scoped.get("instrumentationLibrary")).get("name"))
            for span in map(obj, seq(scoped.get("spans"))) if library != _OWN_SCOPE else ():
                try:
                    start, end = _time(span, "startTimeUnixNano"), _time(span, "endTimeUnixNano")
                except BadEntry as error:
                    yield ReadProblem(line, str(error))
                    continue
                yield Span(
                    line=line,
                    trace=_id(span.get("traceId")),
                    id=_id(span.get("spanId")),
                    parent=_id(span.get("parentSpanId")),
                    name=string(span.get("name")),
                    library=library,
                    start=start,
                    end=end,
                    attributes=_attributes(span.get("attributes")),
                    resource=resource,
                    has_failed=obj(span.get("status")).get("code") in _ERROR,
                    is_whole=not span.get("droppedAttributesCount"),
                )


def events_in(request: Json) -> Iterator[Event]:
    for group in map(obj, seq(request.get("resourceLogs"))):
        for scoped in map(obj, seq(group.get("scopeLogs"))):
            for record in map(obj, seq(scoped.get("logRecords"))):
                attributes = _attributes(record.get("attributes"))
                yield Event(
                    trace=_id(record.get("traceId")),
                    span=_id(record.get("spanId")),
                    name=string(record.get("eventName") or attributes.get("event.name")),
                    stamp=record.get("observedTimeUnixNano") or record.get("timeUnixNano"),
                    attributes=attributes,
                    body=_value(obj(record.get("body"))),
                )


def _time(span: Json, name: str) -> float | None:
    return None if span.get(name) in (0, "0") else time_of(span.get(name), name)
