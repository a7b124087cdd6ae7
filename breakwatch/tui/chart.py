"""Spend over time, as bars of text, with a mark where each release begins."""

import math
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise

from rich.text import Text
from textual.widget import Widget

from breakwatch.analysis.bill import Period
from breakwatch.analysis.report import Report
from breakwatch.core.words import compact, dollars, visible
from breakwatch.present.report import length_of
from breakwatch.tui.panes import fitted, palette_of

_EIGHTHS = " ▁▂▃▄▅▆▇█"
_MAX_BAR = 9  # columns
_SHORTEST_DAY = 23 * 3600  # when the clocks go forward
_ROOMY = 6  # lines, with which the amounts and the releases get a line each


class Chart(Widget):
    def __init__(self) -> None:
        super().__init__(id="spend", classes="pane")
        self._report: Report | None = None

    def show(self, report: Report) -> None:
        self._report = report
        periods, palette = self._periods(report), palette_of(self.app)
        peak = _amount(report, max((period.spent for period in periods), default=0))
        about = f" per {length_of(periods[0]).removeprefix('one ')}" if periods else ""
        is_roomy = self.size.height >= _ROOMY
        about = about if is_roomy else f": max {peak}{about}"
        key = "  █ lost" * is_roomy, f"not bold {palette.bad}"
        self.border_title = Text.assemble("Spend" if report.totals.usd else "Tokens", (about, "not bold"), key)
        self.refresh()

    def _periods(self, report: Report) -> list[Period]:
        """Neighbours are joined until they fit."""
        periods, step = report.periods, math.ceil(len(report.periods) / (self.size.width or len(report.periods) or 1))
        lots = (periods[at : at + step] for at in range(0, len(periods), step or 1))
        return [Period(lot[0].start, lot[-1].end, sum(p.spent for p in lot), sum(p.lost for p in lot)) for lot in lots]

    def render(self) -> Text:
        if (report := self._report) is None or not self.size.width or not (periods := self._periods(report)):
            return Text()
        palette, (width, height) = palette_of(self.app), self.size
        room, is_roomy = min(_MAX_BAR, width / len(periods)), height >= _ROOMY
        step = room if room < 2 else int(room)  # bars too narrow to stand apart are stretched to fill the pane
        edges = [int(at * step) for at in range(len(periods) + 1)]
        bars_at, pattern = list(zip(edges, periods, strict=False)), _time_pattern(periods, step)
        tallest, peak = max(((at, period.spent) for at, period in bars_at), key=lambda bar: bar[1])
        amounts = [(at, _amount(report, period.spent)) for at, period in bars_at if period.spent]
        if any(len(label) >= step for _, label in amounts):  # only the tallest bar gets its amount
            amounts = [(min(tallest, width - len(label := _amount(report, peak))), label)]
        times = [(at, f"{datetime.fromtimestamp(period.start):{pattern}}") for at, period in bars_at]
        times = [(at, time) for at, time in times if at + len(time) <= width]
        scale = edges[-1] / (periods[-1].end - periods[0].start)
        releases = [(int((at - periods[0].start) * scale), f"▲{visible(name)}") for name, at in report.releases]
        above, below = [_labels(amounts)] * is_roomy, [_labels(times, palette.muted, gap=1 + (" " in pattern))]
        below += [_labels(releases, palette.accent)] * (is_roomy and bool(releases))
        rows = max(1, height - len(above) - len(below))
        bars = []
        for row in reversed(range(rows)):
            bars.append(line := Text())
            for (start, end), (_, _, spent, lost) in zip(pairwise(edges), periods, strict=True):
                eighths = min(8, max(0, math.ceil(8 * (spent / (peak or 1) * rows - row))))
                colour = palette.bad if lost / (peak or 1) * rows > row + eighths / 16 else palette.accent
                line.append((_EIGHTHS[eighths] * (end - start - (step >= 2))).ljust(end - start), colour)
        return Text("\n", no_wrap=True).join(fitted(line, width) for line in (*above, *bars, *below))


def _amount(report: Report, value: float) -> str:
    return dollars(value) if report.totals.usd else compact(round(value))


def _time_pattern(periods: Sequence[Period], step: float) -> str:
    if periods[0].end - periods[0].start < 60:
        return "%H:%M:%S"
    if periods[0].end - periods[0].start < _SHORTEST_DAY:
        return "%H:%M" if periods[-1].start - periods[0].start <= _SHORTEST_DAY else "%a %H:%M"
    return "%d %b" if len(periods) > 7 else "%a %d" if step > 7 else "%a"


def _labels(labels: Sequence[tuple[int, str]], style: str = "", gap: int = 1) -> Text:
    """Each starts at its column. A label is left out if it would crowd the label before it."""
    line = Text(style=style)
    for column, label in labels:
        if not line or column >= line.cell_len + gap:
            line.append(" " * (column - line.cell_len) + label)
    return line
