"""The help screen."""

from typing import ClassVar

from rich.console import Group
from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen

from breakwatch.present.turn import BAR_KEY
from breakwatch.tui.panes import Detail, palette_of
from breakwatch.tui.timeline import legend

KEYS = {
    "↑ ↓  j k": "move; g and G go to the ends",
    "← →  h l": "the turn before, the turn after",
    "n  N": "the next break, the one before, in any conversation",
    "Enter  Esc": "go into what is chosen; go back",
    "Tab  z": "the next pane; fill the screen with this one",
    "1 2 3 4": "overview, conversations, problems, static prefixes",
    "p": "the problems, each with its fix",
    "/": "filter by words, service:NAME, release:NAME, tag:NAME=VALUE",
    "f": "follow new turns, or pause",
    "c": "copy the finding as Markdown",
    "t": "light or dark",
    "?  q": "help, quit",
}


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q,enter", "dismiss")]

    def compose(self) -> ComposeResult:
        yield Detail("help")

    def on_mount(self) -> None:
        palette = palette_of(self.app)
        table = Table.grid(padding=(0, 2))
        for keys, action in KEYS.items():
            table.add_row(Text(keys, f"bold {palette.accent}"), Text(action))
        table.add_row()
        table.add_row("Timeline", legend(palette))
        table.add_row("", Text("lost: the same text, paid for again because of a change", palette.muted))
        table.add_row("Workloads", "✗ breaks its cache  ↓ could cost less  ~ other loss  ✓ sound")
        table.add_row("Bars", BAR_KEY)
        table.add_row("Verdicts", "✓ hit  ○ cold  ✗ break  ? miss  ∅ uncached  ! failed")
        table.add_row("", Text("~ before a loss: predicted, as no cache figures came back", palette.muted))
        pane = self.query_one(Detail)
        pane.border_title = "Help"
        pane.show(None, Group(table))

    def on_click(self) -> None:
        self.dismiss()
