"""Judges no further than a source lets us see.

Where the messages are unseen, only the figures are left: `judge_by_figures` compares the read with what the parent
cached, and names what is visible. Where some of the request is seen, the usual checks run, and `as_far_as_seen` takes
back each finding that rests on a part which is not. A loss that is left without a cause is `unexplained`.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from breakwatch.core.advice import unexplained_advice
from breakwatch.core.verdict import Finding
from breakwatch.core.words import span
from breakwatch.detector.judging import findings, thresholds
from breakwatch.detector.judging.outcome import Facts, Outcome
from breakwatch.detector.judging.scope import scope_changes
from breakwatch.detector.lineage.parents import Parent
from breakwatch.detector.parse.turn import Turn

_RESTS_ON = {
    "tools_changed": "tools",
    "system_changed": "system",
    **dict.fromkeys(("no_marker", "marker_dropped", "marker_misplaced", "lookback_exceeded"), "markers"),
}
_STATED_SETTINGS = ("effort", "agent")


def can_compare_content(turn: Turn, parent: Parent) -> bool:
    """Two sources write one prompt down in two ways, which would look like edits."""
    other = parent.turn
    if turn.view is None and other.view is None:
        return True
    if turn.lacks_messages or other.lacks_messages or (parent.is_by_id and not parent.is_summarised):
        return False
    ways = {(each.view and each.view.source, each.context.dialect) for each in (turn, other)}
    return len(ways) == 1


def judge_by_figures(facts: Facts, parent: Turn) -> Outcome:
    turn, rules, read = facts.turn, facts.turn.rules, facts.turn.measured_read
    event = turn.view and turn.view.event
    if read is None or parent.measured_read is None:
        return facts.nothing_lost()._replace(unjudged=turn.size - facts.read)
    is_uncached = not (parent.cached or turn.cached)
    target = min(parent.size if is_uncached else parent.cached, turn.size)
    if event == "summarised":  # the history was bound to go, so no more could be read than the session began with
        opening = facts.history.turn(turn.thread)
        target = min(target, opening.cached if opening else 0)
    if target < rules.minimum or target - read <= rules.rounding:
        return facts.nothing_lost()
    found = list(_visible_causes(turn, parent))
    is_chance = not rules.exact and read > 0 and target - read < thresholds.least_miss(rules)
    # How much of the old history a summary request or a shorter prompt holds cannot be told.
    is_other_prompt = turn.size < parent.size * (1 - thresholds.MARKER_ERROR) and event is None
    if is_chance or (event == "summary request" and read) or (is_other_prompt and not found):
        return facts.nothing_lost()._replace(unjudged=target - read)
    return Outcome(target, read, found or [_unexplained(turn, {*turn.unseen, *parent.unseen})])


def _visible_causes(turn: Turn, parent: Turn) -> Iterator[Finding]:
    """The first of them is the one that leads."""
    idle = 0 if turn.time is None or parent.time is None else turn.time - parent.time
    marks = [mark.lifetime for mark in parent.layout.breakpoints[-1:]]
    lifetime = marks[0] if marks else parent.context.lifetime or parent.rules.lifetime
    if idle > lifetime:
        yield findings.of_cause("expired", before=f"lifetime {span(lifetime)}", after=f"idle {span(idle)}")
        if turn.rules.exact or idle > turn.rules.max_lifetime:
            return
    for each in scope_changes(parent, turn, parent.layout.end + 1):
        if each.finding.cause != "setting_changed" and each.finding.section != "prompt_cache_key":
            yield each.finding
    for name in _STATED_SETTINGS if turn.context.dialect == parent.context.dialect else ():
        if parent.layout.settings.get(name) != turn.layout.settings.get(name):
            yield findings.of_setting(name, parent, turn)
    if event := turn.view and turn.view.event:
        pattern = "edited" if event == "edited" else "compacted"
        yield findings.of_cause("history_changed", pattern=pattern, section="messages", zone="history")


def as_far_as_seen(outcome: Outcome, facts: Facts, parent: Parent | None, other: Turn | None) -> Outcome:
    """`other` is the turn that it was compared with."""
    turn = facts.turn
    unseen = {*turn.unseen, *(other.unseen if other else ())}
    if not unseen or not outcome.findings:
        return outcome
    is_cut = parent is not None and _source_dropped_messages(turn, parent)

    def is_seen(finding: Finding) -> bool:
        if finding.cause == "history_changed" and finding.pattern != "compacted":
            return not is_cut
        return finding.cause != "provider_miss" and _RESTS_ON.get(finding.cause) not in unseen

    if kept := list(filter(is_seen, outcome.findings)):
        return outcome._replace(findings=[replace(kept[0], side_effect=False), *kept[1:]])
    if turn.measured_read is None:
        return facts.nothing_lost()._replace(unjudged=outcome.reusable - outcome.read)
    return outcome._replace(findings=[_unexplained(turn, unseen)])


def _source_dropped_messages(turn: Turn, parent: Parent) -> bool:
    """Text is gone from the history, and the provider's count did not fall to match."""
    old, new = parent.turn.layout, turn.layout
    gone = old.estimates[old.end] - new.estimates[min(parent.end, new.end)]
    unaccounted = turn.size - parent.turn.size - (new.estimate - old.estimate)
    return gone > 0 and unaccounted > gone / 2


def _unexplained(turn: Turn, unseen: Collection[str]) -> Finding:
    is_uncached = turn.rules.caching == "markers" and not turn.cached
    fix = unexplained_advice(turn.view.source if turn.view else "", unseen, is_uncached=is_uncached)
    return findings.of_cause("unexplained", fix=fix)
