"""What became of each section of one turn: one column of the hash timeline, and the table in `show`."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from breakwatch.analysis.store import Store
from breakwatch.detector import Change, Layout, PlacedSection, Sections, Turn, key_of, merge_orders, sections_at
from breakwatch.storage import StoredTurn

# Most telling first. "new" is text that the cache had no way to hold yet, or whose change cost nothing.
State = Literal["changed", "lost", "new", "kept"]
STATES: tuple[State, ...] = ("changed", "lost", "new", "kept")
_SNAP_SHARE = 0.2  # how far an estimated place may be from a marker or a change and still be taken for it
_HIDDEN_TOKENS = 700  # that a provider may add to describe the tools


class Cell(NamedTuple):
    state: State
    hash: int | None = None  # None if the section was removed
    was: int | None = None
    tokens: int = 0
    marked: bool = False
    zone: str = "history"

    @property
    def has_moved(self) -> bool:
        """Its place has changed, and not its text."""
        return self.state == "changed" and self.hash == self.was


def merged(cells: Iterable[Cell]) -> Cell | None:
    """Several sections as one."""
    cells = list(cells)
    if len(cells) < 2:
        return cells[0] if cells else None
    hashes = [key_of(repr([each for cell in cells if (each := cell[index])]).encode()) for index in (1, 2)]
    return Cell(
        min((cell.state for cell in cells), key=STATES.index),
        hashes[0],
        hashes[1] if any(cell.was for cell in cells) else None,
        sum(cell.tokens for cell in cells),
        any(cell.marked for cell in cells),
        cells[0].zone,
    )


@dataclass(slots=True)
class Column:
    stored: StoredTurn
    setup: dict[str, Cell] = field(default_factory=dict)  # tools and system sections by name, in cache order
    message_count: int = 0
    changed_messages: list[int] = field(default_factory=list)
    lost_messages: range = range(0)
    new_from: int = 0
    marked_messages: list[int] = field(default_factory=list)
    turn: Turn | None = None
    basis: Turn | None = None

    def messages(self, start: int, end: int) -> Cell | None:
        """Takes the same time for one message as for thousands."""
        end = min(end, self.message_count)
        if start >= end or self.turn is None:
            return None
        if self.turn.is_skimmed and self.turn.layout.starts[start] == self.turn.layout.starts[end]:
            return None  # they lie inside a fold
        state: State = "new" if end > self.new_from else "kept"
        if bisect_left(self.changed_messages, start) < bisect_left(self.changed_messages, end):
            state = "changed"
        elif max(start, self.lost_messages.start) < min(end, self.lost_messages.stop):
            state = "lost"
        layout = self.turn.layout
        tokens = self.turn.tokens(layout.estimates[layout.starts[end]] - layout.estimates[layout.starts[start]])
        was = _hash_of(self.basis.layout, start, end) if self.basis and self.stored.verdict.parent else None
        return Cell(
            state, _hash_of(layout, start, end), was, tokens, any(start <= at < end for at in self.marked_messages)
        )


def _hash_of(layout: Layout, start: int, end: int) -> int | None:
    return key_of(layout.digests_of(layout.starts[start], layout.starts[end])) if end <= len(layout.messages) else None


def named_sections(layout: Layout, sections: Sections) -> dict[str, PlacedSection]:
    """The tools and system sections."""
    return numbered([each for position in range(layout.setup_end) for each in sections_at(layout, position, sections)])


def numbered(sections: list[PlacedSection]) -> dict[str, PlacedSection]:
    """By name. A name that repeats gets a number."""
    named, seen = {}, dict[str, int]()
    for each in sections:
        if not each.section.is_meta:
            count = seen[each.name] = seen.get(each.name, 0) + 1
            named[each.name if count == 1 else f"{each.name} ({count})"] = each
    return named


def column_of(store: Store, stored: StoredTurn) -> Column:
    """Call inside a snapshot."""
    turn, basis = store.with_basis(stored)
    column = Column(stored, turn=turn, basis=basis)
    if turn is not None and stored.verdict.status != "failed":
        _Filler(column, turn, store.sections, store.changes_of(stored)).fill()
    return column


class _Filler:
    def __init__(self, column: Column, turn: Turn, sections: Sections, changes: list[Change]) -> None:
        self._column, self._turn, self._layout, self._verdict = column, turn, turn.layout, column.stored.verdict
        self._new = named_sections(turn.layout, sections)
        self._old = named_sections(column.basis.layout, sections) if column.basis else {}
        self._changes = changes

    def fill(self) -> None:
        changed = self._changed_sections()
        self._fill_messages()
        column, layout, tokens = self._column, self._layout, self._verdict.tokens
        places = [self._new[name].estimate_before for name in changed if name in self._new]
        places += [layout.estimates[layout.starts[index]] for index in column.changed_messages[:1]]
        read_to = self._place_of((tokens.reusable or 0) - (tokens.lost or 0), places)
        reusable_to = self._place_of(tokens.reusable or 0, []) if tokens.lost else read_to
        last_of_block = {now.position + 1: name for name, now in self._new.items()}
        marked = {last_of_block[position] for position in layout.markers if position in last_of_block}
        for name in merge_orders(list(self._new), [name for name in self._old if name in self._new or name in changed]):
            now, was = self._new.get(name), self._old[name].section.exact if name in self._old else None
            if now is None:
                column.setup[name] = Cell("changed", None, was, zone=self._old[name].zone)
                continue
            middle = now.estimate_before + now.section.estimate / 2
            state: State = "kept" if middle < read_to else "new"
            if name in changed:
                state = "changed"
            elif (
                state == "new"
                and tokens.lost
                and (self._verdict.parent or middle < reusable_to)
                and was == now.section.exact
            ):
                state = "lost"
            size = self._turn.tokens(now.section.estimate)
            column.setup[name] = Cell(state, now.section.exact, was, size, name in marked, now.zone)
        if tokens.lost:
            first = bisect_right(layout.starts, bisect_right(layout.estimates, read_to) - 1) - 1
            column.lost_messages = range(max(0, first), column.new_from)

    def _place_of(self, tokens: int, changes: list[int]) -> float:
        """Where a count of tokens ends, as an estimate. A cache stops at a marker or at a change, not between."""
        layout, basis = self._layout, self._column.basis
        estimate = tokens * layout.estimate / (self._turn.size or 1)
        marks = [mark.position for each in (self._turn, basis) if each for mark in each.layout.breakpoints]
        markers = [layout.estimates[min(position, layout.end)] for position in marks]
        stops, error = [0, *changes, *markers], _SNAP_SHARE * estimate
        # This kind of cache reads only up to a marker that comes before every change, however far off our count is.
        readable = [each for each in markers if each <= min(changes, default=each)]
        if tokens and readable and layout.traits.caching != "prefix":
            stops, error = readable, 2 * error + _HIDDEN_TOKENS
        nearest = min(stops, key=lambda stop: abs(stop - estimate))
        return nearest if abs(nearest - estimate) <= error else estimate

    def _changed_sections(self) -> set[str]:
        old_places = {place for change in self._changes for place in change.old_places}
        new_places = {place for change in self._changes for place in change.new_places}
        removed = {name for name, each in self._old.items() if each.place in old_places and name not in self._new}
        return removed | {name for name, each in self._new.items() if each.place in new_places}

    def _fill_messages(self) -> None:
        column, layout = self._column, self._layout
        column.message_count = len(layout.messages)
        column.marked_messages = [bisect_left(layout.starts, at) - 1 for at in layout.markers if at > layout.setup_end]
        if column.basis is None or column.stored.parent_end is None:
            return
        column.new_from = min(bisect_left(layout.starts, column.stored.parent_end), column.message_count)
        positions = {position for change in self._changes for position, _ in change.new_places}
        column.changed_messages = sorted(
            {bisect_right(layout.starts, at) - 1 for at in positions if at >= layout.setup_end}
        )


def short_hash(value: int | None) -> str | None:
    return None if value is None else f"{value & 0xFFFFFFFF:08x}"
