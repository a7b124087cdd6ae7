"""A plan is for what a workload does now, on an ordinary day."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from statistics import median_low

from breakwatch.detector.cache.edits import Edit, edit_of
from breakwatch.detector.cache.plan.replay import AS_SENT, Replay
from breakwatch.detector.cache.simulate import NOMINAL_PRICE, Bill
from breakwatch.detector.prompts.prompt import Prompt, Traffic

DAY = 86400
MIN_SHARE = 0.03  # of a workload's bill, for a step or a fault to matter
MIN_REQUESTS = 10  # for a plan
_MIN_DAY_REQUESTS = 3
_SLICES = 4  # of traffic that spans less than two days
FLOOD_SHARE = 0.2  # of a period's requests, over what is usual
_MIN_RUN = 3  # requests, before what they do counts as usual
_MIN_QUIET = 5  # requests
_QUIET_RATIO = 3  # times the longest run that was spared while the strikes went on


def days_of(traffic: Traffic) -> list[list[int]]:
    days: dict[float, list[int]] = defaultdict(list)
    for number, prompt in traffic.items():
        days[(prompt.time or 0) // DAY].append(number)
    return [day for day in days.values() if len(day) >= _MIN_DAY_REQUESTS]


def repeats_in(traffic: Traffic) -> set[int]:
    """The requests that are an earlier one over again."""
    firsts = {prompt.body.run.digests: number for number, prompt in reversed(traffic.items())}
    return traffic.keys() - firsts.values()


def ordinary(traffic: Traffic) -> Traffic:
    """Without a flood of duplicates. A job that always sends a request several times keeps them."""
    repeats, periods = repeats_in(traffic), days_of(traffic)
    if not repeats:
        return traffic
    if len(periods) < 2:
        count, slices = 0, defaultdict[int, list[int]](list)
        for number in traffic:
            count += number not in repeats
            slices[(count - 1) * _SLICES // (len(traffic) - len(repeats))].append(number)
        periods = list(slices.values())
    shares = [len(repeats.intersection(period)) / len(period) for period in periods]
    floods = [period for period, share in zip(periods, shares, strict=True) if share > median_low(shares) + FLOOD_SHARE]
    dropped = repeats & {number for period in floods for number in period}
    return {number: prompt for number, prompt in traffic.items() if number not in dropped} if dropped else traffic


def since_new_habit(traffic: Traffic) -> int | None:
    """The first request since the markers or the model were replaced. A few on another model may be a fallback."""
    openings = {number: prompt for number, prompt in traffic.items() if prompt.parent is None}

    def unlike_the_latest(habit_of: Callable[[Prompt], object]) -> set[int]:
        habits = {number: habit_of(prompt) for number, prompt in openings.items()}
        return {number for number, habit in habits.items() if habit != habits[next(reversed(habits))]}

    models = _quiet_end(traffic, list(traffic), unlike_the_latest(lambda prompt: prompt.turn.model))
    markers = _quiet_end(traffic, list(traffic), unlike_the_latest(_marker_layout))
    return _start_of_latest(traffic, [markers, models if _is_lasting(traffic, models) else []])


def _marker_layout(prompt: Prompt) -> list[tuple[int, float]]:
    """For each marker, its lifetime and its part of the prompt: the tools, the system text, the history or the end."""
    ends = prompt.body.tools_end, prompt.body.setup_end, prompt.body.end - 1
    return [(sum(at > end for end in ends), lifetime) for at, lifetime in prompt.breakpoints]


def _is_lasting(traffic: Traffic, run: list[int]) -> bool:
    """Whether these are as many requests as an ordinary day has. Fewer may be a burst or a lull."""
    days = days_of(traffic)
    return len(run) >= max(MIN_REQUESTS, median_low(map(len, days)) if days[1:] else len(traffic) / _SLICES)


def is_costly(lost: int, sent: int, read: int) -> bool:
    """Whether to lose these tokens costs as much as a step must save. A model's own prices may not be known."""
    return lost * NOMINAL_PRICE.input >= NOMINAL_PRICE.bill(sent, read, 0, 0) * MIN_SHARE


def since_faults_changed(traffic: Traffic) -> int | None:
    """The first request since a costly fault stopped, or since one began that has lasted for an ordinary day."""
    faults = _costly_faults(usual := ordinary(traffic))
    stopped = [_quiet_end(usual, list(usual), struck) for struck in faults]
    sound = [len(_quiet_end(usual, list(usual)[::-1], struck)) for struck in faults if days_of(usual)[1:]]
    begun = [later for count in sound if count and _is_lasting(usual, later := list(usual)[count:])]
    return _start_of_latest(traffic, [*stopped, *begun])


def _costly_faults(traffic: Traffic) -> list[set[int]]:
    """For each, the requests that it struck."""
    sizes = {number: prompt.size for number, prompt in traffic.items()}
    read = sum(prompt.turn.measured_read or 0 for prompt in traffic.values())
    costly = (lost for lost in _losses(traffic).values() if is_costly(lost.total(), sum(sizes.values()), read))
    return [_struck(lost, sizes) for lost in costly]


def hides_its_fault(traffic: Traffic, later: Traffic) -> bool:
    """Whether the costliest fault that has no finding in the later traffic would still pay to mend there.

    The judge falls silent on documents that turn out to come from a pool, although their order still costs as much.
    """
    losses, seen = _losses(traffic), _losses(later)
    silent = sorted(losses.keys() - seen.keys(), key=lambda edit: losses[edit].total())[-1:]
    if not (silent and later):
        return False
    replay = Replay(later, {})
    return replay.savings(AS_SENT, frozenset(silent)).total() >= replay.bill * MIN_SHARE


def _losses(traffic: Traffic) -> dict[Edit, Counter[int]]:
    """The tokens that each request lost avoidably, by the edit that would have kept them."""
    losses = defaultdict[Edit, Counter[int]](Counter)
    for number, prompt in traffic.items():
        for finding in prompt.findings:
            if finding.avoidable and (edit := edit_of(finding)):
                losses[edit][number] += finding.lost
    return losses


def since_saving_changed(traffic: Traffic, bills: Mapping[int, Bill], saved: Counter[int]) -> int | None:
    """The first request since a plan stopped saving, or since it began to, if either is so.

    A plan saves less while the cache is cold, so a fault has begun only where the reads fell.
    """
    numbers, struck = list(traffic), _struck(saved, {number: bills[number].usd for number in traffic})
    later = numbers[len(sound := _quiet_end(traffic, numbers[::-1], struck)) :]
    before, after = (Bill.of(map(bills.__getitem__, part)) for part in (sound, later))
    has_begun = before.read / (before.size or 1) > after.read / (after.size or 1) + MIN_SHARE
    runs = _quiet_end(traffic, numbers, struck), later if has_begun else []
    return _start_of_latest(traffic, [run for run in runs if _is_lasting(traffic, run)])


def _struck(losses: Counter[int], costs: Mapping[int, float]) -> set[int]:
    """The requests that lose at least half of the usual share."""
    share = losses.total() / sum(costs.values())
    return {number for number, cost in costs.items() if losses[number] >= cost * share / 2 > 0}


def _start_of_latest(traffic: Traffic, runs: Iterable[list[int]]) -> int | None:
    """Each run is the traffic since some change. Gives the first opening of the shortest, or else its first request."""
    quiet = min(filter(None, runs), key=len, default=[])
    return next((number for number in quiet if traffic[number].parent is None), quiet[0] if quiet else None)


def _quiet_end(traffic: Traffic, numbers: list[int], struck: set[int]) -> list[int]:
    """The requests at the end that are not struck, if there are too many for that to be chance."""
    if len(struck) < _MIN_RUN or numbers[-1] in struck:
        return []
    *earlier, quiet = [list(run) for is_struck, run in groupby(numbers, struck.__contains__) if not is_struck]
    # What strikes only where a conversation opens is not ruled out by one long conversation.
    strikes_openings = all(traffic[number].parent is None for number in struck)

    def chances(run: list[int]) -> int:
        """A fan-out's requests fare alike, so they count as one."""
        counted = (number for number in run if not strikes_openings or traffic[number].parent is None)
        return len({int(traffic[number].time or number) for number in counted})

    longest = max(map(chances, earlier), default=0)
    return quiet if chances(quiet) >= max(_MIN_QUIET, _QUIET_RATIO * (1 + longest)) else []
