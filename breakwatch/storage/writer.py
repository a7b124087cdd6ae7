"""Adds turns to a store. Within a batch, later turns see earlier ones before anything has been sent to it."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from breakwatch.detector import dialects
from breakwatch.detector.blocks import Field, Item, Role
from breakwatch.detector.cache import Entry
from breakwatch.detector.judge import Judgement
from breakwatch.detector.reader import Reading
from breakwatch.detector.rules import RuleBook
from breakwatch.detector.sections import Section, outline_of
from breakwatch.detector.turn import Turn
from breakwatch.exchange import Exchange
from breakwatch.storage import objects, rollups, schema
from breakwatch.storage.archive import Archive, FieldRecord, Setup, TurnRecord
from breakwatch.storage.database import Database, Statement
from breakwatch.storage.engines import Engine
from breakwatch.storage.objects import ItemRecord, Object
from breakwatch.storage.rows import Gap
from breakwatch.verdict import Verdict, alarms, place_of

_MAX_KNOWN_STORED = 100_000


class Judged(NamedTuple):
    turn: Turn
    judgement: Judgement
    verdict: Verdict
    input_usd: float | None


def _parameters(names: Iterable[str]) -> dict[str, Any]:
    return {name: sa.bindparam(name, None) for name in names}


def _insert(table: sa.Table) -> Statement:
    return lambda engine: table.insert().values(_parameters(table.c.keys())).inline()


def _replace(table: sa.Table) -> Statement:
    def statement(engine: Engine) -> Any:
        insert = engine.insert(table).values(_parameters(table.c.keys())).inline()
        return insert.on_conflict_do_update(
            index_elements=["key"], set_={c.name: c for c in insert.excluded if c.name != "key"}
        )

    return statement


def _insert_objects(engine: Engine) -> Any:
    insert = engine.insert(schema.objects).values(_parameters(["hash", "refs", "data", "sweep"])).inline()
    sweep = insert.excluded.sweep
    return insert.on_conflict_do_update(
        index_elements=["hash"], set_={"sweep": sweep}, where=schema.objects.c.sweep < sweep
    )


def _set_last_turn(engine: Engine) -> Any:
    return schema.state.update().values(last_turn=sa.bindparam("last", 0))


def _stored_fingerprints(engine: Engine) -> Any:
    return sa.select(schema.turns.c.fingerprint).where(engine.among(schema.turns.c.fingerprint))


def _adopt_orphans(engine: Engine) -> Any:
    return schema.orphans.delete().where(engine.among(schema.orphans.c.key)).returning(schema.orphans.c.turn)


_INSERT_TURNS, _INSERT_FINDINGS = _insert(schema.turns), _insert(schema.findings)
_SET_ANCHORS, _SET_ENTRIES, _SET_ORPHANS = _replace(schema.anchors), _replace(schema.entries), _replace(schema.orphans)


class Writer(Archive):
    def __init__(
        self, database: Database, rules: RuleBook, known: Callable[[bytes], Item | None], *, keeps_text: bool
    ) -> None:
        super().__init__(database, rules, known)
        self.bytes_written = 0
        self.reading: Reading | None = None  # the turn being judged, whose text is not stored yet
        self._keeps_text = keeps_text
        self._stored: set[bytes] = set()  # objects that are in the store with everything that they refer to
        self._stored_epoch: tuple[int, int] = (0, 0)
        self._last_turn = 0
        self._objects: dict[bytes, Object] = {}
        self._turn_rows: list[dict[str, Any]] = []
        self._finding_rows: list[dict[str, Any]] = []
        self._anchors: dict[int, int] = {}
        self._entries: dict[int, tuple[int, Entry]] = {}
        self._orphans: dict[int, int] = {}

    @contextmanager
    def batch(self) -> Iterator[None]:
        """All of it is stored, or none."""
        try:
            with self.database.transaction(write=True):
                state = self.refresh()
                self._last_turn, epoch = state.last_turn, (self.database.connections, state.sweeps)
                if epoch != self._stored_epoch or len(self._stored) > _MAX_KNOWN_STORED:
                    self._stored_epoch, self._stored = epoch, set()
                yield
                self._send()
        except BaseException:
            self._stored.clear()
            self.forget_turns()
            self._clear()
            raise
        finally:
            self.reading = None

    def next_id(self) -> int:
        return self._last_turn + 1

    def already_stored(self, fingerprints: Sequence[int]) -> set[int]:
        return {
            row[0] for row in self.database.rows(_stored_fingerprints, keys=self.database.engine.keys(fingerprints))
        }

    def anchors(self, keys: Sequence[int]) -> Mapping[int, int]:
        return {**super().anchors(keys), **{key: self._anchors[key] for key in keys if key in self._anchors}}

    def entries(self, keys: Sequence[int]) -> Mapping[int, Entry]:
        return {**super().entries(keys), **{key: self._entries[key][1] for key in keys if key in self._entries}}

    def load(self, turn_id: int) -> Turn | None:
        if self._turn_rows and turn_id >= self._turn_rows[0]["id"]:
            self._send()
        return super().load(turn_id)

    def _outline(self, item: Item) -> Sequence[Sequence[Section]]:
        if self.reading is None or (source := self.reading.source(item)) is None:
            return super()._outline(item)
        parts = dialects.BY_NAME[self.reading.turn.context.dialect].fields[source[0]](source[1])
        return outline_of(item, parts, keeps_text=self._keeps_text)

    def _fetch(self, keys: Iterable[bytes]) -> dict[bytes, Object]:
        unsent = {key: self._objects.get(key) for key in keys}
        found = super()._fetch([key for key, value in unsent.items() if value is None])
        return {**found, **{key: value for key, value in unsent.items() if value is not None}}

    def add(self, exchange: Exchange, reading: Reading, judged: Judged, fingerprint: int, now: float) -> None:
        turn, layout = judged.turn, judged.turn.layout
        envelope = json.dumps(reading.envelope) if self._keeps_text else None
        setup = msgspec.msgpack.encode(Setup(turn.context, envelope, reading.headers))
        self._put(key := objects.record_hash(setup), b"", setup)
        at = now if turn.time is None else turn.time
        row = {
            **self._content(turn, key, exchange.status, exchange.error),
            **_verdict_columns(judged),
            "id": turn.id,
            "fingerprint": fingerprint,
            "at": at,
            "hour": int(at // 3600),
            "time": turn.time,
            "first_byte": turn.first_byte,
            "duration": exchange.duration,
            "label": turn.label,
            "run_id": exchange.run_id,
            "traceparent": reading.traceparent,
            "has_text": self._keeps_text,
            "family": turn.family,
            "sub_agent": int(bool(turn.context.agent)),
            "tools": layout.roles.count(Role.TOOLS),
        }
        self._turn_rows.append(row)
        self._last_turn = turn.id
        self._anchors.update(dict.fromkeys(judged.judgement.anchors, turn.id))
        self._note(judged)

    def _note(self, judged: Judged) -> None:
        turn = judged.turn
        self._finding_rows += [
            {**asdict(finding), "turn": turn.id, "rank": rank, "place": place_of(finding)}
            for rank, finding in enumerate(judged.verdict.findings)
        ]
        self._entries.update({key: (turn.id, entry) for key, entry in judged.judgement.entries.items()})
        self._orphans.update(dict.fromkeys(judged.judgement.awaits, turn.id))
        if (parent := judged.judgement.parent) and parent.turn.thread == turn.thread:
            self._turns.discard(parent.turn.id)  # seldom needed again, and it would crowd out other conversations
        self.remember(turn)

    def adopt_orphans(self, keys: Sequence[int]) -> list[int]:
        """The turns that were waiting for a parent filed under one of `keys`. They wait no longer."""
        self._send()
        return sorted({row[0] for row in self.database.rows(_adopt_orphans, keys=self.database.engine.keys(keys))})

    def correct(self, judged: Judged, old_thread: int) -> None:
        """Replaces a stored verdict, and takes the turn's descendants with it to its new thread."""
        turn, row, run = judged.turn, schema.turns.c, self.database.connection.execute
        stored = run(sa.select(row.refs, row.record).where(row.id == turn.id)).one()
        record = msgspec.msgpack.decode(stored.record, type=TurnRecord)
        self._keep(objects.split(stored.refs)[0])
        content = self._content(turn, objects.split(stored.refs)[0], record.status, record.error)
        moved = [turn.id]
        if turn.thread != old_thread:
            family = {turn.id}
            for child, parent in run(
                sa.select(row.id, row.parent).where(row.thread == old_thread).order_by(row.at, row.id)
            ):
                if parent in family or old_thread == turn.id:
                    family.add(child)
            moved = sorted(family)
        which = row.id.in_(sa.bindparam("moved", moved, expanding=True, literal_execute=True))
        rollups.subtract(self.database, which)
        run(schema.turns.update().where(which).values(thread=turn.thread))
        run(schema.turns.update().where(row.id == turn.id).values({**content, **_verdict_columns(judged)}))
        run(schema.findings.delete().where(schema.findings.c.turn == turn.id))
        self._note(judged)
        self._send()
        rollups.add(self.database, which)
        run(schema.state.update().values(corrections=schema.state.c.corrections + 1))
        self.forget_turns()

    def add_gaps(self, gaps: Iterable[Gap]) -> None:
        table = schema.gaps
        for gap in gaps:
            insert = self.database.engine.insert(table).values(minute=int(gap.first_at // 60), **gap._asdict())
            merged = {
                "requests": table.c.requests + gap.requests,
                "first_at": sa.case((table.c.first_at > gap.first_at, gap.first_at), else_=table.c.first_at),
                "last_at": sa.case((table.c.last_at < gap.last_at, gap.last_at), else_=table.c.last_at),
            }
            self.database.connection.execute(
                insert.on_conflict_do_update(index_elements=table.primary_key, set_=merged)
            )

    def _content(self, turn: Turn, setup: bytes, status: int, error: str | None) -> dict[str, bytes]:
        roots, fields = [setup], []
        for field in turn.fields:
            root, height = self._put_field(field)
            roots.append(root)
            fields.append(FieldRecord(field.name, height, field.is_list, field.held))
        record = TurnRecord(fields, turn.reply, turn.preset, status, error)
        return {"refs": b"".join(roots), "record": msgspec.msgpack.encode(record)}

    def _put_field(self, field: Field) -> tuple[bytes, int]:
        keys = [item.key for item in field.items]
        root, height, levels = objects.tree_of(keys)
        if root not in self._stored:
            missing = set(keys) - self._stored
            for item in [item for item in field.items if item.key in missing] if missing else ():
                if item.key not in self._stored:
                    self._put_item(item)
            for level in levels:
                for key in level.keys() - self._stored:
                    self._put(key, level[key], b"")
        return root, height

    def _put_item(self, item: Item) -> None:
        record, refs = ItemRecord(item.blocks, item.markers), b""
        source = self.reading.source(item) if self.reading else None
        if self.reading is None or source is None:
            if self._keep(item.key):  # it was stored with an earlier turn, unless it stands for that turn's reply
                return
            record.outline = outline_of(item, None, keeps_text=False)
        elif self._keeps_text:
            record.dialect, record.field = self.reading.turn.context.dialect, source[0]
            record.skeleton, record.pieces, pieces, refs = objects.take_strings(source[1])
            for key, piece in pieces.items():
                self._put(key, b"", piece)
        else:
            record.outline = [list(sections) for sections in self.sections(item)]
        self._put(item.key, refs, msgspec.msgpack.encode(record))

    def _keep(self, key: bytes) -> bool:
        """Writes a stored object again, with all that it refers to, so that a sweep in progress spares it."""
        if key not in self._stored and (found := self._fetch([key]).get(key)):
            self._stored.add(key)
            self._objects[key] = found
            for ref in objects.split(found.refs):
                self._keep(ref)
        return key in self._stored

    def _put(self, key: bytes, refs: bytes, data: bytes) -> None:
        if key not in self._stored:
            self._stored.add(key)
            self._objects[key] = found = Object(refs, data and objects.deflate(data))
            self.bytes_written += len(found.refs) + len(found.data)

    def _send(self) -> None:
        each = self.database.each
        sweep = self._stored_epoch[1]
        each(_insert_objects, [{"hash": key, "sweep": sweep, **each._asdict()} for key, each in self._objects.items()])
        each(_INSERT_TURNS, self._turn_rows)
        each(_INSERT_FINDINGS, self._finding_rows)
        each(_SET_ANCHORS, [{"key": key, "turn": turn} for key, turn in self._anchors.items()])
        each(_SET_ORPHANS, [{"key": key, "turn": turn} for key, turn in self._orphans.items()])
        each(
            _SET_ENTRIES,
            [{"key": key, "turn": turn, **entry._asdict()} for key, (turn, entry) in self._entries.items()],
        )
        if self._turn_rows:
            rollups.add_range(self.database, self._turn_rows[0]["id"], self._last_turn)
            self.database.rows(_set_last_turn, last=self._last_turn)
        self._clear()

    def _clear(self) -> None:
        self._objects, self._anchors, self._entries, self._orphans = {}, {}, {}, {}
        self._turn_rows, self._finding_rows = [], []


def _verdict_columns(judged: Judged) -> dict[str, Any]:
    verdict, judgement = judged.verdict, judged.judgement
    copied = "parent provider model response_id service release static_hash status evidence lost_usd"
    return {
        **{name: getattr(verdict, name) for name in (*copied.split(), "provider_reason", "provider_agrees")},
        **{name: getattr(verdict.tokens, name) for name in ("input", "read", "write", "reusable", "lost")},
        "thread": judged.turn.thread,
        "sibling": judgement.sibling and judgement.sibling.id,
        "horizon": judgement.parent and judgement.parent.horizon,
        "input_usd": judged.input_usd,
        "alarm": bool(alarms(verdict)),
    }
