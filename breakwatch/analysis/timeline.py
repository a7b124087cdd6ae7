"""The hash timeline: what became of each section of each turn.

A *column* is one turn. Columns stand side by side with the sections down the side in cache order, and long lists of
sections are folded into groups.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

from breakwatch.analysis.store import Store
from breakwatch.analysis.workloads import Workload
from breakwatch.core.verdict import place_of
from breakwatch.detector import (
    Change,
    Layout,
    PlacedSection,
    Sections,
    Turn,
    key_of,
    merge_orders,
    sections_at,
)
from breakwatch.storage import StoredTurn

# Most telling first. "new" is text that the cache had no way to hold yet, or whose change cost nothing.
State = Literal["changed", "lost", "new", "kept"]
STATES: tuple[State, ...] = ("changed", "lost", "new", "kept")
_SNAP_SHARE = 0.2  # how far an estimated place may be from a marker or a change and still be taken for it
_HIDDEN_TOKENS = 700  # that a provider may add to describe the tools
_FOLD_FROM = 3  # quiet rows in a run
_MAX_LISTED_SECTIONS = 8
_FAN_OUT = 10
_MAX_STANDING_OUT = 4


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


@dataclass(frozen=True, slots=True)
class Row:
    key: str
    label: str
    cell: Callable[[Column], Cell | None]
    kind: Literal["section", "closed", "open", "boundary", "event"] = "section"
    depth: int = 0
    span: range = range(0)  # the messages in a group of them


def rows_of(columns: Sequence[Column], opened: Collection[str] = (), *, open_all: bool = False) -> list[Row]:
    """A section that changed always has its own row. Runs of unchanged ones are folded into a group."""
    return list(_Builder(columns, lambda key: open_all or key in opened).rows())


class _Builder:
    def __init__(self, columns: Sequence[Column], is_open: Callable[[str], bool]) -> None:
        self._columns, self._is_open = columns, is_open
        self._names: list[str] = []
        self._zones: dict[str, str] = {}
        for column in reversed(columns):
            if not column.setup.keys() <= self._zones.keys():
                self._names = merge_orders(self._names, list(column.setup))
                self._zones = {**{name: cell.zone for name, cell in column.setup.items()}, **self._zones}
        self._changed = {name for column in columns for name, cell in column.setup.items() if cell.state == "changed"}

    def rows(self) -> Iterator[Row]:
        yield from self._events()
        tools = [name for name in self._names if name.startswith("tools")]
        system = [name for name in self._names if not name.startswith("tools")]
        yield from self._sections(tools, "tools", _FOLD_FROM)
        fold_from = _FOLD_FROM if len(system) > _MAX_LISTED_SECTIONS else len(system) + 1
        yield from self._sections([name for name in system if self._zones[name] == "static"], "system", fold_from)
        yield Row("boundary", "boundary", lambda column: None, "boundary")
        yield from self._sections([name for name in system if self._zones[name] != "static"], "system", fold_from)
        count = max((column.message_count for column in self._columns), default=0)
        standing_out = sorted({at for column in self._columns for at in column.changed_messages[:1]})[
            -_MAX_STANDING_OUT:
        ]
        start = 0
        for at in [*standing_out, count]:
            yield from self._messages(start, at, 0)
            yield from self._messages(at, min(at + 1, count), 0)
            start = at + 1

    def _events(self) -> Iterator[Row]:
        """Causes that are no change of text: they strike from above the whole prompt."""
        for label in dict.fromkeys(label for column in self._columns for label in _events_of(column)):
            yield Row(f"event {label}", label, partial(_event_cell, label), "event")

    def _sections(self, names: list[str], level: str, fold_from: int) -> Iterator[Row]:
        standing_out = [name for name in names if name in self._changed]
        if len(standing_out) > 2 * _MAX_STANDING_OUT or (level == "tools" and len(standing_out) > _MAX_STANDING_OUT):
            standing_out = []  # a shuffle: the group's own cell tells it
        run: list[str] = []
        for name in [*names, None]:
            if name is not None and name not in standing_out:
                run.append(name)
                continue
            is_folded, key = len(run) >= fold_from, f"group {run[:1]}"
            if is_folded:
                label = f"{level} ({len(run)})" if level == "tools" else f"system ({len(run)} sections)"
                yield Row(key, label, partial(_group_cell, tuple(run)), "open" if self._is_open(key) else "closed")
            if not is_folded or self._is_open(key):
                yield from (Row(each, each, partial(_group_cell, (each,)), depth=is_folded) for each in run)
            if name is not None:
                yield Row(name, name, partial(_group_cell, (name,)))
            run = []

    def _messages(self, start: int, end: int, depth: int) -> Iterator[Row]:
        cell, key = partial(Column.messages, start=start, end=end), f"messages {start} {depth}"
        if end - start == 1:
            yield Row(f"message {start}", f"message {start + 1}", cell, depth=depth)
        elif end > start:
            yield Row(
                key,
                f"messages {start + 1}-{end}",
                cell,
                "open" if self._is_open(key) else "closed",
                depth,
                range(start, end),
            )
            step = 1
            while (end - start) > step * 2 * _FAN_OUT:
                step *= _FAN_OUT
            for at in range(start, end, step) if self._is_open(key) else ():
                yield from self._messages(at, min(at + step, end), depth + 1)


def _events_of(column: Column) -> list[str]:
    if column.stored.is_duplicate:
        return ["duplicate"]
    return [
        place_of(finding) if finding.cause.endswith("_changed") else finding.cause.replace("_", " ")
        for finding in column.stored.verdict.findings
        if not finding.pattern
    ]


def _event_cell(label: str, column: Column) -> Cell | None:
    return Cell("changed") if label in _events_of(column) else None


def _group_cell(names: tuple[str, ...], column: Column) -> Cell | None:
    return merged(column.setup[name] for name in names if name in column.setup)


def turns_to_draw(store: Store, workload: Workload, example: StoredTurn | None, count: int) -> list[StoredTurn]:
    """The example's conversation up to just after it or, if that has one turn, the workload's latest requests."""
    queries, last = store.queries, example.id if example else workload.totals.last_turn
    thread = example.thread if example else next((turn.thread for turn in queries.turns([last]).values()), 0)
    turns = queries.turns_of(thread, last, count)
    if len(turns) < 2:
        turns = list(queries.turns(queries.latest_of(workload.id, count, last)).values())
    end = max(count, sum(turn.id <= last for turn in turns) + count // 4)
    return turns[:end][-count:]


def cells_of(column: Column, *, open_all: bool) -> Iterator[tuple[Row, Cell | None]]:
    """The rows of a turn that is shown alone."""
    for row in rows_of([column], open_all=open_all):
        if row.kind not in ("event", "open"):
            if row.span:  # old and new messages, apart
                yield from _split_at_new(row, column)
            else:
                yield row, row.cell(column)


def _split_at_new(row: Row, column: Column) -> Iterator[tuple[Row, Cell | None]]:
    cuts = sorted(
        {row.span.start, row.span.stop} | {at for at in (column.lost_messages.start, column.new_from) if at in row.span}
    )
    for start, end in pairwise(cuts):
        label = f"message {end}" if end - start == 1 else f"messages {start + 1}-{end}"
        yield Row(label, label, row.cell), column.messages(start, end)
