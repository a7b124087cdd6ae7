"""Gives stored turns back to the detector and the views, and remembers the recent ones. It only reads."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from breakwatch.core.exchange import TENANT, Provenance
from breakwatch.detector import Content, Field, Item, Pieces, Turn, members_key, memo, response_key
from breakwatch.providers.rules import RuleBook
from breakwatch.storage.engines.choice import Engine
from breakwatch.storage.engines.database import Database
from breakwatch.storage.engines.statements import Question
from breakwatch.storage.format import encodings, schema
from breakwatch.storage.format.encodings import TurnRecord
from breakwatch.storage.rows import State
from breakwatch.storage.tables import indexes
from breakwatch.storage.tables.contents import ContentReader, Damaged, decode
from breakwatch.storage.tables.indexes import Moment
from breakwatch.storage.tables.state import STATE, count_correction

_MAX_REMEMBERED_ITEMS = 100_000
_TURN_OVERHEAD_ITEMS = 30
_SEARCHED_OPENINGS = 2000
_TENANTS = 5
_SHARED_FIELDS = 64
_SPREAD_OPENINGS = 17  # a passage from a small pool is often in each of a few requests by chance


def _turns(engine: Engine) -> sa.Select[Any]:
    row = schema.turns.c
    provenance = row.label, row.service, row.release, row.traceparent, row.run_id, row.origin, row.span
    place = row.time, row.first_byte, row.thread, row.workload, row.parent, row.sibling, row.filed_at
    columns = row.id, row.refs, row.record, row.revision, *place, row.tags, row.library_frame, row.folder, *provenance
    return sa.select(*columns).where(engine.among(row.id), schema.HAS_CONTENT)


def _tags(engine: Engine) -> sa.Select[Any]:
    return sa.select(schema.turns.c.id, schema.turns.c.tags).where(engine.among(schema.turns.c.id), schema.HAS_CONTENT)


def _revisions(engine: Engine) -> sa.Select[Any]:
    return sa.select(schema.turns.c.id, schema.turns.c.revision).where(engine.among(schema.turns.c.id))


def changed_since(revisions: Mapping[int, int]) -> Question[list[int]]:
    """Those of the turns that no longer have these revisions."""
    return Question(
        _revisions, {"keys": list(revisions)}, lambda rows: [id for id, now in rows if now != revisions[id]]
    )


def _size_of(remembered: tuple[Turn, int]) -> int:
    return sum(len(field.items) for field in remembered[0].fields) + _TURN_OVERHEAD_ITEMS


class StoredHistory:
    """Use it inside a transaction, after `refresh`."""

    def __init__(
        self, database: Database, rules: RuleBook, known_item: Callable[[bytes], Item | None] = lambda key: None
    ) -> None:
        self.database = database
        self.contents = ContentReader(database, known_item)
        self.damaged: set[int] = set()  # the turns that were asked for and could not be given whole
        self._rules = rules
        self._turns = memo(_MAX_REMEMBERED_ITEMS, _size_of)  # each with its revision
        self._era: tuple[int, ...] = ()
        self._corrections = 0

    def refresh(self) -> State:
        """Forgets turns that another process has since removed or corrected."""
        state = self.database.answer(STATE)
        if (era := (self.database.connections, state.sweeps)) != self._era:
            self._turns.clear()
        elif state.corrections != self._corrections and self._turns:
            self._forget(self.database.answer(changed_since({key: each[1] for key, each in self._turns.items()})))
        self._era, self._corrections = era, state.corrections
        return state

    def note_correction(self, turn_ids: Sequence[int], slot: int) -> None:
        """This process is changing these turns. If that fails, call `forget_turns`."""
        count_correction(self.database, slot)
        self._corrections += 1
        self._forget(turn_ids)

    def _forget(self, turn_ids: Sequence[int]) -> None:
        for each in turn_ids:
            self._turns.pop(each, None)

    def forget_turns(self) -> None:
        self._era = ()
        self._turns.clear()

    def remember(self, turn: Turn, instead_of: Turn | None = None) -> None:
        """One that has just been stored."""
        if instead_of is not None:
            self._turns.pop(instead_of.id, None)
        self._turns[turn.id] = turn, 0

    def pieces(self, items: Sequence[Item]) -> Mapping[bytes, list[Pieces]]:
        return self.contents.pieces(items)

    def content(self, item: Item) -> Content | None:
        try:
            return self.contents.content(item)
        except Damaged:
            return None

    def dropped_between(self, start: float, end: float) -> bool:
        gaps = schema.gaps.c
        overlap = gaps.minute.between(int(start // 60), int(end // 60)), gaps.last_at >= start, gaps.first_at <= end
        return self.database.connection.scalar(sa.select(gaps.minute).where(*overlap).limit(1)) is not None

    def with_response(self, response_id: str) -> Turn | None:
        found = self.database.answer(indexes.latest_under(response_key(response_id), 1, Moment(math.inf, 0)))
        return self.turn(found[0].turn) if found else None

    def witnesses(self, workload: str) -> list[Turn]:
        """For `OwnText`: the latest opening of each of a few tenants, and some that are spread over time."""
        members = indexes.latest_under(members_key(workload), _SEARCHED_OPENINGS, Moment(math.inf, 0))
        ids = [moment.turn for moment in self.database.answer(members)]
        tags = self.database.answer(Question(_tags, {"keys": ids}, lambda rows: {row[0]: row[1] for row in rows}))
        by_tenant: dict[str | None, int] = {}
        for turn_id in (ids := [turn_id for turn_id in ids if turn_id in tags]):
            by_tenant.setdefault(json.loads(tags[turn_id] or "{}").get(TENANT), turn_id)
        spread = [ids[(len(ids) - 1) * step // (_SPREAD_OPENINGS - 1)] for step in range(_SPREAD_OPENINGS) if ids]
        return list(self.load(sorted({*list(by_tenant.values())[:_TENANTS], *spread})))

    def turn(self, turn_id: int) -> Turn | None:
        found = self.turn_and_revision(turn_id)
        return found[0] if found else None

    def remembered(self, turn_id: int) -> Turn | None:
        """Without reading the store, so it may be out of date."""
        return self._turns[turn_id][0] if turn_id in self._turns else None

    def turn_and_revision(self, turn_id: int) -> tuple[Turn, int] | None:
        if (found := self._turns.get(turn_id)) is None and (found := next(self._load([turn_id]), None)) is not None:
            self._turns[turn_id] = found
        return found

    def load(self, ids: Sequence[int]) -> Iterator[Turn]:
        """Those that are still stored and whole, in the order given. They are not remembered."""
        return (turn for turn, _ in self._load(ids))

    def _load(self, ids: Sequence[int]) -> Iterator[tuple[Turn, int]]:
        try:
            yield from self._load_together(ids)
        except Damaged:
            if len(ids) == 1:
                self.damaged.add(ids[0])
                return
            yield from self._load(ids[: len(ids) // 2])
            yield from self._load(ids[len(ids) // 2 :])

    def _load_together(self, ids: Sequence[int]) -> Iterator[tuple[Turn, int]]:
        """All their content is fetched before the first is given."""
        rows = self.database.answer(Question(_turns, {"keys": ids}, lambda found: {row[0]: row for row in found}))
        refs = {each: encodings.split(row[1]) for each, row in rows.items()}
        records = {each: decode(row[2], TurnRecord) for each, row in rows.items()}
        fields = {each: list(zip(records[each].fields, refs[each][1:], strict=False)) for each in rows}
        items_of = self.contents.items_under({(root, f.height) for pairs in fields.values() for f, root in pairs})
        envelopes = self.contents.envelopes({keys[0] for keys in refs.values()})
        contexts = {key: encodings.context_of(envelope.context) for key, envelope in envelopes.items()}

        @lru_cache(_SHARED_FIELDS)  # most turns share their setup with others
        def field_of(name: str, root: bytes, height: int, is_list: bool, held: bool) -> Field:
            return Field(name, items_of(root, height), is_list, held)

        for each in [each for each in ids if each in rows]:
            (
                revision,
                time,
                first_byte,
                thread,
                workload,
                parent,
                sibling,
                filed_at,
                tags,
                library_frame,
                folder,
                *provenance,
            ) = rows[each][3:]
            context, reply = contexts[refs[each][0]], encodings.reply_of(records[each].reply)
            lists = [field_of(f.name, root, f.height, f.is_list, f.held) for f, root in fields[each]]
            view = encodings.view_of(records[each].view)
            is_folded = view and view.is_skimmed and lists[-1].name in [field.name for field in lists[:-1]]
            turn = Turn(
                context=context,
                parent_history=lists.pop() if is_folded else None,
                fields=lists,
                reply=reply,
                traits=self._rules.traits_of(context.host, context.dialect, context.model, reply),
                time=time,
                first_byte=first_byte,
                provenance=Provenance(*provenance)._replace(
                    tags=json.loads(tags or "{}"), library_frame=library_frame, folder=folder
                ),
                view=view,
                id=each,
                thread=thread,
                workload=workload,
                parent=parent,
                sibling=sibling,
                filed_at=filed_at,
                opening_replies=records[each].opening_replies,
            )
            yield turn, revision
