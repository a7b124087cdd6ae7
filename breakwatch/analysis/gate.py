"""The sums behind `check` and `breakwatch.testing`: what was lost avoidably, what otherwise, and what is too much."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from breakwatch.core.causes import CAUSES
from breakwatch.core.verdict import Finding, Share, Verdict, alarms, charged, heeded, is_ignored, share_of
from breakwatch.core.words import counted, dollars


@dataclass
class Loss:
    turns: int = 0
    lost: int = 0
    unpriced: int = 0  # lost tokens of models with no known price
    lost_usd: float = 0

    def add(self, share: Share) -> None:
        self.turns += 1
        self.lost += share.tokens
        if share.usd is None:
            self.unpriced += share.tokens
        else:
            self.lost_usd += share.usd


class Counted(NamedTuple):
    """One turn's findings that are worth telling, each in the verdict's order."""

    avoidable: list[Finding]
    told: list[Finding]  # with the other losses, and prompts too short to be cached


def _is_bare_span(verdict: Verdict) -> bool:
    """It has neither the prompt nor a cached token. Some libraries leave out a count of 0, which is read as 0."""
    is_bare = "messages" in verdict.unseen and not (verdict.tokens.read or verdict.tokens.write)
    return is_bare and verdict.trace_id is not None and verdict.status != "failed"


class Gate:
    """A turn can add to both sums. A finding that is ignored adds to neither."""

    def __init__(self, ignored: frozenset[str] = frozenset()) -> None:
        self._ignored = ignored
        self.turns = self.failed = self.predicted = self.unjudged = self._bare = self.reusable = 0
        self.avoidable, self.other = Loss(), Loss()
        self.used = set(CAUSES)  # names for `ignore` that stand for something

    def count(self, verdict: Verdict) -> Counted:
        self.turns += 1
        if verdict.status == "failed":
            self.failed += 1
        self._bare += (is_bare := _is_bare_span(verdict))
        if is_bare and verdict.tokens.read is None:
            self.unjudged += 1
        elif verdict.evidence == "predicted" and verdict.tokens.input is not None:
            self.predicted += 1
        self.reusable += verdict.tokens.reusable or 0
        self.used.update(filter(None, (verdict.workload, verdict.tags.get("workload"))))
        for finding in verdict.findings:
            self.used.update(name for name in self._ignored if is_ignored(finding, frozenset({name})))

        findings, avoidable = heeded(verdict, self._ignored), alarms(verdict, self._ignored)
        other = [each for each in charged(verdict) if each in findings and each not in avoidable]
        for loss, own in ((self.avoidable, avoidable), (self.other, other)):
            if own:
                loss.add(share_of(verdict, own))
        told = [each for each in findings if each in avoidable or each in other or each.cause == "below_minimum"]
        return Counted(avoidable, told)

    @property
    def proves_nothing(self) -> bool:
        """There was no request, or every one failed."""
        return self.turns == self.failed

    @property
    def judged_nothing(self) -> bool:
        """No span showed content or a cached token, so a total miss looks like unrelated first requests."""
        return 0 < self._bare == self.turns - self.failed and not (self.avoidable.turns or self.other.turns)

    def excesses(
        self, tokens: int | None = None, usd: float | None = None, percent: float | None = None
    ) -> Iterator[str]:
        """The limits that the avoidable loss is over. With no limit, any is too much."""
        loss = self.avoidable
        if tokens is None and usd is None and percent is None and loss.turns:
            yield "no loss is allowed"
        if tokens is not None and loss.lost > tokens:
            yield f"more than {counted(tokens, 'token')}"
        if usd is not None and (loss.lost_usd > usd or loss.unpriced):
            yield f"more than {dollars(usd)}" if loss.lost_usd > usd else "some of it has no known price"
        if percent is not None and loss.lost * 100 > percent * self.reusable:
            yield f"more than {percent:g}% of the reusable tokens"
