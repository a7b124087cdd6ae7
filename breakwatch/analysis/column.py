"""What became of each section of one turn: one column of the hash timeline, and the table in `show`."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from breakwatch.analysis.store import Store
from breakwatch.detector.blocks import Role, key_of
from breakwatch.detector.compare import Piece, pieces_of
from breakwatch.detector.layout import Layout
from breakwatch.detector.sections import META
from breakwatch.detector.turn import History, Turn
from breakwatch.storage.rows import StoredTurn

# Most telling first. "new" is text that the cache had no way to hold yet, or whose change cost nothing.
State = Literal["changed", "lost", "new", "kept"]
STATES: tuple[State, ...] = ("changed", "lost", "new", "kept")
_SNAP = 0.2  # how far an estimated place may be from a marker or a change and still be taken for it


class Cell(NamedTuple):
    state: State
    hash: int | None = None  # None if the section was removed
    was: int | None = None
    tokens: int = 0
    marked: bool = False
    zone: str = "history"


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
        state: State = "new" if end > self.new_from else "kept"
        if bisect_left(self.changed_messages, start) < bisect_left(self.changed_messages, end):
            state = "changed"
        elif max(start, self.lost_messages.start) < min(end, self.lost_messages.stop):
            state = "lost"
        layout = self.turn.layout
        tokens = self.turn.tokens(layout.totals[layout.starts[end]] - layout.totals[layout.starts[start]])
        was = _hash_of(self.basis.layout, start, end) if self.basis and self.stored.verdict.parent else None
        return Cell(
            state, _hash_of(layout, start, end), was, tokens, any(start <= at < end for at in self.marked_messages)
        )


def _hash_of(layout: Layout, start: int, end: int) -> int | None:
    return key_of(layout.digests_of(layout.starts[start], layout.starts[end])) if end <= len(layout.messages) else None


def named_pieces(layout: Layout, history: History) -> dict[str, Piece]:
    """The tools and system sections. A name that repeats gets a number."""
    pieces, seen = {}, Counter[str]()
    for position in range(layout.setup_end):
        for piece in pieces_of(layout, position, history.sections):
            if piece.section.start != META:
                seen[piece.name] += 1
                pieces[piece.name + (f" ({seen[piece.name]})" if seen[piece.name] > 1 else "")] = piece
    return pieces


def column_of(store: Store, stored: StoredTurn) -> Column:
    """Call inside a snapshot."""
    turn, basis = store.with_basis(stored)
    column = Column(stored, turn=turn, basis=basis)
    if turn is not None and stored.verdict.status != "failed":
        _Filler(column, turn, store.archive).fill()
    return column


class _Filler:
    def __init__(self, column: Column, turn: Turn, history: History) -> None:
        self._column, self._turn, self._layout, self._verdict = column, turn, turn.layout, column.stored.verdict
        self._pieces = named_pieces(turn.layout, history)
        self._old = named_pieces(column.basis.layout, history) if column.basis else {}
        self._causes = {finding.cause for finding in self._verdict.findings}

    def fill(self) -> None:
        changed = self._changed_sections()
        self._fill_messages()
        column, layout, tokens = self._column, self._layout, self._verdict.tokens
        places = [self._pieces[name].weight_before for name in changed if name in self._pieces]
        places += [layout.totals[layout.starts[index]] for index in column.changed_messages[:1]]
        read_to = self._place_of((tokens.reusable or 0) - (tokens.lost or 0), places)
        reusable_to = self._place_of(tokens.reusable or 0, []) if tokens.lost else read_to
        last_of_block = {piece.position + 1: name for name, piece in self._pieces.items()}
        marked = {last_of_block[position] for position in layout.markers if position in last_of_block}
        for name in merge_orders(
            list(self._pieces), [name for name in self._old if name in self._pieces or name in changed]
        ):
            piece, was = self._pieces.get(name), self._old[name].section.exact if name in self._old else None
            if piece is None:
                column.setup[name] = Cell("changed", None, was, zone=self._old[name].zone)
                continue
            middle = piece.weight_before + piece.section.weight / 2
            state: State = "kept" if middle < read_to else "new"
            if name in changed:
                state = "changed"
            elif (
                state == "new"
                and tokens.lost
                and (self._verdict.parent or middle < reusable_to)
                and was == piece.section.exact
            ):
                state = "lost"
            size = self._turn.tokens(piece.section.weight)
            column.setup[name] = Cell(state, piece.section.exact, was, size, name in marked, piece.zone)
        if tokens.lost:
            first = bisect_right(layout.starts, bisect_right(layout.totals, read_to) - 1) - 1
            column.lost_messages = range(max(0, first), column.new_from)

    def _place_of(self, tokens: int, changes: list[int]) -> float:
        """Where a count of tokens ends, as a weight. A cache stops at a marker or at a change, not between."""
        layout, basis = self._layout, self._column.basis
        estimate = tokens * layout.weight / (self._turn.size or 1)
        marks = [mark.position for each in (self._turn, basis) if each for mark in each.layout.breakpoints]
        stops = [0, *changes, *(layout.totals[min(position, layout.end)] for position in marks)]
        nearest = min(stops, key=lambda stop: abs(stop - estimate))
        return nearest if abs(nearest - estimate) <= _SNAP * estimate else estimate

    def _changed_sections(self) -> set[str]:
        """Those that differ from the basis, in a level where a difference cost something."""
        changed = set()
        for cause, role in (("tools_changed", Role.TOOLS), ("system_changed", Role.SYSTEM)):
            old, new = (
                {n: p.section for n, p in each.items() if p.slot.block.role == role}
                for each in (self._old, self._pieces)
            )
            if cause in self._causes:
                both = [name for name in old if name in new]
                moved = {
                    now for was, now in zip(both, [name for name in new if name in old], strict=True) if was != now
                }
                differing = (
                    (old.keys() ^ new.keys()) | moved | {name for name in both if old[name].core != new[name].core}
                )
                changed |= differing or {name for name in both if old[name].exact != new[name].exact}
        return changed

    def _fill_messages(self) -> None:
        column, layout = self._column, self._layout
        column.message_count = len(layout.messages)
        column.marked_messages = [bisect_left(layout.starts, at) - 1 for at in layout.markers if at > layout.setup_end]
        if column.basis is None or column.stored.horizon is None:
            return
        column.new_from = min(bisect_left(layout.starts, column.stored.horizon), column.message_count)
        if "history_changed" in self._causes:
            old = [item.digests for item in column.basis.layout.messages]
            new = [item.digests for item in layout.messages]
            first = next((at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), len(new) - 1)
            known = set(old)
            column.changed_messages = sorted({first, *(at for at in range(column.new_from) if new[at] not in known)})


def merge_orders(main: list[str], other: list[str]) -> list[str]:
    """`main`, with each name that only `other` has placed after the name that it follows there."""
    known, after, previous = set(main), dict[str | None, list[str]](), None
    for name in other:
        if name in known:
            previous = name
        else:
            after.setdefault(previous, []).append(name)
    return [*after.get(None, []), *(each for name in main for each in (name, *after.get(name, [])))]
