"""Panes with a cursor. They draw only the lines in view, and only from Rich `Text`, which is never markup."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widget import Widget

from breakwatch.present.style import Palette
from breakwatch.tui.colours import cursor_style, palette_of

T = TypeVar("T")
POINTER = "▸"


class CursorPane(Widget, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "move(1)", show=False),
        Binding("up,k", "move(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("g,home", "end(False)", show=False),
        Binding("G,end", "end(True)", show=False),
        Binding("enter", "open", "Open"),
    ]
    ALLOW_SELECT = False
    cursor = top = count = 0

    @property
    def room(self) -> int:
        return max(1, self.size.height)

    def in_view(self) -> range:
        """Scrolls no further than it takes to show the cursor."""
        self.top = max(0, self.cursor - self.room + 1, min(self.top, self.cursor, self.count - self.room))
        return range(self.top, min(self.count, self.top + self.room))

    def go_to(self, index: int) -> None:
        self.cursor = max(0, min(index, self.count - 1))
        self.refresh()

    def action_move(self, by: int) -> None:
        self.go_to(self.cursor + by)

    def action_page(self, by: int) -> None:
        self.go_to(self.cursor + by * self.room)

    def action_end(self, is_last: bool) -> None:
        self.go_to(self.count if is_last else 0)

    def on_mouse_scroll_down(self) -> None:
        self.action_move(1)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-1)


class Picker(CursorPane, Generic[T]):
    @dataclass
    class Picked(Message):
        picker: "Picker[Any]"
        item: Any
        end: str | None = None  # "first" or "last" if the user asked for an end, which may lie beyond this page

        @property
        def control(self) -> Widget:
            return self.picker

    @dataclass
    class Opened(Message):
        picker: "Picker[Any]"

        @property
        def control(self) -> Widget:
            return self.picker

    def __init__(self, name: str, key: Callable[[T], Hashable], line: Callable[[T, int, Palette], Text]) -> None:
        super().__init__(id=name, classes="pane")
        self.items: Sequence[T] = ()
        self.key_of, self.line_of = key, line
        self.if_empty = ""

    @property
    def current(self) -> T | None:
        return self.items[self.cursor] if self.items else None

    def show(self, items: Sequence[T], chosen: Hashable) -> None:
        self.items, self.count = items, len(items)
        self.cursor = next((index for index, item in enumerate(items) if self.key_of(item) == chosen), 0)
        self.refresh()

    def go_to(self, index: int, end: str | None = None) -> None:
        super().go_to(index)
        if self.items:
            self.post_message(self.Picked(self, self.current, end))

    def action_end(self, is_last: bool) -> None:
        self.go_to(self.count if is_last else 0, "last" if is_last else "first")

    def action_open(self) -> None:
        if self.items:
            self.post_message(self.Opened(self))

    def on_click(self, event: events.Click) -> None:
        if (at := event.get_content_offset(self)) is not None and self.top + at.y < self.count:
            self.go_to(self.top + at.y)
            if event.chain == 2:
                self.action_open()

    def render(self) -> Text:
        palette, width = palette_of(self.app), self.size.width
        lines = []
        for index in self.in_view():
            line = Text(POINTER if index == self.cursor else " ") + self.line_of(self.items[index], width - 1, palette)
            line.truncate(width, overflow="ellipsis", pad=True)
            if index == self.cursor:
                line.stylize_before(cursor_style(self))
            lines.append(line)
        return Text("\n", no_wrap=True).join(lines) if lines else Text(f" {self.if_empty}", palette.muted)
