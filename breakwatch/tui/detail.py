"""The pane that explains whatever is chosen."""

from typing import ClassVar

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import Static

from breakwatch.analysis.health import health_of
from breakwatch.analysis.standing import Standing
from breakwatch.core import words
from breakwatch.present.account import account_table
from breakwatch.present.finding import Explained, code_of, explanation, headline, labelled
from breakwatch.present.report import charge_of, loss_of, remedy_of, standing_text
from breakwatch.present.style import Palette
from breakwatch.present.turn import title_of
from breakwatch.present.workloads import short_loss_of, template_text
from breakwatch.storage import CauseKey, StoredTurn
from breakwatch.tui.chart import chart_of
from breakwatch.tui.scene import Story

_ROOMY = 14
_MAX_OTHER_CAUSES = 4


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
    standing: Standing, example: StoredTurn, found: Explained, saving: str | None, palette: Palette, context: int
) -> Group:
    row = standing.row
    own = [each for each in found if CauseKey.of(each.finding, example.verdict) == row.key][:1]
    cost = charge_of(row, own[0].finding) if own else loss_of(row)
    return Group(
        Text(f"{cost.capitalize()} · {words.counted(row.turns, 'turn')}, the latest being turn {example.id}")
        + standing_text(standing, palette),
        explanation(example.verdict, own, palette, context=context, nested=True),
        labelled("Replay:", saving or "press w to see what the fix would have saved", f"bold {palette.good}"),
    )


def workload_detail(story: Story, width: int, palette: Palette, *, is_short: bool) -> Group:
    """The first cause and its fix come before the template, so that a small screen shows them."""
    workload, parts = story.workload, list[RenderableType](chart_of(story.points, width, palette))
    if story.example:
        parts.append(_cause_headline(headline(story.example[1].finding), story.causes[0], palette))
    if story.example and story.causes[0].is_live:
        example, evidence = story.example
        parts += remedy_of(evidence, example, palette, width=width if is_short else None)
    else:
        if not story.causes:
            doubt = health_of(workload.totals, has_plan=False).doubt
            parts.append(Text(f"No loss was found{f', but {doubt}' if doubt else ''}.", "" if doubt else palette.good))
        parts += code_of(None, workload.provenance.origin, palette, workload.provenance.span)
    parts += [_cause_headline(each.row.key.headline, each, palette) for each in story.causes[1 : 1 + _MAX_OTHER_CAUSES]]
    if workload.template:
        parts += [Text(), template_text(workload.template, palette)]
    return Group(*parts, Text(), account_table(workload.totals, palette))


def _cause_headline(title: str, standing: Standing, palette: Palette) -> Text:
    colour = "" if not standing.is_live else palette.bad if standing.is_avoidable else palette.warn
    cost = f"  {short_loss_of(standing.row)}" if standing.row.lost else ""
    return Text.assemble((title, f"bold {colour}"), cost, standing_text(standing, palette))
