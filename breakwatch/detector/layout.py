"""Puts a request's blocks in the order in which one provider caches them, and places its breakpoints."""

from bisect import bisect_left, bisect_right
from itertools import accumulate, chain
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from breakwatch.detector.blocks import DIGEST_BYTES, RESULTS, Block, Field, Item, Kind, Role, key_of, utf8
from breakwatch.detector.cache import Breakpoint, Prefix
from breakwatch.detector.context import Context, setting_hash
from breakwatch.detector.lazy import lazy
from breakwatch.detector.reply import Reply
from breakwatch.detector.rules import Rules

LEVELS = ("tools", "system", "messages")


class Slot(NamedTuple):
    """A block, and where in the request it came from."""

    block: Block
    item: Item
    rank: int  # of the block in the item
    field: Field
    element: int  # of the item in the field

    @property
    def path(self) -> str | None:
        if self.field.held:
            return None
        return self.field.name + (f"[{self.element}]" if self.field.is_list else "") + self.block.path


class Layout:
    """The *setup* is the tools and the leading system text. The *history* is everything after it."""

    def __init__(self, fields: list[Field], context: Context, reply: Reply, rules: Rules) -> None:
        self.rules = rules
        self.setup: list[Slot] = []
        self.uncached: list[Slot] = []  # sent and paid for, but never cached
        self._spans: list[tuple[int, Field, int]] = []  # (first history item, its field, its element)
        self.messages: list[Item] = []
        setup_markers = self._split(fields)
        items, self.setup_end = self.messages, len(self.setup)
        blocks = [slot.block for slot in self.setup]
        self.digests = b"".join([block.digest for block in blocks] + [item.digests for item in items])
        self.roles = "".join([block.role for block in blocks] + [item.roles for item in items])
        self.kinds = "".join([block.kind for block in blocks] + [item.kinds for item in items])
        weights = chain([block.weight for block in blocks], *[item.weights for item in items])
        self.totals = list(accumulate(weights, initial=0))
        self.weight = self.totals[-1] + sum(slot.block.weight for slot in self.uncached)
        self.end = len(self.roles)
        self.tools_end = 0 if rules.system_first else self.roles.count(Role.TOOLS, 0, self.setup_end)
        # Where each message begins, and after those where the last one ends.
        self.starts = list(accumulate([len(item.roles) for item in items], initial=self.setup_end))
        self.markers = self._markers(setup_markers, context)
        self.inferred = False  # the usage shows caching that the request did not ask for
        self.breakpoints = self._breakpoints(context, reply)
        self.reach = self.breakpoints[-1].position if self.breakpoints else 0
        self.settings = self._settings(context, reply)
        self._identity = f"{context.host} {context.model}"

    def _split(self, fields: list[Field]) -> list[tuple[Slot, float]]:
        marked = []
        for field in fields:
            element = 0
            while not self.messages and element < len(field.items) and not field.items[element].roles.strip("ts"):
                item = field.items[element]
                lifetimes = dict(item.markers)
                for count in range(len(item.blocks) + 1):
                    if count:
                        self._place(Slot(item.blocks[count - 1], item, count - 1, field, element))
                    if count in lifetimes and self.setup:
                        marked.append((self.setup[-1], lifetimes[count]))
                element += 1
            if element < len(field.items):
                self._spans.append((len(self.messages), field, element))
                self.messages += field.items[element:]
        first = Role.SYSTEM if self.rules.system_first else Role.TOOLS
        self.setup.sort(key=lambda slot: slot.block.role != first)
        return marked

    def _place(self, slot: Slot) -> None:
        kind = slot.block.kind
        if kind == Kind.DEFERRED_TOOL:
            return
        if kind == Kind.BILLING and self.rules.ignores_billing_line and slot.path == "system[0]":
            return
        is_uncached = slot.field.name == "instructions" and not self.rules.caches_instructions
        (self.uncached if is_uncached else self.setup).append(slot)

    def _markers(self, in_setup: list[tuple[Slot, float]], context: Context) -> dict[int, float]:
        """The request's own markers: their lifetime by position."""
        positions = {id(slot): position for position, slot in enumerate(self.setup, 1)} if in_setup else {}
        markers = {positions[id(slot)]: lifetime for slot, lifetime in in_setup}
        for index in [index for index, item in enumerate(self.messages) if item.markers]:
            if not (context.inherits_setup and self._source(index)[0].held):
                markers.update((self.starts[index] + count, ttl) for count, ttl in self.messages[index].markers)
        if context.automatic_marker is not None:
            markers.setdefault(len(self.kinds.rstrip(Kind.THINKING + Kind.SETTING)), context.automatic_marker)
        markers.pop(0, None)
        return markers

    def _breakpoints(self, context: Context, reply: Reply) -> list[Breakpoint]:
        caching, usage = self.rules.caching, reply.usage
        marks = dict(self.markers) if caching in ("markers", "breakpoints") else {}
        if caching == "prefix":
            marks = {self.setup_end: 0, self.end: 0}
        elif caching == "breakpoints" and not context.explicit_only:
            marks.setdefault(len(self.roles.rstrip(Role.ASSISTANT)), 0)
        elif caching == "markers" and not marks and usage.input and (usage.read or usage.write):
            # A gateway added markers, or the platform cached by itself. The figures show about how far.
            share = ((usage.read or 0) + (usage.write or 0)) / usage.input
            marks[min(self.end, bisect_left(self.totals, share * 0.97 * self.totals[-1]))] = 0
            self.inferred = True
        default = context.lifetime or self.rules.lifetime
        return [Breakpoint(position, marks[position] or default) for position in sorted(marks) if position]

    def _settings(self, context: Context, reply: Reply) -> dict[str, int]:
        settings = {**context.settings, **{name: setting_hash(name, value) for name, value in reply.route.items()}}
        if Kind.IMAGE in self.kinds or Kind.RESULT_WITH_IMAGE in self.kinds:
            settings["image"] = 1
        if settings.get("effort") == setting_hash("effort", self.rules.default_effort):
            del settings["effort"]
        return settings

    @lazy
    def prefix(self) -> Prefix:
        scopes, described = [], self._identity
        for level, end in zip(LEVELS, (self.tools_end, self.setup_end, self.end), strict=True):
            names = [name for name, lost_from in self.rules.breaks.items() if lost_from == level]
            described += repr([(name, self.settings[name]) for name in names if name in self.settings])
            scopes.append((end, key_of(utf8(described))))
        return Prefix(self.rules, self.digests, self.roles, self.kinds, self.breakpoints, scopes)

    def start_of(self, level: str) -> int:
        return {"tools": 0, "system": self.tools_end, "messages": self.setup_end}[level]

    def _source(self, index: int) -> tuple[Field, int]:
        first, field, element = next(span for span in reversed(self._spans) if span[0] <= index)
        return field, element + index - first

    def slot(self, position: int) -> Slot:
        """The block that starts at `position`."""
        if position < self.setup_end:
            return self.setup[position]
        index = bisect_right(self.starts, position) - 1
        item, inside = self.messages[index], position - self.starts[index]
        return Slot(item.blocks[inside], item, inside, *self._source(index))

    def digests_of(self, start: int, end: int) -> bytes:
        return self.digests[start * DIGEST_BYTES : end * DIGEST_BYTES]

    @lazy
    def boundary(self) -> int | None:
        """The position of the block that holds the boundary text."""
        return next((position for position, slot in enumerate(self.setup) if slot.block.head), None)

    @lazy
    def static_end(self) -> int:
        """The end of the last block that is static, in whole or in part."""
        if self.boundary is not None:
            return self.boundary + 1
        for position, slot in enumerate(self.setup):
            if slot.block.label and slot.block.label.dynamic:
                return position
        marked = [at for at in self.markers if at <= self.setup_end and self.roles[at - 1] == Role.SYSTEM]
        return max(marked, default=self.setup_end)

    @lazy
    def static_hash(self) -> str:
        digests = [slot.block.digest for slot in self.setup[: self.static_end]]
        if self.boundary is not None:
            digests[-1] = self.setup[self.boundary].block.head
        digests += [slot.block.digest for slot in self.setup[self.static_end :] if slot.block.role == Role.TOOLS]
        return xxh3_128_hexdigest(b"".join(digests))

    def assistant_runs(self, most: int) -> list[tuple[int, int]]:
        """The start and end of the latest assistant turns, newest first."""
        runs: list[tuple[int, int]] = []
        start = self.end
        while len(runs) < most and (end := self.roles.rfind(Role.ASSISTANT, 0, start) + 1):
            start = end - 1
            while start and self.roles[start - 1] == Role.ASSISTANT:
                start -= 1
            runs.append((start, end))
        return runs

    def assistant_turns(self, start: int = 0, end: int | None = None) -> int:
        roles = self.roles[start:end] + Role.USER
        return sum(roles.count(Role.ASSISTANT + role) for role in (Role.USER, Role.SYSTEM, Role.TOOLS))

    @lazy
    def last_ask(self) -> int:
        """The position of the user's latest own words, as opposed to a tool's result."""
        position = self.end
        while (position := self.roles.rfind(Role.USER, 0, position)) > 0 and self.kinds[position] in RESULTS:
            pass
        return max(position, 0)
