"""The traffic that a workload's plan rests on: its latest conversations, whole, since its program last changed."""

from collections.abc import Sequence
from itertools import accumulate

from breakwatch.analysis.planning.places import markers_of
from breakwatch.analysis.replay.traffic import Step
from breakwatch.storage import Queries, Totals

# Turns for all the workloads together, and the least and most for one.
_BUDGET, _LEAST, _MOST = 3000, 60, 1000
_MIN_RUN = 3  # conversations in a row, before their markers count as the new ones


def sample_size(workloads: int) -> int:
    return min(_MOST, max(_LEAST, _BUDGET // max(1, workloads)))


def sample_of(queries: Queries, workload: str, totals: Totals, size: int) -> list[int]:
    """Conversations that began one after another, so that the gaps between their requests are the real ones."""
    if totals.turns <= size or not (threads := queries.latest_threads(workload, size, totals.last_turn)):
        return queries.latest_of(workload, size, totals.last_turn)
    # Those that began lately may be unfinished, and would make conversations look shorter than they are.
    longest = max(each.last_at - each.first_at for each in threads)
    finished = [each for each in threads if each.first_at + longest <= totals.last_at] or threads
    counts = accumulate((each.turns for each in finished), initial=0)
    chosen = [each.thread for each, before in zip(finished, counts, strict=False) if before < size]
    return queries.ids_in(chosen, 2 * size)


def is_alternating(steps: Sequence[Step]) -> bool:
    """Whether a conversation went to another release and came back, as in a rolling deploy."""
    left: dict[Step, frozenset[str | None]] = {}
    for step in steps:
        parent = step.parent
        before = left.get(parent, frozenset()) if parent else frozenset()
        if parent and parent.release != step.release:
            if step.release in before:
                return True
            before |= {parent.release}
        left[step] = before
    return False


def since_last_change(steps: Sequence[Step], mended_at: float) -> list[Step]:
    """Without the traffic from before a fault was mended, or from before its markers were replaced."""
    if is_alternating(steps):
        return list(steps)
    openings = [(step.at, markers_of(step)) for step in steps if step.is_opening]
    older = [at for at, markers in openings if markers != openings[-1][1]]
    newer = [at for at, markers in openings if markers == openings[-1][1]]
    are_replaced = older and len(newer) >= _MIN_RUN and max(older) < min(newer)
    start = min(newer) if are_replaced else 0
    kept = [step for step in steps if step.at > mended_at and step.at >= start]
    for step in kept if len(kept) < len(steps) else ():
        _forget_earlier(step, kept[0].at)
    return kept


def _forget_earlier(step: Step, start: float) -> None:
    """What it read from a request that is left out, it reads all the same."""
    if step.parent and step.parent.at < start:
        step.parent, step.floor = None, step.reported or 0
    if step.sibling and step.sibling.at < start:
        step.sibling, step.floor = None, step.reported or 0
