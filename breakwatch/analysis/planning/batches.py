"""Finds the workloads that are one batch job cycling through its templates, and so need one plan."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from operator import attrgetter
from statistics import fmean, median, pstdev

from breakwatch.analysis.replay.traffic import Step

_STEADY_GAPS = 0.35  # their deviation over their mean. For people who come at random it is about 0.8


def is_batch(steps: Sequence[Step]) -> bool:
    """One-shot requests at a steady pace. People's requests cannot be sent in another order, and come at random."""
    if any(step.parent or step.request.time is None for step in steps):
        return False
    gaps = _gaps(steps)
    usual = gaps[: len(gaps) * 9 // 10]  # the longest lie between two runs of the batch
    return bool(usual) and pstdev(usual) <= fmean(usual) * _STEADY_GAPS


def _gaps(steps: Sequence[Step]) -> list[float]:
    return sorted(after.at - before.at for before, after in pairwise(steps))


def cycling_batches(samples: Mapping[str, Sequence[Step]]) -> Iterator[list[Step]]:
    """Each workload's entries expire between its requests, although the job as a whole is never idle for long."""
    by_caller: dict[tuple[str, str | None], list[Step]] = defaultdict(list)
    for steps in samples.values():
        if len(steps) > 1 and median(_gaps(steps)) > steps[-1].rules.lifetime:
            by_caller[steps[-1].job.model, steps[-1].origin] += steps
    for steps in by_caller.values():
        steps.sort(key=attrgetter("at"))
        is_several = len({step.job for step in steps}) > 1
        if is_several and is_batch(steps) and median(_gaps(steps)) <= steps[-1].rules.lifetime / 2:
            yield steps
