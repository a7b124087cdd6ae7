"""The replay of traffic as it was sent, held against what the provider reported."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from breakwatch.analysis.replay.simulation import Replay, prompts_of, replay
from breakwatch.analysis.replay.traffic import Job, Step

# Of a best-effort cache whose traffic has given it no chance to show its own. Public recordings match this often.
_USUAL_HIT_RATE = 2 / 3
_MIN_CHANCES = 3
_SIZE_ERROR = 0.1


class Fidelity(NamedTuple):
    """Reads, over the turns that came with cache figures."""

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


class Baseline:
    """A turn may have read what the replay cannot know of, such as an entry from before these turns or from another
    program. That read becomes the step's `floor`, so that no remedy takes the credit for it."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.prompts = prompts_of({step: step.request for step in steps})
        unaided = replay(self.prompts)
        held = [(step, read, step.reported) for step, read in zip(steps, unaided.reads, strict=True)]
        pairs = [(step, read, reported) for step, read, reported in held if reported is not None]
        self.fidelity = Fidelity(
            sum(read for _, read, _ in pairs),
            sum(reported for _, _, reported in pairs),
            len(pairs),
            sum(abs(read - reported) for _, read, reported in pairs),
        )
        surprises = [(step, reported) for step, read, reported in pairs if reported > read * (1 + _SIZE_ERROR)]
        for step, reported in surprises:
            step.floor = reported
        self.replay: Replay = replay(self.prompts) if surprises else unaided
        self._chances, self._expected, self._delivered = Counter[Job](), Counter[Job](), Counter[Job]()
        for step, read, reported in pairs:
            self._chances[step.job] += read > step.rules.minimum
            self._expected[step.job] += read
            self._delivered[step.job] += min(read, reported)

    def hit_rate(self, job: Job) -> float | None:
        """The share of its expected reads that the cache delivered. None if too few were expected to tell."""
        return self._delivered[job] / self._expected[job] if self._chances[job] >= _MIN_CHANCES else None

    def certainty(self, before: Replay, after: Replay) -> float:
        """The share of a saving that is safe to count on."""
        gains = {job: max(0, before.bills[job].worth - bill.worth) for job, bill in after.bills.items()}
        sure = sum(gain * self._certainty_of(job) for job, gain in gains.items())
        return sure / sum(gains.values()) if any(gains.values()) else 1

    def _certainty_of(self, job: Job) -> float:
        rate = self.hit_rate(job)
        return 1 if job.rules.exact else _USUAL_HIT_RATE if rate is None else rate
