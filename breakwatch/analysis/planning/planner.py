"""Makes every workload's plan. All views take theirs from `plans_of`, so they agree."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from breakwatch.analysis.planning import kept, places, sampling, wording
from breakwatch.analysis.planning.batches import cycling_batches
from breakwatch.analysis.planning.habits import habits_plan
from breakwatch.analysis.planning.search import MIN_REQUESTS, MIN_SHARE, Move, Search
from breakwatch.analysis.plans import NO_PLAN, Plan, Plans, PlanStep, Waste
from breakwatch.analysis.replay.baseline import Baseline
from breakwatch.analysis.replay.remedies import Remedy, alternatives_to, remedy_for
from breakwatch.analysis.replay.simulation import NOMINAL, Bill
from breakwatch.analysis.replay.traffic import Job, Loader, Progress, Step
from breakwatch.analysis.standing import ranked_causes
from breakwatch.analysis.store import Store
from breakwatch.core.advice import own_advice
from breakwatch.core.agents import AGENTS
from breakwatch.core.verdict import Finding, place_of
from breakwatch.storage import Totals

_MAX_PLANNED = 50  # workloads, the dearest
_MAX_NEIGHBOURS = 3
_MAX_CAUSES = 1000
_MIN_HIT_RATE = 0.2  # below it the cache does not work as the replay has it, so the replay can promise nothing
_DAY = 86400


def plans_of(store: Store, progress: Progress = lambda done, total: None, loader: Loader | None = None) -> Plans:
    """For the workloads in scope that have steps, or a fix to warn of.

    They are made with the other workloads in view, so narrowing a report to one does not change its plan.
    """
    scope = store.queries.scope
    whole = store.within(scope._replace(workload=None))
    totals = {workload: each for (workload,), each in whole.queries.totals_by("workload").items()}
    plans = kept.recall(whole, totals)
    if plans is None:
        plans = _plans_for(whole, totals, loader or Loader(whole), progress)
        kept.keep(whole, totals, plans)
    return {workload: plan for workload, plan in plans.items() if scope.workload in (None, workload)}


def _plans_for(store: Store, totals: Mapping[str, Totals], loader: Loader, progress: Progress) -> dict[str, Plan]:
    agents = {workload for workload, service in store.queries.totals_by("workload", "service") if service in AGENTS}
    editable = {workload: each for workload, each in totals.items() if workload not in agents}
    steps = loader.load(_sampled(store, editable), lambda done, total: progress(done, total and 2 * total))
    units, mended_at, whole = _units(steps, totals), _when_mended(store), Totals.of(totals.values())
    baseline, requests = Baseline(steps), {step: step.request for step in steps}
    neighbours = _neighbours(baseline)
    with store.snapshot():
        plans = {each: habits_plan(store, each, totals[each]) for each in sorted(agents & totals.keys())}
    for done, (workload, unit) in enumerate(units.items()):
        progress(len(units) + done, 2 * len(units))
        sample = sampling.since_last_change(unit.steps, mended_at.get(workload, 0))
        if len(sample) < MIN_REQUESTS:
            continue
        others = [each for each in units if each in neighbours[workload]][:_MAX_NEIGHBOURS]
        search = Search(sample, {step: requests[step] for each in others for step in units[each].steps})
        if not _works_as_modelled(search.job, sample, baseline):
            continue
        choice = search.best()
        requests |= search.requests_with(choice)
        plan = msgspec.structs.replace(_plan_of(search, search.moves_to(choice), sample, baseline), batch=unit.batch)
        since = sample[0].at if len(sample) < len(unit.steps) else mended_at.get(workload)
        days = (whole.last_at - (since or whole.first_at)) / _DAY
        for each in unit.batch or [workload]:
            plans[each] = plan.scaled(_growth(_covered(store, each, totals[each], since), sample), days)
    return {workload: plan for workload, plan in plans.items() if plan.steps or plan.dearer}


def _dearest_first(totals: Mapping[str, Totals]) -> list[str]:
    return sorted(totals, key=lambda each: (-totals[each].input_usd, -totals[each].input, each))


def _sampled(store: Store, totals: Mapping[str, Totals]) -> list[int]:
    """A workload that is too small for a plan of its own may be part of a batch."""
    dearest = _dearest_first(totals)
    large = [each for each in dearest if totals[each].turns >= MIN_REQUESTS][:_MAX_PLANNED]
    small = [each for each in dearest if 1 < totals[each].turns < MIN_REQUESTS][:_MAX_PLANNED]
    size = sampling.sample_size(len(large))
    return sorted(
        turn for each in large + small for turn in sampling.sample_of(store.queries, each, totals[each], size)
    )


class _Unit(NamedTuple):
    """The requests that get one plan."""

    steps: list[Step]
    batch: list[str]  # its workloads, if there are several


def _units(steps: Sequence[Step], totals: Mapping[str, Totals]) -> dict[str, _Unit]:
    """The dearest first. A batch is replayed as one job, under the name of its first workload."""
    samples: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        samples[step.job.workload].append(step)
    units = {workload: _Unit(each, []) for workload, each in samples.items()}
    for batch in cycling_batches(samples):
        members = list(dict.fromkeys(step.job.workload for step in batch))
        for step in batch:
            units.pop(step.job.workload, None)
            step.job = batch[0].job
        units[members[0]] = _Unit(batch, members)
    return {each: units[each] for each in _dearest_first(totals) if each in units}


def _when_mended(store: Store) -> dict[str, float]:
    """For each workload, the last strike of an avoidable cause that has since gone and had cost enough to matter."""
    found: dict[str, float] = {}
    bills = store.queries.totals_by("workload")
    for each in ranked_causes(store, _MAX_CAUSES):
        workload = each.row.key.workload
        if each.is_avoidable and not each.is_live and each.row.lost >= bills[workload,].input * MIN_SHARE:
            found[workload] = max(found.get(workload, 0), each.row.last_at)
    return found


def _neighbours(baseline: Baseline) -> dict[str, set[str]]:
    """The workloads that use the same cache entries as each."""
    users: dict[int, set[str]] = defaultdict(set)
    for prompt in baseline.prompts:
        for mark in prompt.breakpoints[:2]:
            if prompt.tokens_at(mark.position) >= prompt.rules.minimum:
                users[prompt.key(mark.position)].add(prompt.step.job.workload)
    found: dict[str, set[str]] = defaultdict(set)
    for workloads in {frozenset(each) for each in users.values() if len(each) > 1}:
        for each in workloads:
            found[each] |= workloads - {each}
    return found


def _works_as_modelled(job: Job, sample: Sequence[Step], baseline: Baseline) -> bool:
    rate = baseline.hit_rate(job)
    has_no_cache = any(finding.cause == "no_cache" for step in sample[-MIN_REQUESTS:] for finding in step.findings)
    return job.rules.caching != "none" and not has_no_cache and (rate is None or rate >= _MIN_HIT_RATE)


def _covered(store: Store, workload: str, totals: Totals, since: float | None) -> Totals:
    """The traffic that the sample stands for."""
    if since is None:
        return totals
    scope = store.queries.scope
    later = store.within(scope._replace(workload=workload, since=max(since, scope.since or 0)))
    return Totals.of(later.queries.totals_by("status").values())


def _growth(covered: Totals, sample: Sequence[Step]) -> float:
    """From the sample to the traffic that it stands for."""
    billed = sum(step.input_usd or 0 for step in sample)
    return covered.input_usd / billed if billed else covered.turns / len(sample)


def _plan_of(search: Search, moves: Sequence[Move], sample: Sequence[Step], baseline: Baseline) -> Plan:
    # A saving is never a larger share of the reported bill than it is of the replay's.
    billed = sum(step.input_usd or 0 for step in sample)
    held = min(1, billed / search.bill) if billed else None
    steps = [_step_of(move, search, sample, baseline, held) for move in moves]
    dearer = sorted({_key_of(finding) for remedy in search.dearer for _, finding in _mended_by(remedy, sample)})
    return Plan(steps=steps, requests=len(sample), dearer=dearer) if steps or dearer else NO_PLAN


def _step_of(move: Move, search: Search, sample: Sequence[Step], baseline: Baseline, held: float | None) -> PlanStep:
    remedy, job = move.remedy, search.job
    before, after = (Bill.of(each.bills[job] for job in {step.job for step in sample}) for each in move[1:3])
    saved = move.before.total.less(move.after.total)
    is_priced = held is not None and not before.nominal_usd
    evidence = wording.replay_evidence(before, after, sum(step.size for step in sample), len(sample))
    if move.marks is not None or remedy.name in ("lifetime", "group"):
        evidence = (
            f"{wording.idle_evidence(sample, job.rules.lifetime, by_prefix=remedy.name == 'group')} {evidence}".strip()
        )
    mended = list(_mended_by(remedy, sample))
    example, finding = mended[0] if mended else (None, None)
    today = planned = None
    if move.marks is not None:
        latest = next(step for step in reversed(sample) if step.job is job)
        today, planned = places.markers_of(latest), places.as_markers(move.marks)
        title = wording.markers_title(today, planned)
        fix = wording.markers_fix(job, planned, has_automatic_marker=latest.has_automatic_marker)
    else:
        is_own = example and finding and remedy_for(finding, is_opening=example.is_opening) == remedy
        advice = own_advice(finding.fix) if finding and is_own else None
        title = wording.title_of(remedy)
        fix = wording.fix_of(remedy, job, advice, is_one_shot=not any(step.parent for step in sample))
    return PlanStep(
        remedy=remedy.name,
        section=remedy.section,
        title=title,
        fix=fix,
        evidence=evidence,
        saved_share=saved.worth / search.bill,
        saved_tokens=saved.unread,
        saved_usd=saved.usd * held if is_priced and held else None,
        certainty=baseline.certainty(move.before, move.after),
        markers=planned,
        markers_today=today,
        causes=list(dict.fromkeys(_key_of(each) for _, each in mended)),
        example=example.turn if example else None,
        wastes=list(_wastes(saved, sample[-1], search.bill))
        if move.marks is not None or remedy.name == "lifetime"
        else [],
    )


def _mended_by(remedy: Remedy, sample: Sequence[Step]) -> Iterator[tuple[Step, Finding]]:
    """The findings that the remedy mends, with their turns, the latest first."""
    stands_in_for = {
        "place_markers": ("add_marker", "mark_fixed", "lifetime"),
        "group": ("lifetime",),
        "lifetime": ("lifetime",),
        "pin_release": ("hold", "move_to_tail", "keep_tools"),
    }.get(remedy.name, ())
    for step in reversed(sample):
        for finding in step.findings:
            own = remedy_for(finding, is_opening=step.is_opening)
            is_too_short = remedy.name == "lengthen" and finding.cause == "below_minimum"
            if is_too_short or (own and (own.name in stands_in_for or remedy in (own, *alternatives_to(own)))):
                yield step, finding


def _key_of(finding: Finding) -> tuple[str, str, str]:
    return finding.cause, finding.pattern or "", place_of(finding)


def _wastes(saved: Bill, step: Step, bill: float) -> Iterator[Waste]:
    """Writes that become reads are a loss of their own, which the findings have named."""
    price = step.price or NOMINAL
    unread = saved.written - max(0, saved.unread)
    for cause, tokens, premium in (
        ("unread_writes", unread, price.write - price.input),
        ("needless_lifetime", saved.written_long, price.write_long - price.write),
    ):
        if tokens * premium >= bill * MIN_SHARE / 2:
            yield Waste(cause, tokens, tokens * premium if step.price else None)
