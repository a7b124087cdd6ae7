"""For each workload that has been mended: what its plan promised, and what the change has really saved.

The promise is the plan of the traffic before the change, made again, so it needs no earlier report.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from breakwatch.analysis.causes import Cause, ranked_causes
from breakwatch.analysis.change import RequestCost, moved_input, parts_of
from breakwatch.analysis.planning import kept
from breakwatch.analysis.planning.planner import plans_for
from breakwatch.analysis.planning.sampling import agents_workloads
from breakwatch.analysis.store import Parts, Progress, Store, summed
from breakwatch.analysis.workloads import name_of
from breakwatch.core.causes import is_avoidable
from breakwatch.detector import DAY, MIN_REQUESTS, MIN_SHARE, NO_PLAN, Plan, Plans, PlanStep
from breakwatch.storage import CauseKey, Totals

_RATE = "turns", "input_usd", "uncached_usd"
_DAYS = 30  # for which a fix is news
_DAYS_BEFORE = 7  # of traffic that it is held against
_MAX_CHANGES = 3  # each of which takes a plan of its own
_LOWER = 0.9  # times the cheapest earlier day, for every later day
_KEPT = 0.85  # of a promise
_FLOOD = 0.2  # of the requests, between the two sides' shares of duplicates


class Delivery(NamedTuple):
    workloads: list[str]  # several, if one batch job cycles through them
    name: str  # of the first
    steps: list[PlanStep]  # of the earlier plan, that today's no longer has
    since: float
    release: str | None  # that began then
    requests: int  # since then
    request_usd: float  # what the input of a request cost before
    delivered: float  # as a share of that

    @property
    def promised(self) -> float:
        return sum(step.saved_share for step in self.steps)

    @property
    def least_promised(self) -> float:
        """Lower on a best-effort cache."""
        return sum(step.saved_share * step.certainty for step in self.steps)

    @property
    def is_kept(self) -> bool:
        return self.delivered >= self.least_promised * _KEPT

    def usd(self, share: float) -> float:
        """On the requests since the change."""
        return share * self.request_usd * self.requests

    def mends(self, key: CauseKey) -> bool:
        return key.workload in self.workloads and any(key[:3] in step.causes for step in self.steps)


def earlier_plans(store: Store, plans: Plans, progress: Progress) -> Plans:
    """Each has an `until`. It may write to the store, so it is not called inside a snapshot."""

    def made(totals: Mapping[str, Totals]) -> Plans:
        changes, found = dict(_changes(store, plans)), dict[str, Plan]()
        for _ in range(_MAX_CHANGES):
            if not changes:
                break
            # The rubrics of one batch job are mended together, and have one plan.
            dearest = changes[max(changes, key=lambda workload: totals[workload].input_usd)]
            together = {workload: at for workload, at in changes.items() if abs(at - dearest) < DAY / 2}
            began = _when_released(store, together)
            earlier = store.of_workload(None).during(began or None, min(together.values()))
            wanted = {workload: sums for workload, sums in earlier.workloads.items() if workload in together}
            for workload, plan in plans_for(earlier, wanted, progress).items() if wanted else ():
                found[workload] = replace(plan, since=plan.since or began or None, until=together[workload])
            changes = {workload: at for workload, at in changes.items() if workload not in together}
        return found

    return kept.or_made(store, "earlier plans", made)


def _when_released(store: Store, workloads: Container[str]) -> float:
    """When the release came that brought their mended faults, or 0. Sound releases would water down the promise."""
    releases = store.totals_by("workload", "release")
    keys = [
        (cause.row.key.workload, cause.new_in)
        for cause in ranked_causes(store)
        if cause.row.key.workload in workloads and cause.is_costly and not cause.is_live
    ]
    return min((releases[key].first_at if key in releases else 0 for key in keys), default=0)


def _changes(store: Store, plans: Plans) -> Iterator[tuple[str, float]]:
    """The workloads that have changed lately, each with the time. A plan shows that only within its sample."""
    totals, start = store.workloads, store.totals.last_at - _DAYS * DAY
    planned = {name for name in plans.keys() - agents_workloads(store) if totals[name].turns >= 2 * MIN_REQUESTS}
    ended = {cause.row.key.workload for cause in ranked_causes(store) if cause.is_costly and not cause.is_live}
    for name in sorted(planned):
        if (since := plans[name].since or 0) > start and (name in ended or _is_cheaper(store.of_workload(name), since)):
            yield name, since
    if sampled := {name for name in planned if not plans[name].since and plans[name].requests < totals[name].turns}:
        rows = store.during(start).queries.totals_by("workload", "hour", only=_RATE)
        days = summed(((name, hour // 24), sums) for (name, hour), sums in sorted(rows.items()) if name in sampled)
        for name in sorted(sampled):
            rates = {
                at: day.input_usd / day.uncached_usd
                for (job, at), day in days.items()
                if job == name and day.uncached_usd
            }
            yield from ((name, day * DAY) for day in _days_of_falls(rates))


def _is_cheaper(store: Store, since: float) -> bool:
    """True if the cache has saved more since then. Only such a change is worth a second plan."""
    before = store.during(since - _DAYS_BEFORE * DAY, since).queries.totals(_RATE)
    if before.turns < MIN_REQUESTS:
        return False
    after = store.during(since).queries.totals(_RATE)
    return after.input_usd * before.uncached_usd < before.input_usd * after.uncached_usd * (1 - MIN_SHARE)


def _days_of_falls(rates: Mapping[int, float]) -> Iterator[int]:
    """The days from which the cache has saved clearly more. The day before such a one may hold a part of the change."""
    days, values = list(rates), list(rates.values())
    for at in range(len(days) - 1, 0, -1):
        if max(values[at:]) < _LOWER * min(values[max(0, at - _DAYS_BEFORE) : max(1, at - 1)]):
            yield days[at]


def deliveries_of(store: Store, earlier: Plans, plans: Plans, causes: Sequence[Cause]) -> list[Delivery]:
    """The largest first. A workload may change without being mended, so one needs a saving, or a cause that is gone."""
    found = []
    for workload, plan in earlier.items():
        members = [member for member in plan.batch if member in earlier] or [workload]
        left = {(step.remedy, step.section) for step in plans.get(workload, NO_PLAN).steps}
        taken = [step for step in plan.steps if (step.remedy, step.section) not in left]
        if taken and workload == members[0] and (delivery := _measured(store, members, plan, taken)):
            mended = [cause for cause in causes if delivery.mends(cause.row.key)]
            is_gone = any(not cause.is_live for cause in mended)
            # A fault in a prompt can be out of sight, as under a model's minimum. Only reads show that it is gone.
            costly = (cause.row.key for cause in mended if cause.is_costly)
            is_hidden = any(is_avoidable(key.cause, key.pattern or None) for key in costly)
            has_saved = delivery.delivered >= MIN_SHARE and not is_hidden
            found += [delivery] * (delivery.promised >= MIN_SHARE and (is_gone or has_saved))
    return sorted(found, key=lambda delivery: -delivery.usd(delivery.promised))


def _measured(store: Store, members: list[str], plan: Plan, taken: list[PlanStep]) -> Delivery | None:
    """A change of price is left out, and so is one of size, unless a step adds text."""
    until = plan.until or 0
    spans = store.during(max(plan.since or 0, until - _DAYS_BEFORE * DAY), until), store.during(until)
    old, new = (parts_of([(span.of_workload(member), 1) for member in members]) for span in spans)
    has_no_flood = abs(_duplicates_in(old) - _duplicates_in(new)) < _FLOOD
    was, now = (RequestCost.of(parts, with_duplicates=has_no_flood) for parts in (old, new))
    if was is None or now is None or now.billed.turns < MIN_REQUESTS:
        return None
    moved = moved_input(was, now)
    # What caching moved is at the later price, and on the later size.
    change = moved.caching + moved.size * any(step.changes == "content" for step in taken)
    would_be, since = now.usd - change, now.billed.first_at
    releases = store.of_workload(members[0]).totals_by("release").items()
    release = next((name for (name,), sums in releases if name and sums.first_at == since), None)
    name, requests = name_of(store, members[0]), round(now.billed.turns)
    return (
        Delivery(members, name, taken, since, release, requests, would_be, -change / would_be) if would_be > 0 else None
    )


def _duplicates_in(parts: Parts) -> float:
    return sum(sums.turns for key, sums in parts.items() if key[2]) / (Totals.of(parts.values()).turns or 1)
