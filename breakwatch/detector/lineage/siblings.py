"""For a first turn, which has no parent: the recent request that it should share a prefix with."""

import math
from typing import NamedTuple

from breakwatch.detector.diff.changes import Change
from breakwatch.detector.diff.setup import setup_changes
from breakwatch.detector.history import History
from breakwatch.detector.lineage.keys import Keys
from breakwatch.detector.lineage.parents import came_before
from breakwatch.detector.parse.sections import Sections
from breakwatch.detector.parse.turn import Turn

_MIN_SHARE = 0.9  # of the tools and system text. Below it, two agents that share a preamble would be compared
_RECENT_SECONDS = 3600  # for caches that have no lifetime


class Sibling(NamedTuple):
    turn: Turn
    changes: list[Change]


def find_sibling(turn: Turn, keys: Keys, history: History, sections: Sections) -> Sibling | None:
    """The recent request, to the same model and host, whose tools and system text are nearest to this one's."""
    wanted = keys.of_siblings()
    filed = history.filed_under(wanted)
    best, best_share = None, _MIN_SHARE
    for turn_id in dict.fromkeys(filed[key] for key in wanted if key in filed):
        other = history.turn(turn_id)
        if other is None or not came_before(other, turn) or not _is_recent(other, turn):
            continue
        sizes = [layout.estimates[layout.setup_end] for layout in (other.layout, turn.layout)]
        if min(sizes) < max(sizes) * _MIN_SHARE:
            continue
        if not (changes := setup_changes(other.layout, turn.layout, sections)):
            return Sibling(other, [])
        if (share := 1 - sum(change.estimate for change in changes) / max(*sizes, 1)) >= best_share:
            best, best_share = Sibling(other, changes), share
    return best


def _is_recent(other: Turn, turn: Turn) -> bool:
    if other.time is None or turn.time is None:
        return True
    lifetime = max((mark.lifetime for mark in other.layout.breakpoints), default=other.rules.lifetime)
    return turn.time - other.time <= (_RECENT_SECONDS if lifetime == math.inf else lifetime)
