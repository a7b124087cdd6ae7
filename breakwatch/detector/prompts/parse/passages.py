"""Blocks in a row, as one flat list of their pieces."""

from collections.abc import Mapping, Sequence
from heapq import nsmallest
from itertools import compress

from breakwatch.detector.memos import lazy
from breakwatch.detector.prompts.parse.pieces import Pieces, one_piece
from breakwatch.detector.prompts.parse.setups import PlacedBlock
from breakwatch.providers import Kind

KEYS_PROBED = 40  # enough to reach the smallest hash of a template that is a tenth of the request
MIN_KEY_CHARACTERS = 16  # "---" and "Input:" are in many templates


class Passage:
    def __init__(
        self, blocks: Sequence[PlacedBlock], estimates: Sequence[int], item_pieces: Mapping[bytes, list[Pieces]]
    ) -> None:
        """A block whose item has no pieces counts as one."""
        self.item_pieces = dict(item_pieces)
        self.hashes: list[int] = []
        self.lengths: list[int] = []
        self.sizes: list[float] = []  # estimated tokens
        self.starts = [0]  # the index of each block's first piece, and then the number of pieces
        for (block, item, rank, *_), estimate in zip(blocks, estimates, strict=True):
            pieces = item_pieces[item.key][rank] if item_pieces.get(item.key) else one_piece(block)
            tokens_per_character = estimate / sum(pieces.lengths)
            self.hashes += pieces.hashes
            self.lengths += pieces.lengths
            if block.kind == Kind.FILE:  # its tokens are in its bytes
                self.sizes += [*[0] * (len(pieces.lengths) - 1), estimate]
            else:
                self.sizes += [length * tokens_per_character for length in pieces.lengths]
            self.starts.append(len(self.hashes))
        self.size = sum(self.sizes)
        self.set = frozenset(self.hashes)

    def size_of(self, hashes: frozenset[int]) -> float:
        if hashes is self.set or self.set <= hashes:
            return self.size
        return 0 if self.set.isdisjoint(hashes) else sum(compress(self.sizes, map(hashes.__contains__, self.hashes)))

    @lazy
    def smallest(self) -> list[int]:
        """Two texts that share much are likely to share their smallest hashes."""
        return nsmallest(KEYS_PROBED, set(compress(self.hashes, [each >= MIN_KEY_CHARACTERS for each in self.lengths])))
