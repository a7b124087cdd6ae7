"""What judging starts from, and what it arrives at."""

from collections.abc import Sequence
from typing import NamedTuple

from breakwatch.core.causes import CAUSES, Status
from breakwatch.core.verdict import Finding
from breakwatch.detector.cache.judge.thresholds import TEMPLATE_OPENING_TOKENS
from breakwatch.detector.cache.simulate import Hit
from breakwatch.detector.prompts.history import History
from breakwatch.detector.prompts.parse.texts import Texts
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.detector.prompts.prompt import Prompt


class Outcome(NamedTuple):
    reusable: int
    read: int  # measured or predicted
    findings: Sequence[Finding] = ()  # whose `lost` add up to the difference of the two
    unjudged: int = 0  # tokens of which it cannot be said whether they could have been read

    @property
    def status(self) -> Status:
        if self.findings:
            return CAUSES[self.findings[0].cause].status
        return "hit" if self.read > TEMPLATE_OPENING_TOKENS else "cold"

    @property
    def is_avoidable(self) -> bool:
        return any(finding.avoidable for finding in self.findings)


class Facts(NamedTuple):
    """The turn under judgement, and the means to look up more."""

    turn: Turn
    expected: Hit  # what the model of the cache says that it reads
    history: History
    texts: Texts
    prompts: dict[Turn, Prompt]  # of the turns that judging has looked at so far

    @property
    def prompt(self) -> Prompt:
        return self.prompt_of(self.turn)

    def prompt_of(self, turn: Turn) -> Prompt:
        if turn not in self.prompts:
            self.prompts[turn] = Prompt.of(turn)
        return self.prompts[turn]

    @property
    def has_usage(self) -> bool:
        return self.turn.measured_read is not None

    @property
    def read(self) -> int:
        """Reported usage overrules the model."""
        measured = self.turn.measured_read
        return min(self.expected.tokens, self.turn.size) if measured is None else measured

    def nothing_lost(self, read: int = 0, *, unjudged: int = 0) -> Outcome:
        """With nothing to mend, what was reusable is what was read. `read` is a prediction above the model's."""
        read = max(read, self.read)
        return Outcome(read, read, (), max(0, unjudged))
