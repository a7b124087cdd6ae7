"""Whether each workload's input cost for a request rose by more than a limit.

The average cost also moves with traffic: few requests share the first write, a pause lets the cache expire, and a long
conversation has large requests. So a workload fails only if the rise also shows between requests of the same kind. It
passes only if its average is within the limit, or would be with the first write shared alike. Between the two, the gate
cannot tell.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import isfinite, sqrt
from statistics import fmean
from typing import Literal, NamedTuple

from breakwatch.analysis.comparison import Compared, Side
from breakwatch.analysis.scopes import ScopeError
from breakwatch.analysis.store import Store
from breakwatch.core.verdict import alarms, share_of
from breakwatch.core.words import counted

_PAUSE_SECONDS = 300  # the shortest lifetime of a cache entry
_READ_WEIGHT = 0.1  # of a cached token, where tokens stand in for dollars
_STANDARD_ERRORS = 2
_MAX_STRAY_SHARE = 0.01  # of a side's requests: so few may be missing, or go to another model
_GAP_MARGIN_SECONDS = 60  # the end of a burst is dropped after the last request that was stored

_Unit = Literal["usd", "tokens"]


class Decision(NamedTuple):
    """`traffic` and `skipped` let the gate pass, and `unknown` does not."""

    outcome: Literal["failed", "passed", "traffic", "skipped", "unknown"]
    reason: str | None = None  # None if it simply passed
    percent: float | None = None  # the change between requests of the same kind
    unit: _Unit | None = None


class Ruling(NamedTuple):
    limit: float
    decisions: list[Decision]  # one for each comparison
    doubt: str | None  # why the gate cannot tell, and what to do. None if it passed or failed

    @property
    def failures(self) -> int:
        return sum(decision.outcome == "failed" for decision in self.decisions)


class _Kind(NamedTuple):
    start: Literal["cold start", "warm start", "after a pause", "running"]
    earlier_turns: int  # in its conversation


class _Cost(NamedTuple):
    whole: float
    avoidable: float  # the part that a finding has shown to be lost


class _Request(NamedTuple):
    kind: _Kind
    model: str | None
    is_estimated: bool  # it came with no usage
    usd: _Cost | None
    tokens: _Cost | None  # None if it has no usage, and its prompt is no longer stored


class _Job(NamedTuple):
    """A workload on one side."""

    requests: list[_Request]  # those that were answered
    list_price: float | None = None


_Costs = dict[_Kind, list[_Cost]]


def decide(
    before: Store, after: Store, found: Sequence[Compared], limit: float, ignored: frozenset[str] = frozenset()
) -> Ruling:
    """`limit` is a percentage. `ignored` has the ids and tags of workloads that it does not apply to."""
    if not isfinite(limit) or limit < 0:
        raise ScopeError(f"the largest increase must be a percentage of 0 or more, not {limit}")
    decisions = [Decision("skipped", "ignored.")] * len(found)
    jobs = {
        at: (_job(before, comparison.before), _job(after, comparison.after))
        for at, comparison in enumerate(found)
        if not _is_ignored(comparison, ignored)
    }
    new = [at for at in jobs if not jobs[at][0].requests and jobs[at][1].requests]
    gone = [at for at in jobs if found[at].after is None and jobs[at][0].requests]
    for at, (old_job, new_job) in jobs.items():
        if old_job.requests and new_job.requests:
            decisions[at] = _decision(old_job, new_job, limit)
        elif found[at].after is None:
            decisions[at] = Decision("skipped", "not judged, because it is gone.")
        elif old_job.requests:
            decisions[at] = Decision("unknown", "all its later requests failed. Record that side again.")
        else:
            decisions[at] = Decision("skipped", "not judged, because all its requests failed.")
    # A lone request on either side is likelier a one-off than a rewritten job.
    if len(new) == len(gone) == 1 and min(len(jobs[gone[0]][0].requests), len(jobs[new[0]][1].requests)) > 1:
        decision = _decision(jobs[gone[0]][0], jobs[new[0]][1], limit)
        rewrite = f"taken for a rewrite of {found[gone[0]].workload.name}"
        decisions[new[0]] = decision._replace(reason=f"{rewrite}; {decision.reason or 'within the limit.'}")
    else:
        for at in new:
            decisions[at] = _decision_on_new(list(jobs.values()), limit, found[at].workload.id)
    has_failed = any(decision.outcome == "failed" for decision in decisions)
    doubts = [] if has_failed else list(_doubts(before, after, found, decisions))
    doubt = "\n  ".join([f"cannot tell whether the cost rose by more than {limit:g}%.", *doubts])
    return Ruling(limit, decisions, doubt if doubts else None)


def _is_ignored(comparison: Compared, ignored: frozenset[str]) -> bool:
    workloads = [side.workload for side in (comparison.before, comparison.after) if side]
    return any(workload.id in ignored or workload.provenance.workload_tag in ignored for workload in workloads)


def _doubts(before: Store, after: Store, found: Sequence[Compared], decisions: Sequence[Decision]) -> Iterator[str]:
    for comparison, decision in zip(found, decisions, strict=True):
        if decision.outcome == "unknown":
            yield f"{comparison.workload.name}: {decision.reason}"
    if all(decision.outcome == "skipped" for decision in decisions):
        yield (
            "The sides have no workload in common that was answered and not ignored, so there is nothing to compare. "
            "A `workload` tag pairs a job whose template was rewritten."
        )
    for name, store in (("earlier", before), ("later", after)):
        if missing := _missing(store):
            yield (
                f"The {name} side lacks at least {counted(missing, 'request')} that could not be recorded. "
                "`breakwatch info` says why."
            )


def _missing(store: Store) -> int:
    """The requests that the store did not get in this side's time, or 0 if they are too few to matter."""
    scope, totals = store.queries.scope, store.totals
    start = max(scope.since or 0, totals.first_at - _GAP_MARGIN_SECONDS)
    end = min(scope.until or float("inf"), totals.last_at + _GAP_MARGIN_SECONDS)
    if scope.release is None:  # a span covers all its time, and a release only that of its own turns
        start, end = scope.since or start, scope.until or end
    gaps = store.within(scope._replace(since=start, until=end)).queries.gaps()
    missing = sum(gap.requests for gap in gaps if gap.lacks_figures)
    return missing if missing > _MAX_STRAY_SHARE * totals.turns else 0


def _job(store: Store, side: Side | None) -> _Job:
    if side is None:
        return _Job([])
    requests, turns, first, latest_at = [], Counter[int](), None, 0.0
    for stored in store.of_workload(side.workload.id).queries.every_turn():
        verdict, tokens = stored.verdict, stored.verdict.tokens
        if verdict.status == "failed":
            continue
        size = tokens.input or _estimated_size(store, stored.id)
        read = (tokens.reusable or 0) - (tokens.lost or 0) if tokens.read is None else tokens.read
        first = first or stored
        # Until the first answer begins, nothing that the side wrote can be read.
        if stored is first or stored.at < first.at + (first.first_byte or 0):
            kind = _Kind("warm start" if tokens.read else "cold start", turns[stored.thread])
        else:
            kind = _Kind("after a pause" if stored.at - latest_at > _PAUSE_SECONDS else "running", turns[stored.thread])
        lost = share_of(verdict, alarms(verdict))
        usd = _Cost(stored.input_usd, lost.usd or 0) if stored.input_usd else None
        weighted = _Cost(max(1, size - read * (1 - _READ_WEIGHT)), lost.tokens * (1 - _READ_WEIGHT))
        requests.append(_Request(kind, verdict.model, not tokens.input, usd, weighted if size else None))
        turns[stored.thread] += 1
        latest_at = stored.at
    return _Job(requests, side.cost.list_price if side.cost else None)


def _estimated_size(store: Store, turn_id: int) -> int:
    with store.snapshot():
        return turn.size if (turn := store.history.turn(turn_id)) else 0


def _unit(old: Sequence[_Request], new: Sequence[_Request]) -> _Unit | None:
    """Tokens stand in for dollars only if both sides use the same models in the same shares."""
    if all(request.usd for request in (*old, *new)):
        return "usd"
    if not all(request.tokens for request in (*old, *new)):
        return None
    was, now = (Counter(request.model for request in side) for side in (old, new))
    moved = max(abs(was[model] / len(old) - now[model] / len(new)) for model in was | now)
    return "tokens" if moved <= _MAX_STRAY_SHARE else None


def _cost(request: _Request, unit: _Unit) -> _Cost:
    cost = request.usd if unit == "usd" else request.tokens
    assert cost is not None, "the unit is one that every request has"
    return cost


def _decision(old_job: _Job, new_job: _Job, limit: float) -> Decision:
    if (unit := _unit(old_job.requests, new_job.requests)) is None:
        return Decision(
            "unknown", "a model has no known price, and tokens cannot stand in. --rules gives a model a price."
        )
    if len({all(request.is_estimated for request in job.requests) for job in (old_job, new_job)}) > 1:
        return Decision("unknown", "only one side has real usage. Record both sides in the same way.")
    old, new = _by_kind(old_job, unit), _by_kind(new_job, unit)
    old_price, new_price = old_job.list_price, new_job.list_price
    price_ratio = new_price / old_price if unit == "usd" and old_price and new_price else 1
    average = _percent(_mean(*old.values()), _mean(*new.values()))
    levelled = _levelled_change(old, new)
    alike, proved = _change_between_kinds(old, new, price_ratio)

    if alike is None or proved is None or levelled is None:
        # Without requests of the same kind, a low average may be owed to a cache that the earlier run left warm.
        if max(average, _percent(1, price_ratio)) <= limit:
            return Decision("passed", None, alike, unit)
        return Decision("unknown", "its sides have no requests of the same kind. Record more requests.", alike, unit)
    change = f"requests of the same kind changed by {alike:+,.1f}%"
    if proved > limit and max(average, levelled) > limit:
        return Decision("failed", f"over the limit; {change}.", alike, unit)
    if average <= limit and min(levelled, alike) <= limit:
        return Decision("passed", None, alike, unit)
    if levelled <= limit:
        return Decision("traffic", f"only its first request raised its average; {change}.", alike, unit)
    cause = "other payloads" if alike > limit else "more pauses or other lengths of conversation"
    reason = (
        f"its average changed by {average:+,.1f}% and {change}, which {cause} could explain. "
        "Send both sides the same inputs at the same pace, or raise the limit."
    )
    return Decision("unknown", reason, alike, unit)


def _by_kind(job: _Job, unit: _Unit) -> _Costs:
    costs: _Costs = defaultdict(list)
    for request in job.requests:
        costs[request.kind].append(_cost(request, unit))
    return dict(costs)


def _levelled_change(old: _Costs, new: _Costs) -> float | None:
    """The change in the average, if the earlier side's first write were shared by as many requests as the later's."""
    (old_starts, old_rest), (new_starts, new_rest) = _starts_and_rest(old), _starts_and_rest(new)
    starts = min(len(old_starts), len(new_starts))
    rest = len(new_starts) - starts + len(new_rest)  # a wider fan-out makes more cold starts, and that is a rise
    was = _mean(old_rest or old_starts) * rest
    now = _mean(new_starts) * (len(new_starts) - starts) + sum(cost.whole for cost in new_rest)
    if all(any(kind.start == "cold start" for kind in side) for side in (old, new)):
        was, now = was + _mean(old_starts) * starts, now + _mean(new_starts) * starts
    return _percent(was, now) if was else None


def _starts_and_rest(costs: _Costs) -> tuple[list[_Cost], list[_Cost]]:
    starts: list[_Cost] = []
    rest: list[_Cost] = []
    for kind, own in costs.items():
        (starts if kind.start in ("cold start", "warm start") else rest).extend(own)
    return starts, rest


def _change_between_kinds(old: _Costs, new: _Costs, price_ratio: float) -> tuple[float | None, float | None]:
    """The change between requests of the same kind, and the part of it that other payloads cannot explain.

    A price and an avoidable loss are known exactly. Only growth in the rest of the cost has to stand out from noise,
    and not even that if the sides have equal counts, since they are then taken to have had the same payloads.
    """
    # What a warm start costs depends on what was sent before the side began.
    weights = {kind: min(len(old[kind]), len(new[kind])) for kind in old if kind in new and kind.start != "warm start"}
    if not weights:
        return None, None
    was, now = (sum(_mean(side[kind]) * weight for kind, weight in weights.items()) for side in (old, new))
    growth = variance = 0.0  # of the cost less its avoidable loss, at the later price
    for kind, weight in weights.items():
        rests = (
            [(cost.whole - cost.avoidable) * price_ratio for cost in old[kind]],
            [cost.whole - cost.avoidable for cost in new[kind]],
        )
        growth += weight * (fmean(rests[1]) - fmean(rests[0]))
        squares = sum((cost - mean) ** 2 for side in rests for mean in [fmean(side)] for cost in side)
        pooled = squares / max(sum(map(len, rests)) - 2, 1)
        variance += weight**2 * sum(pooled / len(side) for side in rests)
    has_equal_counts = sum(map(len, old.values())) == sum(map(len, new.values()))
    noise = 0 if has_equal_counts else min(max(growth, 0), _STANDARD_ERRORS * sqrt(variance))
    return _percent(was, now), _percent(was, now - noise)


def _decision_on_new(jobs: Sequence[tuple[_Job, _Job]], limit: float, workload: str) -> Decision:
    """A new workload has no earlier cost, so all new ones together must keep the whole bill within the limit."""
    unit: _Unit = "usd"
    if not all(request.usd for old, new in jobs if not old.requests for request in new.requests):
        unit = "tokens"
        requests = [request for pair in jobs for job in pair for request in job.requests]
        if len({request.model for request in requests}) > 1 or not all(request.tokens for request in requests):
            return Decision(
                "unknown", f"it is new, and has no known price. Give it one with --rules, or --ignore {workload}."
            )
    was = now = 0.0
    for pair in jobs:
        old, new = (
            [_cost(request, unit) for request in job.requests if request.usd or unit == "tokens"] for job in pair
        )
        bill = sum(cost.whole for cost in new)
        # A workload that both sides have is held to the limit by itself, so it counts as unchanged.
        was += bill if pair[0].requests and pair[1].requests else sum(cost.whole for cost in old)
        now += bill
    if was and _percent(was, now) <= limit:
        return Decision("skipped", "not judged, because it is new. The whole bill stays within the limit.")
    rise = f"add {_percent(was, now):,.0f}% to the bill" if was else "make up the whole bill"
    reason = (
        f"it is new, and new workloads {rise}. If it is a rewrite, give it the same `workload` tag on "
        f"both sides. If the cost is intended, --ignore {workload}."
    )
    return Decision("unknown", reason)


def _mean(*groups: Sequence[_Cost]) -> float:
    return fmean(cost.whole for group in groups for cost in group)


def _percent(was: float, now: float) -> float:
    return round(100 * (now / was - 1), 4)
