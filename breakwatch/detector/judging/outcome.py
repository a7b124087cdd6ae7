"""What the two ways of judging a turn start from, and what they arrive at."""

from collections.abc import Sequence
from typing import NamedTuple

from breakwatch.core.causes import CAUSES, Status
from breakwatch.core.verdict import Finding
from breakwatch.detector.cache import Hit
from breakwatch.detector.history import History
from breakwatch.detector.judging.thresholds import TEMPLATE_OPENING_TOKENS
from breakwatch.detector.parse.texts import Texts
from breakwatch.detector.parse.turn import Turn


class Outcome(NamedTuple):
    reusable: int
    read: int  # measured or predicted
    findings: Sequence[Finding] = ()
    unjudged: int = 0  # tokens of which it cannot be said whether they could have been read

    @property
    def status(self) -> Status:
        if self.findings:
            return CAUSES[self.findings[0].cause].status
        return "hit" if self.read > TEMPLATE_OPENING_TOKENS else "cold"


class Facts(NamedTuple):
    """The turn under judgement, and the means to look up more."""

    turn: Turn
    expected: Hit  # what the model of the cache says that it reads
    history: History
    texts: Texts

    @property
    def read(self) -> int:
        """Reported usage overrules the model."""
        measured = self.turn.measured_read
        return min(self.expected.tokens, self.turn.size) if measured is None else measured

    def nothing_lost(self, read: int | None = None) -> Outcome:
        """With nothing to mend, what was reusable is what was read."""
        read = self.read if read is None else read
        return Outcome(read, read)

    def is_race_with(self, writer: Turn) -> bool:
        """Whether the loss may be blamed on an entry of `writer`'s that was not readable yet."""
        measured, is_exact = self.turn.measured_read, self.turn.rules.exact
        if measured is None:
            return is_exact and writer.reply.streamed  # only a stream shows when its response began
        return is_exact or measured == 0
