"""Gives stored turns back to the detector and the views, and remembers the recent ones."""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import sqlalchemy as sa

from breakwatch.detector import dialects
from breakwatch.detector.blocks import Field, Item, make_item
from breakwatch.detector.cache import Entry
from breakwatch.detector.context import Context
from breakwatch.detector.memo import Memo
from breakwatch.detector.reply import Reply
from breakwatch.detector.rules import RuleBook
from breakwatch.detector.sections import Section, outline_of
from breakwatch.detector.turn import Turn
from breakwatch.storage import objects, schema
from breakwatch.storage.database import Database
from breakwatch.storage.engines import Engine
from breakwatch.storage.objects import ItemRecord, Object

_MAX_REMEMBERED_BLOCKS = 100_000
_MAX_REMEMBERED_ITEMS = 20_000
_MAX_REMEMBERED_NODES = 20_000
_MAX_REMEMBERED_SETUPS = 500
_MAX_OUTLINE_TOKENS = 1_000_000
_MAX_EXPORT_TOKENS = 20_000_000
_TURN_OVERHEAD_BLOCKS = 30
_FETCH = 500
_Record = TypeVar("_Record")


class Setup(msgspec.Struct, array_like=True, gc=False):
    """The part of a turn that most turns share with others, so it is an object."""

    context: Context
    envelope: str | None  # JSON; None when no text is kept
    headers: dict[str, str]


class FieldRecord(msgspec.Struct, array_like=True, gc=False):
    name: str
    height: int
    is_list: bool
    held: bool


class TurnRecord(msgspec.Struct, array_like=True, gc=False):
    """The turn's refs are its `Setup`, then the root of each field."""

    fields: list[FieldRecord]
    reply: Reply
    preset: int
    status: int
    error: str | None


class Damaged(Exception):
    """Some of a turn's content is missing or cannot be decoded. The rest of the store is unaffected."""


class State(NamedTuple):
    last_turn: int
    sweeps: int
    corrections: int


def _state(engine: Engine) -> sa.Select[Any]:
    return sa.select(*(schema.state.c[name] for name in State._fields))


def _anchors(engine: Engine) -> sa.Select[Any]:
    return sa.select(schema.anchors).where(engine.among(schema.anchors.c.key))


def _entries(engine: Engine) -> sa.Select[Any]:
    columns = schema.entries.c
    return sa.select(columns.key, *(columns[name] for name in Entry._fields)).where(engine.among(columns.key))


def _turns(engine: Engine) -> sa.Select[Any]:
    row = schema.turns.c
    columns = row.id, row.refs, row.record, row.time, row.first_byte, row.label, row.thread
    return sa.select(*columns).where(engine.among(row.id))


class Archive:
    """Implements the detector's `History`. Use it inside a transaction, after `refresh`."""

    def __init__(
        self, database: Database, rules: RuleBook, known: Callable[[bytes], Item | None] = lambda key: None
    ) -> None:
        self.database = database
        self._rules = rules
        self._known = known
        self._turns: Memo[int, Turn] = Memo(_MAX_REMEMBERED_BLOCKS)
        self._items: Memo[bytes, Item] = Memo(_MAX_REMEMBERED_ITEMS)
        self._setups: Memo[bytes, Setup] = Memo(_MAX_REMEMBERED_SETUPS)
        self._nodes: Memo[bytes, list[bytes]] = Memo(_MAX_REMEMBERED_NODES)
        self._outlines: Memo[bytes, Sequence[Sequence[Section]]] = Memo(_MAX_OUTLINE_TOKENS)
        self._sources: Memo[bytes, tuple[Any]] = Memo(_MAX_EXPORT_TOKENS)
        self._epoch: tuple[int, ...] = ()
        self.damaged: set[int] = set()  # the turns that were asked for and could not be given whole

    def refresh(self) -> State:
        """Forgets turns that another process has since removed or moved to another thread."""
        state = State(*self.database.rows(_state)[0])
        epoch = self.database.connections, state.sweeps, state.corrections
        if epoch != self._epoch:
            self._epoch = epoch
            self.forget_turns()
        return state

    def forget_turns(self) -> None:
        self._turns.clear()

    def remember(self, turn: Turn) -> None:
        self._turns.put(turn.id, turn, sum(len(field.items) for field in turn.fields) + _TURN_OVERHEAD_BLOCKS)

    def anchors(self, keys: Sequence[int]) -> Mapping[int, int]:
        return dict(self.database.rows(_anchors, keys=self.database.engine.keys(keys)))

    def entries(self, keys: Sequence[int]) -> Mapping[int, Entry]:
        rows = self.database.rows(_entries, keys=self.database.engine.keys(keys))
        return {row[0]: Entry(*row[1:]) for row in rows}

    def dropped_between(self, start: float, end: float) -> bool:
        gaps = schema.gaps.c
        overlap = gaps.minute.between(int(start // 60), int(end // 60)), gaps.last_at >= start, gaps.first_at <= end
        return self.database.connection.scalar(sa.select(gaps.minute).where(*overlap).limit(1)) is not None

    def turn(self, turn_id: int) -> Turn | None:
        if (turn := self._turns.get(turn_id)) is None and (turn := self.load(turn_id)) is not None:
            self.remember(turn)
        return turn

    def load(self, turn_id: int) -> Turn | None:
        return next(self.load_many([turn_id]), None)

    def load_many(self, ids: Sequence[int]) -> Iterator[Turn]:
        """Those that are still stored and whole, in the order given."""
        try:
            yield from self._load_together(ids)
        except Damaged:
            if len(ids) == 1:
                self.damaged.add(ids[0])
                return
            yield from self.load_many(ids[: len(ids) // 2])
            yield from self.load_many(ids[len(ids) // 2 :])

    def _load_together(self, ids: Sequence[int]) -> Iterator[Turn]:
        """Their content is fetched a level at a time, and all of it before the first is given."""
        rows = {row[0]: row[1:] for row in self.database.rows(_turns, keys=self.database.engine.keys(ids))}
        records = {each: self._decode(row[1], TurnRecord, compressed=False) for each, row in rows.items()}
        refs = {each: objects.split(row[0]) for each, row in rows.items()}
        trees = {
            (root, field.height)
            for each, record in records.items()
            for field, root in zip(record.fields, refs[each][1:], strict=True)
        }
        items_under = self._forest(trees)
        setups = self._recall({keys[0] for keys in refs.values()}, self._setups, self._setup)
        for each in [each for each in ids if each in rows]:
            record, (setup, *roots), (time, first_byte, label, thread) = records[each], refs[each], rows[each][2:]
            context = setups[setup].context
            yield Turn(
                context=context,
                fields=[
                    Field(field.name, items_under(root, field.height), field.is_list, field.held)
                    for field, root in zip(record.fields, roots, strict=True)
                ],
                reply=record.reply,
                rules=self._rules.resolve(context.host, context.model, record.reply.model),
                time=time,
                first_byte=first_byte,
                label=label,
                id=each,
                thread=thread,
                preset=record.preset,
            )

    def setup(self, key: bytes) -> Setup:
        return self._recall([key], self._setups, self._setup)[key]

    def _setup(self, key: bytes, found: Object) -> Setup:
        return self._decode(found.data, Setup)

    def _forest(self, trees: Collection[tuple[bytes, int]]) -> Callable[[bytes, int], list[Item]]:
        """Fetches everything under these roots. Gives a function from a root and its height to its items."""
        nodes: dict[bytes, list[bytes]] = {}
        level: set[bytes] = set()
        for height in range(max((height for _, height in trees), default=0), -1, -1):
            level.update(root for root, its_height in trees if its_height == height)
            if height:
                nodes.update(self._recall(level, self._nodes, lambda _, found: objects.split(found.refs)))
                level = {child for key in level for child in nodes[key]}
        items = {key: item for key in level if (item := self._known(key)) is not None}
        items.update(self._recall(level - items.keys(), self._items, self._item))

        def items_under(root: bytes, height: int) -> list[Item]:
            keys = [root]
            for _ in range(height):
                keys = [child for key in keys for child in nodes[key]]
            return [items[key] for key in keys]

        return items_under

    def _item(self, key: bytes, found: Object) -> Item:
        record = self._decode(found.data, ItemRecord)
        return make_item(key, record.blocks, record.markers)

    def _recall(
        self, keys: Collection[bytes], memo: Memo[bytes, _Record], make: Callable[[bytes, Object], _Record]
    ) -> dict[bytes, _Record]:
        values = {key: value for key in keys if (value := memo.get(key)) is not None}
        for key, found in self._require({key for key in keys if key not in values}).items():
            values[key] = make(key, found)
            memo.put(key, values[key])
        return values

    def _source(self, item: Item) -> tuple[ItemRecord, Any]:
        """The stored item, and its JSON if text was kept."""
        found = self._require([item.key])[item.key]
        record, refs = self._decode(found.data, ItemRecord), objects.split(found.refs)
        pieces = self._require(set(refs))
        return record, objects.restore_strings(record, [self._inflate(pieces[ref].data) for ref in refs])

    def json_of(self, item: Item) -> Any:
        if (found := self._sources.get(item.key)) is None:
            found = (self._source(item)[1],)
            self._sources.put(item.key, found, sum(item.weights) + _TURN_OVERHEAD_BLOCKS)
        return found[0]

    def sections(self, item: Item) -> Sequence[Sequence[Section]]:
        if (outline := self._outlines.get(item.key)) is None:
            outline = self._outline(item)
            self._outlines.put(item.key, outline, sum(item.weights) + _TURN_OVERHEAD_BLOCKS)
        return outline

    def _outline(self, item: Item) -> Sequence[Sequence[Section]]:
        try:
            record, value = self._source(item)
        except Damaged:
            return outline_of(item, None, keeps_text=False)
        if record.outline is not None:
            return record.outline
        return outline_of(item, dialects.BY_NAME[record.dialect].fields[record.field](value), keeps_text=True)

    def _fetch(self, keys: Iterable[bytes]) -> dict[bytes, Object]:
        wanted, columns = list(keys), schema.objects.c
        found = {}
        for start in range(0, len(wanted), _FETCH):
            query = sa.select(columns.hash, columns.refs, columns.data).where(
                columns.hash.in_(wanted[start : start + _FETCH])
            )
            found.update({key: Object(refs, data) for key, refs, data in self.database.connection.execute(query)})
        return found

    def _require(self, keys: Collection[bytes]) -> dict[bytes, Object]:
        if len(found := self._fetch(keys)) < len(keys):
            raise Damaged
        return found

    def _inflate(self, data: bytes) -> bytes:
        try:
            return objects.inflate(data)
        except zlib.error:
            raise Damaged from None

    def _decode(self, data: bytes, kind: type[_Record], *, compressed: bool = True) -> _Record:
        try:
            return msgspec.msgpack.decode(self._inflate(data) if compressed else data, type=kind)
        except msgspec.DecodeError:
            raise Damaged from None
