"""Cuts a request so that each change from another is a segment of its own, which an edit can undo by itself.

A block that differs is cut into sections, and a section into its change and the text on each side.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from msgspec.structs import replace

from breakwatch.core.causes import PATTERNS
from breakwatch.core.verdict import without_numbers
from breakwatch.detector.prompts.diff.changes import Change, sections_at, tool_name
from breakwatch.detector.prompts.hashes import DIGEST_BYTES, digest_of
from breakwatch.detector.prompts.parse.sections import Sections
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.detector.prompts.prompt import Body, Segment, Start, Tier
from breakwatch.providers import Role


def body_cut_at(changes: Sequence[Change], turn: Turn, pair: tuple[Turn, Turn], sections: Sections) -> Body:
    """The `changes` lie between the `pair`, the earlier first. `turn` is one of those, or an older request."""
    layout, earlier, setup = turn.layout, pair[0], list[Segment]()
    old, new = (other.layout.digests_of(0, other.layout.setup_end) for other in pair)
    for position, placed in enumerate(layout.setup):
        if placed.block.digest in old and placed.block.digest in new:
            name = f"tools > {tool_name(layout, position)}" if placed.block.role == Role.TOOLS else "unchanged"
            setup.append(Segment.of(placed, layout.run.estimates[position], without_numbers(name), Tier.FIXED))
        else:
            setup += _sections(sections, turn, earlier, position, changes)
    run = layout.run.between(layout.setup_end)
    digests, starts = run.block_digests(), [Start.BLOCK] * (layout.end + 1)
    for start in layout.starts:
        starts[start] = Start.ITEM
    messages = list(map(Segment, digests, digests, run.roles, run.kinds, run.estimates, starts[layout.setup_end :]))
    for change in [change for change in changes if change.zone == "history" and turn in pair][:1]:
        at, start = change.position - earlier.layout.setup_end, earlier.layout.estimates[change.position]
        if change.cause == "out_of_order":  # only the edit for that asks which messages are fixed
            messages[:at] = [replace(segment, tier=Tier.FIXED) for segment in messages[:at]]
        if 0 <= at < len(messages) and (change.cause == "out_of_order" or change.estimate_before > start):
            messages[at : at + 1] = _around(change, messages[at], start)
    return Body(setup, messages)


def _sections(
    sections: Sections, turn: Turn, earlier: Turn, position: int, changes: Sequence[Change]
) -> Iterator[Segment]:
    layout = turn.layout
    whole = Segment.of(layout.placed(position), layout.run.estimates[position])
    found = sections_at(layout, position, sections)
    ends = [*(later.estimate_before for later in found[1:]), layout.estimates[position + 1]]
    for number, (here, end) in enumerate(zip(found, ends, strict=True)):
        is_changed = (
            change
            for change in changes
            if (here.place in change.old_places and turn is earlier)
            or (without_numbers(change.section) == without_numbers(here.name) and change.zone != "history")
        )
        change = next(is_changed, None)
        segment = whole.part(
            here.section.exact.to_bytes(DIGEST_BYTES),
            max(0, end - here.estimate_before),
            is_first=not number,
            name=without_numbers(change.section if change and here.role != Role.TOOLS else here.name),
            tier=Tier.OWN if change else Tier.FIXED,
            gist=here.section.trimmed,
        )
        start = _section_start(sections, earlier, change) if change else None
        if change and start is not None and here.role != Role.TOOLS:
            yield from _around(change, replace(segment, gist=1) if PATTERNS[change.pattern].is_slip else segment, start)
        else:
            yield (
                replace(segment, gist=1)
                if change and change.old_places and PATTERNS[change.pattern].is_slip
                else segment
            )


def _section_start(sections: Sections, earlier: Turn, change: Change) -> int | None:
    """The estimate before the section that a change lies in. None if the change is to whole sections."""
    if bool(change.old_places) != bool(change.new_places) or change.position >= earlier.layout.end:
        return None
    starts = (found.estimate_before for found in sections_at(earlier.layout, change.position, sections))
    return max(takewhile(change.estimate_before.__ge__, starts), default=change.estimate_before)


def _around(change: Change, segment: Segment, start: int) -> list[Segment]:
    head = min(max(0, change.estimate_before - start), segment.estimate)
    middle = min(max(1, change.estimate), segment.estimate - head)
    parts = (
        (digest_of(f"before {change.section}"), head, Tier.FIXED),
        (segment.content, middle, Tier.OWN),
        (digest_of(f"after {change.section}"), segment.estimate - head - middle, Tier.FIXED),
    )
    return [segment.part(content, size, is_first=not at, tier=tier) for at, (content, size, tier) in enumerate(parts)]
