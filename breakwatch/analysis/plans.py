"""The plans of a store's workloads, taken together."""

from collections.abc import Iterable, Iterator, Mapping

from breakwatch.detector import Plan, PlanStep

Plans = Mapping[str, Plan]  # by workload
NO_PLAN = Plan()


def saved_by(plans: Iterable[Plan]) -> float:
    return sum(plan.saved_usd for plan in plans)


def _with_batches_joined(plans: Plans) -> Iterator[tuple[str, Plan]]:
    for workload, plan in plans.items():
        members = [each for each in plan.batch if each in plans] or [workload]
        if workload == members[0]:
            whole = saved_by(plans[each] for each in members)
            yield workload, plan.scaled(whole / plan.saved_usd if plan.saved_usd else len(members))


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
