"""A workload's share of input read, over time, with a mark where each release begins."""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise

from rich.cells import cell_len
from rich.text import Text

from breakwatch.core.words import visible
from breakwatch.present.style import Palette
from breakwatch.storage import Point

_BARS = "▁▂▃▄▅▆▇█"
_LABEL = "read "
_TIME = "%m-%d %H:%M"
_POOR_SHARE = 0.25


def chart_of(points: Sequence[Point], width: int, palette: Palette) -> list[Text]:
    """Each column has the same number of points, so that a quiet night takes no room."""
    if not points:
        return [Text("No cache figures came back, so there is nothing to draw.", palette.muted)]
    start, end = (f"{datetime.fromtimestamp(point.at):{_TIME}}" for point in (points[0], points[-1]))
    columns = max(1, width - len(_LABEL) - len(end) - 1)
    firsts = [column * len(points) // columns for column in range(columns + 1)]
    bars, marks, seen = Text(_LABEL, palette.muted), Text(" " * len(_LABEL), palette.accent), {""}
    for column, (first, last) in enumerate(pairwise(firsts)):
        chunk = points[first : max(last, first + 1)]
        share = sum(point.read for point in chunk) / (sum(point.input for point in chunk) or 1)
        colour = palette.bad if share < _POOR_SHARE else palette.good
        bars.append(_BARS[min(len(_BARS) - 1, int(share * len(_BARS)))], f"not dim {colour}")
        for release in dict.fromkeys(point.release for point in chunk if point.release not in seen):
            seen.add(release)
            marks.truncate(len(_LABEL) + column, pad=True)
            marks.append(f"▲{visible(release)}")
    if len(seen) == 1 and cell_len(start) < columns:
        marks.append(start, palette.muted)
    marks.truncate(width, overflow="ellipsis")
    return [bars.append(f" {end}"), marks]
