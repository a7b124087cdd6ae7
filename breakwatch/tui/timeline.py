"""The hash timeline: sections down the side in cache order, turns across."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.text import Text
from textual import events
from textual.message import Message

from breakwatch.analysis.timeline import Cell, Column, Row, rows_of, short_hash
from breakwatch.core import words
from breakwatch.core.verdict import alarms
from breakwatch.present.finding import shown_status
from breakwatch.present.style import GLYPHS, MARKER, STATUS_GLYPHS, Palette
from breakwatch.storage import StoredTurn
from breakwatch.tui.feed import MAX_COLUMNS
from breakwatch.tui.panes import POINTER, CursorPane, cursor_style, fitted, palette_of

_FOLDS = {"closed": "⊞ ", "open": "⊟ "}
_MARGIN = 28  # for the chosen turn's tokens and hashes
_MARGIN_FROM = 100
_NARROW = 60
_CELL_WIDTHS = range(2, 6)


def legend(palette: Palette, gap: str = " ") -> Text:
    states = [Text.assemble((glyph, palette.of_state(state)), gap, state) for state, glyph in GLYPHS.items()]
    return Text(f" {gap}").join([*states, Text.assemble((MARKER, palette.accent), gap, "marker")])


def columns_for(width: int) -> int:
    """How many turns fit."""
    return max(1, min(MAX_COLUMNS, (width - _label_limit(width) - _margin(width)) // _CELL_WIDTHS.start))


def _label_limit(width: int) -> int:
    return min(40, max(12, width // 2 if width < _NARROW else width * 2 // 5))


def _margin(width: int) -> int:
    return _MARGIN if width >= _MARGIN_FROM else 0


def _label(row: Row) -> str:
    return "  " * row.depth + _FOLDS.get(row.kind, "") + words.visible(row.label)


class Timeline(CursorPane):
    @dataclass
    class Touched(Message):
        turn: StoredTurn | None = None  # the column that was clicked

    def __init__(self, name: str) -> None:
        super().__init__(id=name, classes="pane")
        self.columns: Sequence[Column] = ()
        self.rows: list[Row] = []
        self._chosen: Column | None = None
        self._opened: set[str] = set()
        self._to_centre = False

    @property
    def room(self) -> int:
        return max(1, self.size.height - 1)  # the verdicts stay on top

    def show(self, columns: Sequence[Column], turn: int | None) -> None:
        was = self._chosen and self._chosen.stored.id
        self.columns, self._chosen = columns, next((each for each in columns if each.stored.id == turn), None)
        gap = " " * (self.size.width >= _NARROW)
        key = Text.assemble(legend(palette_of(self.app), gap), style="not bold")
        self.border_title = Text.assemble("Timeline ", gap * 2, key)
        self._lay_out()
        if self._chosen and was != turn:
            cells = [row.cell(self._chosen) for row in self.rows]
            changed = [index for index, cell in enumerate(cells) if cell and cell.state == "changed"]
            if changed:
                self.cursor, self._to_centre = changed[0], True

    def _lay_out(self) -> None:
        key = self.rows[self.cursor].key if self.rows else None
        self.rows = rows_of(self.columns, self._opened) if self.columns else []
        self.count = len(self.rows)
        self.cursor = next((index for index, row in enumerate(self.rows) if row.key == key), 0)
        self.refresh()

    def go_to(self, index: int) -> None:
        super().go_to(index)
        self.post_message(self.Touched())

    def action_open(self) -> None:
        if self.rows and self.rows[self.cursor].kind in _FOLDS:
            self._opened ^= {self.rows[self.cursor].key}
            self._lay_out()
            self._to_centre = True
            self.post_message(self.Touched())

    def on_click(self, event: events.Click) -> None:
        if (at := event.get_content_offset(self)) is None or not self.rows:
            return
        label_width, cell_width = self._widths()
        index, row = (at.x - label_width) // cell_width, self.top + at.y - 1
        if 0 <= index < len(self.columns):
            self.post_message(self.Touched(self.columns[index].stored))
        elif at.y and row < self.count:
            self.go_to(row)
            self.action_open()

    def _widths(self) -> tuple[int, int]:
        width = self.size.width
        label = min(_label_limit(width), max(cell_len(_label(row)) for row in self.rows) + 3)
        share = (width - label - _margin(width)) // len(self.columns)
        return label, max(_CELL_WIDTHS.start, min(_CELL_WIDTHS[-1], share))

    def render(self) -> Text:
        if not self.rows:
            return Text()
        if self._to_centre:  # a change is read with the shadow beneath it
            self.top, self._to_centre = self.cursor - self.room // 4, False
        palette, (label_width, cell_width) = palette_of(self.app), self._widths()
        lines = [self._verdicts(label_width, cell_width, palette)]
        lines += [self._line(index, label_width, cell_width, palette) for index in self.in_view()]
        if self._chosen:
            offset = next(index for index, each in enumerate(self.columns) if each is self._chosen) * cell_width
            for line in lines:  # counted from the right, as a label may hold wide characters
                start = len(line.plain.partition("\t")[0]) + offset - len(self.columns) * cell_width
                line.stylize_before(cursor_style(self), start, start + cell_width)
        for line in lines:
            line.plain = line.plain.replace("\t", " ")
        return Text("\n", no_wrap=True, overflow="crop").join(lines)

    def _verdicts(self, label_width: int, cell_width: int, palette: Palette) -> Text:
        shown = self.in_view()
        hidden = [f"{arrow}{count}" for arrow, count in (("↑", shown.start), ("↓", self.count - shown.stop)) if count]
        line = Text.assemble(fitted((f" {' '.join(hidden)} more" if hidden else ""), label_width, palette.muted))
        for column in self.columns:
            verdict = column.stored.verdict
            style = palette.of_status(shown_status(verdict), is_alarm=bool(alarms(verdict)))
            glyph = STATUS_GLYPHS.get(shown_status(verdict), " ") + ("◂" if column is self._chosen else "")
            line.append(glyph.ljust(cell_width), style)
        if self._chosen and _margin(self.size.width):
            line.append(f"\t tokens  hash in turn {self._chosen.stored.id}", palette.muted)
        return line

    def _line(self, index: int, label_width: int, cell_width: int, palette: Palette) -> Text:
        row = self.rows[index]
        pointer = POINTER if index == self.cursor and self.has_focus else " "
        if row.kind == "boundary":
            rule = "─ boundary ".ljust(label_width - 1 + cell_width * len(self.columns), "─")
            return Text.assemble(pointer, (rule, palette.accent))
        cells = [row.cell(column) for column in self.columns]
        has_changed = any(cell and cell.state == "changed" for cell in cells)
        label = fitted(_label(row), label_width - 2, palette.of_state("changed") if has_changed else "")
        line = Text.assemble(pointer, label, " ", *(_cell(cell, cell_width, palette) for cell in cells))
        if pointer == POINTER:
            line.stylize_before(cursor_style(self), 0, len(label) + 1)
        chosen = self._chosen and row.cell(self._chosen)
        if chosen and row.kind != "event" and _margin(self.size.width):
            was = f"{short_hash(chosen.was) or 'none'}→" if chosen.state == "changed" else ""
            was = "moved " if chosen.has_moved else was
            figures = f"\t {words.compact(chosen.tokens):>6}  {was}{short_hash(chosen.hash) or 'none'}"
            line.append(figures, palette.bad if was else palette.muted)
        return line


def _cell(cell: Cell | None, width: int, palette: Palette) -> Text:
    if cell is None:
        return Text(" " * width)
    glyph = GLYPHS[cell.state]
    drawn = glyph * width if cell.state in ("changed", "lost") else glyph.ljust(width)
    return Text.assemble(
        (drawn[0], palette.of_state(cell.state)),
        (MARKER, palette.accent) if cell.marked else (drawn[1], palette.of_state(cell.state)),
        (drawn[2:], palette.of_state(cell.state)),
    )
