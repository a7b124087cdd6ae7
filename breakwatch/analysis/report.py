"""Why the bill is what it is: the totals, and the causes ranked by money."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from breakwatch.analysis.advising import Advised, advised, in_view_of, with_plans_fix
from breakwatch.analysis.evidence import Evidence, evidence_of
from breakwatch.analysis.health import Health, health_of
from breakwatch.analysis.leads import LeadGroup, leads_of
from breakwatch.analysis.losses import DividedLoss, Loss, blame_for, losses_of
from breakwatch.analysis.planning.planner import plans_of
from breakwatch.analysis.planning.sampling import Progress, totals_by_workload
from breakwatch.analysis.plans import NO_PLAN, Plans
from breakwatch.analysis.source.search import Project
from breakwatch.analysis.standing import Standing, ranked_causes
from breakwatch.analysis.store import Store
from breakwatch.analysis.workloads import name_of
from breakwatch.core.causes import Blame
from breakwatch.core.verdict import Finding
from breakwatch.detector import Context, Declined
from breakwatch.providers.calling import unsupported_api
from breakwatch.providers.prices import nearest_listed
from breakwatch.storage import CauseKey, CauseRow, Gap, StoredTurn, Totals

_MIN_TIMED_TURNS = 2
_UNKNOWN: Blame = "not explained"
_EXAMPLES = 20
_MAX_COUNTED_TURNS = 20_000  # counting a cause's conversations reads every turn that it struck


@dataclass(frozen=True, slots=True)
class Cause:
    standing: Standing
    example: StoredTurn  # one of the latest turns that it struck
    evidence: Evidence
    conversations: int | None  # None if they were not counted
    workload_name: str
    blame: Blame
    loss: Loss
    is_timed: bool  # the waits bear out what was predicted

    @property
    def row(self) -> CauseRow:
        return self.standing.row

    @property
    def finding(self) -> Finding:
        return self.evidence.finding


class Unpriced(NamedTuple):
    model: str
    is_billed: bool  # a gateway has stated what its prompts cost
    relative: str | None = None  # the nearest that has a price
    lost_usd: float = 0  # at that price


@dataclass(frozen=True, slots=True)
class Report:
    losses: DividedLoss
    statuses: dict[str, int]  # without the hits that were only predicted, or that a trait shows to be false
    conversations: int
    workloads: int
    steps: list[Advised]  # of the plans, the largest first
    causes: list[Cause]
    more_causes: int
    more_lost: Totals  # what those cost
    health: Health
    unpriced_models: list[Unpriced]
    gaps: list[Gap]
    first_byte: tuple[float, float] | None  # medians for hits and for breaks
    leads: Sequence[LeadGroup] = ()
    deliberate: Sequence[Declined] = ()  # what the differences that no plan may touch cost
    emptied: int = 0  # turns whose text the size cap has taken
    notes: Sequence[str] = ()  # what the waits show of a cache whose figures do not
    figures_advice: Sequence[str] = ()  # for the endpoints that gave none
    poor_fits: Sequence[str] = ()  # the workloads for which no plan can promise anything
    to_measure: Context | None = None  # a request on the endpoint whose loss is not explained, if `verify` can call it

    @property
    def totals(self) -> Totals:
        return self.losses.totals


def report_of(
    store: Store,
    limit: int,
    project: Project | None = None,
    *,
    counts_all: bool = False,
    progress: Progress = lambda done, total: None,
) -> Report:
    queries, plans = store.queries, plans_of(store, progress)
    steps = advised(store, plans, project)
    with store.snapshot():
        parts = queries.totals_by("status", "model")
        statuses: dict[str, int] = {}
        for (status, _), totals in parts.items():
            statuses[status] = statuses.get(status, 0) + totals.turns - totals.predicted * (status == "hit")
        losses = losses_in(store, plans, steps, max(limit, 1000))
        if losses.false_hits:
            statuses["hit"] = max(0, statuses.get("hit", 0) - losses.false_hits)
        ranked = losses.causes
        found = (_cause_of(store, standing, plans, steps, project, counts_all) for standing in ranked[:limit])
        causes, whole = list(filter(None, found)), losses.totals
        of_hits = queries.first_bytes("hit")
        of_breaks = queries.first_bytes("break") if len(of_hits) >= _MIN_TIMED_TURNS else []
        return Report(
            losses=losses,
            statuses=statuses,
            conversations=queries.conversation_count(),
            workloads=queries.workload_count(),
            steps=steps,
            causes=causes,
            more_causes=len(ranked[limit:]),
            more_lost=_lost_to([each.row for each in ranked[limit:]]),
            health=health_of(whole, has_plan=bool(steps), is_mended=is_mended(ranked), losses=losses),
            unpriced_models=list(_unpriced(store, parts)),
            gaps=queries.gaps(),
            deliberate=[edit for plan in plans.values() for edit in plan.declined if edit.reason == "deliberate"],
            notes=list(dict.fromkeys(note for plan in plans.values() for note in plan.effects.notes)),
            figures_advice=list(
                dict.fromkeys(
                    plans.get(name, NO_PLAN).effects.figures_advice
                    for name, sums in losses.by_workload.items()
                    if sums.predicted or plans.get(name, NO_PLAN).effects.timed
                )
            ),
            poor_fits=[
                name
                for name, sums in losses.by_workload.items()
                if sums.lost and plans.get(name, NO_PLAN).fidelity.is_poor
            ],
            to_measure=_to_measure(store, losses, plans, steps),
            emptied=queries.emptied(),
            leads=leads_of(queries.by_events()) if whole.lost else (),
            first_byte=(median(of_hits), median(of_breaks)) if len(of_breaks) >= _MIN_TIMED_TURNS else None,
        )


def losses_in(store: Store, plans: Plans, steps: Sequence[Advised], limit: int = 1000) -> DividedLoss:
    return losses_of(totals_by_workload(store), in_view_of(steps, ranked_causes(store, limit)), plans, steps)


def fitted_totals(store: Store, plans: Plans) -> dict[str, Totals]:
    """By workload, as `why` has them. Only the waits, or a loss that no verdict has, change the stored ones."""
    effects = [plan.effects for plan in plans.values()]
    with store.snapshot():
        if any(found.timed or any(loss.unseen for loss in found.losses) for found in effects):
            return losses_in(store, plans, ()).by_workload
        return totals_by_workload(store)


def _to_measure(store: Store, losses: DividedLoss, plans: Plans, steps: Sequence[Advised]) -> Context | None:
    """The request whose endpoint `why` offers to test. A coding agent's is passed over: its user may have no key."""
    rows = [cause.row for cause in losses.causes if cause.row.lost and blame_for(cause.row, plans, steps) == _UNKNOWN]
    examples = [costly.trait.example for costly in losses.live_traits if costly.trait.blame == _UNKNOWN]
    examples += [turn.id for row in rows[:1] for turn in store.queries.turns_with(row.key, each_way=1)[-1:]]
    contexts = (turn.context for turn in map(store.history.turn, examples) if turn and turn.context.model)
    return next((one for one in contexts if not (one.client or unsupported_api(one.dialect, one.url))), None)


def _lost_to(rows: Sequence[CauseRow]) -> Totals:
    return Totals.of([])._replace(
        lost=sum(row.lost for row in rows),
        lost_usd=sum(row.lost_usd for row in rows),
        unpriced=sum(row.unpriced for row in rows),
    )


def _unpriced(store: Store, by_status_and_model: dict[tuple[str, ...], Totals]) -> Iterator[Unpriced]:
    for model in sorted({model for _, model in by_status_and_model}):
        totals = Totals.of(each for key, each in by_status_and_model.items() if key[1] == model)
        provider = store.tables.rules.resolve("", model).provider
        has_price = store.tables.prices.of(provider, "", [model], 0, totals.last_at) is not None
        if not totals.unpriced and (totals.input_usd or has_price or not totals.input):
            continue
        relative = nearest_listed(provider, model) if totals.unpriced else None
        price = relative and store.tables.prices.of(provider, "", [relative], 0, totals.last_at)
        guess = (relative, totals.unpriced * (price.write - price.read)) if price else ()
        yield Unpriced(model, bool(totals.input_usd), *guess)


def is_mended(ranked: Sequence[Standing]) -> bool:
    """There were avoidable causes, and none is still at work."""
    avoidable = [each for each in ranked if each.is_avoidable]
    return bool(avoidable) and not any(each.is_live for each in avoidable)


def example_of(store: Store, key: CauseKey, project: Project | None) -> tuple[StoredTurn, Evidence] | None:
    """The latest turn that the cause struck. In a narrowed report, one that has both halves of its diff is better."""
    latest = store.queries.turns_with(key, each_way=_EXAMPLES if any(store.queries.scope) else 1)[::-1]
    if not latest:
        return None
    whole = (turn for turn in latest if store.queries.holds(turn.verdict.parent or turn.sibling or turn.id))
    found = evidence_of(store, example := next(whole, latest[0]), project)
    return example, next(each for each in found if CauseKey.of(each.finding, example.verdict) == key)


def _cause_of(
    store: Store, standing: Standing, plans: Plans, steps: Sequence[Advised], project: Project | None, counts_all: bool
) -> Cause | None:
    key = standing.row.key
    if (found := example_of(store, key, project)) is None:
        return None
    is_counted = counts_all or standing.row.turns <= _MAX_COUNTED_TURNS
    conversations = store.queries.conversations_with(key) if is_counted else None
    example, evidence = found
    evidence = with_plans_fix(evidence, example.verdict, plans, stands_for_cause=True)
    effects, row = plans.get(key.workload, NO_PLAN).effects, standing.row
    blame = "avoidable" if evidence.finding.avoidable and not row.lost else blame_for(row, plans, steps)
    conversations = conversations and min(conversations, row.turns)
    name = name_of(store, key.workload)
    return Cause(
        standing, example, evidence, conversations, name, blame, Loss.in_row(row, effects), effects.timed > 0.5
    )
