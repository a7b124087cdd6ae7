"""Puts a request's blocks in the order in which one provider caches them, and places its breakpoints."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from breakwatch.core.verdict import Zone
from breakwatch.detector.memos import lazy
from breakwatch.detector.prompts import hashes
from breakwatch.detector.prompts.blocks import Block, Field, Item, Run
from breakwatch.detector.prompts.hashes import DIGEST_BYTES, setting_hash
from breakwatch.detector.prompts.parse.context import Context
from breakwatch.detector.prompts.parse.setups import PlacedBlock, setup_of
from breakwatch.providers import MEDIA_TOKENS, THINKING_OFF, Kind, Reply, Role, Usage
from breakwatch.providers.rules import LEVELS, RETENTION, Traits

# Where a marker is inferred from usage, it is placed this much early, so that it errs towards expecting less.
_INFERRED_MARKER_SHARE = 0.97

_IMAGE_TOKENS = range(64, 5000)  # providers scale an image down, so its cost is bounded. That of a file is not
_MEDIA = re.compile(f"[{Kind.IMAGE}{Kind.RESULT_WITH_IMAGE}{Kind.FILE}]")


class Breakpoint(NamedTuple):
    position: int
    lifetime: float


def breakpoints_of(
    traits: Traits, markers: Mapping[int, float], run: Run, setup_end: int, lifetime: float, explicit_only: bool
) -> list[Breakpoint]:
    """The markers that count, and those that the provider adds, in order."""
    if traits.caching == "prefix":
        markers = {setup_end: 0, len(run): 0}
    elif traits.caching == "breakpoints" and not explicit_only:
        markers = {len(run.roles.rstrip(Role.ASSISTANT)): 0, **markers}
    elif traits.caching == "none":
        return []
    default = lifetime or traits.lifetime
    return [Breakpoint(position, markers[position] or default) for position in sorted(markers) if position]


def asked_lifetime(context: Context, traits: Traits) -> float:
    """0 stands for the provider's default."""
    return context.lifetime or traits.extended_lifetime * context.has(RETENTION, "24h")


def scopes_of(traits: Traits, settings: Mapping[str, object]) -> tuple[int, ...]:
    """What separates one cache from another, for the tools, the system text and the messages."""
    levels: dict[str, list[tuple[str, object]]] = {level: [] for level in LEVELS}
    for name, level in traits.breaks.items():
        if name in settings and level in levels:
            levels[level].append((name, settings[name]))
    if traits.key:
        levels["tools"].append((traits.key, settings.get(traits.key)))
    return hashes.scope_keys(settings["host"], settings["model"], levels.values())


def _with_folds_sized(run: Run, estimate: int) -> Run:
    """Folds share what the other blocks leave of the whole prompt's estimate."""
    folds, estimates = [at for at, kind in enumerate(run.kinds) if kind == Kind.FOLD], list(run.estimates)
    stated = sum(estimates[at] for at in folds)
    rest = max(0, estimate - sum(estimates) + stated)
    for at in folds:
        estimates[at] = estimates[at] * rest // stated
    return replace(run, estimates=estimates)


def _with_media_sized(run: Run, usage: Usage) -> Run:
    """Bytes say nothing of what an image or a file costs. So they share the tokens that the text leaves uncounted."""
    media = [match.start() for match in _MEDIA.finditer(run.kinds)]
    if not media or not usage.input or usage.summed:
        return run
    files = [at for at in media if run.kinds[at] == Kind.FILE]
    estimates, sized = list(run.estimates), files or media
    tokens = max(_IMAGE_TOKENS.start, MEDIA_TOKENS + (usage.input - sum(estimates)) // len(sized))
    for at in sized:
        estimates[at] += (tokens if files else min(tokens, _IMAGE_TOKENS.stop)) - MEDIA_TOKENS
    return replace(run, estimates=estimates)


class Layout:
    """A prompt's blocks in cache order: first the *setup*, which is the tools and the leading system text, and then
    the messages. The attributes that end in `end` are positions."""

    def __init__(
        self, fields: list[Field], context: Context, reply: Reply, traits: Traits, scale: float | None = None
    ) -> None:
        """`scale` is given for a skimmed request, and tells from its usage how much of it was left out."""
        self.traits, self._context = traits, context
        setup, taken = setup_of(fields, traits)
        self.setup, self.uncached = setup.blocks, setup.uncached
        self.messages: list[Item] = []
        self._spans: list[tuple[int, Field, int]] = []  # (index in `messages`, its field, its index in that field)
        runs, lengths, marked = [setup.run], [], []
        for field, element in zip(fields, taken, strict=True):
            if element < len(field.items):
                series, first = field.series.unfolded(), len(self.messages)
                self._spans.append((first, field, element))
                self.messages += series.items[element:]
                runs.append(series.run.between(sum(series.lengths[:element])) if element else series.run)
                lengths += series.lengths[element:]
                marked += [first + index - element for index in series.marked if index >= element]
        run, least = Run.joined(runs), round((reply.usage.input or 0) / scale) if scale else 0
        self.run = _with_folds_sized(run, least) if Kind.FOLD in run.kinds else _with_media_sized(run, reply.usage)
        self.roles, self.kinds = self.run.roles, self.run.kinds
        self.estimates = self.run.running_estimates()  # up to each position
        self.estimate = self.estimates[-1] + sum(placed.block.estimate for placed in self.uncached)
        self.estimate = self.estimate if self.messages else max(self.estimate, least)
        self.setup_end, self.end = len(self.setup), len(self.run)
        self.tools_end = 0 if traits.system_first else self.roles.count(Role.TOOLS, 0, self.setup_end)
        # Where each message begins, and after those where the last one ends.
        self.starts = list(accumulate(lengths, initial=self.setup_end))
        self.markers = self._markers(dict(setup.markers), marked, context)
        self.lifetime = asked_lifetime(context, traits)
        self.inferred = False  # the usage shows caching that the request did not ask for
        self.breakpoints = self._breakpoints(context, reply)  # the markers, and those that the provider adds
        self.cached_end = self.breakpoints[-1].position if self.breakpoints else 0
        self.settings = self._settings(context, reply)

    def _markers(self, markers: dict[int, float], marked_messages: list[int], context: Context) -> dict[int, float]:
        """The request's own markers, given those of the setup: their lifetime by position."""
        for index in marked_messages:
            if not (context.inherits_setup and self._source(index)[0].held):
                markers.update((self.starts[index] + count, ttl) for count, ttl in self.messages[index].markers)
        if context.automatic_marker is not None:
            markers.setdefault(len(self.kinds.rstrip(Kind.THINKING + Kind.SETTING)), context.automatic_marker)
        markers.pop(0, None)
        return markers

    def _breakpoints(self, context: Context, reply: Reply) -> list[Breakpoint]:
        markers, usage = self.markers, reply.usage
        if self.traits.caching == "markers" and not markers and usage.input and (usage.read or usage.write):
            # A gateway added markers, or the platform cached by itself. The figures show about how far.
            share = ((usage.read or 0) + (usage.write or 0)) / usage.input
            position = bisect_left(self.estimates, share * _INFERRED_MARKER_SHARE * self.estimates[-1])
            markers, self.inferred = {min(self.end, position): 0}, True
        return breakpoints_of(self.traits, markers, self.run, self.setup_end, self.lifetime, context.explicit_only)

    def _settings(self, context: Context, reply: Reply) -> dict[str, int]:
        settings = {**context.settings, **{name: setting_hash(name, value) for name, value in reply.route.items()}}
        if Kind.IMAGE in self.kinds or Kind.RESULT_WITH_IMAGE in self.kinds:
            settings["image"] = 1
        if "effort" in settings and settings["effort"] == setting_hash("effort", self.traits.default_effort):
            del settings["effort"]
        if self.traits.thinks_by_default and "thinking" not in settings and not context.has(THINKING_OFF, "disabled"):
            settings["thinking"] = setting_hash("thinking", {"type": "adaptive"})
        return settings

    @lazy
    def scope_settings(self) -> dict[str, object]:
        key = {name: self._context.others.get(name) for name in filter(None, [self.traits.key])}
        return {**key, **self.settings, "host": self._context.host, "model": self._context.model}

    @lazy
    def scopes(self) -> tuple[int, ...]:
        return scopes_of(self.traits, self.scope_settings)

    @property
    def tool_names(self) -> list[str]:
        return [placed.block.name for placed in self.setup if placed.block.role == Role.TOOLS]

    def zone_of(self, position: int) -> Zone:
        """Of the block that starts there."""
        return "history" if position >= self.setup_end else "static" if position < self.static_end else "dynamic"

    def start_of(self, level: str) -> int:
        return {"tools": 0, "system": self.tools_end, "messages": self.setup_end}[level]

    def _source(self, index: int) -> tuple[Field, int]:
        first, field, element = next(span for span in reversed(self._spans) if span[0] <= index)
        return field, element + index - first

    def placed(self, position: int) -> PlacedBlock:
        """The block that starts at `position`."""
        if position < self.setup_end:
            return self.setup[position]
        index = bisect_right(self.starts, position) - 1
        item, inside = self.messages[index], position - self.starts[index]
        return PlacedBlock(item.blocks[inside], item, inside, *self._source(index))

    def block(self, position: int) -> Block:
        """The block that starts at `position`. It is faster than `placed`, which also finds the block's path."""
        if position < self.setup_end:
            return self.setup[position].block
        index = bisect_right(self.starts, position) - 1
        return self.messages[index].blocks[position - self.starts[index]]

    def digests_of(self, start: int, end: int) -> bytes:
        return self.run.digests[start * DIGEST_BYTES : end * DIGEST_BYTES]

    @lazy
    def boundary(self) -> int | None:
        """The position of the block that holds the boundary text."""
        return next((position for position, placed in enumerate(self.setup) if placed.block.static_digest), None)

    @lazy
    def static_end(self) -> int:
        """The end of the last block that is static, in whole or in part."""
        if self.boundary is not None:
            return self.boundary + 1
        for position, placed in enumerate(self.setup):
            if placed.block.label and placed.block.label.dynamic:
                return position
        marked = [at for at in self.markers if at <= self.setup_end and self.roles[at - 1] == Role.SYSTEM]
        return max(marked, default=self.setup_end)

    @lazy
    def static_hash(self) -> str:
        digests = [placed.block.digest for placed in self.setup[: self.static_end]]
        if self.boundary is not None:
            digests[-1] = self.setup[self.boundary].block.static_digest
        digests += [placed.block.digest for placed in self.setup[self.static_end :] if placed.block.role == Role.TOOLS]
        return hashes.static_hash(digests)
