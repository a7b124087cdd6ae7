"""Where the marks of each chart lie, in percent of its width or height."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from breakwatch.analysis.column import Cell, Column, short_hash
from breakwatch.analysis.document import Document, Job
from breakwatch.analysis.timeline import Row, rows_of
from breakwatch.analysis.workloads import Template
from breakwatch.detector import Marker

_MAX_BARS = 120
_MAX_ROWS = 30
_IDLE_EDGES = (10, 60, 300, 1800, 3600, 86400)


class Bar(NamedTuple):
    start: float
    size: float
    is_fixed: bool


class Drawing(NamedTuple):
    tokens: int
    bars: list[Bar]
    today: list[float]
    planned: list[float]
    markers: list[Marker] | None  # None if no step chooses them


class Bin(NamedTuple):
    label: str
    gaps: int
    is_expired: bool


def across(document: Document, at: float) -> float:
    return round(100 * (at - document.periods[0].start) / (len(document.periods) * document.period_seconds), 2)


def drawing_of(template: Template, job: Job) -> Drawing:
    parts, bars = template.parts, list[Bar]()
    tokens = sum(part.tokens for part in parts)
    ends = [round(100 * each / (tokens or 1), 2) for each in accumulate(part.tokens for part in parts)]
    done = 0.0
    for part, end in zip(parts, ends, strict=True):
        if len(parts) <= _MAX_BARS or end - done >= 100 / _MAX_BARS or end == 100 > done:
            bars.append(Bar(done, round(end - done, 2), part.is_fixed))
            done = end
    # A marker's path always has its block's index, and that of a lone text has none.
    by_place = {name: end for part, end in zip(parts, ends, strict=True) for name in (part.place, f"{part.place}[0]")}
    by_place["last"] = 100
    markers = next((step.markers for step in reversed(job.plan.steps) if step.markers is not None), None)
    # Once a step has moved text or split a block, the markers' blocks are not those that are drawn.
    outlines = [step.outline for step in job.plan.steps if step.outline]
    is_drawn = all(
        {row.place for row in shown.after} <= {row.place for row in shown.before}
        and not any(row.moves for row in shown.after)
        for shown in outlines
    )
    places = ["tools" if each.at.startswith("tool") else each.at for each in markers or () if is_drawn]
    today = [end for part, end in zip(parts, ends, strict=True) if part.is_marked]
    return Drawing(tokens, bars, today[-_MAX_BARS:], [by_place[each] for each in places if each in by_place], markers)


def bins_of(gaps: Sequence[float], lifetime: float) -> list[Bin]:
    """The lifetime is always an edge, so no bin lies on both sides of it."""
    edges = sorted({*_IDLE_EDGES, lifetime})
    counts = Counter(bisect_left(edges, gap) for gap in gaps)
    labels = [*(f"≤{length(edge)}" for edge in edges), "more"]
    return [Bin(label, counts[at], at > edges.index(lifetime)) for at, label in enumerate(labels)]


def length(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 3600 else ("m", 60) if seconds >= 60 else ("s", 1)
    return f"{seconds / size:.3g}{unit}"


def timeline_of(columns: Sequence[Column]) -> list[tuple[Row, list[Cell | None]]]:
    rows = [row for row in rows_of(columns) if row.kind != "boundary"]
    return [(row, [row.cell(column) for column in columns]) for row in rows[:_MAX_ROWS]]


def hash_of(cell: Cell) -> str:
    return (short_hash(cell.hash) or "")[:4]
