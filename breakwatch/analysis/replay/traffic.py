"""Stored turns, cut down to what a replay needs: hashes, sizes, markers, times and prices. No text is needed."""

import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import msgspec

from breakwatch.analysis.column import numbered
from breakwatch.analysis.store import Store
from breakwatch.core.verdict import Finding
from breakwatch.detector import DIGEST_BYTES, Layout, PlacedSection, Run, Turn, price_of, sections_at
from breakwatch.providers import Kind, Role
from breakwatch.providers.prices import Price
from breakwatch.providers.rules import Rules
from breakwatch.storage import StoredTurn

MAX_BLOCKS = 5_000_000  # about 110 MB. Each turn holds its whole history, so a window of turns alone is no bound
_PAGE = 200
_FIRST_ITEMS = 4  # of a field, among which the system text usually lies
_TOKENS_AHEAD = 2_000_000  # of setups whose text is fetched in one go
_MAX_FIRST_PATHS = 24
_NEAR_MINIMUM = 1.25

Progress = Callable[[int, int | None], None]


class Setup:
    """Tools and system text, cut into one block for each section so that a remedy can change one of them.

    Compared by identity: turns that sent the same share one.
    """

    def __init__(self, sections: Sequence[PlacedSection]) -> None:
        self.sections = tuple(sections)
        roles = "".join([each.placed.block.role for each in sections])
        # Where the real blocks are cut is part of the prompt too.
        is_joined = [one.position == after.position and one.role != Role.TOOLS for one, after in pairwise(sections)]
        digests = [
            (each.section.exact << 1 | joined).to_bytes(DIGEST_BYTES)
            for each, joined in zip(sections, [*is_joined, False], strict=False)
        ]
        estimates = [each.section.estimate for each in sections]
        self.run = Run(b"".join(digests), roles, Kind.TEXT * len(sections), estimates)
        self.tools = [each for each, role in zip(sections, roles, strict=True) if role == Role.TOOLS]
        self.system = [each for each, role in zip(sections, roles, strict=True) if role != Role.TOOLS]
        self.by_name = {each.name: each for each in sections}
        self.ends = {each.name: position for position, each in enumerate(sections, 1)}

    @cached_property
    def block_ends(self) -> dict[str, int]:
        return {each.placed.path or "": position for position, each in enumerate(self.sections, 1)}

    @cached_property
    def static_end(self) -> int:
        return max((self.ends[each.name] for each in self.sections if each.zone == "static"), default=0)


class Mark(NamedTuple):
    """A breakpoint, placed so that it keeps its meaning when what comes before it changes."""

    after: (
        str | None
    )  # a section's name, a block's path, "tools" or "system" for the last of those, or None in the messages
    back: int  # blocks from the end of the messages
    lifetime: float


def place_after(section: PlacedSection) -> str:
    """A block with no heading may be called "system", which in a `Mark` means the end of all the system text."""
    return (section.placed.path or section.name) if section.name == "system" else section.name


class FixedText(NamedTuple):
    identity: int  # the same for requests that have the same fixed text
    tokens: int


class Request(NamedTuple):
    """The part of a turn that a remedy can change."""

    setup: Setup
    messages: Run
    marks: tuple[Mark, ...]
    scopes: tuple[int, ...]  # for tools, system and messages
    time: float | None
    extra: int = 0  # the estimated tokens that remedies have added to the messages
    after_markers: int = 0  # those that they send after all that is cached
    padding: int = 0  # the tokens that they have added to the fixed text
    is_warmed: bool = False
    fixed: FixedText | None = None  # a remedy has gathered the workload's fixed text into a block ahead of all others


class Sizing(NamedTuple):
    """Turns estimates into tokens, so that the last marker and the end fall where the provider said that they did."""

    marked: int  # the estimate up to the last marker
    scale: float  # tokens for each estimated token before it
    later_scale: float

    def tokens(self, estimate: int) -> int:
        return round(min(estimate, self.marked) * self.scale + max(0, estimate - self.marked) * self.later_scale)


@dataclass(eq=False)
class Job:
    """One workload's requests to one model."""

    workload: str
    model: str
    static_hash: str
    dialect: str
    rules: Rules
    shows_markers: bool  # if its source does not, or a gateway adds them, no advice on them can be given

    @property
    def takes_markers(self) -> bool:
        return self.shows_markers and takes_markers(self.rules)

    @property
    def long_lifetime(self) -> float:
        return self.rules.longest_lifetime(self.dialect)

    @cached_property
    def without_lookback(self) -> Rules:
        return msgspec.structs.replace(self.rules, lookback=0)

    def can_mark(self, path: str) -> bool:
        return self.rules.marks_tools or not path.startswith("tool")


def takes_markers(rules: Rules) -> bool:
    return rules.caching in ("markers", "breakpoints")


@dataclass(slots=True, eq=False, kw_only=True)
class Step:
    turn: int
    at: float
    request: Request
    rules: Rules
    price: Price | None
    input_usd: float | None
    job: Job
    origin: str | None
    release: str | None
    findings: tuple[Finding, ...]
    parent: "Step | None" = None
    sibling: "Step | None" = None
    is_opening: bool
    is_explicit: bool  # the provider adds no marker of its own
    has_automatic_marker: bool
    markers: list[tuple[str, float]]  # the path and the lifetime of each
    first_paths: list[str]  # of the first blocks of the messages
    opening_blocks: int  # of the messages, in its conversation's first request
    size: int
    reusable: int
    fresh: int  # blocks of the messages that the parent had not sent
    first_byte: float
    sizing: Sizing
    rest: int  # the tokens that `sizing` leaves unaccounted for
    floor: int  # what it reads whatever the replay's cache holds, such as text up to a change inside a block
    reported: int | None  # the provider's figure


def _linked(loaded: list[tuple[StoredTurn, Step]]) -> list[Step]:
    steps: dict[int | None, Step] = {}
    jobs: dict[tuple[object, ...], Job] = {}
    for stored, step in loaded:
        step.parent, step.sibling = steps.get(stored.verdict.parent), steps.get(stored.sibling)
        step.job = jobs.setdefault((step.job.workload, step.job.model), step.job)
        if step.parent:
            step.job, step.opening_blocks = step.parent.job, step.parent.opening_blocks
        steps[stored.id] = step
    return list(steps.values())


def _sizing_of(turn: Turn) -> Sizing:
    layout, minimum = turn.layout, turn.rules.minimum
    marked, cached, scale = layout.estimates[layout.cached_end], turn.cached, turn.size / (layout.estimate or 1)
    if not cached and turn.cached_is_measured and minimum <= marked * scale < minimum * _NEAR_MINIMUM:
        cached = minimum - 1  # the provider wrote nothing, so our estimate is too high
    if not (cached and marked):
        return Sizing(marked, scale, scale)
    later = layout.estimate - marked
    return Sizing(marked, cached / marked, max(0, turn.size - cached) / later if later else cached / marked)


def _resized(placed: PlacedSection, name: str, estimate: int) -> PlacedSection:
    if (name, estimate) == (placed.name, placed.section.estimate):
        return placed
    section = msgspec.structs.replace(placed.section, estimate=estimate)
    return PlacedSection(section, placed.placed, placed.position, placed.estimate_before, name, placed.zone)


def _path_at(layout: Layout, position: int) -> str:
    return "last" if position == layout.end else layout.placed(position - 1).path or ""


class Loader:
    """Reads each turn once, however many replays ask for it."""

    def __init__(self, store: Store) -> None:
        self._store, self._now = store, time.time()
        self._rules: dict[int, tuple[Rules, Rules]] = {}
        self._setups: dict[tuple[bytes, int], tuple[Setup, dict[int, str]]] = {}
        self._tools: dict[bytes, list[PlacedSection]] = {}
        self._steps: dict[int, tuple[StoredTurn, Step, int]] = {}  # each with its number of blocks
        self._paths: dict[tuple[object, ...], list[str]] = {}
        self._fetched: set[bytes] = set()

    def load(self, ids: Sequence[int], progress: Progress) -> list[Step]:
        """Those of the turns that can be replayed, in the order of time. If they are too large, the last are taken."""
        wanted = set(ids)
        self._steps = {id: each for id, each in self._steps.items() if id in wanted}
        loaded: list[tuple[StoredTurn, Step]] = []
        blocks = 0
        while ids and blocks < MAX_BLOCKS:
            page, ids = ids[-_PAGE:], ids[:-_PAGE]
            with self._store.snapshot():
                for stored, step, size in self._newest_first(page):
                    loaded.append((stored, replace(step)))  # a copy, since planning changes its steps
                    if (blocks := blocks + size) >= MAX_BLOCKS:
                        break
            progress(len(loaded), len(loaded) + len(ids))
        loaded.sort(key=lambda pair: (pair[0].at, pair[0].id))
        return _linked(loaded)

    def _newest_first(self, ids: Sequence[int]) -> Iterator[tuple[StoredTurn, Step, int]]:
        stored = self._store.queries.turns([id for id in ids if id not in self._steps])
        turns = self._store.history.load([id for id in reversed(stored) if stored[id].verdict.status != "failed"])
        unread = {turn.id: turn for turn in turns if not turn.lacks_messages}
        self._fetch_system_text(unread.values())
        for id in sorted(ids, reverse=True):
            if turn := unread.pop(id, None):
                self._steps[id] = stored[id], self._step_of(stored[id], turn), turn.layout.end
            if id in self._steps:
                yield self._steps[id]

    def _fetch_system_text(self, turns: Iterable[Turn]) -> None:
        """Under a clock each turn has its own, and a query for each would cost more than the replay."""
        items = {
            item.key: sum(item.run.estimates)
            for turn in turns
            for field in turn.fields
            for item in field.items[:_FIRST_ITEMS]
            if item.key not in self._fetched and Role.SYSTEM in item.run.roles
        }
        keys = [key for key, tokens in zip(items, accumulate(items.values()), strict=True) if tokens <= _TOKENS_AHEAD]
        self._fetched.update(keys)
        self._store.history.contents.fetch_ahead(keys)

    def _step_of(self, stored: StoredTurn, turn: Turn) -> Step:
        layout, verdict = turn.layout, stored.verdict
        setup, marked_after = self._setup(layout)
        start = layout.setup_end
        messages = layout.run.between(start)
        messages = msgspec.structs.replace(messages, estimates=array("I", messages.estimates))  # half the memory
        marks = [Mark(marked_after.get(at), layout.end - at, lifetime) for at, lifetime in layout.breakpoints]
        sizing, rules = _sizing_of(turn), self._as_promised(turn.rules)
        is_partial = rules.caching == "prefix" and (
            verdict.parent is None or any(each.pattern for each in verdict.findings)
        )
        shows_markers = "markers" not in turn.unseen and not layout.inferred
        names = verdict.workload or "", verdict.model or "", verdict.static_hash or ""
        scopes = tuple(scope for _, scope in layout.prefix.scopes)
        return Step(
            turn=stored.id,
            at=stored.at,
            request=Request(setup, messages, tuple(marks), scopes, turn.time),
            rules=rules,
            price=price_of(turn, self._store.tables.prices, self._now),
            input_usd=stored.input_usd,
            job=Job(*names, turn.context.dialect, rules, shows_markers),
            origin=verdict.origin,
            release=verdict.release,
            findings=tuple(each for each in verdict.findings if not each.vendor),
            is_opening=verdict.parent is None,
            is_explicit=turn.context.explicit_only,
            has_automatic_marker=turn.context.automatic_marker is not None,
            markers=[(_path_at(layout, at), lifetime) for at, lifetime in layout.breakpoints if takes_markers(rules)],
            first_paths=self._first_paths(turn),
            opening_blocks=len(messages) if verdict.parent is None else 1,
            size=turn.size,
            reusable=verdict.tokens.reusable or 0,
            fresh=max(0, layout.end - max(start, stored.parent_end or 0)),
            first_byte=turn.first_byte or 0,
            sizing=sizing,
            rest=turn.size - sizing.tokens(layout.estimates[-1]),
            floor=(verdict.tokens.reusable or 0) - (verdict.tokens.lost or 0) if is_partial else 0,
            reported=verdict.tokens.read,
        )

    def _first_paths(self, turn: Turn) -> list[str]:
        """A conversation's turns have the same, once it is long enough."""
        layout = turn.layout
        positions = range(layout.setup_end, min(layout.end, layout.setup_end + _MAX_FIRST_PATHS))
        if not positions:
            return []
        ends = [layout.placed(at) for at in (positions[0], positions[-1])]
        if ends[0].field is not ends[1].field:
            return [layout.placed(at).path or "" for at in positions]
        key = ends[0].path, *(item.key for item in ends[0].field.items[ends[0].element : ends[1].element + 1])
        if key not in self._paths:
            self._paths[key] = [layout.placed(at).path or "" for at in positions]
        return self._paths[key]

    def _as_promised(self, rules: Rules) -> Rules:
        """A plan may count only on the lifetime that is promised, however much longer an entry sometimes lasts."""
        if id(rules) not in self._rules:
            self._rules[id(rules)] = rules, msgspec.structs.replace(rules, max_lifetime=0)
        return self._rules[id(rules)][1]

    def _setup(self, layout: Layout) -> tuple[Setup, dict[int, str]]:
        """Also the name for a marker at the end of each block."""
        key = layout.digests_of(0, layout.setup_end), layout.static_end
        if key not in self._setups:
            named = numbered(self._sections_of(layout))
            ends = [*[each.estimate_before for each in named.values()][1:], layout.estimates[layout.setup_end]]
            # Each takes in the tokens that lie between it and the next, such as a block's separators.
            sections = [
                _resized(each, name, end - each.estimate_before)
                for (name, each), end in zip(named.items(), ends, strict=False)
            ]
            after = {each.position + 1: place_after(each) for each in sections}
            after.update({layout.tools_end: "tools", layout.setup_end: "system"})
            self._setups[key] = Setup(sections), after
        return self._setups[key]

    def _sections_of(self, layout: Layout) -> list[PlacedSection]:
        """Setups that differ mostly do so after their tools."""

        def between(start: int, end: int) -> list[PlacedSection]:
            return [each for at in range(start, end) for each in sections_at(layout, at, self._store.sections)]

        tools = b"".join([placed.item.key for placed in layout.setup[: layout.tools_end]])
        if tools not in self._tools:
            self._tools[tools] = between(0, layout.tools_end)
        return self._tools[tools] + between(layout.tools_end, layout.setup_end)
