"""What each remedy would have saved, what they save together, and how far the replay can be trusted."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NamedTuple

from breakwatch.analysis.planning.planner import plans_of
from breakwatch.analysis.plans import Plans
from breakwatch.analysis.replay.baseline import Baseline, Fidelity
from breakwatch.analysis.replay.remedies import Remedy, mended, remedies_for, remedy_for
from breakwatch.analysis.replay.simulation import Bill, Replay, prompts_of, replay
from breakwatch.analysis.replay.traffic import Loader, Progress, Step
from breakwatch.analysis.store import Store
from breakwatch.core.verdict import Verdict
from breakwatch.storage import CauseKey, Totals

WINDOW = 20_000
BRIEF_WINDOW = 2000  # for remedies that nobody asked for by name
_MAX_TRIED = 12
# What a step of a plan stands in for, beside its own remedy.
_COVERS = {"place_markers": ("add_marker", "mark_fixed", "lifetime"), "group": ("lifetime",)}


class UnknownSection(ValueError):
    pass


class Saving(NamedTuple):
    remedy: Remedy | None  # None for several together
    before: Bill
    after: Bill
    certainty: float  # 1, or less on a best-effort cache
    turns: int

    @property
    def saved(self) -> Bill:
        return self.before.less(self.after)

    @property
    def helps(self) -> bool:
        return self.saved.worth > self.before.worth * 1e-6

    @property
    def is_priced(self) -> bool:
        return bool(self.before.usd) and (not self.saved.nominal_usd or bool(self.saved.usd))


@dataclass(frozen=True, slots=True)
class Outlook:
    turns: int
    fidelity: Fidelity
    plans: Plans
    totals: Totals  # of all the traffic in scope, which the plans are for
    savings: list[Saving]  # of each other remedy by itself, the best first
    together: Saving | None  # of those, if there is no plan


class Replayer:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps, self.baseline = steps, Baseline(steps)
        self._replays = {frozenset[Remedy](): self.baseline.replay}

    def replayed(self, remedies: Sequence[Remedy]) -> Replay:
        if (key := frozenset(remedies)) not in self._replays:
            self._replays[key] = replay(prompts_of(mended(self.steps, remedies)))
        return self._replays[key]

    def saving(self, *remedies: Remedy) -> Saving:
        before, after = self.baseline.replay, self.replayed(remedies)
        remedy = remedies[0] if len(remedies) == 1 else None
        return Saving(remedy, before.total, after.total, self.baseline.certainty(before, after), len(self.steps))


def outlook_of(store: Store, remedies: Sequence[Remedy], limit: int | None, progress: Progress) -> Outlook:
    """With no `remedies`, it has the plans, and then each remedy that the findings suggest and no plan takes."""
    loader = Loader(store)
    made = {} if remedies else plans_of(store, progress, loader)
    plans = {workload: plan for workload, plan in made.items() if plan.steps}
    steps = loader.load(store.queries.latest_ids(limit or (WINDOW if remedies else BRIEF_WINDOW)), progress)
    _check_sections(steps, remedies)
    replayer = Replayer(steps)
    savings, tried = [], remedies or _not_planned(steps, plans)
    for remedy in tried:
        savings.append(replayer.saving(remedy))
        progress(len(savings), len(tried))
    savings.sort(key=lambda saving: -saving.saved.worth)
    together = None if plans else _together(replayer, savings, takes_all=bool(remedies))
    totals = Totals.of(store.queries.totals_by("status").values())
    return Outlook(len(steps), replayer.baseline.fidelity, plans, totals, savings, together)


def _not_planned(steps: Sequence[Step], plans: Plans) -> list[Remedy]:
    """Those that the most findings call for."""
    wanted = Counter[Remedy]()
    for step in steps:
        planned = plans[step.job.workload].steps if step.job.workload in plans else []
        for remedy in remedies_for(step):
            is_taken = any(
                (each.remedy, each.section) == (remedy.name, remedy.section)
                or remedy.name in _COVERS.get(each.remedy, ())
                for each in planned
            )
            wanted.update([] if is_taken else [remedy])
    return [remedy for remedy, _ in wanted.most_common(_MAX_TRIED)]


def _check_sections(steps: Sequence[Step], remedies: Sequence[Remedy]) -> None:
    """A mistyped name must not read as a remedy that saves nothing."""
    names = {"tools", "system"}.union(*(setup.by_name for setup in {step.request.setup for step in steps}))
    names.update(remedy.argument or "" for step in steps for remedy in remedies_for(step))
    for section in [remedy.section for remedy in remedies if steps and remedy.section]:
        if section not in names:
            like = "".join(f" Is it {name!r}?" for name in get_close_matches(section or "", names, 1, 0.4))
            raise UnknownSection(f"no replayed request has a section called {section!r}.{like}")


def _together(replayer: Replayer, savings: Sequence[Saving], *, takes_all: bool) -> Saving:
    """Remedies that do nothing alone may be hidden behind each other, so this starts from all and drops what hurts."""
    chosen = [saving.remedy for saving in savings if saving.remedy]
    for doubtful in [] if takes_all else [saving.remedy for saving in reversed(savings) if not saving.helps]:
        rest = [remedy for remedy in chosen if remedy != doubtful]
        if replayer.replayed(rest).total.worth < replayer.replayed(chosen).total.worth:
            chosen = rest
    return replayer.saving(*chosen)._replace(remedy=None)


def savings_for(store: Store, examples: Mapping[CauseKey, Verdict], progress: Progress) -> dict[CauseKey, Saving]:
    """For the causes that have a remedy, each over its own workload's share of the newest turns."""
    remedies = {
        key: remedy
        for key, verdict in examples.items()
        for finding in verdict.findings
        if CauseKey.of(finding, verdict) == key and (remedy := remedy_for(finding, is_opening=verdict.parent is None))
    }
    steps = Loader(store).load(store.queries.latest_ids(BRIEF_WINDOW), progress) if remedies else []
    workloads = {key.workload for key in remedies}
    replayers = {each: Replayer([step for step in steps if step.job.workload == each]) for each in workloads}
    return {key: replayers[key.workload].saving(remedy) for key, remedy in remedies.items()}
