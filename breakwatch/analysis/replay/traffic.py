"""Stored turns, cut down to what a replay needs: hashes, sizes, markers, times and prices. No text is needed."""

import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from breakwatch.analysis.column import named_pieces
from breakwatch.analysis.store import Store
from breakwatch.detector import tokens
from breakwatch.detector.blocks import DIGEST_BYTES, Kind, Role
from breakwatch.detector.layout import Layout
from breakwatch.detector.rules import Rules
from breakwatch.detector.turn import Turn
from breakwatch.prices import Price
from breakwatch.storage.rows import StoredTurn
from breakwatch.verdict import Finding

MAX_BLOCKS = 5_000_000  # about 110 MB. Each turn holds its whole history, so a window of turns alone is no bound
_PAGE = 200
_REMINDER_TOKENS = 12  # what wraps a line that is moved into a message

Progress = Callable[[int, int | None], None]


class Unit(NamedTuple):
    """A tool, or a section of the system text."""

    name: str
    role: str
    exact: int
    core: int
    weight: int
    block: int  # the units of one block share this
    is_static: bool
    text: str | None

    def reminder_weight(self, old: "Unit | None", *, whole: bool) -> int:
        """What it costs to send this version in a message: all of it, or the lines that `old` lacks."""
        if whole:
            return _REMINDER_TOKENS + self.weight
        if old is None or old.text is None or self.text is None:
            return _REMINDER_TOKENS + min(self.weight, 2 * _REMINDER_TOKENS)
        fresh = set(self.text.splitlines()) - set(old.text.splitlines())
        return _REMINDER_TOKENS + tokens.estimate("\n".join(fresh))


class Setup:
    """Compared by identity: turns that sent the same tools and system text share one."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self.units = tuple(units)
        self.by_name = {unit.name: unit for unit in units}
        self.ends = {unit.name: position for position, unit in enumerate(units, 1)}
        self.roles = "".join([unit.role for unit in units])
        self.kinds = Kind.TEXT * len(units)
        self.tools = [unit for unit in units if unit.role == Role.TOOLS]
        self.system = [unit for unit in units if unit.role != Role.TOOLS]
        self.totals = list(accumulate([unit.weight for unit in units], initial=0))
        self.static_end = max((self.ends[unit.name] for unit in units if unit.is_static), default=0)
        # Where the blocks are cut is part of the prompt too.
        joins = [unit.role != Role.TOOLS and unit.block == after.block for unit, after in pairwise(units)]
        self.digests = b"".join(
            [
                (unit.exact << 1 | join).to_bytes(DIGEST_BYTES)
                for unit, join in zip(units, [*joins, False], strict=False)
            ]
        )


class Messages(NamedTuple):
    digests: bytes
    roles: str
    kinds: str
    totals: Sequence[int]  # the weight before each position, and of the whole

    def slice(self, start: int, end: int) -> "Messages":
        totals = [total - self.totals[start] for total in self.totals[start : end + 1]]
        digests = self.digests[start * DIGEST_BYTES : end * DIGEST_BYTES]
        return Messages(digests, self.roles[start:end], self.kinds[start:end], totals)

    def then(self, other: "Messages") -> "Messages":
        totals = array("I", [*self.totals, *(self.totals[-1] + total for total in other.totals[1:])])
        return Messages(self.digests + other.digests, self.roles + other.roles, self.kinds + other.kinds, totals)


class Mark(NamedTuple):
    """A breakpoint, placed so that it keeps its meaning when what comes before it changes."""

    after: str | None  # a unit's name, "tools" or "system" for the last of those, or None in the messages
    back: int  # blocks from the end of the messages
    lifetime: float


class Request(NamedTuple):
    """The part of a turn that a remedy can change."""

    setup: Setup
    messages: Messages
    marks: tuple[Mark, ...]
    scopes: tuple[int, ...]  # for tools, system and messages
    extra: int = 0  # the weight of what remedies have added to the messages
    is_warmed: bool = False


@dataclass(slots=True, eq=False)
class Agent:
    """Conversations that start from the same prompt, or nearly."""

    model: str
    static_hash: str
    rules: Rules
    steps: list["Step"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Step:
    request: Request
    rules: Rules
    price: Price | None
    agent: Agent
    findings: tuple[Finding, ...]
    parent: "Step | None"
    sibling: "Step | None"
    fresh: int  # blocks of the messages that the parent had not sent
    time: float | None
    first_byte: float
    scale: float  # tokens for each unit of weight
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
            for turn in store.archive.load_many(list(reversed(stored))):
                if stored[turn.id].verdict.status != "failed" and blocks < MAX_BLOCKS:
                    loaded.append((stored[turn.id], loader.step_of(stored[turn.id], turn)))
                    blocks += turn.layout.end
        progress(len(loaded), len(loaded) + len(ids))
    loaded.sort(key=lambda pair: (pair[0].at, pair[0].id))
    return _linked(loaded)


def _linked(loaded: list[tuple[StoredTurn, Step]]) -> list[Step]:
    steps: dict[int | None, Step] = {}
    agents: dict[tuple[object, ...], Agent] = {}
    for stored, step in loaded:
        step.parent, step.sibling = steps.get(stored.verdict.parent), steps.get(stored.sibling)
        if basis := step.parent or step.sibling:
            step.agent = basis.agent
        else:
            names = tuple(step.request.setup.by_name)
            step.agent = agents.setdefault(
                (step.agent.model, names if len(names) > 1 else step.agent.static_hash), step.agent
            )
            if stored.verdict.parent or stored.sibling:
                step.reported = None  # what it read was written before the window
        step.agent.steps.append(step)
        steps[stored.id] = step
    return list(steps.values())


class _Loader:
    def __init__(self, store: Store) -> None:
        self._store, self._now = store, time.time()
        self._setups: dict[tuple[bytes, int], tuple[Setup, dict[int, str]]] = {}

    def step_of(self, stored: StoredTurn, turn: Turn) -> Step:
        layout, verdict = turn.layout, stored.verdict
        setup, marked_after = self._setup(layout)
        start, base = layout.setup_end, layout.totals[layout.setup_end]
        totals = array("I", [total - base for total in layout.totals[start:]])
        messages = Messages(layout.digests_of(start, layout.end), layout.roles[start:], layout.kinds[start:], totals)
        marks = [Mark(marked_after.get(at), layout.end - at, lifetime) for at, lifetime in layout.breakpoints]
        # Scaled so that the last marker falls where the provider said that it did.
        cached, reach = turn.cached, layout.totals[layout.reach]
        scale = cached / reach if cached and reach else turn.size / (layout.weight or 1)
        is_partial = turn.rules.caching == "prefix" and (
            verdict.parent is None or any(finding.pattern for finding in verdict.findings)
        )
        floor = (verdict.tokens.reusable or 0) - (verdict.tokens.lost or 0) if is_partial else 0
        return Step(
            request=Request(setup, messages, tuple(marks), tuple(scope for _, scope in layout.prefix.scopes)),
            rules=turn.rules,
            price=self._store.tables.prices.of(turn, self._now),
            agent=Agent(verdict.model or "", verdict.static_hash or "", turn.rules),
            findings=verdict.findings,
            parent=None,
            sibling=None,
            fresh=max(0, layout.end - max(start, stored.horizon or 0)),
            time=turn.time,
            first_byte=turn.first_byte or 0,
            scale=scale,
            rest=turn.size - round(layout.totals[-1] * scale),
            floor=floor,
            reported=None if is_partial else turn.measured_read,
        )

    def _setup(self, layout: Layout) -> tuple[Setup, dict[int, str]]:
        """Also the name for a marker at the end of each block."""
        key = layout.digests_of(0, layout.setup_end), layout.static_end
        if key not in self._setups:
            pieces = named_pieces(layout, self._store.archive)
            ends = [*[piece.weight_before for piece in pieces.values()][1:], layout.totals[layout.setup_end]]
            units = [
                Unit(
                    name, slot.block.role, section.exact, section.core, end - start, at, zone == "static", section.text
                )
                for (name, (section, slot, at, start, _, zone)), end in zip(pieces.items(), ends, strict=False)
            ]
            after = {unit.block + 1: unit.name for unit in units}
            after.update({layout.tools_end: "tools", layout.setup_end: "system"})
            self._setups[key] = Setup(units), after
        return self._setups[key]
