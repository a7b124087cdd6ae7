"""What each remedy would have saved, what they save together, and how far the replay can be trusted."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from statistics import median
from typing import NamedTuple

from breakwatch.analysis.replay import traffic
from breakwatch.analysis.replay.remedies import (
    Remedy,
    long_lifetime,
    mended,
    remedies_for,
    remedy_for,
    takes_markers,
    usual_marks,
)
from breakwatch.analysis.replay.simulation import Bill, Replay, replay
from breakwatch.analysis.replay.traffic import Job, Progress, Request, Step
from breakwatch.analysis.store import Store
from breakwatch.core.verdict import Verdict
from breakwatch.storage import CauseKey

WINDOW = 20_000
BRIEF_WINDOW = 2000  # for a saving that `why` or the dashboard shows
_MAX_TRIED = 12
_MAX_AGENTS = 5
_MIN_ADVISED_SHARE = 0.03


class UnknownSection(ValueError):
    pass


class Saving(NamedTuple):
    remedy: Remedy | None  # None for several together
    before: Bill
    after: Bill
    certainty: float  # 1, or the share of its expected reads that a best-effort cache delivered
    turns: int

    @property
    def saved(self) -> Bill:
        return self.before.less(self.after)

    @property
    def helps(self) -> bool:
        return self.saved.worth > self.before.worth * 1e-6


class Plan(NamedTuple):
    """Lifetimes for the markers after the system text and on the tail. None is no marker."""

    system: float | None
    tail: float | None


class Advice(NamedTuple):
    job: Job
    idle: list[float]  # the seconds between a request and the next in its conversation
    plan: Plan | None  # None if nothing beats what it does now
    saving: Saving  # on top of the remedies that help
    long_costs_more: bool

    @property
    def median_idle(self) -> float | None:
        return median(self.idle) if self.idle else None


class Fidelity(NamedTuple):
    """Reads, over the turns that the replay can be held to."""

    replayed: int
    reported: int
    turns: int
    apart: int  # the turns' differences, summed without their signs

    @property
    def absolute_error(self) -> float | None:
        return self.apart / self.reported if self.reported else self.error

    @property
    def error(self) -> float | None:
        if not self.reported:
            return None if self.replayed or not self.turns else 0
        return (self.replayed - self.reported) / self.reported


@dataclass(frozen=True, slots=True)
class Outlook:
    turns: int
    fidelity: Fidelity
    savings: list[Saving]  # the best first
    together: Saving
    advice: list[Advice]


class Replayer:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.replayed = lru_cache(1)(self._replayed)  # with one remedy or none, "together" is the replay just made
        self.baseline = self.replayed()[1]
        self._certainty = {job: 1.0 for job in self.baseline.bills if job.rules.exact}
        expected, delivered = Counter[Job](), Counter[Job]()
        for step, read in zip(steps, self.baseline.reads, strict=True):
            if step.reported is not None and not step.job.rules.exact:
                expected[step.job] += read
                delivered[step.job] += min(read, step.reported)
        self._certainty.update({job: delivered[job] / expected[job] for job in +expected})

    def _replayed(self, *remedies: Remedy) -> tuple[list[Request], Replay]:
        requests = mended(self.steps, remedies)
        return requests, replay(self.steps, requests)

    @property
    def fidelity(self) -> Fidelity:
        pairs = [(read, step.reported) for step, read in zip(self.steps, self.baseline.reads, strict=True)]
        held = [(read, reported) for read, reported in pairs if reported is not None]
        apart = sum(abs(read - reported) for read, reported in held)
        return Fidelity(sum(read for read, _ in held), sum(reported for _, reported in held), len(held), apart)

    def suggested(self) -> list[Remedy]:
        """Those that the most findings call for."""
        wanted = Counter(remedy for step in self.steps for remedy in remedies_for(step))
        return [remedy for remedy, _ in wanted.most_common() if remedy][:_MAX_TRIED]

    def saving(self, remedy: Remedy) -> Saving:
        return self.between(remedy, self.baseline, self.replayed(remedy)[1])

    def between(self, remedy: Remedy | None, before: Replay, after: Replay) -> Saving:
        gains = {job: max(0, before.bills[job].worth - bill.worth) for job, bill in after.bills.items()}
        sure = sum(gain * self._certainty.get(job, 0) for job, gain in gains.items())
        certainty = sure / sum(gains.values()) if any(gains.values()) else 1
        return Saving(remedy, before.total, after.total, certainty, len(after.reads))


def outlook_of(store: Store, remedies: Sequence[Remedy], limit: int, progress: Progress) -> Outlook:
    """With no `remedies`, tries those that the findings suggest, and then other markers for each agent."""
    steps = traffic.load(store, limit, lambda done, total: progress(done, total and 2 * total))
    _check_sections(steps, remedies)
    replayer = Replayer(steps)
    savings, tried = [], remedies or replayer.suggested()
    for remedy in tried:
        savings.append(replayer.saving(remedy))
        progress(len(tried) + len(savings), 2 * len(tried) + 1)
    savings.sort(key=lambda saving: -saving.saved.worth)
    requests, together = _together(replayer, savings, takes_all=bool(remedies))
    advice = [] if remedies else list(_advice(replayer, requests))
    return Outlook(len(steps), replayer.fidelity, savings, together, advice)


def _check_sections(steps: Sequence[Step], remedies: Sequence[Remedy]) -> None:
    """A mistyped name must not read as a remedy that saves nothing."""
    names = {"tools", "system"}.union(*(setup.by_name for setup in {step.request.setup for step in steps}))
    names.update(remedy.argument or "" for step in steps for remedy in remedies_for(step))
    for section in [remedy.section for remedy in remedies if steps and remedy.section]:
        if section not in names:
            like = "".join(f" Is it {name!r}?" for name in get_close_matches(section or "", names, 1, 0.4))
            raise UnknownSection(f"no replayed request has a section called {section!r}.{like}")


def _together(replayer: Replayer, savings: Sequence[Saving], *, takes_all: bool) -> tuple[list[Request], Saving]:
    """Remedies that do nothing alone may be hidden behind each other, so this starts from all and drops what hurts."""
    chosen = [saving.remedy for saving in savings if saving.remedy]
    requests, best = replayer.replayed(*chosen)
    for doubtful in [] if takes_all else [saving.remedy for saving in reversed(savings) if not saving.helps]:
        rest = [remedy for remedy in chosen if remedy != doubtful]
        trial_requests, trial = replayer.replayed(*rest)
        if trial.total.worth < best.total.worth:
            chosen, best, requests = rest, trial, trial_requests
    return requests, replayer.between(None, replayer.baseline, best)


def _advice(replayer: Replayer, requests: Sequence[Request]) -> Iterator[Advice]:
    request_of = dict(zip(replayer.steps, requests, strict=True))
    jobs = [job for job in replayer.baseline.bills if takes_markers(job.rules) and len(job.steps) > 1]
    jobs = [job for job in jobs if job.shows_markers]
    # Where the fixed text has just been put first and marked, no plan for the other markers has anything to add.
    jobs = [job for job in jobs if not any(request_of[step].fixed for step in job.steps)]
    for job in sorted(jobs, key=lambda job: -replayer.baseline.bills[job].worth)[:_MAX_AGENTS]:
        steps, short, long = job.steps, job.rules.lifetime, long_lifetime(job.rules)
        now = replay(steps, [request_of[step] for step in steps])
        plans = [Plan(short, short), Plan(short, None), Plan(long, short), Plan(long, long), Plan(long, None)]
        trials = {
            plan: replay(steps, [_planned(step, request_of[step], plan) for step in steps])
            for plan in dict.fromkeys([*plans, Plan(None, None)])
        }
        best = min(trials, key=lambda plan: trials[plan].total.worth)
        is_better = trials[best].total.worth < now.total.worth * (1 - _MIN_ADVISED_SHARE)
        idle = [step.time - step.parent.time for step in steps if step.time and step.parent and step.parent.time]
        saving = replayer.between(Remedy("place_markers"), now, trials[best] if is_better else now)
        long_costs_more = trials[Plan(long, long)].total.worth > trials[Plan(short, short)].total.worth
        yield Advice(job, idle, best if is_better else None, saving, long_costs_more)


def _planned(step: Step, request: Request, plan: Plan) -> Request:
    if not takes_markers(step.rules):
        return request
    return request._replace(marks=usual_marks(step, request, plan.system, plan.tail) if plan.system else ())


def savings_for(store: Store, examples: Mapping[CauseKey, Verdict], progress: Progress) -> dict[CauseKey, Saving]:
    """For the causes that have a remedy, each over its own workload's share of the newest turns."""
    remedies = {
        key: remedy
        for key, verdict in examples.items()
        for finding in verdict.findings
        if CauseKey.of(finding, verdict) == key and (remedy := remedy_for(finding, is_opening=verdict.parent is None))
    }
    steps = traffic.load(store, BRIEF_WINDOW, progress) if remedies else []
    workloads = {key.workload for key in remedies}
    replayers = {each: Replayer([step for step in steps if step.job.workload == each]) for each in workloads}
    return {key: replayers[key.workload].saving(remedy) for key, remedy in remedies.items()}
