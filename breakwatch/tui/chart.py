"""Spend over time, as bars of text, with a mark where each release begins."""

import math
from collections.abc import Sequence
from datetime import datetime

from rich.text import Text
from textual.widget import Widget

from breakwatch.analysis.bill import Period
from breakwatch.analysis.report import Report
from breakwatch.core.words import compact, dollars, visible
from breakwatch.present.report import length_of
from breakwatch.tui.panes import fitted, palette_of

_EIGHTHS = " ▁▂▃▄▅▆▇█"
_MAX_BAR = 9  # columns
_ROOMY = 6  # lines, with which the amounts and the releases get a line each


class Chart(Widget):
    def __init__(self) -> None:
        super().__init__(id="spend", classes="pane")
        self._report: Report | None = None

    def show(self, report: Report) -> None:
        self._report = report
        periods, palette = self._periods(report), palette_of(self.app)
        peak = _amount(report, max((period.spent for period in periods), default=0))
        about = f" per {length_of(periods[0]).removeprefix('one ')}, ≤{peak} " if periods else ""
        self.border_title = Text.assemble("Spend", (about, "not bold"), ("█ lost", f"not bold {palette.bad}"))
        self.refresh()

    def _periods(self, report: Report) -> list[Period]:
        """Neighbours are joined until they fit."""
        periods, step = report.periods, math.ceil(len(report.periods) / (self.size.width or len(report.periods) or 1))
        lots = (periods[at : at + step] for at in range(0, len(periods), step or 1))
        return [Period(lot[0].start, lot[-1].end, sum(p.spent for p in lot), sum(p.lost for p in lot)) for lot in lots]

    def render(self) -> Text:
        if (report := self._report) is None or not (periods := self._periods(report)):
            return Text()
        palette, (width, height) = palette_of(self.app), self.size
        each_bar, is_roomy = max(1, min(_MAX_BAR, width // len(periods))), height >= _ROOMY
        amounts = [(at * each_bar, _amount(report, period.spent)) for at, period in enumerate(periods) if period.spent]
        is_daily = periods[0].end - periods[0].start > 80000  # a day may have 23 hours
        pattern = (
            "%H:%M"
            if not is_daily
            else "%a"
            if len(periods) < 8 and each_bar < 7
            else "%a %d"
            if len(periods) < 15
            else "%d %b"
        )
        times = [
            (at * each_bar, f"{datetime.fromtimestamp(period.start):{pattern}}") for at, period in enumerate(periods)
        ]
        scale = each_bar * len(periods) / (periods[-1].end - periods[0].start)
        releases = [(int((at - periods[0].start) * scale), f"▲{visible(name)}") for name, at in report.releases]
        above = [_labels(amounts, "")] * (is_roomy and all(len(label) < each_bar for _, label in amounts))
        below = [_labels(times, palette.muted), *[_labels(releases, palette.accent)] * (is_roomy and bool(releases))]
        rows = max(1, height - len(above) - len(below))
        peak = max(period.spent for period in periods) or 1
        bars = []
        for row in reversed(range(rows)):
            bars.append(line := Text())
            for _, _, spent, lost in periods:
                eighths = min(8, max(0, math.ceil(8 * (spent / peak * rows - row))))
                colour = palette.bad if lost / peak * rows > row + eighths / 16 else palette.accent
                line.append((_EIGHTHS[eighths] * max(1, each_bar - 1)).ljust(each_bar), colour)
        return Text("\n", no_wrap=True).join(fitted(line, width) for line in (*above, *bars, *below))


def _amount(report: Report, value: float) -> str:
    return dollars(value) if report.totals.usd else compact(round(value))


def _labels(labels: Sequence[tuple[int, str]], style: str) -> Text:
    """Each starts at its column. One that would run into the label before it is left out."""
    line = Text(style=style)
    for column, label in labels:
        if column > line.cell_len or not line:
            line.append(" " * (column - line.cell_len) + label)
    return line
