"""Names the text that varies where two openings part."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from breakwatch.core.causes import PATTERNS
from breakwatch.detector.prompts.diff import patterns
from breakwatch.detector.prompts.diff.changes import Change, PlacedSection, sections_at
from breakwatch.detector.prompts.diff.setup import setup_changes
from breakwatch.detector.prompts.parse.sections import Sections
from breakwatch.detector.prompts.workloads.opening import Opening
from breakwatch.providers import Kind, Role

_MAX_VALUE_CHARACTERS = 400  # more is a payload, not a clock or an id, and is not searched for one
_SMALL_SHARE = 0.1  # of the setup
_WELL_PAST_TOKENS = 256


class _Value(NamedTuple):
    """What one request has from the place where the two part, up to the next piece that both have."""

    placed: PlacedSection
    offset: int  # in its block
    length: int

    @property
    def text(self) -> str | None:
        section = self.placed.section
        start = self.offset - section.start
        return section.text and section.text[start : start + min(self.length, _MAX_VALUE_CHARACTERS)].rstrip()


def variations(opening: Opening, other: Opening, index: int, sections: Sections) -> list[Change]:
    """The changes from `other`, of which the first is at the piece `index`. They have a cause only in the setup."""
    old, new, position = other.turn.layout, opening.turn.layout, opening.block_at(index)
    if position < min(old.setup_end, new.setup_end) or old.setup_end != new.setup_end:
        differing = max(each.size_of(each.setup - (opening.setup & other.setup)) for each in (opening, other))
        is_in_tools = Role.TOOLS in (old.roles[position : position + 1], new.roles[position : position + 1])
        is_whole_block = old.setup_end != new.setup_end and index == opening.starts[position]
        is_edit = is_in_tools or is_whole_block or differing <= opening.size_of(opening.setup) * _SMALL_SHARE
        if is_edit and (changes := setup_changes(old, new, sections)):
            return changes
    if position >= min(old.end, new.end):
        return []
    now = _value_at(opening, index, other, sections)
    other_index = min(other.starts[position] + index - opening.starts[position], other.starts[position + 1] - 1)
    was = _value_at(other, other_index, opening, sections)
    change = Change(
        cause="system_changed" if position < new.setup_end else "out_of_order",
        pattern=_pattern_of(was, now),
        section=_name_of(opening, other, now, index, sections),
        zone=now.placed.zone,
        position=position,
        estimate_before=round(sum(opening.sizes[:index])),
        estimate=0,
        path=now.placed.placed.path,
        old=was.text,
        new=now.text,
        label=now.placed.placed.block.label,
    )
    if change.old is not None and change.new is not None:
        change.offset = now.offset + patterns.common_ends(change.old, change.new)[0]
    return [change]


def is_one_edit(recent: Sequence[Opening], changes: list[Change]) -> bool:
    """The latest requests agree well past the first change, so the template has just been changed."""
    if len(recent) < 2 or not changes or PATTERNS[changes[0].pattern].varying or PATTERNS[changes[0].pattern].is_slip:
        return False
    agreed = min(sum(newer.sizes[: newer.first_difference(older)]) for newer, older in pairwise(recent))
    if changes[0].zone != "history":
        return agreed >= recent[0].size_of(recent[0].setup) - 1
    return agreed > changes[0].estimate_before + _WELL_PAST_TOKENS


def is_renamed_file(opening: Opening, other: Opening, index: int) -> bool:
    position = opening.block_at(index)
    content = opening.hashes[opening.starts[position + 1] - 1]
    return opening.blocks[position].block.kind == Kind.FILE and content in other.all


def _value_at(opening: Opening, index: int, other: Opening, sections: Sections) -> _Value:
    position, offset = opening.block_at(index), opening.offset_of(index)
    block_end, end = opening.starts[position + 1], index + 1
    while end < block_end and opening.hashes[end] not in other.all:
        end += 1
    return _Value(_section_at(opening, position, offset, sections), offset, sum(opening.lengths[index:end]))


def _section_at(opening: Opening, position: int, offset: int, sections: Sections) -> PlacedSection:
    placed = sections_at(opening.turn.layout, position, sections)
    with_text = [each for each in placed if not each.section.is_meta] or placed
    return with_text[max(0, bisect_right(with_text, offset, key=lambda each: each.section.start) - 1)]


def _pattern_of(was: _Value, now: _Value) -> str:
    if max(was.length, now.length) > _MAX_VALUE_CHARACTERS:
        return "edited"
    if was.text is not None and now.text is not None:
        pattern = patterns.pattern_of(was.text, now.text) if was.text != now.text else "whitespace"
    else:
        pattern = patterns.pattern_of_shapes(was.placed.section.shapes, now.placed.section.shapes)
    return pattern if PATTERNS[pattern].varying else "edited"


def _name_of(opening: Opening, other: Opening, value: _Value, index: int, sections: Sections) -> str:
    """A heading that comes with the value, such as a document's own title, would name it differently each time."""
    named = value.placed
    if named.section.name and named.section.start >= value.offset and opening.hashes[index] not in other.all:
        if not value.offset:
            return "system" if named.zone != "history" else named.name.partition(" > ")[0]
        named = _section_at(opening, named.position, value.offset - 1, sections)
    return named.name
