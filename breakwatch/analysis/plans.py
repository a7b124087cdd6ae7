"""What a plan is."""

from collections.abc import Iterable, Iterator, Mapping

import msgspec

_MONTH_DAYS = 30


class Marker(msgspec.Struct, frozen=True):
    at: str  # a block's path, or "last"
    ttl: str


class Waste(msgspec.Struct, frozen=True):
    """A write premium that a step would spare."""

    cause: str  # "unread_writes" or "needless_lifetime"
    tokens: int
    usd: float | None


class PlanStep(msgspec.Struct, frozen=True, kw_only=True):
    """Its savings are on top of the steps before it. Dollars are None for a model with no known price."""

    remedy: str
    section: str | None
    title: str
    fix: str
    evidence: str
    saved_share: float  # of the bill of the traffic that it was worked out on
    saved_tokens: int
    saved_usd: float | None
    certainty: float  # 1, or less on a best-effort cache
    markers: list[Marker] | None = None
    markers_today: list[Marker] | None = None
    causes: list[tuple[str, str, str]] = []  # the cause, pattern and place of the findings that it mends
    example: int | None = None  # the latest turn that has one
    wastes: list[Waste] = []


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    steps: list[PlanStep] = []
    requests: int = 0  # that were replayed
    days: float = 0  # that the savings are spread over
    dearer: list[tuple[str, str, str]] = []  # causes whose usual fix would raise this bill
    batch: list[str] = []  # the workloads of one batch job, which share these steps. The savings are this one's part

    @property
    def saved_usd(self) -> float:
        return sum(step.saved_usd or 0 for step in self.steps)

    def monthly(self, usd: float | None) -> float | None:
        """Less than a day of traffic says too little of a month."""
        return usd * _MONTH_DAYS / self.days if usd and self.days >= 1 else None

    def scaled(self, factor: float, days: float) -> "Plan":
        """For more traffic of the same kind."""

        def times(usd: float | None) -> float | None:
            return usd and usd * factor

        replace = msgspec.structs.replace
        steps = [
            replace(
                step,
                saved_usd=times(step.saved_usd),
                saved_tokens=round(step.saved_tokens * factor),
                wastes=[Waste(each.cause, round(each.tokens * factor), times(each.usd)) for each in step.wastes],
            )
            for step in self.steps
        ]
        return replace(self, steps=steps, days=days)


Plans = Mapping[str, Plan]  # by workload
NO_PLAN = Plan()


def saved_by(plans: Iterable[Plan]) -> float:
    return sum(plan.saved_usd for plan in plans)


def _with_batches_joined(plans: Plans) -> Iterator[tuple[str, Plan]]:
    for workload, plan in plans.items():
        members = [each for each in plan.batch if each in plans] or [workload]
        if workload == members[0]:
            whole = saved_by(plans[each] for each in members)
            yield workload, plan.scaled(whole / plan.saved_usd if plan.saved_usd else len(members), plan.days)


def largest_first(plans: Plans) -> list[tuple[str, PlanStep]]:
    """With their workloads. A step that saves more than the one before depends on it, so they stay together."""
    bundles: list[tuple[str, list[PlanStep]]] = []
    for workload, plan in _with_batches_joined(plans):
        for index, step in enumerate(plan.steps):
            if index and step.saved_share > plan.steps[index - 1].saved_share:
                bundles[-1][1].append(step)
            else:
                bundles.append((workload, [step]))
    in_order: list[tuple[tuple[float, int], str, list[PlanStep]]] = []
    ceilings: dict[str, tuple[float, int]] = {}
    for workload, steps in bundles:
        size = sum(step.saved_usd or 0 for step in steps), sum(step.saved_tokens for step in steps)
        ceilings[workload] = min(size, ceilings.get(workload, size))  # a workload's steps keep their order
        in_order.append((ceilings[workload], workload, steps))
    in_order.sort(key=lambda each: each[0], reverse=True)
    return [(workload, step) for _, workload, steps in in_order for step in steps]
