"""A plan is for what a workload does now, on an ordinary day."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from statistics import median_low

from breakwatch.detector.cache.simulate import Bill
from breakwatch.detector.prompts.prompt import Prompt, Traffic

DAY = 86400
_MIN_DAY_REQUESTS = 3
_SLICES = 4  # of traffic that spans less than two days
_FLOOD_SHARE = 0.2  # of a period's requests, over what is usual
_MIN_RUN = 3  # conversations in a row, before what they do counts as new
_MIN_QUIET = 5  # requests
_QUIET_RATIO = 3  # times the longest run that the step left alone while it was needed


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
    floods = [
        period for period, share in zip(periods, shares, strict=True) if share > median_low(shares) + _FLOOD_SHARE
    ]
    dropped = repeats & {number for period in floods for number in period}
    return {number: prompt for number, prompt in traffic.items() if number not in dropped} if dropped else traffic


def since_new_habit(traffic: Traffic) -> int | None:
    """The first request since the model or the markers were replaced, if they were."""

    def habit(prompt: Prompt) -> tuple[object, ...]:
        ends = prompt.body.tools_end, prompt.body.setup_end, prompt.body.end - 1
        marks = [(sum(at > end for end in ends), lifetime) for at, lifetime in prompt.breakpoints]
        return prompt.turn.model, *marks

    openings = [(habit(prompt), number) for number, prompt in traffic.items() if prompt.parent is None]
    *older, latest = [list(run) for _, run in groupby(openings, lambda pair: pair[0])] or [[]]
    is_new = older and len(latest) >= _MIN_RUN and all(run[0][0] != latest[0][0] for run in older)
    return latest[0][1] if is_new else None


def since_step_changed(
    traffic: Traffic, bills: Mapping[int, Bill], savings: Sequence[Mapping[int, float]]
) -> int | None:
    """The first request since one of the steps stopped saving, or since they all began to, if either is so.

    No step saves on a cold start, so only requests that read the cache show that a fault had not yet begun.
    """
    costs = {number: bill.usd for number, bill in bills.items() if number in traffic}
    numbers = list(traffic)
    ended = [len(numbers) - quiet for saved in savings if (quiet := _quiet_end(traffic, numbers, costs, saved))]
    began = [_quiet_end(traffic, numbers[::-1], costs, saved) for saved in savings]
    start = min(began, default=0)
    start = max(ended, default=start if sum(bills[number].read > 0 for number in numbers[:start]) >= _MIN_RUN else 0)
    return numbers[start] if start else None


def _quiet_end(traffic: Traffic, numbers: list[int], costs: Mapping[int, float], saved: Mapping[int, float]) -> int:
    """How many requests at the end a step does nothing for, if that is too many to be chance."""
    share = sum(saved.values()) / sum(costs.values())
    if share <= 0:
        return 0
    runs = [
        (is_struck, list(run)) for is_struck, run in groupby(numbers, lambda at: saved[at] >= costs[at] * share / 2)
    ]
    *earlier, quiet = [run for is_struck, run in runs if not is_struck] or [[]]
    strikes = sum(len(run) for is_struck, run in runs if is_struck)
    # A step may save only where a conversation opens, so one long conversation shows nothing.
    strikes_openings = all(traffic[at].parent is None for is_struck, run in runs if is_struck for at in run)
    sizes = [sum(not strikes_openings or traffic[at].parent is None for at in run) for run in (quiet, *earlier)]
    is_long = sizes[0] >= max(_MIN_QUIET, _QUIET_RATIO * (1 + max(sizes[1:], default=0)))
    return len(quiet) if is_long and strikes >= _MIN_RUN and not runs[-1][0] else 0
