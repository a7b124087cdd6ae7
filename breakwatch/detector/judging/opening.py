"""Judges a first turn against its nearest sibling, on the prefix that conversations should share."""

from breakwatch.core.causes import PATTERNS
from breakwatch.core.verdict import Finding
from breakwatch.detector.diff.changes import Change
from breakwatch.detector.diff.messages import shared_blocks
from breakwatch.detector.judging import findings
from breakwatch.detector.judging.outcome import Facts, Outcome
from breakwatch.detector.judging.thresholds import MIN_OPENING_LOSS_TOKENS, MIN_UNMARKED_TOKENS, SHARED_PART_ERROR
from breakwatch.detector.lineage.siblings import Sibling
from breakwatch.detector.parse.turn import Turn
from breakwatch.providers import Role


def judge_opening(facts: Facts, sibling: Sibling) -> Outcome:
    turn, other = facts.turn, sibling.turn
    old, new, rules = other.layout, turn.layout, turn.rules
    if old.prefix.scopes[1][1] != new.prefix.scopes[1][1]:
        return facts.nothing_lost()  # another workspace, cache key or setting: the two were never going to share
    changes = [change for change in sibling.changes if change.zone == "static"]
    end = _shared_end(facts, sibling)
    shared = min(
        other.tokens(_static_estimate(facts, other, end) - sum(change.estimate for change in changes)), turn.size
    )
    if rules.caching == "prefix":
        return _judge_prefix(facts, other, changes, shared)

    marked = max((mark.position for mark in old.breakpoints if mark.position <= end), default=0)
    changes = [change for change in changes if change.position < marked]
    if marked and not other.cached and not turn.cached and not facts.read:
        is_short = other.tokens_at(marked) < rules.minimum * (1 + SHARED_PART_ERROR)
        return Outcome(shared, 0, [findings.of_cause("below_minimum")]) if is_short else facts.nothing_lost()
    found = _findings_of(changes) if _worth_an_alarm(other, changes, marked) else []
    unmarked = shared - other.tokens_at(marked)
    if unmarked >= max(rules.minimum, MIN_UNMARKED_TOKENS) and not (old.inferred or new.inferred):
        if not old.cached_end and not new.cached_end:
            found.append(findings.of_cause("no_marker"))
        elif (
            old.cached_end > end
            and new.cached_end > new.setup_end
            and not any(marked < at <= end for at in new.markers)
        ):
            found.append(findings.at_position("marker_misplaced", turn, new.cached_end))
    else:
        shared = min(shared, other.tokens_at(marked))
    if marked and not changes and _is_pending(facts, other, marked):
        found.append(findings.of_cause("race"))
    return _outcome(facts, shared, facts.read, found)


def _shared_end(facts: Facts, sibling: Sibling) -> int:
    """The end of the static prefix, or of examples or a document that follow it in both."""
    old = sibling.turn.layout
    if sibling.changes:
        return old.static_end
    end = old.setup_end + shared_blocks(old, facts.turn.layout)
    if _is_wasted_document(facts, sibling.turn, end):
        return end
    return old.roles.rfind(Role.ASSISTANT, 0, end) + 1 or old.static_end


def _is_wasted_document(facts: Facts, other: Turn, end: int) -> bool:
    """Whether the messages up to `end` are long, and each request paid to cache them and read nothing."""
    old, new = other.layout, facts.turn.layout
    is_wasted = facts.turn.rules.caching == "markers" and not facts.read and end < min(old.cached_end, new.cached_end)
    is_long = other.tokens_at(end) - other.tokens_at(old.setup_end) >= MIN_UNMARKED_TOKENS
    is_marked = any(old.setup_end < at <= end for at in (*old.markers, *new.markers))
    return is_wasted and is_long and not is_marked


def _static_estimate(facts: Facts, other: Turn, end: int) -> int:
    old = other.layout
    if old.boundary is None or end != old.boundary + 1:
        return old.estimates[end]
    placed = old.setup[old.boundary]
    return old.estimates[end] - sum(s.estimate for s in facts.sections(placed.item)[placed.rank] if s.dynamic)


def _worth_an_alarm(other: Turn, changes: list[Change], marked: int) -> bool:
    """A short block of its own behind a marked system block is per-conversation by design."""
    old = other.layout
    first = min((change.position for change in changes), default=marked)
    layered = [at for at in old.markers if at <= first and old.roles[at - 1] == Role.SYSTEM]
    return not layered or other.tokens_at(marked) - other.tokens_at(max(layered)) >= MIN_UNMARKED_TOKENS


def _judge_prefix(facts: Facts, other: Turn, changes: list[Change], shared: int) -> Outcome:
    """Without breakpoints the loss is the shared text that comes after the first difference."""
    rules = facts.turn.rules
    intact = min(other.tokens(changes[0].estimate_before), shared) if changes else shared
    if intact < rules.minimum:
        intact = 0
    read = max(facts.read, intact) if facts.turn.measured_read is None else facts.read
    if shared - intact >= MIN_OPENING_LOSS_TOKENS:
        return _outcome(facts, shared, read, _findings_of(changes))
    is_race = not changes and _is_pending(facts, other, other.layout.setup_end)
    return _outcome(facts, shared, read, [findings.of_cause("race")] if is_race else [])


def _is_pending(facts: Facts, other: Turn, position: int) -> bool:
    key = other.layout.prefix.key(position)
    entry = facts.history.entries([key]).get(key)
    return entry is not None and entry.pending(facts.turn.time) and facts.is_race_with(other)


def _outcome(facts: Facts, shared: int, read: int, found: list[Finding]) -> Outcome:
    rules = facts.turn.rules
    if not found or shared < rules.minimum or shared - read <= max(rules.rounding, shared * SHARED_PART_ERROR):
        return facts.nothing_lost(read)
    return Outcome(shared, read, found)


def _findings_of(changes: list[Change]) -> list[Finding]:
    """Text that differs by design belongs after the marker. A shuffle or a stray blank needs its own advice."""
    found = findings.of_changes(changes), findings.of_changes(changes, "between conversations")
    return [
        by_design if PATTERNS[plain.pattern or ""].varying or plain.pattern in ("edited", "added", "removed") else plain
        for plain, by_design in zip(*found, strict=True)
    ]
