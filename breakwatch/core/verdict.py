"""What breakwatch says about one request. The field names are the keys of `check --json`."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from breakwatch.core.causes import Status

Evidence = Literal["reported", "predicted"]
Zone = Literal["static", "dynamic", "history"]
CauseName = tuple[str, str, str]  # a finding's cause, pattern and place
Terms = Mapping[str, Any]  # the facts that a finding's words need, as JSON values. None of them is empty or false

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
_NUMBERS = re.compile(r"\[\d+]|(?<![\w.])(?<!block )(?<!> section )(?<!> tool )\d[\d:./T-]*")


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """One cause of lost cache."""

    cause: str
    pattern: str | None = None
    section: str | None = None
    path: str | None = None
    offset: int | None = None
    zone: Zone | None = None
    before: str | None = None
    after: str | None = None
    avoidable: bool = True
    fix: str = field(default="", compare=False)  # empty until the finding is shown
    side_effect: bool = False  # of an earlier finding, such as a change of model
    vendor: bool = False  # it lies in a coding agent's own code, so only the agent's maker can mend it
    lost: int = 0  # its share of the turn's lost tokens
    lead: str | None = None  # what its source shows just before a loss that has no proved cause
    edit: str | None = None  # the name of the edit that undoes it, which takes the section as its argument
    terms: Terms = field(default_factory=dict, hash=False, repr=False)


def with_terms(finding: Finding, **terms: object) -> Finding:
    stated = {name: value for name, value in terms.items() if value}
    return replace(finding, terms={**finding.terms, **stated}) if stated else finding


@dataclass(frozen=True, slots=True, kw_only=True)
class Tokens:
    """`input`, `read` and `write` are the provider's figures. What is unknown is None."""

    input: int | None = None
    read: int | None = None
    write: int | None = None
    reusable: int | None = None
    lost: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Verdict:
    """How one request used the provider's cache."""

    turn: int | None
    parent: int | None
    conversation: str | None
    time: datetime | None
    provider: str
    model: str | None
    response_id: str | None
    trace_id: str | None
    service: str | None
    release: str | None
    static_hash: str | None
    status: Status
    evidence: Evidence
    tokens: Tokens
    lost_usd: float | None
    findings: tuple[Finding, ...]
    provider_reason: str | None
    provider_agrees: bool | None
    workload: str | None = None
    origin: str | None = None
    tags: dict[str, str] = field(default_factory=dict, hash=False)
    unseen: tuple[str, ...] = ()
    input_usd: float | None = None  # the request's input bill. None if it failed, or has no known price

    def as_dict(self) -> dict[str, Any]:
        """The verdict as `turns --json` prints it."""
        fields = asdict(self)
        for finding in fields["findings"]:
            del finding["terms"]
        lists = {name: list(fields[name]) for name in ("findings", "unseen")}
        return {**fields, "time": self.time and rfc3339(self.time), **lists}


PublicSection = Callable[[Verdict, Finding], str | None]  # names a finding's section for a log or a span


def rfc3339(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat().replace("+00:00", "Z")


def moment_of(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def conversation_name(label: str | None, thread: int) -> str:
    return label or f"c{thread}"


def trace_id_of(traceparent: str | None) -> str | None:
    match = _TRACEPARENT.fullmatch(traceparent or "")
    return match[1] if match else None


def place_of(finding: Finding) -> str:
    """The section without its numbers, so that one fault groups as one however far along it strikes."""
    return without_numbers(finding.section or "")


def cause_name(finding: Finding) -> CauseName:
    return finding.cause, finding.pattern or "", place_of(finding)


@lru_cache(1024)
def without_numbers(section: str) -> str:
    return _NUMBERS.sub("", section).strip()


class Share(NamedTuple):
    """A part of what one turn lost."""

    tokens: int
    usd: float | None  # None if the model has no known price


def share_of(verdict: Verdict, findings: Collection[Finding]) -> Share:
    """What these findings of the turn are charged together. `storage.tables.totals` has the same rule in SQL."""
    whole, tokens = verdict.tokens.lost, sum(finding.lost for finding in verdict.findings if finding in findings)
    if verdict.lost_usd is None:
        return Share(tokens, None)
    return Share(tokens, verdict.lost_usd * (tokens / whole) if whole else 0)


def charged(verdict: Verdict) -> list[Finding]:
    """The findings that have a share of the loss."""
    return [finding for finding in verdict.findings if finding.lost]


def alarms(verdict: Verdict, ignore: frozenset[str] = frozenset()) -> list[Finding]:
    """The findings that warnings, callbacks and gates fire on: avoidable, costly and not ignored."""
    if not verdict.tokens.lost:
        return []
    return [each for each in heeded(verdict, ignore) if each.avoidable and not each.side_effect and each.lost]


def heeded(verdict: Verdict, ignore: frozenset[str]) -> list[Finding]:
    """The findings that are not ignored, by their own names or by their workload's."""
    if has_ignored_workload(verdict, ignore):
        return []
    return [finding for finding in verdict.findings if not is_ignored(finding, ignore)]


def has_ignored_workload(verdict: Verdict, ignore: frozenset[str]) -> bool:
    return verdict.workload in ignore or verdict.tags.get("workload") in ignore


def is_ignored(finding: Finding, ignore: frozenset[str]) -> bool:
    """A name ignores a cause, or a section by any run of its parts: "system > Clock", "system" or "Clock"."""
    section = f" > {finding.section} > "
    return any(name == finding.cause or f" > {name} > " in section for name in ignore)
