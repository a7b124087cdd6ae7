"""Whether a workload's input cost for a request rose by more than a limit.

The average cost also moves with traffic: few requests share the first write, a pause lets the cache expire, and a long
conversation has large requests. So a rise counts only if it also shows between requests of the same kind.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import isfinite, sqrt
from statistics import fmean
from typing import Literal, NamedTuple

from breakwatch.analysis.comparison import Comparison, Side
from breakwatch.analysis.scopes import ScopeError
from breakwatch.analysis.store import Store

_PAUSE_SECONDS = 300  # the shortest lifetime of a cache entry
_READ_WEIGHT = 0.1  # of a cached token, where tokens stand in for dollars
_STANDARD_ERRORS = 2


class Decision(NamedTuple):
    """`traffic` is a rise in the average that requests of the same kind do not bear out."""

    outcome: Literal["failed", "passed", "traffic", "skipped"]
    percent: float | None = None  # the change between requests of the same kind
    unit: Literal["usd", "tokens"] | None = None


class _Kind(NamedTuple):
    start: Literal["cold start", "warm start", "after a pause", "running"]
    earlier_turns: int  # in its conversation


_Costs = dict[_Kind, list[float]]


def decide(before: Store, after: Store, found: Sequence[Comparison], max_percent: float) -> list[Decision]:
    """One for each comparison. Raises `ScopeError` if no workload can be judged, since a pass would prove nothing."""
    if not isfinite(max_percent) or max_percent < 0:
        raise ScopeError(f"the largest increase must be a percentage of 0 or more, not {max_percent}")
    if not any(each.before and each.after for each in found):
        raise ScopeError(
            "the two sides have no workload in common, so there is nothing to compare. "
            "A `workload` tag pairs a job whose template was rewritten"
        )
    decisions = [_decision(before, after, each, max_percent) for each in found]
    if all(each.outcome == "skipped" for each in decisions):
        raise ScopeError(
            "there is nothing to compare: in each workload that both sides have, the requests failed, have no price "
            "or token count that can be compared, or are too few. --rules gives a model a price"
        )
    return decisions


def _decision(before: Store, after: Store, comparison: Comparison, max_percent: float) -> Decision:
    if comparison.before is None or comparison.after is None:
        return Decision("skipped")
    unit: Literal["usd", "tokens"] = "usd" if comparison.costs else "tokens"
    if unit == "tokens" and comparison.before.workload.model != comparison.after.workload.model:
        return Decision("skipped")
    old, new = _costs(before, comparison.before, unit), _costs(after, comparison.after, unit)
    # What a warm start costs depends on what was sent before the side began.
    weights = {kind: min(len(old[kind]), len(new[kind])) for kind in old if kind in new and kind.start != "warm start"}
    was, now = (sum(fmean(side[kind]) * weight for kind, weight in weights.items()) for side in (old, new))
    if not was:
        return Decision("skipped")
    percent = _percent(was, now)
    if _percent(_average(old), _average(new)) <= max_percent:
        return Decision("passed", percent, unit)
    is_proved = _percent(was, now - _noise(old, new, weights)) > max_percent
    return Decision("failed" if is_proved else "traffic", percent, unit)


def _costs(store: Store, side: Side, unit: str) -> _Costs:
    costs: _Costs = defaultdict(list)
    turns, first, latest_at = Counter[int](), None, 0.0
    for stored in store.within(store.queries.scope._replace(workload=side.workload.id)).queries.every_turn():
        tokens = stored.verdict.tokens
        weighted = tokens.input and tokens.input - (tokens.read or 0) * (1 - _READ_WEIGHT)
        if stored.verdict.status == "failed" or not (cost := stored.input_usd if unit == "usd" else weighted):
            continue
        first = first or stored
        # Until the first answer begins, nothing that the side wrote can be read.
        if stored is first or stored.at < first.at + (first.first_byte or 0):
            kind = _Kind("warm start" if tokens.read else "cold start", turns[stored.thread])
        else:
            kind = _Kind("after a pause" if stored.at - latest_at > _PAUSE_SECONDS else "running", turns[stored.thread])
        costs[kind].append(cost)
        turns[stored.thread] += 1
        latest_at = stored.at
    return costs


def _noise(old: _Costs, new: _Costs, weights: dict[_Kind, int]) -> float:
    """How far other payloads could move the weighted sum. Sides with equal counts are taken to have the same ones."""
    if sum(map(len, old.values())) == sum(map(len, new.values())):
        return 0
    variance = 0.0
    for kind, weight in weights.items():
        sides = old[kind], new[kind]
        squares = sum((cost - mean) ** 2 for side in sides for mean in [fmean(side)] for cost in side)
        pooled = squares / max(sum(map(len, sides)) - 2, 1)
        variance += weight**2 * sum(pooled / len(side) for side in sides)
    return _STANDARD_ERRORS * sqrt(variance)


def _average(costs: _Costs) -> float:
    return fmean(cost for kind in costs.values() for cost in kind)


def _percent(was: float, now: float) -> float:
    return round(100 * (now / was - 1), 4)
