"""What every trait can do, and the table of them. Defining a subclass of `Trait` adds one."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from breakwatch.core.causes import Blame, is_avoidable
from breakwatch.core.verdict import Finding, with_terms
from breakwatch.detector.cache.readings import (
    Fields,
    Observed,
    Reading,
)
from breakwatch.detector.prompts.prompt import Prompt
from breakwatch.providers.rules import Traits

TRAITS: dict[str, "Trait"] = {}  # by name, in the order in which the judge tries them

_BLAME_BY_CASE: dict[str, Blame] = {
    **dict.fromkeys(("known", "dropped", "advised"), "avoidable"),
    "routed": "not avoidable",
    "cap in the setup": "not explained",
}
_UNCACHED_TOKENS = 1024
PLACE_ERROR = 0.25  # of our count of the tokens up to a place


class Shortfall(NamedTuple):
    """A turn that read less of an earlier request's prompt than its faults allow."""

    old: Prompt
    new: Prompt
    read: int
    end: int  # the position in `old` at which the cached tokens end
    reply_start: int  # the position in `new` of the reply to `old`. 0 if it does not continue it
    is_intact: bool

    @property
    def is_unwritten(self) -> bool:
        """Both requests mark enough text, and the endpoint says that it neither read nor wrote any."""
        old, new = self.old.turn, self.new.turn
        is_marked = new.traits.caching == "markers" and bool(self.new.sent_markers) and self.end > 0
        is_unwritten = new.usage.write == old.usage.write == 0 and not (new.shows_cache or old.shows_cache)
        return is_marked and is_unwritten and self.old.share_up_to(self.end) >= new.traits.minimum

    @property
    def stops_short(self) -> bool:
        """It marks its last block, and the figures say that the earlier request was cached only in part."""
        old, is_marked = self.old.turn, self.new.body.end in self.new.sent_markers
        return is_marked and old.cached_is_measured and 0 < old.cached == self.read <= old.size - _UNCACHED_TOKENS


class Trait:
    name: ClassVar[str]
    cause: ClassVar[str] = "provider_miss"  # of its findings
    blame: ClassVar[Blame] = "avoidable"
    title: ClassVar[str] = ""  # "{value}" is filled in. It is empty if no loss is put under the trait
    evidence: ClassVar[str]  # and here "{borne_out}" of the "{struck}" requests that it bears on
    evidence_of_gain: ClassVar[str] = ""  # if the endpoint does better than its rules
    odds: ClassVar[float] = 300  # by which a guess must beat chance. A threshold is chosen from many, so it needs more
    is_simulated: ClassVar[bool] = True  # if not, it accounts for what the simulation does not
    is_fitted: ClassVar[bool] = True  # if not, the rules or a single request give it
    is_stated: ClassVar[bool] = False  # the source or the response says so, which outweighs any inference

    def __init_subclass__(cls) -> None:
        TRAITS[cls.name] = cls()

    @property
    def case(self) -> str:
        return f"trait: {self.name}"

    def guesses(self, observed: Observed, fitted: Fields) -> Iterable[Fields]:
        """The values that are worth simulating, on top of those that have been fitted."""
        return ()

    def odds_for(self, observed: Observed) -> float:
        return self.odds

    def value(self, traits: Traits, observed: Observed) -> Any:
        return getattr(traits, self.name) or None

    def shown(self, value: Any) -> str:
        return "none" if value is None else f"{value:,}" if isinstance(value, int) else str(value)

    def tested(self, observed: Observed, fitted: Fields) -> str:
        """Says how hard the traffic has tested a value that nothing contradicts. At least one request is a hit."""
        return ""

    def evidence_in(self, observed: Observed, fitted: Fields, without: Fields) -> str:
        """Counts the requests whose predicted read the trait changes, and those for which it is right to."""
        now, before, read = observed.readings(fitted), observed.readings(without), observed.reads
        struck = [at for at, reading in now.items() if abs(reading.could - before[at].could) > reading.noise]
        is_gain = sum(now[at].could - before[at].could for at in struck) > 0
        words = (is_gain and self.evidence_of_gain) or self.evidence
        words += " That is judged by the waits for the first token." * (observed.is_timed and "{" in words)
        return with_counts(words, [abs(read[at] - now[at].could) < abs(read[at] - before[at].could) for at in struck])

    def may_claim(self, reading: Reading) -> bool:
        return True

    def reads_without(self, observed: Observed, simulated: dict[int, int]) -> dict[int, int]:
        """By turn, what would have been read but for this trait. `simulated` is the simulation's answer."""
        return simulated

    def lost_unseen(self, observed: Observed) -> dict[int, int]:
        """By turn, tokens that it made the endpoint evaluate again, and that the figures pass off as new."""
        return {}

    def headline(self, finding: Finding, value: Any, expected: Any) -> str:
        return self.title.format(value=self.shown(value))

    def strikes(self, short: Shortfall) -> bool:
        return False

    def is_suspected(self, short: Shortfall) -> bool:
        """True if it may lie behind a miss, with no proof. Its name is then a term of the miss, and adds a sentence."""
        return False

    def finding(self, short: Shortfall) -> Finding:
        return self._finding(self.case, self.name)

    def _finding(self, case: str | None, section: str | None, cause: str | None = None, **terms: object) -> Finding:
        finding = Finding(cause=cause or self.cause, section=section, avoidable=is_avoidable(cause or self.cause, None))
        return with_terms(finding, trait=self.is_fitted and self.name, case=case, **terms)

    def blame_for(self, finding: Finding) -> Blame:
        return _BLAME_BY_CASE.get(finding.terms.get("case", ""), self.blame)


def with_counts(words: str, borne_out: Sequence[bool]) -> str:
    return words.format(borne_out=f"{sum(borne_out):,}", struck=f"{len(borne_out):,}")
