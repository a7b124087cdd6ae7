"""Splits a response body into JSON events: a plain body, JSON lines, server-sent events or AWS eventstream frames.

A stream may be cut anywhere, so what cannot be decoded is skipped and what came before it is kept.
"""

import base64
import binascii
import json
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import msgspec

_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_JSON_START = re.compile(rb"\s*+[{\[]")  # gateways pad a slow reply with blank lines
_PRELUDE = struct.Struct(">III")  # total length, header length, CRC of those two
_EVENT_TYPE = b"\x0b:event-type\x07"  # name length, name, and the type code of a string


def events_of(body: bytes) -> tuple[list[dict[str, Any]], bool]:
    """The JSON objects in `body`, and whether it was a stream."""
    if body[:1] == b"\0":
        return _objects(list(_eventstream(body))), True
    if _JSON_START.match(body):
        if (value := _decode(body)) is None:  # an indented line is part of one value that was cut short
            lines = _objects([_decode(line) for line in body.splitlines() if line.startswith(b"{")])
            return lines, bool(lines)
        return _objects(value if isinstance(value, list) else [value]), isinstance(value, list)
    return _objects(list(_server_sent(body))), bool(body)


def _objects(values: list[Any]) -> list[dict[str, Any]]:
    return [value for value in values if isinstance(value, dict)]


def loads(data: bytes | msgspec.Raw) -> Any:
    """As `json.loads`, but faster."""
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError):  # it refuses the lone surrogates and NaN that some programs send
        return json.loads(bytes(data))


def _decode(data: bytes) -> Any:
    try:
        return loads(data)
    except (ValueError, RecursionError):
        return None


def _server_sent(body: bytes) -> Iterator[Any]:
    for event in _EVENT_END.split(body):
        data = b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")])
        if b"{" in data:
            yield _decode(data)


def _eventstream(body: bytes) -> Iterator[Any]:
    start = 0
    while start + _PRELUDE.size <= len(body):
        length, header_length, checksum = _PRELUDE.unpack_from(body, start)
        if checksum != zlib.crc32(body[start : start + 8]) or not 16 + header_length <= length <= len(body) - start:
            return
        payload_start = start + _PRELUDE.size + header_length
        name = _event_type(body[start + _PRELUDE.size : payload_start])
        payload = _decode(body[payload_start : start + length - 4])
        start += length
        yield _unwrap_chunk(payload) if name == "chunk" else {name: payload}


def _event_type(headers: bytes) -> str:
    _, found, value = headers.partition(_EVENT_TYPE)
    # Exception frames carry `:exception-type` instead.
    return value[2 : 2 + int.from_bytes(value[:2])].decode("latin-1") if found else "error"


def _unwrap_chunk(payload: Any) -> Any:
    """InvokeModel wraps the model's own event in base64."""
    try:
        return _decode(base64.b64decode(payload["bytes"]))
    except (TypeError, KeyError, binascii.Error, ValueError):
        return None
