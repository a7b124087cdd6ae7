"""What the two ways of judging a turn start from and arrive at."""

from collections.abc import Sequence
from dataclasses import dataclass

from breakwatch.detector.cache import Hit
from breakwatch.detector.turn import History, Turn
from breakwatch.verdict import CAUSES, Finding, Status

MIN_UNMARKED_TOKENS = 1024  # less than this left unmarked is not worth an alarm
_INCIDENTAL_TOKENS = 16  # a chat template's opening, which any two prompts share


@dataclass(frozen=True, slots=True)
class Outcome:
    reusable: int
    read: int  # measured or predicted
    findings: Sequence[Finding] = ()

    @property
    def status(self) -> Status:
        if self.findings:
            return CAUSES[self.findings[0].cause]
        return "hit" if self.read > _INCIDENTAL_TOKENS else "cold"


@dataclass(frozen=True, slots=True)
class Case:
    turn: Turn
    hit: Hit  # what the model of the cache expects the turn to read
    history: History

    @property
    def read(self) -> int:
        """Reported usage overrules the model."""
        measured = self.turn.measured_read
        return min(self.hit.tokens, self.turn.size) if measured is None else measured

    def fine(self, read: int | None = None) -> Outcome:
        """With nothing to mend, what was reusable is what was read."""
        read = self.read if read is None else read
        return Outcome(read, read)
