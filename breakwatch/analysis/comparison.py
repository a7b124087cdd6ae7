"""Two releases, spans of time or recordings, by workload.

A bill also moves with the number of requests, so a workload is judged by its input cost for a request. Apart from
that, `outcome` says whether it avoidably lost more for each token that it could have reused.
"""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal, NamedTuple

from msgspec import structs

from breakwatch.analysis import money
from breakwatch.analysis.advising import with_plans_fix
from breakwatch.analysis.evidence import Evidence
from breakwatch.analysis.pairing import earlier_ids
from breakwatch.analysis.planning.planner import plans_of
from breakwatch.analysis.planning.sampling import Progress
from breakwatch.analysis.plans import NO_PLAN, Plans
from breakwatch.analysis.report import example_of
from breakwatch.analysis.request_cost import Moved, RequestCost, billed_by_model, moved, request_cost
from breakwatch.analysis.source.search import Project
from breakwatch.analysis.store import Store
from breakwatch.analysis.workloads import Template, Workload, workload_of
from breakwatch.core.causes import is_avoidable
from breakwatch.detector import OwnText, Plan
from breakwatch.storage import CauseKey, CauseRow, StoredTurn, Totals

_MAX_CAUSES = 10_000
_MAX_SHOWN_CAUSES = 8  # of one workload
_MAX_QUOTED = 400  # characters of a passage
_TELLING_SHARE = 0.05  # of the reusable tokens, or of a request's cost

Outcome = Literal["worse", "better", "same", "new", "gone", "unknown"]
CostOutcome = Literal["dearer", "cheaper", "same", "new", "gone", "unknown"]


class CauseChange(NamedTuple):
    before: int  # turns that it struck
    after: int
    example: StoredTurn
    evidence: Evidence

    @property
    def change(self) -> str:
        return "stayed" if self.before and self.after else "came" if self.after else "went"


class Passage(NamedTuple):
    tokens: int
    text: str | None


class TemplateChange(NamedTuple):
    added: list[Passage]  # fixed text
    removed: list[Passage]
    behind: list[int]  # fixed tokens that come after text that varies, before and after
    markers: list[int]


@dataclass(frozen=True, slots=True)
class Side:
    workload: Workload
    causes: dict[CauseKey, CauseRow]
    cost: RequestCost | None
    plan: Plan
    own_text: OwnText | None  # if the comparison is to leave the machine

    @property
    def totals(self) -> Totals:
        return self.workload.totals

    @property
    def best_usd(self) -> float | None:
        return money.best_usd(self.totals, self.plan.saved_usd)

    def own_losses(self) -> list[CauseRow]:
        """Those that a program's own change can bring. Idle time and a provider's misses come with the traffic."""
        return [
            row
            for key, row in self.causes.items()
            if is_avoidable(key.cause, key.pattern or None) or (key.cause, key.place) == ("below_minimum", "model")
        ]


@dataclass(frozen=True, slots=True)
class Comparison:
    before: Side | None
    after: Side | None
    causes: list[CauseChange]

    @property
    def workload(self) -> Workload:
        return next(side.workload for side in (self.after, self.before) if side)

    @property
    def costs(self) -> tuple[RequestCost, RequestCost] | None:
        """None unless the workload has a bill on both sides."""
        old, new = (side.cost if side else None for side in (self.before, self.after))
        return (old, new) if old and new else None

    @property
    def change_usd(self) -> float | None:
        """For a request."""
        return costs[1].usd - costs[0].usd if (costs := self.costs) else None

    @property
    def change_share(self) -> float | None:
        """Of the earlier cost for a request."""
        return costs[1].usd / costs[0].usd - 1 if (costs := self.costs) else None

    @property
    def moved(self) -> Moved | None:
        return moved(*costs) if (costs := self.costs) else None

    @property
    def movers(self) -> list[tuple[str, float]]:
        """The parts of `moved` that are large enough to name, the largest first. They may cancel out."""
        if (costs := self.costs) is None:
            return []
        parts = moved(*costs).largest_first()
        telling = [part for part in parts if abs(part[1]) >= costs[0].usd * _TELLING_SHARE]
        return telling or ([] if self.cost_outcome == "same" else parts[:1])

    @property
    def moved_by(self) -> str | None:
        """The part that did most to make a request dearer, or cheaper."""
        if (parts := self.moved) is None or self.cost_outcome == "same":
            return None
        pick = max if self.cost_outcome == "dearer" else min
        return pick(parts.largest_first(), key=lambda part: part[1])[0]

    @property
    def cost_outcome(self) -> CostOutcome:
        if self.before is None or self.after is None:
            return "new" if self.after else "gone"
        if (share := self.change_share) is None:
            return "unknown"
        return "same" if abs(share) < _TELLING_SHARE else "dearer" if share > 0 else "cheaper"

    def _extra(self, measure: Literal["lost", "lost_usd"]) -> float:
        old, new = self.before, self.after
        was, now = (sum(getattr(row, measure) for row in side.own_losses()) if side else 0 for side in (old, new))
        rate = was / old.totals.reusable if old and old.totals.reusable else 0
        return now - rate * new.totals.reusable if new else 0

    @property
    def extra_tokens(self) -> float:
        """What the later traffic lost, less what it would have lost at the earlier rate."""
        return self._extra("lost")

    @property
    def extra_usd(self) -> float | None:
        is_unpriced = any(money.whole_lost_usd(side.totals) is None for side in (self.before, self.after) if side)
        return None if is_unpriced else self._extra("lost_usd")

    @property
    def outcome(self) -> Outcome:
        if self.before is None or self.after is None:
            return "new" if self.after else "gone"
        if not self.after.totals.reusable:
            return "unknown" if self.before.totals.reusable else "same"
        share = self.extra_tokens / self.after.totals.reusable
        return "same" if abs(share) < _TELLING_SHARE else "worse" if share > 0 else "better"

    @property
    def template(self) -> TemplateChange | None:
        """None unless both sides had enough requests to show one."""
        old, new = (side.workload.template if side else None for side in (self.before, self.after))
        if old is None or new is None or min(old.requests, new.requests) < 2:
            return None
        markers = [len(each.opening.turn.layout.markers) for each in (old, new)]
        old_own, new_own = (side.own_text if side else None for side in (self.before, self.after))
        added, removed = list(_only_in(new, old, new_own)), list(_only_in(old, new, old_own))
        return TemplateChange(added, removed, [_behind(old), _behind(new)], markers)


class Bill(NamedTuple):
    """One side of a comparison, over all its workloads."""

    input_usd: float
    request_usd: float
    best_usd: float
    steps: int


def bill_of(sides: Iterable[Side | None]) -> Bill | None:
    """None if no request has a price."""
    present = [side for side in sides if side]
    billed = Totals.of(side.cost.billed for side in present if side.cost)
    if not billed.turns:
        return None
    best_usd, steps = sum(side.best_usd or 0 for side in present), sum(len(side.plan.steps) for side in present)
    return Bill(billed.input_usd, billed.input_usd / billed.turns, best_usd, steps)


def compare(
    before: Store, after: Store, project: Project | None, progress: Progress = lambda done, total: None
) -> list[Comparison]:
    """The largest rise in cost for a request comes first. The two are one store in two scopes, or two stores."""
    is_one_store = before.database is after.database
    old_plans, new_plans = plans_of(before, progress), plans_of(after, progress)  # they may write, so no snapshot yet
    with before.snapshot(), nullcontext() if is_one_store else after.snapshot():
        old, new = _sides(before, old_plans), _sides(after, new_plans)
        if is_one_store:
            earlier = {workload: workload for workload in new if workload in old}
        else:
            earlier = earlier_ids((side.workload for side in old.values()), (side.workload for side in new.values()))
        pairs: list[tuple[Side | None, Side | None]] = [
            (old.pop(earlier[workload]) if workload in earlier else None, side) for workload, side in new.items()
        ]
        pairs += [(side, None) for side in old.values()]
        found = [Comparison(*sides, list(_cause_changes((before, after), sides, project))) for sides in pairs]
    return sorted(found, key=_rank)


def _rank(comparison: Comparison) -> tuple[float, float, str]:
    """A new workload rose from nothing, and one that has gone fell to nothing."""
    was, now = (side.cost.usd if side and side.cost else 0 for side in (comparison.before, comparison.after))
    rise = 0 if comparison.cost_outcome == "unknown" else now - was
    return -round(rise, 9), -comparison.extra_tokens, comparison.workload.id


def _sides(store: Store, plans: Plans) -> dict[str, Side]:
    sides, billed = {}, billed_by_model(store)
    for (name,), totals in store.queries.totals_by("workload").items():
        workload = workload_of(store, name, totals)
        cost, plan = request_cost(store, workload, billed.get(name, {})), plans.get(name, NO_PLAN)
        own = store.own_text(name) if store.is_for_sending else None
        sides[name] = Side(workload, {}, cost, _with_own_titles(plan, own) if own else plan, own)
    for row in store.queries.causes(_MAX_CAUSES):
        sides[row.key.workload].causes[row.key] = row
    return sides


def _cause_changes(
    stores: tuple[Store, Store], sides: tuple[Side | None, Side | None], project: Project | None
) -> Iterator[CauseChange]:
    old, new = ({key._replace(workload=""): row for key, row in side.causes.items()} if side else {} for side in sides)
    if sides[1] and not sides[1].totals.reusable:  # it had no chance to show a cause, so none has gone
        return
    for key in list({**new, **old})[:_MAX_SHOWN_CAUSES]:
        if example := example_of(stores[key in new], (new.get(key) or old[key]).key, project if key in new else None):
            if side := sides[key in new]:
                verdict = example[0].verdict
                example = example[0], with_plans_fix(example[1], verdict, {verdict.workload or "": side.plan})
            if side and side.own_text:
                example = _with_own_findings(*example, side.own_text)
            yield CauseChange(old[key].turns if key in old else 0, new[key].turns if key in new else 0, *example)


def _with_own_titles(plan: Plan, own: OwnText) -> Plan:
    steps = [structs.replace(step, argument=own.section(step.section)) if step.section else step for step in plan.steps]
    return structs.replace(plan, steps=steps)


def _with_own_findings(turn: StoredTurn, evidence: Evidence, own: OwnText) -> tuple[StoredTurn, Evidence]:
    sent = turn.verdict.time
    verdict = replace(turn.verdict, findings=tuple(own.finding(finding, sent) for finding in turn.verdict.findings))
    shown = own.finding(evidence.finding, sent)
    return turn._replace(verdict=verdict), Evidence(shown, shown.before, shown.after, evidence.written_at)


def _behind(template: Template) -> int:
    start = next((at for at, part in enumerate(template.parts) if not part.is_fixed), len(template.parts))
    return sum(part.tokens for part in template.parts[start:] if part.is_fixed)


def _only_in(template: Template, other: Template, own: OwnText | None) -> Iterator[Passage]:
    opening = template.opening
    for part in (part for part in template.parts if part.is_fixed):
        for is_shared, run in groupby(range(part.start, part.end), lambda at: opening.hashes[at] in other.opening.all):
            pieces = list(run)
            if not is_shared and (tokens := opening.turn.tokens(round(sum(opening.sizes[at] for at in pieces)))):
                text = template.text_of(pieces[0], pieces[-1] + 1)
                yield Passage(tokens, own.passage(text[:_MAX_QUOTED], part.place) if own and text else text)
