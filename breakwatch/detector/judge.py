"""The detector's entry point: a turn and its history in, a judgement and what to remember out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from breakwatch.detector import cache, lineage
from breakwatch.detector.cache import Entry, Hit
from breakwatch.detector.compare import Change, setup_changes
from breakwatch.detector.continuation import Continuation, changes_between
from breakwatch.detector.lineage import Parent
from breakwatch.detector.opening import judge_opening
from breakwatch.detector.outcome import Case, Outcome
from breakwatch.detector.turn import History, Turn
from breakwatch.verdict import Evidence, Finding, Status, Tokens


@dataclass(slots=True, kw_only=True)
class Judgement:
    status: Status
    evidence: Evidence
    tokens: Tokens
    findings: tuple[Finding, ...] = ()
    parent: Parent | None = None
    sibling: Turn | None = None
    anchors: list[int] = field(default_factory=list)  # the keys to file the turn under
    awaits: list[int] = field(default_factory=list)  # the keys of a parent that has not been seen
    entries: dict[int, Entry] = field(default_factory=dict)  # what it added to the cache or renewed


def judge(turn: Turn, history: History) -> Judgement:
    """Completes `turn` with any history that the server holds, and with its place in a thread."""
    parent = lineage.held_parent(turn, history)
    keys = lineage.Keys(turn)
    is_partial = parent is None and turn.context.continues is not None
    if parent is None and not is_partial:
        parent = lineage.find_parent(turn, keys, history)
    continues = parent is not None and not parent.repeats_opening
    turn.thread = parent.turn.thread if parent and continues else turn.id
    turn.preset = parent.turn.preset if parent and continues else turn.layout.assistant_turns()
    if turn.reply.failed:
        return Judgement(status="failed", evidence="predicted", tokens=Tokens(), parent=parent)

    probes = turn.layout.prefix.probes()
    entries = history.entries(list(probes.values()))
    case = Case(turn, cache.read(turn.rules, probes.items(), entries, turn.time), history)
    outcome, sibling = None, None
    if is_partial or turn.context.named_cache or turn.rules.caching == "none":
        outcome = case.fine()
    elif parent is not None:
        outcome = Continuation(case, parent).judge()
        if parent.repeats_opening and any(finding.cause in _NOT_A_NEWCOMERS for finding in outcome.findings):
            outcome = case.fine()
    elif found := lineage.find_sibling(turn, keys, history):
        outcome, sibling = judge_opening(case, found), found.turn
    outcome = outcome or case.fine()
    return Judgement(
        status=outcome.status,
        evidence="predicted" if turn.usage.read is None else "reported",
        tokens=_tokens(turn, outcome),
        findings=tuple(outcome.findings),
        parent=parent,
        sibling=sibling,
        anchors=keys.filed(),
        awaits=keys.awaited() if parent is None or turn.layout.assistant_turns(parent.horizon) > 1 else [],
        entries=_written(turn, entries, case.hit),
    )


# A new conversation that happens to open like an old one owes nothing to that one's lifetime or route.
_NOT_A_NEWCOMERS = ("expired", "route_changed")


def _tokens(turn: Turn, outcome: Outcome) -> Tokens:
    usage = turn.usage
    lost = max(0, outcome.reusable - outcome.read)
    # Summed figures are far larger than the prompt, but `lost` must still be `reusable` less `read`.
    reusable = outcome.reusable if usage.read is None else usage.read + lost
    return Tokens(input=usage.input, read=usage.read, write=usage.write, reusable=reusable, lost=lost)


def _written(turn: Turn, entries: Mapping[int, Entry], hit: Hit) -> dict[int, Entry]:
    if not turn.cached:
        return {}
    reach = turn.layout.reach
    readable = None if turn.time is None else turn.time + (turn.first_byte or 0)

    def tokens_at(position: int) -> int:
        return max(turn.cached, turn.rules.minimum) if position == reach else turn.tokens_at(position)

    return cache.write(turn.layout.prefix, entries, hit, tokens_at, turn.time, readable)


def differences(turn: Turn, other: Turn, horizon: int | None, history: History) -> list[Change]:
    """The changes behind a stored verdict, with their whole texts. `horizon` is None if `other` is a sibling."""
    if horizon is None:
        return setup_changes(other.layout, turn.layout, history.sections)
    return changes_between(Parent(other, min(horizon, turn.layout.end)), turn, history, other.layout.end)
