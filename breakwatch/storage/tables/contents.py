"""Reads and writes the objects that hold turns' content. `encodings` says what is in them."""

import json
import struct
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa
from cachetools import Cache

from breakwatch.core.credentials import masked_json
from breakwatch.detector import DIGEST_BYTES, Content, Field, Item, Parsed, Pieces, Source, is_cut, memo, outline_of
from breakwatch.providers import Role
from breakwatch.storage.engines.choice import Engine
from breakwatch.storage.engines.database import Database
from breakwatch.storage.engines.statements import number, parameters
from breakwatch.storage.format import encodings, schema
from breakwatch.storage.format.encodings import EnvelopeRecord, FieldRecord, ItemRecord, Object
from breakwatch.storage.format.trees import NO_TREE, Tree, tree_of

_MAX_REMEMBERED_ITEMS = 20_000
_MAX_REMEMBERED_NODES = 20_000
_MAX_REMEMBERED_ENVELOPES = 500
_MAX_KNOWN_STORED = 100_000
_TREE_OVERHEAD_LEAVES = 20
_NAMING_BYTES = 6 * DIGEST_BYTES  # a list's first items tell it from other conversations'
_FETCH = 500
_object = schema.objects.c
_OBJECTS = sa.select(_object.hash, _object.refs, _object.data).where(
    _object.hash.in_(sa.bindparam("keys", expanding=True))
)
_Value = TypeVar("_Value")


class Damaged(Exception):
    """Some of a turn's content is missing or cannot be decoded. The rest of the store is unaffected."""


def decode(data: bytes, kind: type[_Value]) -> _Value:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.DecodeError:
        raise Damaged from None


def _inflate(data: bytes) -> bytes:
    try:
        return encodings.inflate(data)
    except zlib.error:
        raise Damaged from None


class ContentReader:
    """Use it inside a transaction. An object never changes, so what is remembered is never stale.

    Text is masked again as it is read, since it may have been stored before a rule knew its credentials.
    """

    def __init__(self, database: Database, known_item: Callable[[bytes], Item | None]) -> None:
        self._database, self._known_item = database, known_item
        self._items: Cache[bytes, Item] = memo(_MAX_REMEMBERED_ITEMS)
        self._nodes: Cache[bytes, list[bytes]] = memo(_MAX_REMEMBERED_NODES)
        self._envelopes: Cache[bytes, EnvelopeRecord] = memo(_MAX_REMEMBERED_ENVELOPES)
        self._ahead: dict[bytes, Object] = {}

    def fetch(self, keys: Iterable[bytes]) -> dict[bytes, Object]:
        """Those that are there."""
        wanted, found = list(keys), {}
        for start in range(0, len(wanted), _FETCH):
            rows = self._database.connection.execute(_OBJECTS, {"keys": wanted[start : start + _FETCH]})
            found.update({key: Object(refs, data) for key, refs, data in rows.all()})
        return found

    def fetch_ahead(self, keys: Iterable[bytes]) -> None:
        """These items and their text, in place of the last lot, so that `content` needs no query for each."""
        items = self.fetch(keys)
        self._ahead = items | self.fetch({ref for each in items.values() for ref in encodings.split(each.refs)})

    def _require(self, keys: Collection[bytes]) -> dict[bytes, Object]:
        found = {key: self._ahead[key] for key in keys if key in self._ahead}
        found |= self.fetch(key for key in keys if key not in found)
        if len(found) < len(keys):
            raise Damaged
        return found

    def _recall(
        self, keys: Collection[bytes], remembered: Cache[bytes, _Value], make: Callable[[bytes, Object], _Value]
    ) -> dict[bytes, _Value]:
        values = {key: remembered[key] for key in keys if key in remembered}
        for key, found in self._require({key for key in keys if key not in values}).items():
            values[key] = remembered[key] = make(key, found)
        return values

    def envelopes(self, keys: Collection[bytes]) -> dict[bytes, EnvelopeRecord]:
        return self._recall(keys, self._envelopes, _envelope_of)

    def items_under(self, trees: Collection[tuple[bytes, int]]) -> Callable[[bytes, int], list[Item]]:
        """Fetches these trees a level at a time. Gives a function from one's root and height to its items."""
        nodes: dict[bytes, list[bytes]] = {}
        level: set[bytes] = set()
        for height in range(max((height for _, height in trees), default=0), -1, -1):
            level.update(root for root, its_height in trees if its_height == height)
            if height:
                nodes.update(self._recall(level, self._nodes, lambda _, found: encodings.split(found.refs)))
                level = {child for key in level for child in nodes[key]}
        items = {key: item for key in level if (item := self._known_item(key)) is not None}
        items.update(self._recall(level - items.keys(), self._items, _item_of))

        def items_of(root: bytes, height: int) -> list[Item]:
            keys = [root]
            for _ in range(height):
                keys = [child for key in keys for child in nodes[key]]
            return [items[key] for key in keys]

        return items_of

    def content(self, item: Item) -> Content:
        found = self._require([item.key])[item.key]
        record, refs = decode(_inflate(found.data), ItemRecord), encodings.split(found.refs)
        if record.outline is not None:
            return encodings.outline_of(record.outline)
        pieces = self._require(set(refs))
        value = encodings.restore_strings(record, [_inflate(pieces[ref].data) for ref in refs])
        return Source(record.dialect, record.field, value).masked()

    def pieces(self, items: Iterable[Item]) -> dict[bytes, list[Pieces]]:
        """For those that have any that can be read."""
        keys, pieces = {encodings.pieces_key(item.key): item.key for item in items}, {}
        for key, found in self.fetch(keys).items():
            with suppress(zlib.error, msgspec.DecodeError, struct.error):
                pieces[keys[key]] = encodings.decode_pieces(encodings.inflate(found.data))
        return pieces


def _envelope_of(key: bytes, found: Object) -> EnvelopeRecord:
    record = decode(_inflate(found.data), EnvelopeRecord)
    record.context.shown, record.headers = masked_json(record.context.shown), masked_json(record.headers)
    record.members = record.members and json.dumps(masked_json(json.loads(record.members)))
    return record


def _item_of(key: bytes, found: Object) -> Item:
    return encodings.item_of(key, decode(_inflate(found.data), ItemRecord))


def _insert_objects(engine: Engine) -> Any:
    insert = engine.insert(schema.objects).values(parameters(["hash", "refs", "data", "sweep"])).inline()
    sweep = insert.excluded.sweep
    # The item may have been cut elsewhere before, and only the pieces that are written now are spared.
    renewed = {name: insert.excluded[name] for name in ("sweep", "refs", "data")}
    return insert.on_conflict_do_update(index_elements=["hash"], set_=renewed, where=schema.objects.c.sweep < sweep)


def _no_sweep_since(engine: Engine) -> Any:
    return sa.select(schema.state.c.last_sweep <= number("sweep"))


def _leaves_of(tree: Tree) -> int:
    return len(tree.leaves) // DIGEST_BYTES + _TREE_OVERHEAD_LEAVES


class ContentWriter:
    """Collects the objects that turns need, but for those that it has written since the last sweep began."""

    def __init__(self, database: Database, reader: ContentReader) -> None:
        self.bytes_written = 0
        self._database, self._reader = database, reader
        self._stored: set[bytes] = set()  # each with everything that it refers to
        self._unsent: dict[bytes, Object] = {}
        self._trees: Cache[tuple[str, bytes], Tree] = memo(_MAX_KNOWN_STORED, _leaves_of)  # all of each is stored
        self._connection = self._sweep = 0

    def begin(self, sweep: int) -> None:
        now = self._database.connections, sweep
        if now != (self._connection, self._sweep) or len(self._stored) > _MAX_KNOWN_STORED:
            self._connection, self._sweep = now
            self.forget()

    def forget(self) -> None:
        self._stored, self._unsent = set(), {}
        self._trees.clear()

    def send(self) -> None:
        """In the order of their hashes, so that two writers with the same objects cannot deadlock."""
        self._database.require(_no_sweep_since, sweep=self._sweep)
        unsent = sorted(self._unsent.items())
        rows = [{"hash": key, "sweep": self._sweep, "refs": refs, "data": data} for key, (refs, data) in unsent]
        self._database.insert(_insert_objects, rows)
        self._unsent = {}

    def put_envelope(self, parsed: Parsed) -> bytes:
        members = None if (envelope := parsed.envelope) is None else json.dumps(envelope)
        record = EnvelopeRecord(encodings.context_record(parsed.turn.context), members, parsed.headers)
        encoded = msgspec.msgpack.encode(record)
        self._put(key := encodings.record_hash(encoded), b"", encoded)
        return key

    def put_field(self, field: Field, parsed: Parsed | None) -> tuple[bytes, FieldRecord]:
        """Gives its root. `parsed` has the content of the items that are not stored yet."""
        leaves = field.series.keys
        tree = earlier = self._trees.get(name := (field.name, leaves[:_NAMING_BYTES]), NO_TREE)
        if earlier is NO_TREE or earlier.leaves != leaves:
            tree, nodes = tree_of(leaves, earlier)
            if tree.root not in self._stored:
                for item in field.items[earlier.bytes_shared_with(leaves) // DIGEST_BYTES :]:
                    if item.key not in self._stored:
                        self._put_item(item, parsed.content(item) if parsed else None)
                self._put_nodes(nodes)
            if len(leaves) >= _NAMING_BYTES:
                self._trees[name] = tree
        return tree.root, FieldRecord(field.name, len(tree.levels), field.is_list, field.held)

    def put_pieces(self, items: Iterable[Item], pieces: Mapping[bytes, list[Pieces]]) -> bytes:
        """Gives the root of a tree over them, or nothing if no item has any. The tree only keeps them from a sweep."""
        wanted = {
            encodings.pieces_key(item.key): item.key
            for item in items
            if item.key in pieces and any(map(is_cut, item.blocks))
        }
        if not wanted:
            return b""
        for key in wanted.keys() - self._stored:
            self._put(key, b"", encodings.encode_pieces(pieces[wanted[key]]))
        tree, nodes = tree_of(b"".join(wanted))
        self._put_nodes(nodes)
        return tree.root

    def _put_nodes(self, nodes: dict[bytes, bytes]) -> None:
        for key, children in nodes.items():
            self._put(key, children, b"")

    def _put_item(self, item: Item, content: Content | None) -> None:
        if content is None and self.keep(item.key):  # it came with an earlier turn, unless it stands for a reply
            return
        record, refs = encodings.item_record(item), b""
        if isinstance(content, Source):
            record.dialect, record.field = content.dialect, content.field
            is_volatile = Role.SYSTEM in item.run.roles
            record.skeleton, record.pieces, pieces, refs = encodings.take_strings(
                content.value, is_volatile=is_volatile
            )
            for key, piece in pieces.items():
                self._put(key, b"", piece)
        else:
            record.outline = encodings.outline_record(outline_of(item, content, "hashes"))
        self._put(item.key, refs, msgspec.msgpack.encode(record))

    def keep(self, key: bytes) -> bool:
        """Writes a stored object again, with all that it refers to, so that a sweep in progress spares it."""
        if key not in self._stored and (found := self._reader.fetch([key]).get(key)):
            self._stored.add(key)
            self._unsent[key] = found
            for ref in encodings.split(found.refs):
                self.keep(ref)
        return key in self._stored

    def _put(self, key: bytes, refs: bytes, data: bytes) -> None:
        if key not in self._stored:
            self._stored.add(key)
            self._unsent[key] = found = Object(refs, data and encodings.deflate(data))
            self.bytes_written += len(found.refs) + len(found.data)
