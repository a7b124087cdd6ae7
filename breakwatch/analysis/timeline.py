"""Lays columns side by side: sections down the side in cache order, with long lists folded into groups."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal

from breakwatch.analysis.column import Cell, Column, merged
from breakwatch.core.verdict import place_of
from breakwatch.detector import merge_orders

_FOLD_FROM = 3  # quiet rows in a run
_MAX_LISTED_SECTIONS = 8
_FAN_OUT = 10
_MAX_STANDING_OUT = 4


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
    return [
        place_of(finding) if finding.cause.endswith("_changed") else finding.cause.replace("_", " ")
        for finding in column.stored.verdict.findings
        if not finding.pattern
    ]


def _event_cell(label: str, column: Column) -> Cell | None:
    return Cell("changed") if label in _events_of(column) else None


def _group_cell(names: tuple[str, ...], column: Column) -> Cell | None:
    return merged(column.setup[name] for name in names if name in column.setup)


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
