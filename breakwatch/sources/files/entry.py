"""What the readers of recordings share."""

import base64
import email.utils
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from breakwatch.core.credentials import masked
from breakwatch.core.exchange import Exchange
from breakwatch.providers import REQUEST_HEADERS, RESPONSE_HEADERS, endpoint_of, retrieval_of, unread_api
from breakwatch.sources.bodies import allowed
from breakwatch.sources.files.calls import Call

_NOT_GENERATION = re.compile(r"count.?tokens|input_tokens|/batches|/embeddings|/models/?$", re.IGNORECASE)
_ZONE_NAME = re.compile(r"\s*(?:UTC|GMT|Z)$")
_YEAR_FIRST = re.compile(r"^(\d{4})[/.](\d\d)[/.](\d\d)")
_USUAL = re.compile(r"20\d\d-\d\d-\d\dT[\d:.]+Z", re.ASCII)  # needs none of the work that other forms do
_COMPACT = re.compile(r"(20\d{6})(\d{6})")  # as milliseconds this would be the year 2600 or so
_LATEST = 32503680000  # the year 3000
_MILLISECONDS_FROM = 1e11  # as seconds this would be the year 5138


class Logged(msgspec.Struct, gc=False):
    line: int
    exchange: Exchange
    call: Call | None = None  # if the exchange's request is yet to be put together


class ReadProblem(NamedTuple):
    line: int | None
    cause: str


class BadEntry(ValueError):
    """The message never quotes a body."""


def start_exchange(method: str, url: str | None, dialect: str | None) -> Exchange | None:
    """An exchange with no bodies yet, or None if the request generates nothing. The URL outranks `dialect`."""
    if method.upper() == "GET":
        with suppress(ValueError):
            if asked_at := retrieval_of(url or ""):
                return Exchange(url=asked_at.url, dialect=asked_at.dialect, request=b"", is_retrieval=True)
    if method.upper() not in ("POST", "WEBSOCKET"):
        return None
    if not url:
        if dialect is None:
            raise BadEntry('there is no "url", so pass --dialect')
        return Exchange(url="", dialect=dialect, request=b"")
    try:
        endpoint = endpoint_of(url)
    except ValueError:
        raise BadEntry("the URL cannot be read") from None
    if reason := unread_api(url.partition("?")[0]):
        raise BadEntry(reason)
    if endpoint is not None:
        return Exchange(url=endpoint.url, dialect=endpoint.dialect, request=b"")
    if dialect is None or _NOT_GENERATION.search(url.partition("?")[0]):
        return None
    return Exchange(url="", dialect=dialect, request=b"")


def set_headers(exchange: Exchange, sent: Iterable[tuple[str, Any]], received: Iterable[tuple[str, Any]]) -> None:
    """Recordings hold bodies that are decompressed already, whatever their headers say."""
    exchange.request_headers = allowed(each_value(sent), REQUEST_HEADERS - {"content-encoding"})
    exchange.response_headers = allowed(each_value(received), RESPONSE_HEADERS - {"content-encoding"})


def each_value(headers: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    return [(name, each) for name, value in headers for each in (value if isinstance(value, list) else [value]) if each]


def from_base64(text: str, name: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise BadEntry(f"{name} is not base64") from None


def seconds_of(moment: str | float | None, name: str) -> float | None:
    """A time with no zone is taken as UTC, which leaves the gaps between requests, and so the verdicts, right."""
    if moment is None or moment == "":
        return None
    try:
        if isinstance(moment, str) and _USUAL.fullmatch(moment):
            return datetime.fromisoformat(moment).timestamp()
        if compact := _COMPACT.fullmatch(f"{moment:.0f}" if isinstance(moment, float) else str(moment).strip()):
            moment = f"{compact[1]}T{compact[2]}"
        if isinstance(moment, str) and not re.fullmatch(r"\s*\d{9,}(\.\d+)?\s*", moment):
            parsed = _parse_time(moment.strip())
            seconds = (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()
        else:
            units = (unit for unit in (1e9, 1e6, 1e3) if float(moment) >= _MILLISECONDS_FROM * unit / 1e3)
            seconds = float(moment) / next(units, 1)
    except (ValueError, OverflowError):
        seconds = math.nan
    if not 0 <= seconds < _LATEST:
        raise BadEntry(f"{name} is {masked(str(moment))[:40]!r}. Write it as RFC 3339, such as 2026-11-03T09:00:36Z")
    return round(seconds, 6)


def _parse_time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(_ZONE_NAME.sub("+00:00", _YEAR_FIRST.sub(r"\1-\2-\3", text.upper())))
    except ValueError:
        if not re.fullmatch(r"(\w{3}, )?\d\d? \w{3} \d{4} [\d:]+ (GMT|UTC|[-+]\d{4})", text):
            raise
        return email.utils.parsedate_to_datetime(text)


def json_problem(error: RecursionError | ValueError, line: int) -> ReadProblem:
    """For a value of a document that could not be decoded. `line` is where the value starts."""
    if isinstance(error, json.JSONDecodeError):
        return ReadProblem(error.lineno, f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}")
    return ReadProblem(line, "the JSON is nested too deeply, or holds a number that is too long")
