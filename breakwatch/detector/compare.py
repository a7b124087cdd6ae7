"""Finds what changed between two prompts: which section, in what way, and how early in the cache."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rapidfuzz.distance import Indel

from breakwatch.detector import patterns, tokens
from breakwatch.detector.blocks import RESULTS, Item, Kind, Role
from breakwatch.detector.layout import Layout, Slot
from breakwatch.detector.sections import META, Section
from breakwatch.exchange import Label
from breakwatch.verdict import Zone

Sections = Callable[[Item], Sequence[Sequence[Section]]]

MAX_CHANGES = 16  # examined in each of tools, system and history; more would say nothing new
MAX_PLACEHOLDER_TOKENS = 60
_MAX_ALIGNED = 20_000  # past this the alignment's table would be too large, so the rest counts as replaced
_KIND_NAMES = {
    Kind.CALL: "tool call",
    Kind.RESULT: "tool result",
    Kind.RESULT_WITH_IMAGE: "tool result",
    Kind.THINKING: "thinking",
    Kind.IMAGE: "image",
    Kind.FILE: "file",
    Kind.BILLING: "billing line",
    Kind.COMPACTION: "summary",
}
_ROLE_NAMES = {Role.USER: "user", Role.ASSISTANT: "assistant", Role.SYSTEM: "system", Role.TOOLS: "tools"}


class Piece(NamedTuple):
    """A section in its place."""

    section: Section
    slot: Slot
    position: int  # of its block
    weight_before: int  # of the whole prompt before it
    name: str
    zone: Zone


@dataclass(slots=True)
class Change:
    cause: str
    pattern: str
    section: str
    zone: Zone
    position: int  # the earlier prompt's first block that is affected
    weight_before: int  # of the earlier prompt, up to the change
    weight: int  # of the text that differs
    path: str | None
    offset: int | None = None
    old: str | None = None  # the whole section, where its text is kept
    new: str | None = None
    label: Label | None = None


def pieces_of(layout: Layout, position: int, sections: Sections) -> list[Piece]:
    slot = layout.slot(position)
    weight, pieces = layout.totals[position], []
    for section in sections(slot.item)[slot.rank]:
        zone: Zone = "history"
        if position < layout.setup_end:
            is_static = slot.block.role == Role.TOOLS or (position < layout.static_end and not section.dynamic)
            zone = "static" if is_static else "dynamic"
        pieces.append(Piece(section, slot, position, weight, _name(layout, position, slot, section), zone))
        weight += section.weight
    return pieces


def _name(layout: Layout, position: int, slot: Slot, section: Section) -> str:
    block = slot.block
    if position >= layout.setup_end:
        if section.text is None:
            return f"{slot.field.name}[{slot.element}]"
        return f"messages > {section.name or _KIND_NAMES.get(block.kind) or _ROLE_NAMES[block.role]}"
    if block.role == Role.TOOLS:
        return f"tools > {block.name}"
    if name := section.name or _KIND_NAMES.get(block.kind):
        return f"system > {name}"
    number = layout.roles.count(Role.SYSTEM, 0, position + 1)
    return "system > after the boundary" if section.dynamic else f"system > block {number}" if number > 1 else "system"


def hunks(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[tuple[range, range]]:
    """The stretches of `old` and `new` that lie between their common elements."""
    numbers: dict[Hashable, int] = {}
    a, b = ([numbers.setdefault(key, len(numbers)) for key in keys] for keys in (old, new))
    skip = next(
        (index for index, pair in enumerate(zip(a, b, strict=False)) if pair[0] != pair[1]), min(len(a), len(b))
    )
    i = j = skip
    for block in Indel.opcodes(a[skip : skip + _MAX_ALIGNED], b[skip : skip + _MAX_ALIGNED]):
        if block.tag == "equal":
            if (i, j) != (skip + block.src_start, skip + block.dest_start):
                yield range(i, skip + block.src_start), range(j, skip + block.dest_start)
            i, j = skip + block.src_end, skip + block.dest_end
    if (i, j) != (len(a), len(b)):
        yield range(i, len(a)), range(j, len(b))


def setup_changes(old: Layout, new: Layout, sections: Sections) -> list[Change]:
    """The changes to tools and system text, in cache order."""
    if old.digests_of(0, old.setup_end) == new.digests_of(0, new.setup_end):
        return []
    changes = [*_tool_changes(old, new, sections), *_system_changes(old, new, sections)]
    return sorted(changes, key=lambda change: change.weight_before)


def _positions(layout: Layout, role: str) -> list[int]:
    return [position for position, slot in enumerate(layout.setup) if slot.block.role == role]


def _tool_changes(old: Layout, new: Layout, sections: Sections) -> Iterator[Change]:
    before, after = ({slot.block.name: position for position, slot in _tools(layout)} for layout in (old, new))
    end = max(before.values(), default=old.tools_end - 1) + 1
    if [slot.block.digest for _, slot in _tools(old)] == [slot.block.digest for _, slot in _tools(new)]:
        return

    def whole_tools(pattern: str, names: list[str], layout: Layout, position: int) -> Change:
        slots = [layout.setup[(after if layout is new else before)[name]] for name in names]
        has_text = sections(slots[0].item)[slots[0].rank][0].text is not None
        return Change(
            "tools_changed",
            pattern,
            "tools" if pattern == "reordered" or (len(names) > 1 and not after) else f"tools > {names[0]}",
            "static",
            position,
            old.totals[position],
            0 if pattern == "reordered" else sum(slot.block.weight for slot in slots),
            slots[0].path,
            old="\n".join(before) if has_text else None,
            new="\n".join(after) if has_text else None,
        )

    found = []
    if removed := [name for name in before if name not in after]:
        found.append(whole_tools("removed", removed, old, before[removed[0]]))
    if added := [name for name in after if name not in before]:
        later = (before[name] for name in after if name in before and after[name] > after[added[0]])
        found.append(whole_tools("added", added, new, next(later, end)))
    kept = zip([name for name in before if name in after], [name for name in after if name in before], strict=True)
    if displaced := next(((was, now) for was, now in kept if was != now), None):
        found.append(whole_tools("reordered", [displaced[1]], new, before[displaced[0]]))
    edited = [n for n in before if n in after and old.setup[before[n]].block != new.setup[after[n]].block]
    for name in edited[:MAX_CHANGES]:
        was, now = pieces_of(old, before[name], sections)[0], pieces_of(new, after[name], sections)[0]
        if was.section.exact != now.section.exact:
            found.append(edit("tools_changed", was, now))
    # Nothing is found only if tools that share a name differ.
    yield from found or [whole_tools("edited", list(after), new, min(before.values()))]


def _tools(layout: Layout) -> list[tuple[int, Slot]]:
    return [(position, layout.setup[position]) for position in _positions(layout, Role.TOOLS)]


def _system_changes(old: Layout, new: Layout, sections: Sections) -> list[Change]:
    was, now = _positions(old, Role.SYSTEM), _positions(new, Role.SYSTEM)
    if [old.setup[at].block.digest for at in was] == [new.setup[at].block.digest for at in now]:
        return []
    before = [piece for position in was for piece in pieces_of(old, position, sections)]
    after = [piece for position in now for piece in pieces_of(new, position, sections)]
    end = was[-1] + 1 if was else old.tools_end
    return section_changes("system_changed", before, after, end, old.totals[end])


def section_changes(cause: str, before: list[Piece], after: list[Piece], end: int, weight: int) -> list[Change]:
    """Compares two runs of sections that are known to differ. `end` and `weight` say where `before` ends."""
    changes: list[Change] = []
    old_cores, new_cores = ([piece.section.core for piece in pieces] for pieces in (before, after))
    stretches = list(hunks(old_cores, new_cores))
    gone = {old_cores[index] for indexes, _ in stretches for index in indexes}
    shuffled = gone & {new_cores[index] for _, indexes in stretches for index in indexes}
    if shuffled:
        was, now = (
            pieces[min(indexes.start, len(pieces) - 1)]
            for pieces, indexes in zip((before, after), stretches[0], strict=True)
        )
        change = whole(cause, "reordered", now, was.position, was.weight_before)
        change.weight = 0
        if now.section.text is not None:
            change.old, change.new = ("\n".join(piece.name for piece in pieces) for pieces in (before, after))
        changes.append(change)
    for old_indexes, new_indexes in stretches:
        if len(changes) >= MAX_CHANGES:
            changes[-1].weight += sum(before[index].section.weight for index in old_indexes)
            continue
        olds = [before[index] for index in old_indexes if old_cores[index] not in shuffled]
        news = [after[index] for index in new_indexes if new_cores[index] not in shuffled]
        follows = before[old_indexes.start] if old_indexes.start < len(before) else None
        place = (follows.position, follows.weight_before) if follows else (end, weight)
        # Text added to the end of a block changes that block.
        if news and old_indexes.start and new_indexes.start and after[new_indexes.start - 1].slot == news[0].slot:
            place = before[old_indexes.start - 1].position, place[1]
        for old, new in _pairs(olds, news):
            if old and new:
                changes.append(edit(cause, old, new))
            elif old:
                changes.append(whole(cause, "removed", old, old.position, old.weight_before))
            elif new:
                changes.append(whole(cause, "added", new, *place))
    if changes:
        return sorted(changes, key=lambda change: change.weight_before)
    pairs = list(zip(before, after, strict=True))
    if blanks := [(was, now) for was, now in pairs if was.section.exact != now.section.exact]:
        return [edit(cause, *blanks[0])]
    # The same sections, cut into blocks differently or under another role.
    was, now = next(((a, b) for a, b in pairs if a.slot.block.digest != b.slot.block.digest), pairs[0])
    return [whole(cause, "moved", now, was.position, was.weight_before)]


def _pairs(olds: list[Piece], news: list[Piece]) -> Iterator[tuple[Piece | None, Piece | None]]:
    """Pairs by name, then in order where a heading itself changed."""
    by_name: dict[tuple[str, bool], deque[Piece]] = defaultdict(deque)
    for piece in news:
        by_name[piece.section.name, piece.section.start == META].append(piece)
    alone = []
    for was in olds:
        if same_name := by_name[was.section.name, was.section.start == META]:
            yield was, same_name.popleft()
        else:
            alone.append(was)
    others = deque(sorted((piece for rest in by_name.values() for piece in rest), key=lambda p: p.weight_before))
    for was in alone:
        renamed = others and edit("", was, others[0]).weight < was.section.weight / 2
        yield was, others.popleft() if renamed else None
    yield from ((None, now) for now in others)


def whole(cause: str, pattern: str, piece: Piece, position: int, weight_before: int) -> Change:
    text, start = piece.section.text, piece.section.start
    change = Change(
        cause, pattern, piece.name, piece.zone, position, weight_before, piece.section.weight, piece.slot.path
    )
    change.label = piece.slot.block.label
    if text is not None:
        change.offset = None if start == META else start
        change.old, change.new = (text, "") if pattern == "removed" else ("", text)
    return change


def edit(cause: str, was: Piece, now: Piece) -> Change:
    old, new = was.section, now.section
    weight = max(old.weight, new.weight)
    change = Change(cause, "edited", now.name, now.zone, was.position, was.weight_before, weight, now.slot.path)
    change.label = now.slot.block.label
    if old.text is None or new.text is None:
        change.pattern = patterns.pattern_of_shapes(old.shapes, new.shapes)
    else:
        head, tail = patterns.common_ends(old.text, new.text)
        change.pattern, change.old, change.new = patterns.pattern_of(old.text, new.text), old.text, new.text
        if new.start != META:
            change.offset = new.start + head
            change.weight_before += tokens.estimate(old.text[:head])
        change.weight = _differing(old.text[head : len(old.text) - tail], new.text[head : len(new.text) - tail])
    if change.pattern != "edited":
        change.weight = min(change.weight, MAX_PLACEHOLDER_TOKENS, weight // 4)
    elif cause == "history_changed" and _is_cleared(was, now):
        change.pattern = "cleared"
    return change


def _differing(old: str, new: str) -> int:
    """The weight of the lines that only one of the two has."""
    old_lines, new_lines = set(old.splitlines()), set(new.splitlines())
    return max(tokens.estimate("\n".join(lines)) for lines in (old_lines - new_lines, new_lines - old_lines))


def _is_cleared(was: Piece, now: Piece) -> bool:
    old, new = was.section, now.section
    if old.start == META:
        return False
    if was.slot.block.kind in RESULTS + Kind.CALL:
        return new.weight * 2 <= old.weight
    return now.slot.block.weight <= min(MAX_PLACEHOLDER_TOKENS, was.slot.block.weight // 8)
