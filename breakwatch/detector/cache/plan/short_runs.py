"""Chooses a few of a workload's requests on which a real endpoint can show what its plan saves.

A short run starts with a cold cache and leaves out the pauses, so it saves another share than the plan does. Each
candidate is therefore simulated just as it would be sent, and that is the promise which the endpoint is held to.
"""

from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum, auto
from functools import cache
from itertools import islice
from typing import NamedTuple

from breakwatch.detector.cache.edits.edit import Edit, applied
from breakwatch.detector.cache.plan.change import MIN_SHARE
from breakwatch.detector.cache.plan.replay import AS_SENT, Edits
from breakwatch.detector.cache.plan.search import TIE_SHARE
from breakwatch.detector.cache.simulate import Bill, served
from breakwatch.detector.prompts.prompt import Prompt, Start, Traffic
from breakwatch.providers import Kind

_ANSWER_SECONDS = 2  # how long the simulation takes each request to last
_CLEAR_SAVING = 0.4  # of a run's bill. A larger one is no surer, so it is not worth dearer requests
_STARTS = 6  # places in the traffic from which a run is tried, for each order of the requests


class Pace(IntEnum):
    """Each is used only if it puts more of the plan to the test than those before it."""

    IN_A_ROW = auto()
    WITH_FAN_OUTS = auto()  # requests that overlapped are sent at once
    WITH_PAUSES = auto()  # and the recorded pauses are kept too


class Schedule(NamedTuple):
    """One run. Its prompts are in the order of sending, and those with the same `time` are sent at once."""

    prompts: Traffic
    bills: dict[int, Bill]
    pauses: dict[int, float]  # for a prompt that must wait, the seconds from the start of the one before
    outlasts_default: bool  # a request reads an entry that the default lifetime would have lost

    @property
    def usd(self) -> float:
        return sum(bill.usd for bill in self.bills.values())


class PairedRuns(NamedTuple):
    recorded: Schedule
    mended: Schedule
    edits: Edits  # those of the plan that save on these requests. The mended run has no other
    tried: Edits  # the same, less any that lengthens a lifetime if no pause is long enough to test that
    pace: Pace

    @property
    def promised(self) -> float:
        return 1 - self.mended.usd / (self.recorded.usd or 1)

    @property
    def seconds(self) -> float:
        return sum([*self.recorded.pauses.values(), *self.mended.pauses.values()])


class Untried(NamedTuple):
    edit: Edit
    is_sent: bool  # the mended run has the edit, but does not test its longer lifetime
    seconds: float | None  # the least `--wait` with which some run would try it


class RunChooser:
    """The edits are applied to all the traffic before a run is cut from it, since the plan applied them that way."""

    def __init__(self, traffic: Traffic, edits: Sequence[Edit]) -> None:
        self._edits = edits
        self.edited = cache(
            lambda edits: {at: _without_bound_thinking(prompt) for at, prompt in applied(edits, traffic).items()}
        )
        whole = frozenset(edits)
        self._lengthening = {edit for edit in edits if self._long_lived(whole) > self._long_lived(whole - {edit})}

    def _long_lived(self, edits: Edits) -> int:
        prompts = self.edited(edits).values()
        return sum(mark.lifetime > prompt.traits.lifetime for prompt in prompts for mark in prompt.breakpoints)

    def best(self, pool: Collection[int], length: int, seconds: float) -> tuple[PairedRuns | None, list[Untried]]:
        """The runs that try the most steps, with at most `length` of the requests in `pool` and `seconds` of pauses."""
        pairs, recorded = list[PairedRuns](), self.edited(AS_SENT)
        for pace in Pace if all(recorded[number].time is not None for number in pool) else [Pace.IN_A_ROW]:
            if not any(pair.tried == {*self._edits} for pair in pairs):
                lengths = {length, min(length, 5), min(length, 3)} if pace is Pace.WITH_PAUSES else {length}
                found = (self._paired(numbers, pace) for count in lengths for numbers in self._stretches(pool, count))
                pairs += [pair for pair in found if pair.promised >= MIN_SHARE]
        best = _best_of([pair for pair in pairs if pair.seconds <= seconds])
        return best, [
            Untried(edit, bool(best and edit in best.edits), min(_waits_for(edit, pairs), default=None))
            for edit in self._edits
            if not (best and edit in best.tried)
        ]

    def _stretches(self, pool: Collection[int], length: int) -> Iterator[list[int]]:
        """Requests that came one after another: in time, by conversation, and among conversations' first turns."""
        recorded = self.edited(AS_SENT)
        in_time = [number for number in recorded if number in pool]
        by_thread, depths = sorted(in_time, key=lambda number: recorded[number].turn.thread), dict[int | None, int]()
        for number in in_time:
            depths[number] = depths.get(recorded[number].parent, 0) + 1
        openings = [number for number in by_thread if depths[number] <= max(2, length // 3)]
        for order in dict.fromkeys(map(tuple, (in_time, by_thread, openings))):
            last = max(0, len(order) - length)
            starts = [last * step // (_STARTS - 1) for step in range(_STARTS)]
            starts += [min(last, max(0, at - length // 2)) for at in _costliest(order, recorded, self._edits)]
            for start in sorted(set(starts), reverse=True):
                yield sorted(order[start : start + length], key=in_time.index)

    def _paired(self, numbers: Sequence[int], pace: Pace) -> PairedRuns:
        moments = _moments([self.edited(AS_SENT)[number] for number in numbers], pace)
        run_with = cache(lambda edits: _scheduled(self.edited(edits), numbers, moments))
        edits, tie = frozenset(self._edits), run_with(AS_SENT).usd * TIE_SHARE
        for edit in reversed(self._edits):
            if run_with(edits - {edit}).usd <= run_with(edits).usd + tie:
                edits -= {edit}
        mended = run_with(edits)
        tried = edits if mended.outlasts_default else edits - self._lengthening
        return PairedRuns(run_with(AS_SENT), mended, edits, tried, pace)


def _costliest(order: Sequence[int], traffic: Traffic, edits: Sequence[Edit]) -> Iterator[int]:
    """For each edit, the place of the request that lost most to its fault. A rare fault may lie in no other stretch."""
    struck = [at for at, number in enumerate(order) if traffic[number].findings]
    for edit in edits:
        lost = {at: sum(found.lost for found in traffic[order[at]].findings if edit.mends(found)) for at in struck}
        yield from sorted(lost, key=lost.__getitem__)[-1:]


def _best_of(pairs: Sequence[PairedRuns]) -> PairedRuns | None:
    """Of those that try the most steps and show a clear saving, the longest, and then the cheapest."""

    def reach(pair: PairedRuns) -> tuple[int, ...]:
        return len(pair.tried), len(pair.edits), -pair.pace

    def thrift(pair: PairedRuns) -> tuple[int, int]:
        return len(pair.recorded.bills), -Bill.of(pair.recorded.bills.values()).size

    widest = max(map(reach, pairs), default=())
    pairs = [pair for pair in pairs if reach(pair) == widest]
    clear = min(_CLEAR_SAVING, max((pair.promised for pair in pairs), default=0) * 0.75)
    return max((pair for pair in pairs if pair.promised >= clear), key=thrift, default=None)


def _waits_for(edit: Edit, pairs: Sequence[PairedRuns]) -> list[float]:
    """The waits of the runs that try it. It is empty if one of them needs no wait, as waiting would not help."""
    waits = [pair.seconds for pair in pairs if edit in pair.tried]
    return waits if all(waits) else []


def _moments(prompts: Sequence[Prompt], pace: Pace) -> list[tuple[float, int]]:
    """For each moment of sending, the pause before it and the number of requests."""
    moments, leader = [(0.0, 1)], prompts[0]
    for prompt in prompts[1:]:
        gap = (prompt.time or 0) - (leader.time or 0)
        if pace > Pace.IN_A_ROW and gap < leader.first_byte:
            moments[-1] = moments[-1][0], moments[-1][1] + 1
        else:
            moments.append((gap if pace is Pace.WITH_PAUSES else 0, 1))
            leader = prompt
    return moments


def _scheduled(traffic: Traffic, numbers: Sequence[int], moments: Sequence[tuple[float, int]]) -> Schedule:
    """The requests take the moments in the order of their own times, which an edit may have changed."""
    warm_ups = {prompt.turn.id: number for number, prompt in traffic.items() if prompt.is_added}
    waiting = iter(sorted(numbers, key=lambda number: traffic[number].time or 0))
    prompts, pauses, now = Traffic(), dict[int, float](), 0.0
    for pause, count in moments:
        together = list(islice(waiting, count))
        volleys = [*([warm_ups[number]] for number in together if number in warm_ups), together]
        pauses |= {volleys[0][0]: pause} if pause else {}
        for volley in volleys:
            now += max(_ANSWER_SECONDS, pauses.get(volley[0], 0))
            prompts |= {number: traffic[number].but(time=now, first_byte=_ANSWER_SECONDS / 2) for number in volley}
    results = list(served(prompts))
    outlasts = any(hit.idle > prompts[number].traits.lifetime for number, hit, _ in results)
    return Schedule(prompts, {number: bill for number, _, bill in results}, pauses, outlasts)


def _without_bound_thinking(prompt: Prompt) -> Prompt:
    """Some models refuse their earlier thinking once the text before it has changed, and a run's tag changes that."""
    if not (prompt.traits.binds_thinking and Kind.THINKING in prompt.body.run.kinds):
        return prompt
    kept, starts = [], Start.NOTHING
    for segment in prompt.body.messages:
        starts = max(starts, segment.starts)
        if segment.kind != Kind.THINKING:
            kept.append(segment if starts == segment.starts else segment.placed(starts))
            starts = Start.NOTHING
    return prompt.with_segments(messages=kept)
