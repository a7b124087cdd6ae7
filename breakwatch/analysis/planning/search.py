"""Chooses one workload's remedies and markers.

Faults hide each other, and a remedy may pay only with other markers. So the search starts with every remedy applied,
finds the best markers for that, and drops each remedy that adds too little. What is left is put in order, each by
what it saves on top of those before it, and the markers last.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import sub
from typing import NamedTuple

from breakwatch.analysis.planning import places
from breakwatch.analysis.planning.batches import is_batch
from breakwatch.analysis.planning.sampling import is_alternating
from breakwatch.analysis.replay.remedies import Remedy, alternatives_to, mended, remedies_for
from breakwatch.analysis.replay.simulation import Prompt, Replay, prompts_of, replay
from breakwatch.analysis.replay.traffic import Job, Mark, Request, Step

MIN_REQUESTS = 10
MIN_SHARE = 0.03  # of the workload's bill, for a step
_TIE_SHARE = 0.005  # of two ways that come this close, the simpler is taken
_MAX_TRIED = 8
_LENGTHENED_FROM = 2 / 3  # of the minimum
# These change markers in ways that a set of paths cannot say, so they are taken only where no such set does as well.
_OF_MARKERS = ("add_marker", "mark_fixed", "lifetime")

Marks = tuple[Mark, ...]


class Choice(NamedTuple):
    remedies: frozenset[Remedy] = frozenset()
    marks: Marks | None = None  # None leaves them as they are


class Move(NamedTuple):
    """One step, with the replays on each side of it."""

    remedy: Remedy
    before: Replay
    after: Replay
    marks: Marks | None = None


class _Costs(NamedTuple):
    """Of all the requests, and of their halves by time and by alternate conversations."""

    whole: float
    earlier: float
    later: float
    odd: float
    even: float


def _every_other_conversation(steps: Sequence[Step]) -> set[Step]:
    chosen = set([step for step in steps if step.parent is None][::2])
    for step in steps:
        if step.parent in chosen:
            chosen.add(step)
    return chosen


class Search:
    def __init__(self, steps: Sequence[Step], others: Mapping[Step, Request]) -> None:
        """`others` are requests of workloads that share a prefix with this one. They are replayed too, unchanged."""
        self._steps, self._others = steps, others
        self.job: Job = Counter(step.job for step in steps).most_common(1)[0][0]
        self._prompts = lru_cache(2)(self._prompts_with)
        self._replays: dict[Choice, tuple[Replay, _Costs]] = {}
        self._later_half, self._every_other = set(steps[len(steps) // 2 :]), _every_other_conversation(steps)
        called = (remedy for step in steps for remedy in remedies_for(step))
        self._calls = Counter(each for remedy in called for each in (remedy, *alternatives_to(remedy)))
        own = {step.job for step in steps}
        self.bill = sum(bill.worth for job, bill in self.replay(Choice()).bills.items() if job in own)
        self.dearer: list[Remedy] = []  # those that the findings call for, and that would raise the bill

    def requests_with(self, choice: Choice) -> dict[Step, Request]:
        requests = mended(self._steps, choice.remedies)
        for step in requests:
            if step.job is self.job and choice.marks is not None:
                requests[step] = requests[step]._replace(marks=choice.marks)
        return requests

    def _prompts_with(self, remedies: frozenset[Remedy]) -> list[Prompt]:
        requests = {**mended(self._steps, remedies), **self._others}
        return prompts_of(dict(sorted(requests.items(), key=lambda pair: pair[0].at)))

    def _replayed(self, choice: Choice) -> tuple[Replay, _Costs]:
        if choice not in self._replays:
            prompts = self._prompts(choice.remedies)
            found = replay(prompts, None if choice.marks is None else {self.job: choice.marks})
            whole, costs = sum(found.costs), list(zip(prompts, found.costs, strict=True))
            later, odd = (
                sum(cost for each, cost in costs if each.step in part) for part in (self._later_half, self._every_other)
            )
            self._replays[choice] = found, _Costs(whole, whole - later, later, odd, whole - odd)
        return self._replays[choice]

    def replay(self, choice: Choice) -> Replay:
        return self._replayed(choice)[0]

    def _cost(self, choice: Choice) -> float:
        return self._replayed(choice)[1].whole

    def _is_worth_it(self, choice: Choice, without: Choice) -> bool:
        """One chance event must not have chosen it: it mends what recurs, or saves on each half of the traffic."""
        saved = _Costs(*map(sub, self._replayed(without)[1], self._replayed(choice)[1]))
        recurs = any(self._recurs(each) for each in choice.remedies - without.remedies)
        is_steady = saved.later > 0 and (saved.earlier > 0 or min(saved.odd, saved.even) > 0)
        return (recurs or is_steady) and saved.whole >= self.bill * MIN_SHARE

    def _recurs(self, remedy: Remedy) -> bool:
        """A fault in the content shows in the requests themselves, so it counts however late it began."""
        return remedy.name in ("pin_release", "group") or (remedy.name not in _OF_MARKERS and self._calls[remedy] > 1)

    def best(self) -> Choice:
        suggested = self._suggested()
        of_content = [each for each in suggested if each.name not in _OF_MARKERS]
        choice = self._with_best_markers(frozenset(of_content))
        for remedy in reversed(of_content):
            choice = self._reconsidered(choice, remedy)
        for extra in self._extras(choice, [each for each in suggested if each.name in _OF_MARKERS]):
            trial = self._with_best_markers(choice.remedies | {extra})
            choice = trial if self._is_worth_it(trial, choice) else choice
        return choice if self._cost(Choice()) - self._cost(choice) >= self.bill * MIN_SHARE else Choice()

    def _suggested(self) -> list[Remedy]:
        """Those that the findings call for, the costliest first."""
        lost = Counter[Remedy]()
        for step in self._steps:
            lost.update({remedy: tokens or 1 for remedy, tokens in remedies_for(step).items()})
        pinning = [Remedy("pin_release")] if is_alternating(self._steps) else []
        return [*pinning, *(remedy for remedy, _ in lost.most_common(_MAX_TRIED) if remedy.name != "lifetime")]

    def _reconsidered(self, choice: Choice, remedy: Remedy) -> Choice:
        """With the remedy, or another for the same fault, or neither."""
        rest = choice.remedies - {remedy}
        for other in alternatives_to(remedy):
            trial = choice._replace(remedies=rest | {other})
            if self._cost(choice) - self._cost(trial) > self.bill * MIN_SHARE:
                choice = trial
        choice, without = self._with_best_markers(choice.remedies), self._with_best_markers(rest)
        if self._cost(choice) > self._cost(without) + self.bill * _TIE_SHARE:
            self.dearer.append(remedy)
        return choice if self._is_worth_it(choice, without) else without

    def _with_best_markers(self, remedies: frozenset[Remedy]) -> Choice:
        as_sent = best = Choice(remedies)
        prompts = self._own_prompts(remedies)
        sets_its_own = any(each.name in _OF_MARKERS for each in remedies) or any(each.request.fixed for each in prompts)
        if sets_its_own or not self.job.takes_markers:
            return as_sent
        for marks in places.marker_sets(self.job, places.shared_places(prompts)):
            trial = Choice(remedies, marks)
            if self._cost(trial) < self._cost(best) - self.bill * _TIE_SHARE and self._is_worth_it(trial, as_sent):
                best = trial
        return best

    def _own_prompts(self, remedies: frozenset[Remedy]) -> list[Prompt]:
        return [each for each in self._prompts(remedies) if each.step.job is self.job]

    def _extras(self, choice: Choice, of_markers: Iterable[Remedy]) -> Iterator[Remedy]:
        job, prompts = self.job, self._own_prompts(choice.remedies)
        shared = places.shared_places(prompts)
        longest = max((place.tokens for place in shared), default=0)
        if job.rules.minimum * _LENGTHENED_FROM <= longest < job.rules.minimum:
            yield Remedy("lengthen", str(job.rules.minimum - longest))
        if shared and is_batch(self._steps):
            yield Remedy("group")
        yield from of_markers if job.shows_markers else ()
        sent = {mark.lifetime for step in self._steps for mark in step.request.marks}
        for lifetime in sorted({job.rules.lifetime, job.long_lifetime}) if job.shows_markers and sent else ():
            if sent != {lifetime}:
                yield Remedy.of_lifetime(lifetime)

    def moves_to(self, choice: Choice) -> list[Move]:
        moves, done = [], Choice()
        while left := sorted(choice.remedies - done.remedies, key=str):
            remedy = min(left, key=lambda each: (each.name == "lifetime", self._cost(Choice(done.remedies | {each}))))
            before, done = done, Choice(done.remedies | {remedy})
            moves.append(Move(remedy, self.replay(before), self.replay(done)))
        if choice.marks is not None:
            moves.append(Move(Remedy("place_markers"), self.replay(done), self.replay(choice), choice.marks))
        return moves
