"""Where the marks of each chart lie, in percent of its width or height."""

import math
from collections.abc import Sequence
from datetime import datetime
from itertools import accumulate
from typing import NamedTuple

from breakwatch.analysis.bill import Period
from breakwatch.analysis.timeline import Cell, Column, Row, rows_of, short_hash
from breakwatch.analysis.workloads import Template
from breakwatch.detector import DAY

LETTERS = "ABCDEFGHIJKL"  # one for each release that is drawn
_MAX_BARS = 120
_MAX_ROWS = 30
_MAX_TICKS = 8
_ROUND_SECONDS = 1, 5, 15, 30, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, DAY
_FLAG_WIDTH = 9  # releases that are closer than this share a flag


class Mark(NamedTuple):
    at: float
    label: str


class Bar(NamedTuple):
    start: float
    size: float
    is_fixed: bool


def across(periods: Sequence[Period], at: float) -> float:
    return round(100 * (at - periods[0].start) / (periods[-1].end - periods[0].start), 2)


def ceiling(periods: Sequence[Period]) -> float:
    """A round figure for the top of the axis, whose half is round too."""
    peak = max(period.spent for period in periods) or 1
    unit = 10.0 ** math.floor(math.log10(peak))
    return next(step * unit for step in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10) if step * unit >= peak or step == 10)


def ticks(periods: Sequence[Period]) -> list[Mark]:
    """A day is named under its bar, and a time of day at the edge where it begins."""
    width = periods[0].end - periods[0].start
    if width >= DAY - 3600:
        pattern = "%d %b" if periods[-1].start - periods[0].start < 300 * DAY else "%b %Y"
        chosen = periods[:: math.ceil(len(periods) / _MAX_TICKS)]
        return [
            Mark(across(periods, day.start + width / 2), f"{datetime.fromtimestamp(day.start):{pattern}}")
            for day in chosen
        ]
    every = next((step for step in _ROUND_SECONDS if step >= max(width, width * len(periods) / _MAX_TICKS)), DAY)
    marks = []
    for period in periods:
        moment = datetime.fromtimestamp(period.start)
        seconds = moment.hour * 3600 + moment.minute * 60 + moment.second
        pattern = "%d %b" if not seconds else "%H:%M:%S" if every < 60 else "%H:%M"
        marks += [Mark(across(periods, period.start), f"{moment:{pattern}}")] * (not seconds % every)
    return marks


def flags(periods: Sequence[Period], releases: Sequence[tuple[str, float]]) -> list[Mark]:
    """Each has the letters of its releases."""
    groups: list[tuple[float, list[str]]] = []
    for letter, (_, at) in zip(LETTERS, releases, strict=False):
        if not groups or across(periods, at) - groups[-1][0] >= _FLAG_WIDTH:
            groups.append((across(periods, at), []))
        groups[-1][1].append(letter)
    return [Mark(at, "–".join(sorted({letters[0], letters[-1]}))) for at, letters in groups]


def zone_of(at: float) -> str:
    moment = datetime.fromtimestamp(at).astimezone()
    return f"{moment:%Z}" + f" (UTC{moment:%z})" * bool(moment.utcoffset())


def bars_of(template: Template) -> list[Bar]:
    """Its parts, to scale."""
    parts, bars, done = template.parts, list[Bar](), 0.0
    tokens = sum(part.tokens for part in parts)
    for part, reached in zip(parts, accumulate(part.tokens for part in parts), strict=True):
        end = round(100 * reached / (tokens or 1), 2)
        if len(parts) <= _MAX_BARS or end - done >= 100 / _MAX_BARS or end == 100 > done:
            bars.append(Bar(done, round(end - done, 2), part.is_fixed))
            done = end
    return bars


def timeline_of(columns: Sequence[Column]) -> list[tuple[Row, list[tuple[Cell | None, str]]]]:
    """Each cell with its hash. A group of messages has none, since it grows, and its hash would differ each time."""
    rows = [row for row in rows_of(columns) if row.kind != "boundary"][:_MAX_ROWS]
    cells = ((row, [row.cell(column) for column in columns]) for row in rows)
    return [
        (row, [(cell, "" if row.span or not cell else (short_hash(cell.hash) or "")[:4]) for cell in own])
        for row, own in cells
    ]
