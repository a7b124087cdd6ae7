"""Holds what an endpoint saved on a pair of runs against what the model of the cache promised for those runs."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from breakwatch.core.words import percent
from breakwatch.detector import Bill, Schedule
from breakwatch.experiments.plans import BY_TOKENS, Experiment
from breakwatch.experiments.spending import Outgoing, Spend, spent_by
from breakwatch.experiments.target import Target

Conclusion = Literal["confirmed", "refuted", "unclear"]

# How far the model may be off, as a share of a figure and of the bill, since it estimates the tokens of each part.
_SIZE_ERROR, _BILL_ERROR = 0.15, 0.02
_BEST_HIT_RATE = 0.95  # even an exact cache misses now and then
_BY_CHANCE = 0.01
_TELLING_GAIN = 0.02  # of the input. A plan whose reads rise by less saves on its writes instead
_TEMPLATE_TOKENS = 256  # that a server may put ahead of any prompt, and so read in any run


class Measurement(NamedTuple):
    """Of one request that was answered."""

    run: str  # "recorded" or "mended"
    turn: int  # the stored one that it was made from
    is_warm_up: bool
    expected: Bill  # by our count of its tokens
    measured: Bill  # with no read if that is not known
    is_read_known: bool
    seconds: float

    @property
    def expected_read(self) -> int:
        """In the endpoint's count."""
        return round(self.expected.read * self.measured.size / (self.expected.size or 1))


class Result(NamedTuple):
    experiment: Experiment
    figures: list[Measurement]
    is_timed: bool  # the reads are those that the waits show
    promised: float | None = None
    measured: float | None = None
    outcome: Conclusion = "unclear"
    reason: str = ""

    @property
    def spent(self) -> Spend:
        return spent_by(self.experiment.requests)

    @property
    def is_priced(self) -> bool:
        return all(request.price for request in self.experiment.requests)


def result_of(experiment: Experiment, target: Target) -> Result:
    if (runs := experiment.runs) is None:
        return Result(experiment, [], False, reason=_why_nothing_was_sent(experiment))
    fits, turns = target.fits_of(experiment.requests)
    timed = {turns[at]: read for fit in fits if fit.timing for at, read in fit.timing.reads.items()}
    recorded = _figures("recorded", runs.recorded, experiment.recorded, timed)
    mended = _figures("mended", runs.mended, experiment.mended, timed)
    result = Result(experiment, [*recorded, *mended], bool(timed), runs.promised)
    is_whole = len(result.figures) == len(experiment.requests)
    # After a stop, the requests that both runs got to are still worth comparing.
    recorded = [old for old in recorded if any(new.turn == old.turn and not new.is_warm_up for new in mended)]
    if recorded and all(figures.is_read_known for figures in (*recorded, *mended)):
        before, after = _Sums.of(recorded), _Sums.of(mended)
        result = result._replace(
            promised=_saving(before.expected.usd, after.expected.usd),
            measured=_saving(before.measured.usd, after.measured.usd),
        )
    if not is_whole:
        answered = f"{len(result.figures):,} of {len(experiment.requests):,} requests were answered"
        answered += ", which includes all the recorded ones" * all(sent.turn for sent in experiment.recorded.values())
        return result._replace(reason=", and then ".join(filter(None, [answered, experiment.rejection])) + ".")
    if result.measured is None:
        advice = fits[0].figures_advice if fits else ""
        return result._replace(reason=f"There are no cache figures, and the waits do not tell. {advice}".strip())
    outcome, reason = _judged(experiment, recorded, mended, result.promised or 0, result.measured)
    return result._replace(outcome=outcome, reason=reason)


def _why_nothing_was_sent(experiment: Experiment) -> str:
    if experiment.refusal:
        return f"Nothing was sent: {experiment.refusal}."
    return "No step could be tried." if experiment.untried else "Too few of its requests can be sent again."


def _figures(
    run: str, schedule: Schedule, requests: Mapping[int, Outgoing], timed: Mapping[Outgoing, int]
) -> list[Measurement]:
    figures = []
    for number, request in requests.items():
        if turn := request.turn:
            prompt, read = schedule.prompts[number], timed.get(request) if timed else turn.measured_read
            measured, seconds = request.bill(read or 0, prompt.price or BY_TOKENS), turn.reply.wait or 0
            expected = schedule.bills[number]
            figures.append(
                Measurement(run, prompt.turn.id, prompt.is_added, expected, measured, read is not None, seconds)
            )
    return figures


class _Sums(NamedTuple):
    expected: Bill
    measured: Bill

    @classmethod
    def of(cls, run: list[Measurement]) -> "_Sums":
        return cls(Bill.of(figures.expected for figures in run), Bill.of(figures.measured for figures in run))

    @property
    def scale(self) -> float:
        """From our count of tokens to the endpoint's."""
        return self.measured.size / (self.expected.size or 1)

    @property
    def read(self) -> float:
        """The measured one, in our count."""
        return self.measured.read / self.scale


def _saving(before: float, after: float) -> float:
    return 1 - after / before if before else 0


def _judged(
    experiment: Experiment, recorded: list[Measurement], mended: list[Measurement], promised: float, measured: float
) -> tuple[Conclusion, str]:
    before, after = _Sums.of(recorded), _Sums.of(mended)
    for first in (recorded[0], mended[0]):
        if first.measured.read > max(_TEMPLATE_TOKENS, first.measured.size * promised / 2):
            return "unclear", f"The first {first.run} request found a warm cache, so the runs were not apart."
    # The shares of the promised saving and reads that were delivered. Chance misses of the recorded run are no saving.
    # The reads count too, because a cache that is off also lowers the bill, by the premium on its writes.
    saved = _saving(min(before.measured.usd, before.expected.usd * before.scale), after.measured.usd) / promised
    gain = after.expected.read - before.expected.read
    read = (after.read - before.expected.read) / gain if gain > after.expected.size * _TELLING_GAIN else 1
    least = max(0.5, min(experiment.certainty, 1 - _SIZE_ERROR, 1 - _BILL_ERROR / promised))
    if saved >= least and read >= least / 2:
        return "confirmed", "The endpoint saved what was promised."
    if after.expected.written and not (after.measured.read or after.measured.written):
        return "refuted", "No write or read was reported, so something drops the cache markers or hides the figures."
    if measured / promised >= least and read >= least / 2:
        return "unclear", "The recorded requests cost more than expected, so the saving may not be the plan's."
    has_figures = experiment.plan.fidelity.turns > 0  # with none, production's loss was itself only a prediction
    if has_figures and before.read - before.expected.read > gain / 2 > 0:
        return "unclear", "As recorded, the requests read much more here than they did in production."
    if _may_be_chance(recorded, mended, min(experiment.certainty, _BEST_HIT_RATE)):
        return "unclear", "A few chance misses could explain the gap. Try again, or with more --requests."
    if min(saved, read) > 0.5:
        return "unclear", "It saved less than was promised, but more than half of that."
    bills = after.measured, after.expected
    shares = (percent(tokens / (bill.size or 1)) for bill in bills for tokens in (bill.read, bill.written))
    return "refuted", "Once mended, {} of the input was read and {} written, and not {} and {}.".format(*shares)


def _may_be_chance(recorded: list[Measurement], mended: list[Measurement], hit_rate: float) -> bool:
    """Whether a cache with this hit rate could have left so many of the requests without their gain by chance.

    It is False if no request missed at all. It counts requests and not dollars, because one miss loses all of a read,
    which may be many times the gain.
    """
    was = {old.turn: old.expected.read / (old.expected.size or 1) for old in recorded}
    has_missed, gained = False, []
    for new in (figures for figures in mended if not figures.is_warm_up):
        due, read = (bill.read / (bill.size or 1) for bill in (new.expected, new.measured))
        has_missed |= read < due * (1 - _SIZE_ERROR)
        if due - was[new.turn] > _TELLING_GAIN:
            gained.append(read > (due + was[new.turn]) / 2)
    hits, tries = sum(gained), len(gained)
    chances = (math.comb(tries, k) * hit_rate**k * (1 - hit_rate) ** (tries - k) for k in range(hits + 1))
    return (has_missed or hits < tries) and sum(chances) > _BY_CHANCE
