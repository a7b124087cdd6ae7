"""The faults of markers: repeated text that none covered, and an entry that none leads back to."""

from collections.abc import Iterator
from dataclasses import replace

from breakwatch.core.verdict import Finding
from breakwatch.detector.judging import findings, thresholds
from breakwatch.detector.judging.bases.basis import Basis
from breakwatch.detector.judging.facts import Facts
from breakwatch.providers import Kind


def marker_faults(facts: Facts, basis: Basis) -> Iterator[tuple[Finding, int]]:
    """Each with the read that it allows."""
    turn, old, new, end = facts.turn, basis.earlier.layout, facts.turn.layout, basis.end
    is_mended_by_order = basis.case in ("order", "file")  # whose advice says to mark the fixed text too
    if basis.reusable > basis.cached and not (is_mended_by_order and (new.markers or not turn.marker_name)):
        yield replace(_uncovered(facts, basis), side_effect=is_mended_by_order), basis.cached
    if basis.is_opening or not (basis.cached and basis.has_places and turn.marker_name) or new.inferred or old.inferred:
        return
    is_intact = old.digests_of(0, end) == new.digests_of(0, end)
    left_the_messages = end > old.setup_end and new.cached_end <= new.setup_end < new.end
    if not new.cached_end or left_the_messages or (is_intact and new.cached_end < end):
        yield findings.at_position("marker_dropped", basis.earlier, end), min(facts.expected.tokens, facts.read)
    elif is_intact and end not in new.prefix.probes():
        yield lookback_exceeded(facts, end), min(facts.expected.tokens, facts.read)


def lookback_exceeded(facts: Facts, end: int) -> Finding:
    turn = facts.turn
    nearest = min(mark.position for mark in turn.layout.breakpoints if mark.position >= end)
    case = "explicit" if turn.context.explicit_only else None
    after = f"{nearest - end} blocks since the last entry"
    return findings.at_position("lookback_exceeded", turn, nearest, after=after, case=case)


def _uncovered(facts: Facts, basis: Basis) -> Finding:
    turn, layout, marks = facts.turn, facts.turn.layout, sorted(facts.turn.layout.markers)
    later = next((at for at in marks if at >= basis.repeats_to), 0)
    outside = next((each.field.name for each in layout.uncached), None)
    ignored = "marker on an image" if layout.kinds.endswith(Kind.RESULT_WITH_IMAGE) else "last marker ignored"
    # Each is a test, a cause, a case of its advice, and the position to point at. The first that holds is given.
    rows = (
        (turn.context.named_cache, "no_marker", "named cache", layout.end),
        (outside, "no_marker", "instructions", 0),
        (not marks, "no_marker", None, 0),
        (basis.is_opening and later, "marker_misplaced", None, later),
        (basis.is_opening, "no_marker", None, basis.repeats_to),
        (layout.end in marks, "provider_miss", ignored, layout.end),
        (later and layout.cached_end > layout.setup_end, "marker_misplaced", "behind", layout.cached_end),
        (len(marks) >= thresholds.MOST_MARKERS, "marker_misplaced", "none left", layout.cached_end),
        (True, "no_marker", "history", layout.end),
    )
    cause, case, position = next(row[1:] for row in rows if row[0])
    fields = {"section": outside, "path": outside} if outside else {}
    if cause == "marker_misplaced" and basis.is_opening:  # what varies before the marker is what the user will look for
        shown = map(findings.of_change, basis.changes()[:1])
        fields = {name: getattr(each, name) for each in shown for name in ("section", "before", "after")}
    values = {"marker": turn.marker_name}
    return findings.at_position(
        cause, turn, position, case=case, between_requests=basis.advice, values=values, **fields
    )
