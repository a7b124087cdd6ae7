"""The spans in an OTLP export request, as JSON."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from breakwatch.providers import Json, obj, seq, string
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
    if _HEX_ID.fullmatch(text := string(value).lower()):
        return text
    with suppress(ValueError):
        return base64.b64decode(string(value)[:24]).hex()
    return ""


def spans_in(request: Json, line: int) -> Iterator[Span]:
    for group in map(obj, seq(request.get("resourceSpans"))):
        resource = _attributes(obj(group.get("resource")).get("attributes"))
        for scoped in map(obj, seq(group.get("scopeSpans"))):
            library = string(obj(scoped.get("scope")).get("name"))
            for span in map(obj, seq(scoped.get("spans"))) if library != _OWN_SCOPE else ():
                yield Span(
                    line=line,
                    trace=_id(span.get("traceId")),
                    id=_id(span.get("spanId")),
                    parent=_id(span.get("parentSpanId")),
                    name=string(span.get("name")),
                    library=library,
                    start=_time(span, "startTimeUnixNano"),
                    end=_time(span, "endTimeUnixNano"),
                    attributes=_attributes(span.get("attributes")),
                    resource=resource,
                    has_failed=obj(span.get("status")).get("code") in _ERROR,
                    is_whole=not span.get("droppedAttributesCount"),
                )


def _time(span: Json, name: str) -> float | None:
    return None if span.get(name) in (0, "0") else time_of(span.get(name), name)
