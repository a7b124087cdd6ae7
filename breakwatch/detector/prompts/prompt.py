"""A request as a cache sees it. The judge, the plan and `whatif --output` all work on this one type.

A prompt is a row of *segments*. A segment is a whole block, or a stretch of a block's text that an edit can move by
itself. Each remembers where its text came from, so an edited prompt can be written out as a real request.
Here a *position* counts segments. In a prompt that has not been cut, those are the blocks.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from breakwatch.core.verdict import Finding, Zone
from breakwatch.detector.memos import lazy
from breakwatch.detector.prompts.blocks import Item, Run
from breakwatch.detector.prompts.hashes import DIGEST_BYTES, digest_of, key_of
from breakwatch.detector.prompts.parse.layout import Breakpoint, Layout, asked_lifetime, breakpoints_of, scopes_of
from breakwatch.detector.prompts.parse.setups import PlacedBlock
from breakwatch.detector.prompts.parse.tokens import estimate_tokens
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.providers import DIALECTS, Kind, Role
from breakwatch.providers.prices import Price
from breakwatch.providers.rules import Traits
from breakwatch.providers.writing import SPELLINGS, Spelling

_NEAR_MINIMUM = 1.25
_IGNORED_TOKENS, _IGNORED_SHARE = 400, 0.1  # by which an estimate may exceed the count up to a marker
_MAX_FIGURES = 64  # blocks. A longer session starts afresh, so that its cost stays linear


class Tier(IntEnum):
    """How widely a segment is shared. The cheapest prompt has its segments in this order."""

    FIXED = 0  # every request of the workload has it
    TENANT = 1  # every request of one tenant has it
    SHARED = 2  # several conversations have it, as with a document that is asked about again
    OWN = 3  # it belongs to one conversation or one request
    PASSING = 4  # it is sent after all that is cached, and later turns leave it out


class Start(IntEnum):
    """What begins with a segment."""

    NOTHING = 0
    BLOCK = 1
    ITEM = 2


class Origin(NamedTuple):
    """The recorded block that a segment's text is taken from."""

    item: Item
    rank: int
    field: str


class Segment(msgspec.Struct, frozen=True, gc=False):
    content: bytes  # the hash of its text, wherever that is put
    digest: bytes  # the same in its role and its block, which is what a cache compares
    role: str
    kind: str
    estimate: int
    starts: Start
    origin: Origin | None = None
    chars: tuple[int, int] | None = None  # in the origin's text, unless it is the whole block
    name: str = ""  # of its section, without numbers
    tier: Tier = Tier.OWN
    trimmed: int = 0  # the same for two segments that differ only in blanks
    gist: int = 0  # the same for two sections that differ only in blanks or in the order of their lines and lists
    timeless: int = 0  # the same for two versions of a tool that differ only in a clock
    text: str | None = None  # for one that an edit has made up

    @classmethod
    def of(cls, placed: PlacedBlock, estimate: int, name: str = "", tier: Tier = Tier.OWN) -> "Segment":
        block, origin = placed.block, Origin(placed.item, placed.rank, placed.field.name)
        starts = Start.BLOCK if placed.rank else Start.ITEM
        return cls(block.digest, block.digest, block.role, block.kind, estimate, starts, origin, None, name, tier)

    @classmethod
    def made_up(cls, text: str, role: str, starts: Start, estimate: int | None = None) -> "Segment":
        digest, estimate = digest_of(text), estimate_tokens(text) if estimate is None else estimate
        return cls(digest, digest, role, Kind.TEXT, estimate, starts, text=text).placed(starts)

    def placed(self, starts: Start, role: str | None = None) -> "Segment":
        """The same text at another kind of boundary, or as text in another role."""
        role = role or self.role
        is_at_home = self.home(role) is not None
        salt = b"" if starts and is_at_home else role.encode() + bytes([bool(starts)])
        digest = xxh3_128_digest(self.content + salt) if salt else self.content
        return replace(self, digest=digest, role=role, starts=starts, kind=self.kind if is_at_home else Kind.TEXT)

    def home(self, role: str | None = None) -> Origin | None:
        """Its origin, unless an edit has made it text of another role or kind."""
        block = self.origin and self.origin.item.blocks[self.origin.rank]
        return self.origin if block and (block.role, block.kind) == (role or self.role, self.kind) else None

    def part(self, content: bytes, estimate: int, *, is_first: bool, **fields: Any) -> "Segment":
        """A stretch of this segment."""
        part = replace(self, content=content, estimate=estimate, **fields)
        return part.placed(self.starts if is_first else Start.NOTHING)


Segments = tuple[Segment, ...]


class Body:
    """A prompt's segments. Prompts that differ only in markers or settings share one, with all that it remembers."""

    def __init__(self, setup: Iterable[Segment], messages: Iterable[Segment]) -> None:
        self.setup, self.messages = tuple(setup), tuple(messages)
        self.segments = segments = self.setup + self.messages
        self.run = Run(
            b"".join([segment.digest for segment in segments]),
            "".join([segment.role for segment in segments]),
            "".join([segment.kind for segment in segments]),
            [segment.estimate for segment in segments],
        )
        self.setup_end, self.end = len(self.setup), len(segments)
        self.tools_end = self.setup_end - len(self.run.roles[: self.setup_end].lstrip(Role.TOOLS))
        self.estimates = list(accumulate(self.run.estimates, initial=0))
        self.inside_blocks = {at for at, segment in enumerate(segments) if not segment.starts}
        self.memo: dict[object, Any] = {}

    @classmethod
    def of(cls, layout: Layout) -> "Body":
        """Without segments, which a turn that lost nothing does not need. It can be simulated, but not edited."""
        body = cls.__new__(cls)
        body.run, body.estimates, body.inside_blocks, body.memo = layout.run, layout.estimates, set(), {}
        body.tools_end, body.setup_end, body.end = layout.tools_end, layout.setup_end, layout.end
        vars(body)["last"] = layout.end
        return body

    @property
    def tools(self) -> list[Segment]:
        return [segment for segment in self.setup if segment.role == Role.TOOLS]

    @property
    def system(self) -> list[Segment]:
        return [segment for segment in self.setup if segment.role != Role.TOOLS]

    def block_end(self, position: int) -> int:
        while position in self.inside_blocks:
            position += 1
        return position

    def end_of(self, tier: Tier) -> int:
        """Where the first segment lies that is shared less widely than this tier."""
        return next((at for at, segment in enumerate(self.segments) if segment.tier > tier), self.end)

    def in_last_blocks(self, count: int) -> int:
        """How many segments lie in so many blocks at the end of the messages."""
        at = self.end
        while count > 0 and at > self.setup_end:
            at -= 1
            count -= at not in self.inside_blocks
        return self.end - at

    @lazy
    def last(self) -> int:
        """Where the text ends that a later turn could send again."""
        return next((at for at in range(self.end, 0, -1) if self.segments[at - 1].tier != Tier.PASSING), 0)


class Sizing(NamedTuple):
    """Turns estimates into tokens, along a line through the places whose tokens the provider has counted."""

    estimates: Sequence[int]
    counts: Sequence[int]
    size: int  # a few tokens lie after the last block

    @classmethod
    def of(cls, turn: Turn) -> "Sizing":
        layout, minimum, cached, size = turn.layout, turn.traits.minimum, turn.cached, turn.size
        marked, whole = layout.estimates[layout.cached_end], layout.estimate or 1
        if cached and turn.tokens(marked) - cached > max(_IGNORED_TOKENS, cached * _IGNORED_SHARE):
            # The last marker was ignored, so the figure is that of an earlier one.
            ends = (layout.estimates[position] for position, _ in layout.breakpoints)
            marked = min(ends, key=lambda estimate: abs(turn.tokens(estimate) - cached))
        if not cached and turn.cached_is_measured and minimum <= turn.tokens(marked) < minimum * _NEAR_MINIMUM:
            cached = minimum - 1  # the provider wrote nothing, so our estimate is too high
        if cached and 0 < marked < whole:
            return cls((0, marked, whole), (0, cached, size), size)
        return cls((0, whole), (0, (marked and cached) or size), size)

    def through(self, counted: Mapping[int, int]) -> "Sizing":
        points = sorted({**dict(zip(self.estimates, self.counts, strict=True)), **counted}.items())
        return Sizing([estimate for estimate, _ in points], [count for _, count in points], self.size)

    def tokens(self, estimate: int) -> int:
        estimates, counts, _ = self
        if estimate >= estimates[-1]:
            return counts[-1] * estimate // estimates[-1]
        at = bisect_right(estimates, estimate) - 1
        rise, run = counts[at + 1] - counts[at], estimates[at + 1] - estimates[at]
        return counts[at] + (estimate - estimates[at]) * rise // run


@dataclass(eq=False, kw_only=True)
class Prompt:
    turn: Turn  # the recorded request that it was made from
    body: Body
    uncached: Segments = ()  # sent and paid for, but never cached
    traits: Traits
    markers: Mapping[int, float]  # their lifetime by position. 0 stands for `lifetime`
    lifetime: float  # 0 stands for the provider's default
    explicit_only: bool  # it has turned the provider's own marker off
    settings: Mapping[str, object]  # its "host", its "model", and a hash of each other setting
    tags: Mapping[str, str]
    time: float | None
    first_byte: float
    price: Price | None = None
    parent: int | None = None  # its key in the `Traffic`
    fresh: int = 0  # segments at its end that the parent had not sent
    findings: Sequence[Finding] = ()
    floor: int = 0  # what it read from entries that the traffic does not show, such as another program's
    members: Mapping[str, Any] = field(default_factory=dict)  # of the request's JSON, which an edit has set
    borrowed: Mapping[str, Turn] = field(default_factory=dict)  # the request from which an edit took each setting
    is_added: bool = False  # an edit sends it beside the recorded request
    is_by_figures: bool = False  # its blocks are made up from its usage, so they show no change to the prompt

    @classmethod
    def of(cls, turn: Turn, body: Body | None = None, **fields: Any) -> "Prompt":
        """`body` has the turn's blocks, cut into segments."""
        layout, context = turn.layout, turn.context
        markers = dict(layout.breakpoints) if layout.inferred else layout.markers
        if body is not None:
            ends = [at for at in range(body.end + 1) if at not in body.inside_blocks]
            markers = {ends[position]: lifetime for position, lifetime in markers.items()}
        if layout.uncached:
            fields["uncached"] = tuple(Segment.of(placed, placed.block.estimate) for placed in layout.uncached)
        prompt = cls(
            turn=turn,
            body=body or Body.of(layout),
            traits=turn.traits,
            markers=markers,
            lifetime=layout.lifetime,
            explicit_only=context.explicit_only,
            settings=layout.scope_settings,
            tags=turn.provenance.tags,
            time=turn.time,
            first_byte=turn.first_byte or 0,
            **fields,
        )
        vars(prompt)["scopes"] = layout.scopes
        if body is None:
            vars(prompt)["breakpoints"] = layout.breakpoints
        return prompt

    def but(self, **changes: Any) -> "Prompt":
        copy = object.__new__(Prompt)  # `dataclasses.replace` takes ten times as long, and a plan makes many copies
        members = vars(copy)
        members.update(vars(self), sizing=self.sizing)
        members.update(changes)
        members.pop("breakpoints", None)
        if "settings" in changes or "traits" in changes:
            members.pop("scopes", None)
        return copy

    def under(self, traits: Traits) -> "Prompt":
        """As an endpoint with these traits sees it."""
        key = {name: self.turn.context.others.get(name) for name in filter(None, [traits.key])}
        prompt, body = self.but(traits=traits, settings={**key, **self.settings}), self.body
        if traits.system_first == self.traits.system_first or not body.tools:
            return prompt
        # Swapping the two parts rotates the setup by the length of the first, and each marker moves with its segment.
        shift = len(body.system if self.traits.system_first else body.tools)
        markers = {
            at if at > body.setup_end else (at - shift - 1) % body.setup_end + 1: lifetime
            for at, lifetime in self.markers.items()
        }
        return prompt.but(body=Body(prompt.in_cache_order(body.tools, body.system), body.messages), markers=markers)

    def with_segments(
        self, setup: Iterable[Segment] | None = None, messages: Iterable[Segment] | None = None
    ) -> "Prompt":
        """Each marker stays with its text, or at the end of the tools, the system text or the messages."""
        old = self.body
        new = Body(old.setup if setup is None else setup, old.messages if messages is None else messages)
        markers = {_carried(position, old, new): lifetime for position, lifetime in self.markers.items()}
        return self.but(body=new, markers={position: markers[position] for position in markers if position})

    def with_tools(self, tools: Iterable[Segment]) -> "Prompt":
        return self.with_segments(self.in_cache_order(tools, self.body.system))

    def in_cache_order(self, tools: Iterable[Segment], system: Iterable[Segment]) -> Segments:
        return (*system, *tools) if self.traits.system_first else (*tools, *system)

    @lazy
    def sizing(self) -> Sizing:
        return Sizing.of(self.turn)

    @lazy
    def breakpoints(self) -> list[Breakpoint]:
        body = self.body
        return breakpoints_of(self.traits, self.markers, body.run, body.setup_end, self.lifetime, self.explicit_only)

    @lazy
    def scopes(self) -> tuple[int, ...]:
        return scopes_of(self.traits, self.settings)

    @property
    def cached_end(self) -> int:
        """The position of its last breakpoint, or 0."""
        return self.breakpoints[-1].position if self.breakpoints else 0

    @property
    def is_inferred(self) -> bool:
        """Whether its markers are a guess from its usage, which shows caching that the request did not ask for."""
        return self.turn.layout.inferred

    @property
    def sent_markers(self) -> Mapping[int, float]:
        return {} if self.is_inferred else self.markers

    def recorded_place(self, position: int) -> tuple[str | None, Zone]:
        """The path and the zone of the recorded request's block that starts at `position`."""
        return self.turn.layout.placed(position).path, self.turn.layout.zone_of(position)

    def key(self, position: int) -> int:
        """Of the cache entry that ends there."""
        body = self.body
        scope = self.scopes[(position > body.tools_end) + (position > body.setup_end)]
        if (key := body.memo.get((position, scope))) is None:
            key = body.memo[position, scope] = key_of(memoryview(body.run.digests)[: position * DIGEST_BYTES], scope)
        return key

    def tokens_at(self, position: int) -> int:
        return self.sizing.tokens(self.body.estimates[position])

    def share_up_to(self, position: int) -> int:
        """The tokens up to there, as a share of the reported size.

        `tokens_at` is closer, but assumes that the provider cached up to the last marker, which the judge may not.
        """
        return self.turn.tokens(self.body.estimates[position])

    @property
    def size(self) -> int:
        sizing, estimate = self.sizing, self.body.estimates[-1]
        for segment in self.uncached:
            estimate += segment.estimate
        return sizing.tokens(estimate) + sizing.size - sizing.counts[-1]

    @property
    def dialect(self) -> str:
        return self.turn.context.dialect

    @property
    def spelling(self) -> Spelling:
        return SPELLINGS[self.dialect]

    def paths(self, end: int) -> list[str]:
        """Of the block that each segment before `end` lies in, as the request would be written."""
        history, layout, paths = DIALECTS[self.dialect].history, self.turn.layout, list[str]()
        items, blocks = -1, 0
        system_blocks = sum(Kind.BILLING in field.series.run.kinds for field in self.turn.fields) - 1
        system_blocks -= (
            Kind.BILLING in layout.kinds
        )  # the line counts in a path even where it is no part of the prompt
        for at, segment in enumerate(self.body.segments[:end]):
            name = segment.origin.field if segment.origin and at < self.body.setup_end else history
            items += name == history and segment.starts == Start.ITEM
            blocks = 0 if segment.starts == Start.ITEM else blocks + segment.starts
            if not segment.starts:
                paths.append(paths[-1])
            elif segment.role == Role.TOOLS:
                paths.append((at < layout.tools_end and layout.setup[at].path) or f"{name}[{at}]")
            elif name == history:
                paths.append(f"{name}[{items}].{self.spelling.content}[{blocks}]")
            else:
                paths.append(self.spelling.system_path.format(name, system_blocks := system_blocks + 1))
        return paths


Traffic = dict[int, Prompt]  # each prompt comes after its parent


def made_up_prompt(like: Turn, blocks: Sequence[tuple[str, int]], lifetime: float) -> Prompt:
    """For a request of which only figures are known. Each block is a name and its tokens, and is marked."""
    roles = [Role.SYSTEM, *Role.USER * len(blocks)]
    segments = [
        Segment.made_up(name, role, Start.ITEM, size) for (name, size), role in zip(blocks, roles, strict=False)
    ]
    size = sum(size for _, size in blocks) or 1
    return Prompt.of(like).but(
        body=Body(segments[:1], segments[1:]),
        markers=dict.fromkeys(range(1, len(blocks) + 1), lifetime),
        traits=replace(like.traits, caching="markers", minimum=0, breaks={}),
        sizing=Sizing((0, size), (0, size), size),
    )


def by_figures_alone(turn: Turn, parent: Prompt | None, **fields: Any) -> Prompt:
    """For a request whose prompt is not seen: its parent's blocks, if it has one, and a block for what it added."""
    cached = turn.cached
    kept = parent.body.messages if parent and parent.turn.cached <= cached and parent.body.end < _MAX_FIGURES else ()
    added = Segment.made_up(str(turn.id), Role.USER, Start.ITEM, cached - sum(part.estimate for part in kept))
    body = Body((), (*kept, added))
    is_alike = parent and parent.turn.traits is turn.traits
    prompt = Prompt(
        turn=turn,
        body=body,
        traits=parent.traits if parent and is_alike else replace(turn.traits, caching="markers", breaks={}),
        markers={body.end: turn.context.lifetime},
        lifetime=asked_lifetime(turn.context, turn.traits),
        explicit_only=turn.context.explicit_only,
        settings={"host": "", "model": ""},
        tags=turn.provenance.tags,
        time=turn.time,
        first_byte=turn.first_byte or 0,
        parent=turn.parent if kept else None,
        is_by_figures=True,
        **fields,
    )
    vars(prompt)["sizing"] = Sizing((0, cached or 1), (0, cached or 1), turn.size)
    return prompt


def _carried(position: int, old: Body, new: Body) -> int:
    for old_end, new_end in ((old.last, new.last), (old.setup_end, new.setup_end), (old.tools_end, new.tools_end)):
        if position == old_end:
            return new_end
    marked = old.segments[position - 1]
    places = range(new.end if position > old.setup_end else new.setup_end, 0, -1)
    candidates = [(at, new.segments[at - 1]) for at in places if new.segments[at - 1].role == marked.role]
    same_text = (at for at, segment in candidates if segment.content == marked.content)
    same_block = (at for at, segment in candidates if marked.origin is not None and segment.origin == marked.origin)
    if found := next(same_text, 0) or next(same_block, 0):
        return new.block_end(found)
    is_in_setup = position < old.setup_end
    return new.block_end(min(position, new.setup_end) if is_in_setup else max(0, new.end - old.end + position))
