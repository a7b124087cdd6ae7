"""A prompt once its wire format and its text are gone.

A *block* is the unit that providers cache by: a tool, a piece of text, a tool call or its result. An *item* is one
element of a list in the request (a tool, a system entry, a message) and holds one or more blocks. Items are what is
remembered and stored, because a growing conversation resends nearly all of them byte for byte.

A *position* counts blocks: block 2 lies between positions 2 and 3. An *estimate* is a count of tokens made without the
provider's tokenizer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from struct import unpack

import msgspec

from breakwatch.core.exchange import SectionLabel
from breakwatch.detector.memos import lazy
from breakwatch.detector.prompts.hashes import DIGEST_BYTES
from breakwatch.providers import Kind, Role

_REPLY_ENDS = tuple(Role.ASSISTANT + role for role in (Role.USER, Role.SYSTEM, Role.TOOLS))


class Block(msgspec.Struct, frozen=True, gc=False):
    digest: bytes
    role: str
    kind: str
    estimate: int
    path: str = ""  # from its item
    name: str = ""  # of a tool. For a fold, the count of its messages
    fingerprint: int = 0  # for an assistant's block, that of the reply which it replays
    static_digest: bytes = b""  # of the text before the boundary, if the block holds the boundary
    end_hashes: tuple[
        int, ...
    ] = ()  # of a system text's first and last 200 characters. Only the stored format needs them
    label: SectionLabel | None = None


class Run(msgspec.Struct, frozen=True, gc=False):
    """Blocks in a row, as parallel sequences, so that joining, comparing and searching them runs in C."""

    digests: bytes = b""
    roles: str = ""
    kinds: str = ""
    estimates: Sequence[int] = ()

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> "Run":
        return cls(
            b"".join([block.digest for block in blocks]),
            "".join([block.role for block in blocks]),
            "".join([block.kind for block in blocks]),
            tuple([block.estimate for block in blocks]),
        )

    @classmethod
    def joined(cls, runs: Sequence["Run"]) -> "Run":
        estimates: list[int] = []
        for run in runs:
            estimates += run.estimates
        return cls(
            b"".join([run.digests for run in runs]),
            "".join([run.roles for run in runs]),
            "".join([run.kinds for run in runs]),
            estimates,
        )

    def __len__(self) -> int:
        return len(self.roles)

    def between(self, start: int, end: int | None = None) -> "Run":
        end = len(self) if end is None else end
        digests = self.digests[start * DIGEST_BYTES : end * DIGEST_BYTES]
        return Run(digests, self.roles[start:end], self.kinds[start:end], self.estimates[start:end])

    def block_digests(self) -> tuple[bytes, ...]:
        return unpack(f"{DIGEST_BYTES}s" * len(self), self.digests)

    def running_estimates(self) -> list[int]:
        """The estimate up to each position, from 0 to the end."""
        return list(accumulate(self.estimates, initial=0))

    @property
    def blocks_since_reply(self) -> int:
        """From the start of the latest reply to the end: those that the previous request had not sent."""
        return len(self) - next((start for start, _ in self.latest_replies(1)), len(self))

    def latest_replies(self, most: int) -> list[tuple[int, int]]:
        """The start and end of the latest replies that the prompt replays, newest first."""
        runs: list[tuple[int, int]] = []
        start = len(self)
        while len(runs) < most and (end := self.roles.rfind(Role.ASSISTANT, 0, start) + 1):
            start = end - 1
            while start and self.roles[start - 1] == Role.ASSISTANT:
                start -= 1
            runs.append((start, end))
        return runs

    def reply_count(self, start: int = 0, end: int | None = None) -> int:
        """How many replies lie between two positions."""
        roles = self.roles[start:end] + Role.USER
        return sum(map(roles.count, _REPLY_ENDS))

    def has_reply_before(self, end: int) -> bool:
        return self.roles.find(Role.ASSISTANT, 0, end) >= 0

    @property
    def last_user_text(self) -> int:
        """The position of the user's latest own words, as opposed to a tool's result."""
        position = len(self)
        while (position := self.roles.rfind(Role.USER, 0, position)) > 0 and self.kinds[position] in Kind.RESULTS:
            pass
        return max(position, 0)


class Item(msgspec.Struct, frozen=True, gc=False):
    key: bytes  # hash of the item's bytes as sent
    blocks: tuple[Block, ...]
    markers: tuple[tuple[int, float], ...]  # (how many of its blocks come before the marker, the marker's lifetime)
    run: Run

    @classmethod
    def of(cls, key: bytes, blocks: tuple[Block, ...], markers: tuple[tuple[int, float], ...] = ()) -> "Item":
        return cls(key, blocks, markers, Run.of(blocks))


_EMPTY = Item.of(b"", ())


class Series(msgspec.Struct, frozen=True, gc=False):
    """Items in a row, with what layout and storage need of them as flat sequences that are extended and cut in C."""

    items: list[Item] = []
    keys: bytes = b""
    run: Run = Run()
    lengths: list[int] = []  # of each, in blocks
    marked: list[int] = []  # the indexes of those that have markers

    def followed_by(self, items: Sequence[Item]) -> "Series":
        runs = [item.run for item in items]
        return Series(
            [*self.items, *items],
            self.keys + b"".join([item.key for item in items]),
            Run.joined([self.run, *runs]),
            self.lengths + [len(run.roles) for run in runs],
            self.marked + [index for index, item in enumerate(items, len(self.items)) if item.markers],
        )

    def unfolded(self) -> "Series":
        """Gives it with empty items after each fold, so that every message has the index that it was sent with."""
        if Kind.FOLD not in self.run.kinds:
            return self
        items, lengths, marked = list[Item](), list[int](), list[int]()
        for item in self.items:
            marked += [len(items)] if item.markers else []
            hidden = int(item.blocks[0].name) - 1 if item.run.kinds == Kind.FOLD else 0
            items += [item] + [_EMPTY] * hidden
            lengths += [len(item.blocks)] + [0] * hidden
        return Series(items, self.keys, self.run, lengths, marked)

    def first(self, count: int) -> "Series":
        run = self.run.between(0, len(self.run) - sum(self.lengths[count:]))
        marked = [index for index in self.marked if index < count]
        return Series(self.items[:count], self.keys[: count * DIGEST_BYTES], run, self.lengths[:count], marked)


@dataclass(frozen=True)
class Field:
    """One member of the request that holds prompt: `tools`, `system`, `messages` and their like."""

    name: str
    items: list[Item]
    is_list: bool = True
    held: bool = False  # the server holds these items from earlier turns; they were not sent

    @classmethod
    def of(cls, name: str, series: Series, *, is_list: bool) -> "Field":
        field = cls(name, series.items, is_list)
        vars(field)["series"] = series
        return field

    @lazy
    def series(self) -> Series:
        return Series().followed_by(self.items)
