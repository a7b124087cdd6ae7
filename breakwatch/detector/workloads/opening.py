"""An *opening* is a request that has no parent: a one-shot call, or the first turn of a conversation.

Here it is one flat list of pieces, in cache order, whichever tool, system block or message each lies in.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterator
from heapq import nsmallest
from itertools import compress, groupby
from typing import NamedTuple

from breakwatch.detector.hashes import index_key, key_of
from breakwatch.detector.lazy import lazy
from breakwatch.detector.parse.pieces import Pieces, one_piece
from breakwatch.detector.parse.setups import PlacedBlock
from breakwatch.detector.parse.texts import Texts
from breakwatch.detector.parse.turn import Turn
from breakwatch.providers import Kind

_MAX_CUT_BLOCKS = 200  # of the messages. A turn whose parent was never seen can bring thousands
_MIN_KEY_CHARACTERS = 16  # "---" and "Input:" are in many templates
_KEYS_FILED = 10
_SHARED_KEYS_FILED = 4
_KEYS_PROBED = 40  # enough to reach the smallest hash of a template that is a tenth of the request
_KEYS_AT_EACH_END = 2
# Payloads share short stretches that no template put there, such as JSON keys and closing brackets.
_MIN_FIXED_RUN_TOKENS = 32


class Stretch(NamedTuple):
    """Pieces in a row that are all fixed, or all vary."""

    start: int
    end: int
    is_fixed: bool


class Opening:
    def __init__(self, turn: Turn, texts: Texts) -> None:
        self.turn, layout = turn, turn.layout
        self.blocks: list[PlacedBlock] = [*map(layout.placed, range(layout.end)), *layout.uncached]
        cut = [*self.blocks[: layout.setup_end + _MAX_CUT_BLOCKS], *layout.uncached]
        self.item_pieces = texts.pieces(list({each.item.key: each.item for each in cut}.values()))
        self.hashes: list[int] = []
        self.lengths: list[int] = []
        self.sizes: list[float] = []  # estimated tokens
        self.starts = [0]  # the index of each block's first piece, and then the number of pieces
        for placed in self.blocks:
            pieces = self._pieces_of(placed)
            tokens_per_character = placed.block.estimate / sum(pieces.lengths)
            self.hashes += pieces.hashes
            self.lengths += pieces.lengths
            if placed.block.kind == Kind.FILE:  # its tokens are in its bytes
                self.sizes += [*[0] * (len(pieces.lengths) - 1), placed.block.estimate]
            else:
                self.sizes += [length * tokens_per_character for length in pieces.lengths]
            self.starts.append(len(self.hashes))
        self.setup_end = self.starts[layout.setup_end]
        self.cacheable_end = self.starts[layout.end]  # what follows is never cached

    def _pieces_of(self, placed: PlacedBlock) -> Pieces:
        blocks = self.item_pieces.get(placed.item.key)
        return blocks[placed.rank] if blocks else one_piece(placed.block)

    @lazy
    def all(self) -> frozenset[int]:
        return frozenset(self.hashes)

    @lazy
    def setup(self) -> frozenset[int]:
        return frozenset(self.hashes[: self.setup_end] + self.hashes[self.cacheable_end :])

    @lazy
    def tool_names(self) -> frozenset[str]:
        return frozenset(self.turn.layout.tool_names)

    def size_of(self, hashes: Collection[int]) -> float:
        """The estimated tokens of those of its pieces that are among `hashes`."""
        return sum(compress(self.sizes, map(hashes.__contains__, self.hashes)))

    def block_at(self, index: int) -> int:
        """The position of the block that holds a piece."""
        return bisect_right(self.starts, index) - 1

    def offset_of(self, index: int) -> int:
        """Where a piece starts in its block's text."""
        return sum(self.lengths[self.starts[self.block_at(index)] : index])

    def stretches(self, recurring: Collection[int]) -> list[Stretch]:
        """The whole request, given the pieces that other requests have too."""
        found: list[Stretch] = []
        start = 0
        for recurs, group in groupby(map(recurring.__contains__, self.hashes)):
            end = start + len(list(group))
            is_at_edge = start in self._block_edges or end in self._block_edges
            is_fixed = recurs and (is_at_edge or sum(self.sizes[start:end]) >= _MIN_FIXED_RUN_TOKENS)
            if found and found[-1].is_fixed == is_fixed:
                found[-1] = found[-1]._replace(end=end)
            else:
                found.append(Stretch(start, end, is_fixed))
            start = end
        return found

    @lazy
    def _block_edges(self) -> frozenset[int]:
        return frozenset(self.starts)

    def first_difference(self, other: "Opening") -> int:
        """The index of the first piece that a cache could not have read, had `other` been sent before."""
        old, new = other.turn.layout, self.turn.layout
        both = min(old.end, new.end)
        position = next((at for at in range(both) if old.digests_of(at, at + 1) != new.digests_of(at, at + 1)), both)
        index = self.starts[position]
        if position == both or old.roles[position] != new.roles[position]:
            return index
        theirs = slice(other.starts[position], other.starts[position + 1])
        last = self.starts[position + 1] - 1  # the blocks differ, so at the latest their last pieces do
        for their_hash, their_length in zip(other.hashes[theirs], other.lengths[theirs], strict=True):
            if index == last or (self.hashes[index], self.lengths[index]) != (their_hash, their_length):
                break
            index += 1
        return index

    # The index of openings. Two requests that share much of their text are likely to share their smallest hashes, and
    # those from one template are likely to share the pieces at one end of their system text or their messages.

    @lazy
    def setup_key(self) -> int:
        layout = self.turn.layout
        return index_key(key_of(layout.digests_of(0, layout.setup_end)), (self.turn.context.host, self.turn.model))

    @lazy
    def _smallest(self) -> list[int]:
        is_long = [length >= _MIN_KEY_CHARACTERS for length in self.lengths]
        return nsmallest(_KEYS_PROBED, set(compress(self.hashes, is_long)))

    def _at_the_ends(self) -> Iterator[int]:
        tools_end = self.starts[self.turn.layout.tools_end]
        for part in (self.hashes[:tools_end], self.hashes[tools_end : self.setup_end], self.hashes[self.setup_end :]):
            yield from {*part[:_KEYS_AT_EACH_END], *part[-_KEYS_AT_EACH_END:]}

    def _keys(self, hashes: list[int]) -> list[int]:
        keys = [each >> 1 for each in dict.fromkeys([*hashes, *self._at_the_ends()])]
        return [self.setup_key, *keys] if self.turn.layout.setup_end else keys

    def keys_to_probe(self) -> list[int]:
        return self._keys(self._smallest)

    def keys_to_file_under(self, relative: "Opening | None") -> list[int]:
        """Some are of text that it shares with `relative`, since the smallest may all lie in its payload."""
        shared = [each for each in self._smallest if relative and each in relative.all]
        return self._keys([*self._smallest[:_KEYS_FILED], *shared[:_SHARED_KEYS_FILED]])

    def founding_hash(self) -> int:
        """The piece that a new workload is named after: one of the setup's if possible, since that varies least."""
        setup = compress(self.hashes[: self.setup_end], [length >= _MIN_KEY_CHARACTERS for length in self.lengths])
        return min(setup, default=min(self._smallest or self.hashes, default=0))
