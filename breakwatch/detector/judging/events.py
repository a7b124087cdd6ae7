"""One event can change much at once. Its other findings are *side effects*, which reports fold under it."""

from collections.abc import Sequence
from dataclasses import replace

from breakwatch.core.causes import PATTERNS
from breakwatch.core.verdict import Finding
from breakwatch.detector.judging import findings, thresholds
from breakwatch.detector.judging.outcome import Facts, Outcome
from breakwatch.detector.judging.scope import scope_changes
from breakwatch.detector.parse.turn import Turn

_OF_THE_SETUP = ("tools_changed", "system_changed")


def with_side_effects(found: Sequence[Finding], *, is_other_request: bool) -> list[Finding]:
    """`is_other_request` is for a summary request or a handoff, which has other tools or system text as a whole."""
    marked, event = [], None
    for finding in found:
        # A clock would break the next turn too.
        is_own = finding.cause == "expired" or (finding.pattern is not None and PATTERNS[finding.pattern].varying)
        marked.append(replace(finding, side_effect=True) if event and not is_own else finding)
        is_swap = is_other_request and finding.cause in _OF_THE_SETUP
        if is_swap or finding.cause == "model_changed" or finding.pattern == "compacted":
            event = finding
    return marked


def after_summary(facts: Facts, parent: Turn) -> Outcome:
    """The history was bound to go, so only the text that both turns sent can have been paid for again."""
    turn, old, new = facts.turn, parent.layout, facts.turn.layout
    earlier = {old.placed(position).block.digest for position in range(old.end)}
    blocks = [new.placed(position).block for position in range(new.end)]
    kept = turn.tokens(sum(block.estimate for block in blocks if block.digest in earlier))
    if turn.measured_read is None or kept - facts.read <= turn.rules.rounding + kept * thresholds.MARKER_ERROR:
        return facts.nothing_lost()
    summary = findings.at_position("history_changed", turn, new.setup_end + 1, pattern="compacted")
    others = [each.finding for each in scope_changes(parent, turn, old.end) if each.finding.cause == "model_changed"]
    return Outcome(kept, facts.read, with_side_effects([summary, *others], is_other_request=False))
