"""Prepares and sends a few of each planned workload's requests, as recorded and then as mended."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from breakwatch.analysis.planning.planner import plans_of
from breakwatch.analysis.planning.sampling import samples_of, traffic_of
from breakwatch.analysis.store import Progress, Store
from breakwatch.analysis.whatif import Rebuilt, is_whole, rebuilt
from breakwatch.analysis.workloads import name_of
from breakwatch.detector import PairedRuns, Plan, Prompt, RunChooser, Schedule, Traffic, Untried
from breakwatch.experiments.sending import Rejected, Sender
from breakwatch.experiments.spending import Allowance, Outgoing
from breakwatch.experiments.target import Target, new_run_id
from breakwatch.providers import calling, resending
from breakwatch.providers.prices import Price
from breakwatch.storage import Damaged, Exporter

_POOL = 300  # a workload's latest requests, from which a run is chosen
_LEAST_LENGTH = 2
BY_TOKENS = Price(input=1, read=0, write=1, write_long=1)  # with no price, a saving is in tokens that are evaluated


@dataclass
class Experiment:
    """For one workload's plan. The requests are by their keys in the two schedules."""

    workload: str
    name: str
    plan: Plan
    traffic: Traffic
    latest: Prompt  # of those sent to the target's host, or else of all. No request of another host is sent
    runs: PairedRuns | None = None
    recorded: dict[int, Outgoing] = field(default_factory=dict)
    mended: dict[int, Outgoing] = field(default_factory=dict)
    untried: list[Untried] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # requests, by the reason
    lacking: set[str] = field(default_factory=set)  # members that are not sent, since only their hash is stored
    refusal: str | None = None  # why nothing is sent, if other options or another endpoint would be needed
    rejection: str | None = None  # what the endpoint said of a request that it would not take

    @property
    def requests(self) -> list[Outgoing]:
        return [*self.recorded.values(), *self.mended.values()]

    @property
    def certainty(self) -> float:
        """The share of a promise that is safe to count on. It is under 1 on a best-effort cache."""
        return min(step.certainty for step in self.plan.steps)


def experiments_for(
    store: Store, target: Target, allowance: Allowance, length: int, progress: Progress
) -> list[Experiment]:
    """One for each plan in scope, the largest saving first. Each gets an even share of the allowance that is left."""
    experiments = list(_planned(store, target.host, progress))
    hosts = {experiment.latest.turn.context.host for experiment in experiments}
    for experiment in experiments:
        context = experiment.latest.turn.context
        if api := calling.unsupported_api(context.dialect, context.url):
            experiment.refusal = f"verify cannot call {api}"
        elif context.host != target.host and len(hosts) > 1 and not target.is_local:
            # One provider must not be sent the prompts that were meant for another.
            experiment.refusal = f"it was recorded on {context.host}. To send it here, name it with --workload"
    waiting = [experiment for experiment in experiments if not experiment.refusal]
    for done, experiment in enumerate(waiting):
        with store.snapshot():
            _Designer(experiment, Exporter(store.history), target).design(allowance, len(waiting) - done, length)
        allowance = allowance.after(experiment.requests)
    return experiments


def send_all(experiments: Sequence[Experiment], sender: Sender) -> None:
    """A request that is rejected ends only its own experiment. Any other failure raises `Stopped`."""
    for experiment in experiments:
        try:
            sender.send(experiment.requests)
        except Rejected as error:
            experiment.rejection = str(error)


def _planned(store: Store, host: str, progress: Progress) -> Iterator[Experiment]:
    plans, whole = plans_of(store, progress), store.within(store.queries.scope._replace(workload=None))
    totals, done = whole.workloads, set[str]()
    for workload in sorted(plans, key=lambda name: (-plans[name].saved_usd, -totals[name].input, name)):
        plan = plans[workload]
        if plan.edits and workload not in done:
            done.update(members := plan.batch or [workload])
            samples = samples_of(whole, {name: totals[name] for name in members}, lambda done, total: None)
            turns = [loaded for sample in samples for loaded in sample.turns if loaded.stored.at >= (plan.since or 0)]
            if turns := sorted(turns, key=lambda loaded: (loaded.stored.at, loaded.stored.id)):
                own, _ = traffic_of(store, turns, dict(plan.effects.fitted))
                priced = {number: prompt.but(price=prompt.price or BY_TOKENS) for number, prompt in own.items()}
                latest = max(reversed(priced.values()), key=lambda prompt: prompt.turn.context.host == host)
                yield Experiment(workload, name_of(store, workload), plan, priced, latest)


class _Designer:
    """Fills in an experiment's runs and requests, or says why it has none."""

    def __init__(self, experiment: Experiment, exporter: Exporter, target: Target) -> None:
        self._experiment, self._exporter, self._target = experiment, exporter, target
        self._chooser = RunChooser(experiment.traffic, experiment.plan.edits)

    def design(self, allowance: Allowance, sharers: int, length: int) -> None:
        """Takes the longest runs that fit its share of the allowance. If none does, the shortest may use all of it."""
        experiment = self._experiment
        hindrances = {number: self._hindrance(number) for number in list(experiment.traffic)[-_POOL:]}
        experiment.left_out = Counter(filter(None, hindrances.values()))
        pool = {number for number, hindrance in hindrances.items() if not hindrance}
        length = min(length, len(pool))
        while length >= _LEAST_LENGTH:
            runs, untried = self._chooser.best(pool, length, allowance.seconds)
            if runs is None:
                experiment.untried = experiment.untried if experiment.runs else untried
                break
            experiment.runs, experiment.untried = runs, untried
            experiment.recorded, experiment.mended = self._requests(runs.recorded), self._requests(runs.mended)
            if not allowance.shared_by(sharers).objection_to(experiment.requests):
                break
            length = length * 3 // 4
        if objection := allowance.objection_to(experiment.requests):
            experiment.refusal, experiment.runs, experiment.untried = objection, None, []
            experiment.recorded, experiment.mended = {}, {}

    def _hindrance(self, number: int) -> str | None:
        """An edit can give a request another's tools, so the mended request is looked at too."""
        context = self._experiment.traffic[number].turn.context
        if context.host != self._experiment.latest.turn.context.host:
            return f"the recording has another host, {context.host}"
        if api := calling.unsupported_api(context.dialect, context.url):
            return f"verify cannot call {api}"
        for edits in (frozenset(), frozenset(self._experiment.plan.edits)):
            prompt = self._chooser.edited(edits)[number]
            if not (is_whole(prompt.turn) and prompt.turn.model):
                return "the source does not show the whole request"
            try:
                request, _, lacking = self._rebuilt(prompt)
            except Damaged:
                return "the stored text is damaged or was pruned"
            if lacking & {prompt.traits.key, prompt.traits.bypass}:
                return "the store keeps only a hash of a field that this endpoint's cache depends on"
            if hindrance := resending.hindrance_in(json.loads(request), prompt.turn.model):
                return hindrance
        return None

    def _rebuilt(self, prompt: Prompt) -> Rebuilt:
        original = self._experiment.traffic[prompt.turn.id]
        aspects = "body", "markers", "settings", "lifetime", "explicit_only"
        is_unchanged = all(getattr(prompt, aspect) == getattr(original, aspect) for aspect in aspects)
        return rebuilt(prompt, self._exporter, is_unchanged=is_unchanged)

    def _requests(self, schedule: Schedule) -> dict[int, Outgoing]:
        requests, run_id, previous = {}, new_run_id(), None
        for number, prompt in schedule.prompts.items():
            request, headers, lacking = self._rebuilt(prompt)
            self._experiment.lacking |= lacking
            model = prompt.turn.model or ""
            outgoing = self._target.outgoing(json.loads(request), prompt.dialect, model, run_id, prompt, headers)
            outgoing.pause, outgoing.joins_previous = schedule.pauses.get(number, 0), prompt.time == previous
            requests[number], previous = outgoing, prompt.time
        return requests
