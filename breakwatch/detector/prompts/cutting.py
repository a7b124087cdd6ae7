"""Cuts a workload's requests into segments, wherever the set of requests that have the text changes.

That shows the template: which text is fixed, which belongs to a tenant or a document, and which varies. It needs only
the hashes of the pieces. Where text is kept, no cut falls inside a sentence or parts a label from what it labels.

A *mask* is a set of requests, as the bits of a number.
"""

import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, chain, groupby
from typing import NamedTuple

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from breakwatch.core.exchange import TENANT
from breakwatch.core.verdict import without_numbers
from breakwatch.detector.prompts.diff.changes import sections_at
from breakwatch.detector.prompts.diff.messages import shared_blocks
from breakwatch.detector.prompts.hashes import DIGEST_BYTES
from breakwatch.detector.prompts.parse.layout import Layout
from breakwatch.detector.prompts.parse.pieces import BLANK, Pieces, one_piece, pieces_of
from breakwatch.detector.prompts.parse.sections import Section
from breakwatch.detector.prompts.parse.shapes import SHAPES, gist_of, shapes_of
from breakwatch.detector.prompts.parse.texts import Texts
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.detector.prompts.prompt import Body, Segment, Segments, Tier
from breakwatch.providers import Kind, Part, Role

_NEARLY_ALL = 0.9  # of the requests. The others may be side requests, with a prompt of their own
_AS_WIDELY = 0.98  # as the rest of its block. An example that is drawn from a pool may be in nearly all by chance
_MIN_RUN_TOKENS = 32  # payloads share shorter stretches by chance
_MAX_LABEL_CHARACTERS = 24  # such as "Case file:"
_MIN_DOCUMENT_TOKENS = 128
_DOCUMENT_SHARE = 0.5  # of a request's text that is not fixed. A retrieved passage is less, and recurs by chance
_REQUESTS_WITH_DOCUMENTS = 0.8
_MAX_CUT_BLOCKS = 64  # of an opening's messages, and of those that a turn rewrites
_VALUE_TOKENS = 12  # of a clock or an id, where only its section's hashes are kept
_SHAPE = {name: index for index, (name, _) in enumerate(SHAPES)}
_ENDS_SENTENCE = re.compile(r"(?:[\r\n。।]|[.?!] )\Z")
_OPENS = re.compile(r"(?:.*[:：]|<[^/<>]*>|#+ .*|```\w+)\s*")
_CLOSES = re.compile(r"\s*(?:</[^<>]*>|```|\"{3}|'{3})\s*")


class _Passage(NamedTuple):
    """A section of the setup, or a whole block of a message."""

    name: str
    start: int  # in its block's text
    estimate: int
    pieces: Pieces
    section: Section | None = None


@dataclass(slots=True)
class _Stretch:
    first: int  # piece
    end: int
    mask: int
    is_heading: bool = False  # it goes wherever the next stretch goes, and is no part of that


@dataclass(slots=True)
class _Block:
    whole: Segment
    passages: list[_Passage]
    mask: int = 0


def bodies_of(turns: Sequence[Turn], texts: Texts, slips: set[str], is_deliberate: Callable[[str], bool]) -> list[Body]:
    """The turns are in the order of time. `slips` names the sections whose segments need an exact `gist`.

    A section that differs deliberately counts as fixed, so that no edit moves it.
    """
    return _Cutter(turns, texts, slips, is_deliberate).bodies()


def segment_text(segment: Segment, texts: Texts) -> str | None:
    """None if it was not kept."""
    if segment.origin is None:
        return segment.text
    item, rank, _ = segment.origin
    found = [section.text for section in texts.sections(item)[rank] if not section.is_meta]
    return None if None in found else "".join(filter(None, found))[slice(*segment.chars or (None,))]


class _Cutter:
    def __init__(
        self, turns: Sequence[Turn], texts: Texts, slips: set[str], is_deliberate: Callable[[str], bool]
    ) -> None:
        self._turns, self._texts, self._slips, self._is_deliberate = turns, texts, slips, cache(is_deliberate)
        self._by_id = {turn.id: turn for turn in turns}
        self._blocks: dict[bytes, _Block] = {}
        self._lines: dict[int, Pieces] = {}
        self._uncut: set[str] = set()  # the names of sections of which some version has no pieces
        self._peeled: dict[tuple[int, bool], int] = {}
        self._sent: list[list[_Block]] = []  # for each opening
        self._everyone = self._openings = 0
        self._tenants: dict[str, int] = defaultdict(int)
        self._masks: dict[int, int] = defaultdict(int)  # by the hash of a piece
        self._tiers: dict[int, Tier] = {}
        self._collect()

    def _collect(self) -> None:
        """A request that is sent again counts once, so that a flood of duplicates does not look like a template."""
        bits: dict[bytes, int] = {}
        roots: dict[int | None, int] = {}
        threads: dict[int, int] = defaultdict(int)
        for turn in self._turns:
            root = roots[turn.id] = roots.get(turn.parent, turn.id)
            threads[root] |= bits.setdefault(turn.layout.run.digests, 1 << len(bits))
        for turn in self._turns:
            layout, bit = turn.layout, bits[turn.layout.run.digests]
            self._everyone |= bit
            self._tenants[turn.provenance.tags.get(TENANT, "")] |= bit
            setup = self._add(layout, range(layout.setup_end), bit)
            if parent := self._by_id.get(turn.parent or 0):
                self._add_rewritten(parent.layout, layout, bits[parent.layout.run.digests], bit)
            elif not self._openings & bit:
                self._openings |= bit
                messages = range(layout.setup_end, layout.end)[:_MAX_CUT_BLOCKS]
                self._sent.append(setup + self._add(layout, messages, threads[turn.id]))
        passages: dict[int, tuple[Pieces, int]] = {}
        for block in self._blocks.values():
            block.passages = list(map(self._comparable, block.passages))
            for passage in block.passages:
                passages[id(passage.pieces)] = passage.pieces, passages.get(id(passage.pieces), (0, 0))[1] | block.mask
        for pieces, mask in passages.values():
            for piece in pieces.hashes:
                self._masks[piece] |= mask

    def _add_rewritten(self, old: Layout, new: Layout, old_bit: int, new_bit: int) -> None:
        """Both versions of a message that changed are cut, so that an edit can tell which lines are new."""
        shared = shared_blocks(old, new)
        if (count := old.end - old.setup_end - shared) > 0:
            for layout, other, bit in ((old, new, old_bit), (new, old, new_bit)):
                positions = range(layout.setup_end + shared, layout.end)[:count]
                changed = [at for at in positions if layout.digests_of(at, at + 1) not in other.run.digests]
                self._add(layout, changed[:_MAX_CUT_BLOCKS], bit)

    def _add(self, layout: Layout, positions: Sequence[int], mask: int) -> list[_Block]:
        blocks = []
        for position in positions:
            digest = layout.run.digests[position * DIGEST_BYTES : (position + 1) * DIGEST_BYTES]
            if (block := self._blocks.get(digest)) is None:
                whole = Segment.of(layout.placed(position), layout.run.estimates[position])
                block = self._blocks[digest] = _Block(whole, list(self._passages(layout, position)))
            block.mask |= mask
            blocks.append(block)
        return blocks

    def _passages(self, layout: Layout, position: int) -> Iterator[_Passage]:
        placed = layout.placed(position)
        is_text, estimate = placed.block.kind == Kind.TEXT, layout.run.estimates[position]
        if position >= layout.setup_end:
            pieces = self._texts.pieces([placed.item])[placed.item.key][placed.rank] if is_text else None
            yield _Passage("", 0, estimate, pieces or one_piece(placed.block))
            return
        found = [found for found in sections_at(layout, position, self._texts.sections) if not found.section.is_meta]
        if not (is_text and found):
            name, section = (found[0].name, found[0].section) if found else ("system", None)
            yield _Passage(without_numbers(name), 0, estimate, one_piece(placed.block), section)
            return
        ends = [*(later.estimate_before for later in found[1:]), layout.estimates[position + 1]]
        for number, (here, end) in enumerate(zip(found, ends, strict=True)):
            section, name = here.section, without_numbers(here.name)
            if section.exact not in self._lines and section.text is not None:
                self._lines[section.exact] = pieces_of(Part(Role.SYSTEM, Kind.TEXT, section.text))
            elif section.exact not in self._lines:
                stored = self._texts.pieces([placed.item])[placed.item.key][placed.rank]
                stop = found[number + 1].section.start if found[number + 1 :] else sum(stored.lengths)
                if stored != one_piece(placed.block) and (pieces := _between(stored, section.start, stop)).hashes:
                    self._lines[section.exact] = pieces
            if section.exact not in self._lines:
                self._uncut.add(name)
            pieces = self._lines.get(section.exact) or one_piece(placed.block)
            yield _Passage(name, section.start, max(0, end - here.estimate_before), pieces, section)

    def _comparable(self, passage: _Passage) -> _Passage:
        """Under `hashes`, only an opening has pieces. A later version of a section counts as a value and the rest."""
        if passage.name not in self._uncut or (section := passage.section) is None:
            return passage
        if not section.shapes or passage.estimate <= _VALUE_TOKENS + _MIN_RUN_TOKENS:
            return passage._replace(pieces=Pieces([section.exact], [1]))
        hashes = [section.exact, section.shapes[_SHAPE["counter"]]]
        return passage._replace(pieces=Pieces(hashes, [_VALUE_TOKENS, passage.estimate - _VALUE_TOKENS]))

    def _tier(self, mask: int) -> Tier:
        if mask not in self._tiers:
            is_fixed = _has_nearly_all(mask, self._everyone) and _has_nearly_all(mask, self._openings)
            tenants = [tenant for tenant in self._tenants.values() if mask & tenant]
            is_tenants = len(self._tenants) > 1 and all(_has_nearly_all(mask, tenant) for tenant in tenants)
            recurs = (mask & self._openings).bit_count() > 1
            self._tiers[mask] = Tier.FIXED if is_fixed else Tier.TENANT if is_tenants and recurs else Tier.OWN
        return self._tiers[mask]

    def bodies(self) -> list[Body]:
        known: dict[tuple[int, str], list[_Stretch]] = {}
        stretches: dict[bytes, list[tuple[_Passage, _Stretch]]] = defaultdict(list)
        for digest, block in self._blocks.items():
            for passage in block.passages:
                if (key := (id(passage.pieces), passage.name)) not in known:
                    known[key] = self._stretches(passage, block.whole)
                stretches[digest] += [(passage, stretch) for stretch in known[key]]
        documents = self._documents(stretches)
        cut: dict[bytes, Segments] = {}
        taken: set[tuple[bytes, ...]] = set()
        for digest, block in self._blocks.items():
            segments = list(self._segments(block.whole, stretches[digest], documents))
            if (contents := tuple(segment.content for segment in segments)) in taken:  # only blanks tell it apart
                segments[-1] = replace(segments[-1], content=digest).placed(segments[-1].starts)
            taken.add(contents)
            cut[digest] = tuple(segments)
        return _assembled(self._turns, cut)

    def _documents(self, stretches: dict[bytes, list[tuple[_Passage, _Stretch]]]) -> set[int]:
        """The masks of the text that is `Tier.SHARED`. A program can place it only if it is usual to have some."""
        found = []
        for blocks in self._sent:
            sizes: dict[int, float] = defaultdict(float)
            for passage, stretch in chain.from_iterable(stretches[block.whole.content] for block in blocks):
                if self._tier(stretch.mask) == Tier.OWN:
                    sizes[stretch.mask] += _tokens(passage, stretch)
            mask = max(sizes, key=sizes.__getitem__, default=0)
            least = max(_MIN_DOCUMENT_TOKENS, sum(sizes.values()) * _DOCUMENT_SHARE)
            found += [mask] if (mask & self._openings).bit_count() > 1 and sizes[mask] >= least else []
        return set(found) if len(found) >= len(self._sent) * _REQUESTS_WITH_DOCUMENTS else set()

    def _stretches(self, passage: _Passage, whole: Segment) -> list[_Stretch]:
        """Short runs in a row become one stretch, which joins its neighbours if it is only their frame."""
        hashes = passage.pieces.hashes
        masks = list(map(self._masks.__getitem__, hashes))
        if masks.count(masks[0]) == len(masks):
            return [_Stretch(0, len(masks), masks[0])]
        text = [at for at, piece in enumerate(hashes) if piece != BLANK]
        starts = [next(run) for _, run in groupby(text, masks.__getitem__)]
        ends = [*starts[1:], len(masks)]
        runs = [
            _Stretch(first if number else 0, end, masks[first])
            for number, (first, end) in enumerate(zip(starts, ends, strict=True))
        ]
        is_long = {run.first: _tokens(passage, run) >= _MIN_RUN_TOKENS for run in runs}
        if " > " in passage.name:  # a heading stays with the fixed text under it
            least = runs[0].mask.bit_count() * _AS_WIDELY
            keeps_opening = any(is_long[run.first] and run.mask.bit_count() >= least for run in runs)
        else:
            keeps_opening = sum(passage.pieces.lengths[: runs[0].end]) > _MAX_LABEL_CHARACTERS
        is_long[0] |= keeps_opening and self._tier(runs[0].mask) == Tier.FIXED
        joined: list[_Stretch] = []
        for run in runs:
            if joined and not (is_long[run.first] or is_long[joined[-1].first]):
                joined[-1] = _Stretch(joined[-1].first, run.end, joined[-1].mask & run.mask)
            else:
                joined.append(run)
        for at, run in enumerate(joined):
            beside = [other.mask for other in joined[max(0, at - 1) : at + 2] if other is not run]
            if at and hashes[run.end - 1] == BLANK != hashes[run.first - 1]:  # it ends a paragraph, as a label may
                beside = beside[:1]
            if not is_long[run.first] and beside and all(mask & run.mask == mask for mask in beside):
                widest = max(beside, key=int.bit_count)
                run.mask = widest if all(mask & widest == mask for mask in beside) else beside[0]
                run.is_heading = not at and " > " in passage.name
        return self._at_sentence_ends(_merged(joined), passage, whole)

    def _at_sentence_ends(self, stretches: list[_Stretch], passage: _Passage, whole: Segment) -> list[_Stretch]:
        """Each cut moves into the side that is shared more, so that it falls alike in all requests."""
        at = 1
        while at < len(stretches):
            before, after = stretches[at - 1 : at + 1]
            is_backward = before.mask.bit_count() >= after.mask.bit_count()
            if (key := (passage.pieces.hashes[after.first - is_backward], is_backward)) not in self._peeled:
                self._peeled[key] = self._pieces_to_peel(passage, whole, after.first, is_backward=is_backward)
            cut = after.first + self._peeled[key] * (-1 if is_backward else 1)
            before.end = after.first = min(max(cut, before.first), after.end)
            at += 1
        return _merged([stretch for stretch in stretches if stretch.end > stretch.first])

    def _pieces_to_peel(self, passage: _Passage, whole: Segment, cut: int, *, is_backward: bool) -> int:
        if (text := segment_text(whole, self._texts)) is None:
            return 0
        offsets, at = list(accumulate(passage.pieces.lengths, initial=passage.start)), cut
        while 0 < at < len(offsets) - 1:
            before, after = text[offsets[at - 1] : offsets[at]], text[offsets[at] : offsets[at + 1]]
            is_label = _OPENS.fullmatch(before) and (at > 1 or " > " not in passage.name)
            if _ENDS_SENTENCE.search(before) and not (is_label if is_backward else _CLOSES.fullmatch(after)):
                break
            at += -1 if is_backward else 1
        return abs(at - cut)

    def _segments(
        self, whole: Segment, stretches: list[tuple[_Passage, _Stretch]], documents: set[int]
    ) -> Iterator[Segment]:
        ends = [round(end) for end in accumulate(_tokens(*pair) for pair in stretches)]
        ends[-1] = whole.estimate
        widest = max((pair[1].mask.bit_count() for pair in stretches if _tokens(*pair) >= _MIN_RUN_TOKENS), default=0)
        for number, (passage, stretch) in enumerate(stretches):
            hashes, lengths = (column[stretch.first : stretch.end] for column in passage.pieces)
            content = xxh3_128_digest(array("Q", [*hashes, *lengths]).tobytes() + whole.role.encode())
            start = passage.start + sum(passage.pieces.lengths[: stretch.first])
            tier = Tier.SHARED if stretch.mask in documents else self._tier(stretch.mask)
            if tier == Tier.FIXED and stretch.mask.bit_count() < widest * _AS_WIDELY:
                tier = Tier.OWN
            is_changing_tool = whole.role == Role.TOOLS and tier != Tier.FIXED
            yield whole.part(
                content,
                max(0, ends[number] - (ends[number - 1] if number else 0)),
                is_first=not number,
                chars=(start, start + sum(lengths)) if len(stretches) > 1 else None,
                name=passage.name,
                trimmed=hash(tuple(filter(BLANK.__ne__, hashes))),
                tier=Tier.FIXED if self._is_deliberate(passage.name) else tier,
                gist=_gist(passage.section, is_exact=passage.name in self._slips) if passage.section else 0,
                timeless=_timeless(passage.section) if passage.section and is_changing_tool else 0,
            )


def _gist(section: Section, *, is_exact: bool) -> int:
    if is_exact and section.text is not None:
        return gist_of(section.text)
    return section.shapes[_SHAPE["reordered"]] if is_exact and section.shapes else section.trimmed


def _timeless(section: Section) -> int:
    shapes = section.shapes if section.text is None else shapes_of(section.text)
    return shapes[_SHAPE["timestamp"]] if shapes else 0


def _has_nearly_all(mask: int, of: int) -> bool:
    return (mask & of).bit_count() >= of.bit_count() * _NEARLY_ALL


def _tokens(passage: _Passage, stretch: _Stretch) -> float:
    lengths = passage.pieces.lengths
    is_whole = stretch.end - stretch.first == len(lengths)
    return passage.estimate if is_whole else passage.estimate * sum(lengths[stretch.first : stretch.end]) / sum(lengths)


def _merged(stretches: list[_Stretch]) -> list[_Stretch]:
    runs = (list(run) for _, run in groupby(stretches, lambda stretch: (stretch.mask, stretch.is_heading)))
    return [_Stretch(run[0].first, run[-1].end, run[0].mask, run[0].is_heading) for run in runs]


def _between(pieces: Pieces, start: int, end: int) -> Pieces:
    offsets = accumulate(pieces.lengths, initial=0)
    inside = [at for at, offset in zip(range(len(pieces.lengths)), offsets, strict=False) if start <= offset < end]
    return Pieces([pieces.hashes[at] for at in inside], [pieces.lengths[at] for at in inside])


def _assembled(turns: Sequence[Turn], cut: dict[bytes, Segments]) -> list[Body]:
    """A turn that only adds messages shares its parent's segments, so that the cost is that of the new ones."""
    bodies: dict[int | None, tuple[Layout, Body]] = {}
    setups: dict[int, list[Segment]] = {}

    def segments(layout: Layout, start: int, end: int) -> Iterator[Segment]:
        for position in range(start, end):
            whole = Segment.of(layout.placed(position), layout.run.estimates[position])
            parts = cut.get(whole.content, (whole,))
            if parts[0].origin == whole.origin:
                yield from parts
            else:  # the same block in another item
                yield replace(parts[0], origin=whole.origin, starts=whole.starts)
                yield from (replace(part, origin=whole.origin) for part in parts[1:])

    for turn in turns:
        layout, start, kept = turn.layout, turn.layout.setup_end, Segments()
        if id(layout.setup) not in setups:
            setups[id(layout.setup)] = list(segments(layout, 0, start))
        if turn.parent in bodies:
            old, body = bodies[turn.parent]
            if (shared := shared_blocks(old, layout)) == old.end - old.setup_end:
                start, kept = start + shared, body.messages
        bodies[turn.id] = layout, Body(setups[id(layout.setup)], (*kept, *segments(layout, start, layout.end)))
    return [body for _, body in bodies.values()]
