"""Lists what stands between a turn and its basis, each with the read that it allows. Each can be undone."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from breakwatch.core.advice import MARK_UNCHANGED
from breakwatch.core.causes import CAUSES, PATTERNS
from breakwatch.core.verdict import Finding
from breakwatch.core.words import span
from breakwatch.detector.cache import Entry
from breakwatch.detector.judging import findings, thresholds
from breakwatch.detector.judging.bases.basis import Basis
from breakwatch.detector.judging.facts import Facts
from breakwatch.detector.judging.markers import marker_faults
from breakwatch.detector.judging.reach import Reach
from breakwatch.detector.prompts.diff import turns
from breakwatch.detector.prompts.diff.changes import Change
from breakwatch.detector.prompts.diff.scope import scope_changes
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.providers import Kind

# A setting is listed just after the changes to the first level that it loses.
_SETTING_ORDER = {
    "tools": CAUSES["tools_changed"].order + 1,
    "system": CAUSES["system_changed"].order + 1,
    "messages": CAUSES["setting_changed"].order,
}
_FIRST, _LAST = -1, 100
# The part of a request that a source must show for a cause to be known.
_RESTS_ON = {
    "tools_changed": "tools",
    "system_changed": "system",
    **dict.fromkeys(
        ("no_marker", "marker_dropped", "marker_misplaced", "lookback_exceeded", "provider_miss"), "markers"
    ),
}


class Difference(NamedTuple):
    finding: Finding
    reads_to: int  # the most that the turn can read of its basis while this stands
    order: int
    is_certain: bool = True  # if not, it predicts no loss, and can only explain one that nothing else does
    passed_at: float = math.inf  # a read this large shows that the provider read past it
    is_seen: bool = True  # the source shows enough to be sure of it
    stands_against: Callable[[Turn], bool] = lambda older: True  # whether an older request differs in this way too


def differences_of(facts: Facts, basis: Basis) -> list[Difference]:
    """In the order of the prefix."""
    entry = _entry_of(facts, basis)
    reach = Reach(facts, basis, min(facts.turn.time or 0, (entry.used or 0) + entry.lifetime))
    changes = [] if basis.case == "unmarked" else basis.changes()
    case = basis.case or turns.kind_of_swap(basis.earlier, facts.turn, changes)
    found = [
        *_of_scope(facts, basis, reach),
        *(_of_content(facts, basis, reach, change, case) for change in turns.distinct(changes)),
        *(Difference(each, reads_to, CAUSES[each.cause].order) for each, reads_to in marker_faults(facts, basis)),
        *_of_time(facts, basis, entry),
    ]
    unseen = {*facts.turn.unseen, *basis.earlier.unseen} if basis.has_places else set()
    found = [each._replace(is_seen=each.is_seen and _RESTS_ON.get(each.finding.cause) not in unseen) for each in found]
    in_reach = [each for each in found if basis.reusable - each.reads_to > facts.turn.rules.rounding]
    return _with_side_effects(sorted(in_reach, key=lambda each: each.order), case in ("another agent", "side request"))


def _of_scope(facts: Facts, basis: Basis, reach: Reach) -> Iterator[Difference]:
    turn, earlier = facts.turn, basis.earlier
    # Where the read lags by itself, a new route has lost nothing unless the read fell.
    held_at = (earlier.measured_read or math.inf) if not turn.rules.exact else math.inf
    for scope in basis.scopes() if basis.cached else ():
        finding, start = findings.of_scope(scope, basis.advice), earlier.layout.start_of(scope.level)
        yield Difference(
            finding,
            reach.up_to(start, earlier.layout.estimates[start]),
            _SETTING_ORDER[scope.level] if finding.cause == "setting_changed" else CAUSES[finding.cause].order,
            is_certain=scope.is_confirmed,
            passed_at=math.inf if scope.is_confirmed else held_at,
            stands_against=partial(_differs_in, scope.name, turn),
        )


def _differs_in(name: str, turn: Turn, older: Turn) -> bool:
    return any(each.name == name for each in scope_changes(older, turn, older.layout.end))


def _of_content(facts: Facts, basis: Basis, reach: Reach, change: Change, case: str | None) -> Difference:
    turn, finding = facts.turn, findings.of_change(change, case, basis.advice)
    reads_to = reach.up_to(change.position, change.estimate_before)
    if basis.is_opening and change is basis.changes()[0]:
        reads_to = basis.cached
    elif not basis.is_opening and basis.has_places and change is basis.changes()[0]:
        finding = _with_marker_advice(finding, facts, basis, change)
    is_uncached = not basis.is_opening and basis.has_places and change.position >= basis.end
    return Difference(
        finding,
        reads_to,
        _FIRST if case == "summary" else CAUSES[change.cause].order + (_LAST if is_uncached else 0),
        passed_at=_passed_at(facts, basis, change),
        is_seen=not (basis.has_places and turns.was_cut_by_source(basis.earlier, turn, basis.reply_start, change)),
        stands_against=partial(turns.has_change, turn, change, facts.texts.sections),
    )


def _passed_at(facts: Facts, basis: Basis, change: Change) -> float:
    turn, earlier = facts.turn, basis.earlier
    if basis.is_opening or not basis.has_places or "tools" in turn.unseen:  # no place can be told in tokens
        return math.inf
    setup = earlier.tokens_at(earlier.layout.setup_end)
    if earlier.layout.kinds[change.position :].startswith(Kind.BILLING):  # a gateway may leave it out of the prompt
        return setup * (1 - thresholds.PLACE_ERROR)
    # Another conversation may have cached this turn's own setup, or more.
    place = max(earlier.tokens(change.estimate_before), facts.expected.tokens, setup if turn.rules.exact else 0)
    return place * (1 + thresholds.PLACE_ERROR) + thresholds.PLACE_ERROR_TOKENS


def _with_marker_advice(finding: Finding, facts: Facts, basis: Basis, change: Change) -> Finding:
    """For blocks that did not change, and were lost only because the next marker lies on or after one that did."""
    turn, old, at = facts.turn, basis.earlier.layout, change.position
    is_in_system = change.cause == "system_changed" and old.tools_end < at < old.setup_end
    is_at_marker = change.cause == "history_changed" and old.reply_count(at) == 0 and at < old.cached_end
    tokens = basis.earlier.tokens_at(min(at, old.end))
    is_worth_it = tokens >= max(turn.rules.minimum, facts.read + thresholds.MIN_UNMARKED_LOSS_TOKENS)
    if not ((is_in_system or is_at_marker) and is_worth_it and turn.marker_name) or at in old.markers:
        return finding
    advice = MARK_UNCHANGED[change.cause].format(tokens=tokens, marker=turn.marker_name, path=old.placed(at - 1).path)
    return replace(finding, fix=f"{finding.fix} {advice}")


def _entry_of(facts: Facts, basis: Basis) -> Entry:
    """The entry at the basis's end. If the model of the cache lacks it, the one that the request must have written."""
    earlier, old = basis.earlier, basis.earlier.layout
    key = old.prefix.key(basis.end)
    entry = facts.history.entries([key]).get(key) if basis.end and basis.has_places else None
    if entry is not None and entry.exists(facts.turn.time):
        return entry
    lifetimes = [earlier.context.lifetime or earlier.rules.lifetime, *(mark.lifetime for mark in old.breakpoints)]
    readable = earlier.time + (earlier.first_byte or 0) if earlier.time and basis.is_opening else earlier.time
    return Entry(basis.cached, earlier.time, readable, earlier.time, lifetimes[-1])


def _of_time(facts: Facts, basis: Basis, entry: Entry) -> Iterator[Difference]:
    turn, earlier, rules = facts.turn, basis.earlier, facts.turn.rules
    idle = entry.idle(turn.time)
    if basis.case in ("summary", "answer", "reasoning") or not (basis.cached or basis.is_opening):
        return
    if idle > entry.lifetime:
        if _outlived(facts, basis):
            return
        # An entry may outlive its lifetime, and markers that a source does not show may have asked for the long one.
        may_be_long = "markers" in earlier.unseen and not earlier.context.lifetime
        is_gone = idle > max(rules.max_lifetime, rules.long_lifetime if may_be_long else 0)
        is_certain = is_gone or basis.case == "figures" or (basis.is_opening and turn.measured_read == 0)
        before, after = f"lifetime {span(entry.lifetime)}", f"idle {span(idle)}"
        case = None if rules.longest_lifetime(turn.context.dialect) > entry.lifetime else "no longer lifetime"
        finding = findings.of_cause("expired", case=case, between_requests=basis.advice, before=before, after=after)
        reads_to = Reach(facts, basis, turn.time or 0).up_to(basis.end, 0)
        yield Difference(finding, reads_to, _FIRST, is_certain, passed_at=1 if basis.is_opening else math.inf)
    elif basis.cached and basis.has_places and _is_race(facts, basis, entry):
        yield Difference(findings.of_cause("race"), min(facts.expected.tokens, facts.read), CAUSES["race"].order)


def _outlived(facts: Facts, basis: Basis) -> bool:
    """A best-effort cache served about all that this model was last sent, so nothing had expired."""
    turn = facts.turn
    if basis.case != "figures" or turn.rules.caching != "prefix" or not facts.read:
        return False
    last = next((each for each in (basis.earlier, *basis.line()) if each.model == turn.model), None)
    return last is not None and facts.read >= last.size * (1 - thresholds.MARKER_ERROR)


def _is_race(facts: Facts, basis: Basis, entry: Entry) -> bool:
    turn, measured = facts.turn, facts.turn.measured_read
    if measured is None:  # only a stream shows when its response began
        return entry.pending(turn.time) and turn.rules.exact and basis.earlier.reply.streamed
    is_simultaneous = basis.is_opening and turn.time is not None and turn.time == basis.earlier.time
    return (entry.pending(turn.time) or is_simultaneous) and (turn.rules.exact or measured == 0)


def _with_side_effects(found: list[Difference], is_other_request: bool) -> list[Difference]:
    """One event can change much at once: another model, a summary, or a handoff with other tools and system text."""
    marked, has_event = [], False
    for each in found:
        finding = each.finding
        # A clock would break the next turn too.
        is_own = finding.cause == "expired" or bool(finding.pattern and PATTERNS[finding.pattern].varying)
        marked.append(each._replace(finding=replace(finding, side_effect=True)) if has_event and not is_own else each)
        is_swap = is_other_request and finding.cause in ("tools_changed", "system_changed")
        has_event |= each.is_seen and (is_swap or finding.cause == "model_changed" or finding.pattern == "compacted")
    return marked
