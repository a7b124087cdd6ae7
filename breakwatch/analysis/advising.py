"""The steps of all the plans as a report lists them: largest first, each with its workload's name and its code."""

from dataclasses import replace
from typing import NamedTuple

from breakwatch.analysis.evidence import evidence_of
from breakwatch.analysis.plans import NO_PLAN, Plans, PlanStep, largest_first
from breakwatch.analysis.source.search import Line, Project
from breakwatch.analysis.store import Store
from breakwatch.analysis.workloads import Workload, workload_of
from breakwatch.core.verdict import Finding, place_of
from breakwatch.storage import CauseKey

_DEARER = "The usual fix would raise this bill, by a replay of it, and breakwatch knows no other."


class Advised(NamedTuple):
    workload: Workload
    step: PlanStep
    monthly_usd: float | None
    written_at: Line | None
    batch: list[str]  # the workloads that it is for, if there are several

    def is_for(self, workload: str) -> bool:
        return workload == self.workload.id or workload in self.batch

    def mends(self, key: CauseKey) -> bool:
        return key[:3] in self.step.causes and self.is_for(key.workload)


def advised(store: Store, plans: Plans, project: Project | None = None) -> list[Advised]:
    with store.snapshot():
        totals = store.queries.totals_by("workload") if plans else {}
        workloads = {name: workload_of(store, name, totals[name,]) for name, plan in plans.items() if plan.steps}
        return [
            Advised(
                workloads[name],
                step,
                plans[name].monthly(step.saved_usd),
                _written_at(store, step, project),
                [each for each in plans[name].batch if each in plans],
            )
            for name, step in largest_first(plans)
        ]


def _written_at(store: Store, step: PlanStep, project: Project | None) -> Line | None:
    if project is None or step.example is None or (example := store.queries.turn(step.example)) is None:
        return None
    found = evidence_of(store, example, project)
    own = (
        each
        for each in found
        if (each.finding.cause, each.finding.pattern or "", place_of(each.finding)) in step.causes
    )
    return next((each.written_at for each in own), None)


def with_best_fix(finding: Finding, key: CauseKey, plans: Plans) -> Finding:
    """The fix that replayed best, in place of the usual one for its cause."""
    plan = plans.get(key.workload, NO_PLAN)
    fixes = [step.fix for step in plan.steps if key[:3] in step.causes] + [_DEARER] * plan.dearer.count(key[:3])
    return replace(finding, fix=fixes[0]) if fixes else finding
