"""An *opening* is a request that has no parent: a one-shot call, or the first turn of a conversation.

Here it is one flat list of pieces, in cache order, whichever tool, system block or message each lies in.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from breakwatch.detector.memos import lazy
from breakwatch.detector.prompts.hashes import index_key, key_of
from breakwatch.detector.prompts.parse.passages import KEYS_PROBED, MIN_KEY_CHARACTERS
from breakwatch.detector.prompts.parse.pieces import BLANK
from breakwatch.detector.prompts.parse.setups import PlacedBlock
from breakwatch.detector.prompts.parse.texts import Texts
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.providers import Role

_MAX_CUT_BLOCKS = 200  # of the messages. A turn whose parent was never seen can bring thousands
_MAX_GREETING_TOKENS = 14
_MAX_BLANK_LINES = 8
_KEYS_FILED = 10
_SHARED_KEYS_FILED = 4
_KEYS_AT_EACH_END = 2
# Payloads share short stretches that no template put there, such as JSON keys and closing brackets.
_MIN_FIXED_RUN_TOKENS = 32
_RUNS = re.compile(b"\0+|\1+")


class Stretch(NamedTuple):
    """Pieces in a row that are all fixed, or all vary."""

    start: int
    end: int
    is_fixed: bool


class Opening:
    """Its *head* is the setup, which a workload's requests share. So most questions cost a pass over the rest alone."""

    def __init__(self, turn: Turn, texts: Texts) -> None:
        self.turn, layout = turn, turn.layout
        rest = [*map(layout.placed, range(layout.setup_end, layout.end)), *layout.uncached]
        self.blocks: list[PlacedBlock] = [*layout.setup, *rest]
        estimates = [*layout.run.estimates, *(placed.block.estimate for placed in layout.uncached)]
        self._head = head = texts.passage_of(layout.setup, estimates[: layout.setup_end])
        self._rest = tail = texts.passage_of(
            rest, estimates[layout.setup_end :], [*rest[:_MAX_CUT_BLOCKS], *layout.uncached]
        )
        self.item_pieces = head.item_pieces | tail.item_pieces
        self.hashes, self.lengths = head.hashes + tail.hashes, head.lengths + tail.lengths
        self.sizes, self.size = head.sizes + tail.sizes, head.size + tail.size  # estimated tokens
        self.setup_end = len(head.hashes)
        # The index of each block's first piece, and then the number of pieces.
        self.starts = head.starts + [self.setup_end + each for each in tail.starts[1:]]
        self.cacheable_end = self.starts[layout.end]  # what follows is never cached

    @lazy
    def all(self) -> frozenset[int]:
        return self._head.set | self._rest.set

    @lazy
    def setup(self) -> frozenset[int]:
        uncached = self.hashes[self.cacheable_end :]
        return self._head.set.union(uncached) if uncached else self._head.set

    @lazy
    def outside_setup(self) -> frozenset[int]:
        return self._rest.set - self.setup

    def shared_with(self, *others: "Opening") -> frozenset[int]:
        """The pieces that they all have."""
        if all(each._head is self._head for each in others):
            return self._head.set | self._rest.set.intersection(*(each._rest.set for each in others))
        return self.all.intersection(*(each.all for each in others))

    def size_shared_with(self, other: "Opening") -> float:
        if other._head is not self._head:
            return self.size_of(other.all)
        return self._head.size + self._rest.size_of((self._rest.set & self._head.set) | other._rest.set)

    @lazy
    def tool_names(self) -> frozenset[str]:
        return frozenset(self.turn.layout.tool_names)

    def size_of(self, hashes: frozenset[int]) -> float:
        """The estimated tokens of those of its pieces that are among `hashes`."""
        return self._head.size_of(hashes) + self._rest.size_of(hashes)

    def size_between(self, start: int, end: int) -> float:
        """Of two pieces."""
        if start == 0 and end >= self.setup_end:
            return self._head.size + sum(self.sizes[self.setup_end : end])
        return sum(self.sizes[start:end])

    def size_lacking_in(self, other: "Opening") -> float:
        return self.size - self.size_shared_with(other)

    def has(self, piece: int) -> bool:
        return piece in self._head.set or piece in self._rest.set

    def block_at(self, index: int) -> int:
        """The position of the block that holds a piece."""
        return bisect_right(self.starts, index) - 1

    def offset_of(self, index: int) -> int:
        """Where a piece starts in its block's text."""
        return sum(self.lengths[self.starts[self.block_at(index)] : index])

    def stretches(self, recurring: frozenset[int]) -> list[Stretch]:
        """The whole request, given the pieces that other requests have too."""
        found: list[Stretch] = []
        skipped = self.setup_end if self._head.set <= recurring else 0
        flags = b"\1" * skipped + bytes(map(recurring.__contains__, self.hashes[skipped:]))
        for run in _RUNS.finditer(flags):
            (start, end), recurs = run.span(), bool(flags[run.start()])
            is_at_edge = start in self._block_edges or end in self._block_edges
            is_fixed = recurs and (is_at_edge or self.size_between(start, end) >= _MIN_FIXED_RUN_TOKENS)
            if found and found[-1].is_fixed == is_fixed:
                found[-1] = Stretch(found[-1].start, end, is_fixed)
            else:
                found.append(Stretch(start, end, is_fixed))
        return found

    @lazy
    def _block_edges(self) -> frozenset[int]:
        return frozenset(self.starts)

    def first_difference(self, other: "Opening") -> int:
        """The index of the first piece that a cache could not have read, had `other` been sent before."""
        old, new = other.turn.layout, self.turn.layout
        both, first = min(old.end, new.end), new.setup_end if other._head is self._head else 0
        position = next(
            (at for at in range(first, both) if old.digests_of(at, at + 1) != new.digests_of(at, at + 1)), both
        )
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
    def system_key(self) -> int:
        """Of its system text, whatever its tools. 0 if it has none."""
        blocks = [each.block for each in (*self.turn.layout.setup, *self.turn.layout.uncached)]
        digests = b"".join([each.digest for each in blocks if each.role == Role.SYSTEM])
        return index_key("system", key_of(digests)) if digests else 0

    @lazy
    def lead_key(self) -> int:
        """Of its system text and the first line of its messages. 0 if that line is a mere label."""
        pieces = zip(self._rest.hashes, self._rest.lengths, strict=True)
        first, length = next((each for each in pieces if each[0] != BLANK), (0, 0))
        return index_key("lead", self.system_key, first) if length >= MIN_KEY_CHARACTERS else 0

    @property
    def instruction_key(self) -> int:
        """Of the place where a program most often says what the job is."""
        return self.system_key if self.has_instructions else self.lead_key or self.system_key

    @lazy
    def has_instructions(self) -> bool:
        """In its system text, which is more than a greeting such as that of a helpful assistant."""
        return self.size_of(self.system_pieces) > _MAX_GREETING_TOKENS

    @lazy
    def system_pieces(self) -> frozenset[int]:
        tools = self.hashes[: self.starts[self.turn.layout.tools_end]]
        return self.setup.difference(tools) if tools else self.setup

    @lazy
    def first_line(self) -> int:
        """Of all its text, after any tools."""
        start = self.cacheable_end if self.turn.layout.uncached else self.starts[self.turn.layout.tools_end]
        return next((each for each in self.hashes[start : start + _MAX_BLANK_LINES] if each != BLANK), 0)

    @lazy
    def first_line_key(self) -> int:
        """Leads to its own job's latest request, where other jobs have since been filed under the text it shares."""
        return index_key("first line", self.first_line)

    @lazy
    def _smallest(self) -> list[int]:
        return sorted({*self._head.smallest, *self._rest.smallest})[:KEYS_PROBED]

    def _at_the_ends(self) -> Iterator[int]:
        tools_end = self.starts[self.turn.layout.tools_end]
        for part in (self.hashes[:tools_end], self.hashes[tools_end : self.setup_end], self.hashes[self.setup_end :]):
            yield from {*part[:_KEYS_AT_EACH_END], *part[-_KEYS_AT_EACH_END:]}

    def _keys(self, hashes: list[int]) -> list[int]:
        keys = [each >> 1 for each in dict.fromkeys([*hashes, *self._at_the_ends()])]
        keys += filter(None, (self.system_key, self.lead_key, self.first_line_key))
        return [self.setup_key, *keys] if self.turn.layout.setup_end else keys

    def keys_to_probe(self) -> list[int]:
        return self._keys(self._smallest)

    def keys_to_file_under(self, relative: "Opening | None") -> list[int]:
        """Some are of text that it shares with `relative`, since the smallest may all lie in its payload."""
        shared = [each for each in self._smallest if relative and relative.has(each)]
        return self._keys([*self._smallest[:_KEYS_FILED], *shared[:_SHARED_KEYS_FILED]])

    def founding_hash(self) -> int:
        """The piece that a new workload is named after: one of the setup's if possible, since that varies least."""
        return min(self._head.smallest, default=min(self._smallest or self.hashes, default=0))
