"""What the detector knows of items' text: their sections and their pieces. Each is worked out only when needed."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from cachetools import Cache

from breakwatch.core.exchange import ContentMode
from breakwatch.detector.memos import memo
from breakwatch.detector.prompts.blocks import Item
from breakwatch.detector.prompts.parse.passages import Passage
from breakwatch.detector.prompts.parse.pieces import Pieces, is_cut, one_piece, pieces_of
from breakwatch.detector.prompts.parse.sections import Content, Outline, Source, outline_of
from breakwatch.detector.prompts.parse.setups import PlacedBlock

_MAX_REMEMBERED_TOKENS = 1_000_000
_MAX_REMEMBERED_PIECES = 1_000_000
_MAX_PASSAGE_PIECES = 100_000
_OVERHEAD = 30
_Identity = tuple[tuple[tuple[bytes, int], ...], int]


class StoredTexts(Protocol):
    def content(self, item: Item) -> Content | None:
        """None if it cannot be read."""

    def pieces(self, items: Sequence[Item]) -> Mapping[bytes, list[Pieces]]:
        """By the item's key, for those whose pieces were stored."""


class SentTexts(Protocol):
    def source(self, item: Item) -> Source | None: ...

    def content(self, item: Item) -> Content | None: ...


class Texts:
    """Looks in the request at hand, if there is one, and then in the store. An item never changes, so neither does
    what is remembered about it."""

    def __init__(
        self,
        stored: StoredTexts,
        sent: SentTexts | None = None,
        like: "Texts | None" = None,
        mode: ContentMode = "text",
    ) -> None:
        """Shares its memory and its mode with `like`. It shows no more than the mode keeps, whatever was stored."""
        self._stored, self._sent = stored, sent
        self._mode: ContentMode = like._mode if like else mode
        self._outlines: Cache[bytes, Outline] = like._outlines if like else memo(_MAX_REMEMBERED_TOKENS, _tokens_in)
        self._pieces: Cache[bytes, list[Pieces]] = like._pieces if like else memo(_MAX_REMEMBERED_PIECES, _pieces_in)
        self._passages: Cache[_Identity, Passage] = like._passages if like else memo(_MAX_PASSAGE_PIECES, _length_of)

    def sections(self, item: Item) -> Outline:
        if (outline := self._outlines.get(item.key)) is None:
            content = (self._sent.content(item) if self._sent else None) or self._stored.content(item)
            outline = outline_of(item, content, self._mode)
            if content is not None:  # a later request may bring the text
                self._outlines[item.key] = outline
        return outline

    def passage_of(
        self, blocks: Sequence[PlacedBlock], estimates: Sequence[int], cut: Sequence[PlacedBlock] | None = None
    ) -> Passage:
        """Only the blocks `cut`, or all of them, are cut into pieces. The same blocks give the same object."""
        identity = tuple([(each.item.key, each.rank) for each in blocks]), sum(estimates)
        if (passage := self._passages.get(identity)) is None:
            items = list({each.item.key: each.item for each in (blocks if cut is None else cut)}.values())
            passage = Passage(blocks, estimates, self.pieces(items))
            if all(item.key in self._pieces or not any(map(is_cut, item.blocks)) for item in items):
                self._passages[identity] = passage  # otherwise a later request may bring the text
        return passage

    def pieces(self, items: Sequence[Item]) -> dict[bytes, list[Pieces]]:
        """Of each item's blocks, by the item's key."""
        found, unsent = {}, []
        for item in items:
            if not any(map(is_cut, item.blocks)):
                found[item.key] = list(map(one_piece, item.blocks))
            elif item.key in self._pieces:
                found[item.key] = self._pieces[item.key]
            elif self._sent and (source := self._sent.source(item)):
                found[item.key] = self._pieces[item.key] = _cut(item, source)
            else:
                unsent.append(item)
        stored = self._stored.pieces(unsent) if unsent else {}
        for item in unsent:
            if item.key in stored:
                found[item.key] = self._pieces[item.key] = stored[item.key]
            elif isinstance(content := self._stored.content(item), Source):
                found[item.key] = self._pieces[item.key] = _cut(item, content)
            else:
                found[item.key] = list(map(one_piece, item.blocks))
        return found


def _cut(item: Item, source: Source) -> list[Pieces]:
    parts = [part for part in source.parts() if part.is_block]
    return [
        pieces_of(part) if is_cut(block) and part.text else one_piece(block)
        for part, block in zip(parts, item.blocks, strict=True)
    ]


def _tokens_in(outline: Outline) -> int:
    return _OVERHEAD + sum(section.estimate for sections in outline for section in sections)


def _length_of(passage: Passage) -> int:
    return _OVERHEAD + len(passage.hashes)


def _pieces_in(blocks: list[Pieces]) -> int:
    return sum(_OVERHEAD + len(each.hashes) for each in blocks)
