"""Stored turns, cut down to what a replay needs: hashes, sizes, markers, times and prices. No text is needed."""

import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import msgspec

from breakwatch.analysis.column import named_sections
from breakwatch.analysis.store import Store
from breakwatch.core.verdict import Finding
from breakwatch.detector import DIGEST_BYTES, Layout, PlacedSection, Run, Turn, price_of
from breakwatch.providers import Kind, Role
from breakwatch.providers.prices import Price
from breakwatch.providers.rules import Rules
from breakwatch.storage import StoredTurn

MAX_BLOCKS = 5_000_000  # about 110 MB. Each turn holds its whole history, so a window of turns alone is no bound
_PAGE = 200

Progress = Callable[[int, int | None], None]


class Setup:
    """Tools and system text, cut into one block for each section so that a remedy can change one of them.

    Compared by identity: turns that sent the same share one.
    """

    def __init__(self, sections: Sequence[PlacedSection]) -> None:
        self.sections = tuple(sections)
        self.by_name = {each.name: each for each in sections}
        self.ends = {each.name: position for position, each in enumerate(sections, 1)}
        self.tools = [each for each in sections if each.role == Role.TOOLS]
        self.system = [each for each in sections if each.role != Role.TOOLS]
        self.static_end = max((self.ends[each.name] for each in sections if each.zone == "static"), default=0)
        # Where the real blocks are cut is part of the prompt too.
        is_joined = [one.role != Role.TOOLS and one.position == after.position for one, after in pairwise(sections)]
        digests = [
            (each.section.exact << 1 | joined).to_bytes(DIGEST_BYTES)
            for each, joined in zip(sections, [*is_joined, False], strict=False)
        ]
        roles, estimates = "".join([each.role for each in sections]), [each.section.estimate for each in sections]
        self.run = Run(b"".join(digests), roles, Kind.TEXT * len(sections), estimates)


class Mark(NamedTuple):
    """A breakpoint, placed so that it keeps its meaning when what comes before it changes."""

    after: str | None  # a section's name, "tools" or "system" for the last of those, or None in the messages
    back: int  # blocks from the end of the messages
    lifetime: float


class FixedText(NamedTuple):
    identity: int  # the same for requests that have the same fixed text
    tokens: int


class Request(NamedTuple):
    """The part of a turn that a remedy can change."""

    setup: Setup
    messages: Run
    marks: tuple[Mark, ...]
    scopes: tuple[int, ...]  # for tools, system and messages
    extra: int = 0  # the estimated tokens that remedies have added to the messages
    is_warmed: bool = False
    fixed: FixedText | None = None  # a remedy has gathered the workload's fixed text into a block ahead of all others


@dataclass(slots=True, eq=False)
class Job:
    """One workload's requests to one model."""

    workload: str
    model: str
    static_hash: str
    rules: Rules
    shows_markers: bool  # if its source does not, no advice on them can be given
    steps: list["Step"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Step:
    request: Request
    rules: Rules
    price: Price | None
    job: Job
    findings: tuple[Finding, ...]
    parent: "Step | None"
    sibling: "Step | None"
    is_opening: bool
    reusable: int
    fresh: int  # blocks of the messages that the parent had not sent
    time: float | None
    first_byte: float
    scale: float  # tokens for each estimated token
    rest: int  # the tokens that `scale` leaves unaccounted for
    floor: int  # what a cache with no markers read, up to a change inside a block
    reported: int | None  # the provider's figure, if the replay can be held to it


def load(store: Store, limit: int, progress: Progress) -> list[Step]:
    """The newest turns in scope, oldest first."""
    ids, loader = store.queries.latest_ids(limit), _Loader(store)
    loaded: list[tuple[StoredTurn, Step]] = []
    blocks = 0
    while ids and blocks < MAX_BLOCKS:
        page, ids = ids[-_PAGE:], ids[:-_PAGE]
        with store.snapshot():
            stored = store.queries.turns(page)
            for turn in store.history.load(list(reversed(stored))):
                if stored[turn.id].verdict.status != "failed" and not turn.lacks_messages and blocks < MAX_BLOCKS:
                    loaded.append((stored[turn.id], loader.step_of(stored[turn.id], turn)))
                    blocks += turn.layout.end
        progress(len(loaded), len(loaded) + len(ids))
    loaded.sort(key=lambda pair: (pair[0].at, pair[0].id))
    return _linked(loaded)


def _linked(loaded: list[tuple[StoredTurn, Step]]) -> list[Step]:
    steps: dict[int | None, Step] = {}
    jobs: dict[tuple[object, ...], Job] = {}
    for stored, step in loaded:
        step.parent, step.sibling = steps.get(stored.verdict.parent), steps.get(stored.sibling)
        if step.parent:
            step.job = step.parent.job
        else:
            step.job = jobs.setdefault((step.job.workload, step.job.model), step.job)
            if stored.verdict.parent or (stored.sibling and not step.sibling):
                step.reported = None  # what it read was written before the window
        step.job.steps.append(step)
        steps[stored.id] = step
    return list(steps.values())


class _Loader:
    def __init__(self, store: Store) -> None:
        self._store, self._now = store, time.time()
        self._setups: dict[tuple[bytes, int], tuple[Setup, dict[int, str]]] = {}

    def step_of(self, stored: StoredTurn, turn: Turn) -> Step:
        layout, verdict = turn.layout, stored.verdict
        setup, marked_after = self._setup(layout)
        start = layout.setup_end
        messages = layout.run.between(start)
        messages = msgspec.structs.replace(messages, estimates=array("I", messages.estimates))  # half the memory
        marks = [Mark(marked_after.get(at), layout.end - at, lifetime) for at, lifetime in layout.breakpoints]
        # Scaled so that the last marker falls where the provider said that it did.
        cached, marked = turn.cached, layout.estimates[layout.cached_end]
        scale = cached / marked if cached and marked else turn.size / (layout.estimate or 1)
        is_partial = turn.rules.caching == "prefix" and (
            verdict.parent is None or any(finding.pattern for finding in verdict.findings)
        )
        floor = (verdict.tokens.reusable or 0) - (verdict.tokens.lost or 0) if is_partial else 0
        return Step(
            request=Request(setup, messages, tuple(marks), tuple(scope for _, scope in layout.prefix.scopes)),
            rules=turn.rules,
            price=price_of(turn, self._store.tables.prices, self._now),
            job=Job(
                verdict.workload or "",
                verdict.model or "",
                verdict.static_hash or "",
                turn.rules,
                "markers" not in turn.unseen,
            ),
            findings=verdict.findings,
            parent=None,
            sibling=None,
            is_opening=verdict.parent is None,
            reusable=verdict.tokens.reusable or 0,
            fresh=max(0, layout.end - max(start, stored.parent_end or 0)),
            time=turn.time,
            first_byte=turn.first_byte or 0,
            scale=scale,
            rest=turn.size - round(layout.estimates[-1] * scale),
            floor=floor,
            reported=None if is_partial else turn.measured_read,
        )

    def _setup(self, layout: Layout) -> tuple[Setup, dict[int, str]]:
        """Also the name for a marker at the end of each block."""
        key = layout.digests_of(0, layout.setup_end), layout.static_end
        if key not in self._setups:
            named = named_sections(layout, self._store.sections)
            ends = [*[each.estimate_before for each in named.values()][1:], layout.estimates[layout.setup_end]]
            # Each takes in the tokens that lie between it and the next, such as a block's separators.
            sections = [
                each._replace(
                    name=name, section=msgspec.structs.replace(each.section, estimate=end - each.estimate_before)
                )
                for (name, each), end in zip(named.items(), ends, strict=False)
            ]
            after = {each.position + 1: each.name for each in sections}
            after.update({layout.tools_end: "tools", layout.setup_end: "system"})
            self._setups[key] = Setup(sections), after
        return self._setups[key]
