"""The pane that explains whatever is chosen."""

from typing import ClassVar

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import Static

from breakwatch.core import words
from breakwatch.present.finding import Explained, explanation, labelled
from breakwatch.present.report import loss_of
from breakwatch.present.style import Palette
from breakwatch.present.turn import title_of
from breakwatch.storage import CauseKey, CauseRow, StoredTurn

_ROOMY = 14


class Detail(VerticalScroll):
    ALLOW_MAXIMIZE = True
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("j", "scroll_down", show=False),
        Binding("k", "scroll_up", show=False),
        Binding("g", "scroll_home", show=False),
        Binding("G", "scroll_end", show=False),
    ]

    def __init__(self, name: str) -> None:
        super().__init__(id=name, classes="pane")
        self._subject: object = None

    def compose(self) -> ComposeResult:
        yield Static()

    @property
    def context(self) -> int:
        """Unchanged lines around a change. A short pane has none, so that the change and the fix are in view."""
        return 2 if self.size.height >= _ROOMY else 0

    def show(self, subject: object, body: RenderableType) -> None:
        self.query_one(Static).update(body)
        if subject != self._subject:
            self._subject = subject
            self.scroll_home(animate=False)


def turn_detail(stored: StoredTurn, found: Explained, palette: Palette, context: int) -> Group:
    body = explanation(stored.verdict, found, palette, context=context)
    return Group(title_of(stored, palette), body) if context or not found else body


def cause_detail(
    row: CauseRow, example: StoredTurn, found: Explained, saving: str | None, palette: Palette, context: int
) -> Group:
    own = [each for each in found if CauseKey.of(each[0], example.verdict) == row.key][:1]
    cost = loss_of(row) if row.leading else "Its loss is counted under an earlier cause in the same prompt"
    return Group(
        Text(f"{cost} · {words.counted(row.turns, 'turn')}, the latest being turn {example.id}"),
        explanation(example.verdict, own, palette, context=context, nested=True),
        labelled("Replay:", saving or "press w to see what the fix would have saved", f"bold {palette.good}"),
    )
