"""Rebuilds Claude Code's requests from the `api-request` rows of its transcripts.

Such a row lists its messages by hash, as a part of an earlier request's list and a tail. A hash is that of a `blob`
row, or of a message that can be put together from the ordinary `user` and `assistant` rows.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import msgspec
from cachetools import LRUCache

from breakwatch.providers import Json, count, obj, seconds, seq, string
from breakwatch.providers.wire import loads
from breakwatch.sources.files.agents.lineage import Recent
from breakwatch.sources.files.folding import Items, Message, Request
from breakwatch.sources.files.reading import RowsAt, encoded

_MAX_BASES = 64
_MAX_SHAPES = 32
_MAX_SPLIT_RUN = 12  # user rows, of which any part in a row may be one message
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


# The id of the reply that an assistant's row is a block of, and the row's content. Where the file can be read again,
# a row's line stands in for its content until a message is asked for.
_Row = tuple[str | None, Any]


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
    return {"role": role, "content": [block for _, content in rows for block in blocks_of(content)]}


def _messages_in(rows: Sequence[_Row]) -> Iterator[Json]:
    """Every message that they may stand for, the likeliest first."""
    replies: dict[str, list[_Row]] = {}
    runs: list[list[_Row]] = [[]]
    for row in rows:
        if (reply := row[0]) is None:
            runs[-1].append(row)
        elif reply in replies:  # a tool may answer before the reply has ended
            replies[reply].append(row)
        else:
            replies[reply] = [row]
            runs.append([])
    yield from (_joined("assistant", each) for each in replies.values())
    yield from (_joined("user", run) for run in runs if run)
    yield from ({"role": "user", "content": content} for run in runs for _, content in run if isinstance(content, str))
    for run in [run[-_MAX_SPLIT_RUN:] for run in runs]:
        yield from (_joined("user", run[start:end]) for end in range(len(run) + 1) for start in range(end))


@lru_cache(maxsize=8)  # request after request marks the same system text
def _marked(item: bytes, markers: bytes) -> bytes:
    value = obj(loads(item))
    for path, marker in loads(markers):
        target = value
        if path[:1] == ["content"]:
            blocks = value["content"] = blocks_of(value.get("content"))
            index = count(*path[1:2])
            target = obj(blocks[index]) if index is not None and index < len(blocks) else {}
        target["cache_control"] = marker
    return encoded(value)


class _Rows(msgspec.Struct, gc=False):
    """The rows that were written before a request. They are hashed only once one of their messages is asked for."""

    rows: Sequence[_Row]
    earlier_rows: Sequence[_Row]
    rows_at: RowsAt | None
    search: tuple[Iterator[Json], dict[str, Json]] | None = None  # the messages yet to be hashed, and the others

    def find(self, key: str) -> Json | None:
        candidates, found = self.search = self.search or (_candidates(self.rows, self.earlier_rows, self.rows_at), {})
        while key not in found and (message := next(candidates, None)):
            found[_hash_of(message)] = message
        return found.get(key)


def _candidates(rows: Sequence[_Row], earlier_rows: Sequence[_Row], rows_at: RowsAt | None) -> Iterator[Json]:
    yield from _messages_in(rows := _with_content(rows, rows_at))
    yield from _messages_in([*_with_content(earlier_rows, rows_at), *rows])


def _with_content(rows: Sequence[_Row], rows_at: RowsAt | None) -> Sequence[_Row]:
    """A line that has changed since does no harm, because a message is found only by its hash."""
    if rows_at is None:
        return rows
    read = rows_at(line for _, line in rows)
    return [(reply, obj(row.get("message")).get("content")) for (reply, _), row in zip(rows, read, strict=True)]


class _Listed(Message):
    """A message that a request lists by its hash."""

    __slots__ = ("places",)
    places: tuple[_Rows, ...]

    def read(self) -> bytes:
        if self.text is None:
            message = next(filter(None, (rows.find(self.key) for rows in self.places)), None)
            self.text, self.places = encoded(message) if message else None, ()
        return super().read()


class MarkedRequest(Request):
    __slots__ = ("lifetime", "message_markers", "setup_markers")
    setup_markers: list[Json]  # as its row has them
    message_markers: list[Json]
    lifetime: float  # that its last marker asks for, or 0

    def mark(self, markers: list[Any], earlier: list[Json]) -> None:
        """Shares the markers of its setup with an earlier request, if they are equal."""
        of_setup: list[Json] = []
        self.message_markers, marker = [], obj(None)
        for marker in map(obj, markers):
            is_in_messages = (path := seq(marker.get("path"))) and path[0] == self.field
            (self.message_markers if is_in_messages else of_setup).append(marker)
        self.setup_markers = earlier if of_setup == earlier else of_setup
        ttl = obj(marker.get("value")).get("ttl")
        self.lifetime = seconds(ttl) if ttl else 0

    @property
    def is_marked_at_end(self) -> bool:
        return self.length - 1 in self._markers_in(self.field)

    def setup(self) -> Items:
        items = super().setup()
        return {
            name: [_marked(item, markers[at]) if at in markers else item for at, item in enumerate(listed)]
            for name, listed in items.items()
            for markers in [self._markers_in(name)]
        }

    def marked(self) -> Mapping[int, bytes]:
        markers = self._markers_in(self.field)
        return {at: _marked(self._messages[at].read(), markers[at]) for at in markers if at < self.length}

    def _markers_in(self, name: str) -> dict[int, bytes]:
        """Gives each marker's path within its item and its value, as JSON, by the item's index."""
        found = defaultdict(list)
        for marker in self.message_markers if name == self.field else self.setup_markers:
            path = seq(marker.get("path"))
            if path[:1] == [name] and (index := count(*path[1:2])) is not None:
                found[index].append((path[2:], marker.get("value")))
        return {index: encoded(markers) for index, markers in found.items()}


class Requests:
    def __init__(self) -> None:
        self._messages = Recent[_Listed]()
        self._lists = Recent[tuple[list[Message], int]](_MAX_BASES)  # each with the length that its request had
        self._latest: list[Message] = []
        self._shapes = LRUCache[str, Items](_MAX_SHAPES)
        self._setup_markers: list[Json] = []
        self._rows: list[_Row] = []
        self._earlier_rows: list[_Row] = []  # a retry, or a request that was edited, may need them again

    def add_row(self, content_or_line: Any, reply: str | None = None) -> None:
        self._rows.append((reply, content_or_line))

    def forget_rows(self) -> None:
        self._earlier_rows, self._rows = self._rows, []

    def forget_old_messages(self) -> None:
        """Spares those of the latest request, which a resumed session lists again."""
        self._messages.age()
        for message in self._latest:
            self._messages[message.key] = cast(_Listed, message)

    def add_blob(self, row: Json) -> None:
        self._listed(string(row.get("hash"))).text = encoded(row.get("message"))

    def add_shape(self, row: Json) -> None:
        shape = obj(row.get("shape"))
        lists = {name: list(map(encoded, seq(shape.get(name)))) for name in ("tools", "system")}
        self._shapes[string(row.get("shapeHash"))] = lists

    def request_of(self, row: Json, rows_at: RowsAt | None) -> MarkedRequest | None:
        """None if the file lacks its setup, or the request whose messages it keeps."""
        keep, rows = count(row.get("keep")) or 0, _Rows(self._rows or (), self._earlier_rows, rows_at)
        if self._rows:
            self.forget_rows()
        messages, length = self._lists.get(string(row.get("base"))) or ([], 0)
        tail = [self._listed(string(key), rows) for key in seq(row.get("tail"))]
        if keep > length:
            return None
        if keep < len(messages):
            messages = messages[:keep]
        messages += tail
        self._latest, self._lists[string(row.get("id"))] = messages, (messages, len(messages))
        if (shape := self._shapes.get(string(row.get("shapeHash")))) is None or not messages:
            return None
        request = MarkedRequest(shape, "messages", messages, len(messages))
        request.mark(seq(row.get("cacheControl")), self._setup_markers)
        self._setup_markers = request.setup_markers
        return request

    def _listed(self, key: str, *rows: _Rows) -> _Listed:
        """A message is looked for where it was first listed, and where it was listed last."""
        if (message := self._messages.get(key)) is None:
            message = _Listed(key)
            message.places = rows
        elif message.text is None:
            message.places = message.places[:1] + rows
        self._messages[key] = message
        return message
