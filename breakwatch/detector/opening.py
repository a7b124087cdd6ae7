"""Judges a first turn against its nearest sibling, on the prefix that conversations should share."""

from breakwatch.detector import findings
from breakwatch.detector.blocks import Role
from breakwatch.detector.compare import Change
from breakwatch.detector.continuation import races
from breakwatch.detector.lineage import Sibling
from breakwatch.detector.outcome import MIN_UNMARKED_TOKENS, Case, Outcome
from breakwatch.detector.rewrite import shared_history
from breakwatch.detector.turn import Turn
from breakwatch.verdict import Finding

_ESTIMATE_ERROR = 0.15  # the shared part ends inside the prompt, so its size is never reported
_MIN_LOSS = 256


def judge_opening(case: Case, sibling: Sibling) -> Outcome:
    turn, other = case.turn, sibling.turn
    old, new, rules = other.layout, turn.layout, turn.rules
    if old.prefix.scopes[1][1] != new.prefix.scopes[1][1]:
        return case.fine()  # another workspace, cache key or setting: the two were never going to share
    changes = [change for change in sibling.changes if change.zone == "static"]
    end = _shared_end(case, sibling)
    shared = min(other.tokens(_static_weight(case, other, end) - sum(change.weight for change in changes)), turn.size)
    if rules.caching == "prefix":
        return _judge_prefix(case, other, changes, shared)

    marked = max((mark.position for mark in old.breakpoints if mark.position <= end), default=0)
    changes = [change for change in changes if change.position < marked]
    if marked and not other.cached and not turn.cached and not case.read:
        is_short = other.tokens_at(marked) < rules.minimum * (1 + _ESTIMATE_ERROR)
        return Outcome(shared, 0, [findings.of_cause("below_minimum")]) if is_short else case.fine()
    found = findings.of_changes(changes, first_turn=True) if _worth_an_alarm(other, changes, marked) else []
    unmarked = shared - other.tokens_at(marked)
    if unmarked >= max(rules.minimum, MIN_UNMARKED_TOKENS) and not (old.inferred or new.inferred):
        if not old.reach and not new.reach:
            found.append(findings.of_cause("no_marker"))
        elif old.reach > end and new.reach > new.setup_end and not any(marked < at <= end for at in new.markers):
            found.append(findings.of_cause("marker_misplaced", turn, new.reach))
    else:
        shared = min(shared, other.tokens_at(marked))
    if marked and not changes and _is_pending(case, other, marked):
        found.append(findings.of_cause("race"))
    return _outcome(case, shared, case.read, found)


def _shared_end(case: Case, sibling: Sibling) -> int:
    """The end of the static prefix, or of examples or a document that follow it in both."""
    old = sibling.turn.layout
    if sibling.changes:
        return old.static_end
    end = old.setup_end + shared_history(old, case.turn.layout)
    if _is_wasted_document(case, sibling.turn, end):
        return end
    return old.roles.rfind(Role.ASSISTANT, 0, end) + 1 or old.static_end


def _is_wasted_document(case: Case, other: Turn, end: int) -> bool:
    """Whether the messages up to `end` are long, and each request paid to cache them and read nothing."""
    old, new = other.layout, case.turn.layout
    is_wasted = case.turn.rules.caching == "markers" and not case.read and end < min(old.reach, new.reach)
    is_long = other.tokens_at(end) - other.tokens_at(old.setup_end) >= MIN_UNMARKED_TOKENS
    is_marked = any(old.setup_end < at <= end for at in (*old.markers, *new.markers))
    return is_wasted and is_long and not is_marked


def _static_weight(case: Case, other: Turn, end: int) -> int:
    old = other.layout
    if old.boundary is None or end != old.boundary + 1:
        return old.totals[end]
    slot = old.setup[old.boundary]
    return old.totals[end] - sum(s.weight for s in case.history.sections(slot.item)[slot.rank] if s.dynamic)


def _worth_an_alarm(other: Turn, changes: list[Change], marked: int) -> bool:
    """A short block of its own behind a marked system block is per-conversation by design."""
    old = other.layout
    first = min((change.position for change in changes), default=marked)
    layered = [at for at in old.markers if at <= first and old.roles[at - 1] == Role.SYSTEM]
    return not layered or other.tokens_at(marked) - other.tokens_at(max(layered)) >= MIN_UNMARKED_TOKENS


def _judge_prefix(case: Case, other: Turn, changes: list[Change], shared: int) -> Outcome:
    """Without breakpoints the loss is the shared text that comes after the first difference."""
    rules = case.turn.rules
    intact = min(other.tokens(changes[0].weight_before), shared) if changes else shared
    intact *= intact >= rules.minimum
    read = max(case.read, intact) if case.turn.measured_read is None else case.read
    if shared - intact >= _MIN_LOSS:
        return _outcome(case, shared, read, findings.of_changes(changes, first_turn=True))
    is_race = not changes and _is_pending(case, other, other.layout.setup_end)
    return _outcome(case, shared, read, [findings.of_cause("race")] if is_race else [])


def _is_pending(case: Case, other: Turn, position: int) -> bool:
    key = other.layout.prefix.key(position)
    entry = case.history.entries([key]).get(key)
    return entry is not None and entry.pending(case.turn.time) and races(other, case)


def _outcome(case: Case, shared: int, read: int, found: list[Finding]) -> Outcome:
    rules = case.turn.rules
    if not found or shared < rules.minimum or shared - read <= max(rules.rounding, shared * _ESTIMATE_ERROR):
        return case.fine(read)
    return Outcome(shared, read, found)
