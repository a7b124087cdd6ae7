"""Rebuilds Claude Code's requests from the `api-request` rows of its transcripts.

Such a row lists its messages by hash, as a part of an earlier request's list and a tail. A hash is that of a `blob`
row, or of a message that can be put together from the ordinary `user` and `assistant` rows.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, cast

import msgspec
from cachetools import LRUCache

from breakwatch.providers import Json, count, obj, seq, string
from breakwatch.sources.files.reading import encoded

_MAX_MESSAGE_BYTES = 64 * 2**20  # the largest request that is judged
_MAX_BASES = 64
_MAX_SHAPES = 32
_MAX_SPLIT_RUN = 12  # user rows, of which any part in a row may be one message
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class _Row(NamedTuple):
    reply: str | None  # the id of the reply that an assistant's row is a block of
    content: Any


def _hash_of(message: Json) -> str:
    try:
        text = _encode_sorted(message)
    except UnicodeEncodeError:  # JavaScript writes a lone surrogate as an escape
        whole = json.dumps(message, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        text = whole.encode(errors="backslashreplace")
    return hashlib.sha256(text).hexdigest()


def blocks_of(content: Any) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else seq(content)


def _joined(role: str, rows: Sequence[_Row]) -> Json:
    return {"role": role, "content": [block for row in rows for block in blocks_of(row.content)]}


def _messages_in(rows: list[_Row]) -> Iterator[Json]:
    """Every message that they may stand for, the likeliest first."""
    replies: dict[str, list[_Row]] = {}
    runs: list[list[_Row]] = [[]]
    for row in rows:
        if row.reply is None:
            runs[-1].append(row)
        elif row.reply in replies:  # a tool may answer before the reply has ended
            replies[row.reply].append(row)
        else:
            replies[row.reply] = [row]
            runs.append([])
    yield from (_joined("assistant", each) for each in replies.values())
    yield from (_joined("user", run) for run in runs if run)
    yield from ({"role": "user", "content": row.content} for run in runs for row in run if isinstance(row.content, str))
    for run in [run[-_MAX_SPLIT_RUN:] for run in runs]:
        yield from (_joined("user", run[start:end]) for end in range(len(run) + 1) for start in range(end))


def _marked(item: bytes, markers: list[tuple[list[Any], Any]]) -> bytes:
    try:
        value = obj(msgspec.json.decode(item))
    except msgspec.DecodeError:  # a lone surrogate
        value = obj(json.loads(item))
    for path, marker in markers:
        target = value
        if path[:1] == ["content"]:
            blocks = value["content"] = blocks_of(value.get("content"))
            index = count(*path[1:2])
            target = obj(blocks[index]) if index is not None and index < len(blocks) else {}
        target["cache_control"] = marker
    return encoded(value)


class Requests:
    def __init__(self) -> None:
        self._messages = LRUCache[str, bytes](_MAX_MESSAGE_BYTES, lambda item: min(len(item), _MAX_MESSAGE_BYTES))
        self._lists = LRUCache[str, list[bytes | None]](_MAX_BASES)
        self._shapes = LRUCache[str, dict[str, list[bytes]]](_MAX_SHAPES)
        self._marked: dict[tuple[bytes, str], bytes] = {}  # the latest request's marked items, most of which recur
        self._rows: list[_Row] = []
        self._earlier_rows: list[_Row] = []  # a retry, or a request that was edited, may need them again

    def add_row(self, content: Any, reply: str | None = None) -> None:
        self._rows.append(_Row(reply, content))

    def forget_rows(self) -> None:
        self._earlier_rows, self._rows = self._rows, []

    def add_blob(self, row: Json) -> None:
        self._messages[string(row.get("hash"))] = encoded(row.get("message"))

    def add_shape(self, row: Json) -> None:
        shape = obj(row.get("shape"))
        lists = {name: list(map(encoded, seq(shape.get(name)))) for name in ("tools", "system")}
        self._shapes[string(row.get("shapeHash"))] = lists

    def rebuilt(self, row: Json) -> dict[str, list[bytes]] | None:
        """Its tools, system text and messages, with their markers. None if any of them is missing from the file."""
        tail, keep = list(map(string, seq(row.get("tail")))), count(row.get("keep")) or 0
        self._resolve({each for each in tail if each not in self._messages})
        kept = self._lists.get(string(row.get("base")), [None])[:keep]
        messages = self._lists[string(row.get("id"))] = [*kept, *map(self._messages.get, tail)]
        shape, whole = self._shapes.get(string(row.get("shapeHash"))), cast(list[bytes], messages.copy())
        if shape is None or not whole or len(whole) < keep + len(tail) or not all(whole):
            return None
        items = {"tools": [*shape["tools"]], "system": [*shape["system"]], "messages": whole}
        markers = [(seq(each.get("path")), each.get("value")) for each in map(obj, seq(row.get("cacheControl")))]
        marked = {}
        for place, group in groupby(markers, key=lambda marker: marker[0][:2]):
            name, index = string(place[0] if place else None), count(*place[1:])
            if index is not None and index < len(items.get(name, ())):
                item, inside = items[name][index], [(path[2:], value) for path, value in group]
                key = item, repr(inside)
                items[name][index] = marked[key] = self._marked.get(key) or _marked(item, inside)
        self._marked = marked
        return items

    def _resolve(self, wanted: set[str]) -> None:
        for rows in (self._rows, self._earlier_rows + self._rows):
            for message in _messages_in(rows) if wanted else ():
                if (found := _hash_of(message)) in wanted:
                    self._messages[found] = encoded(message)
                    wanted.remove(found)
                if not wanted:
                    break
        if self._rows:
            self.forget_rows()
