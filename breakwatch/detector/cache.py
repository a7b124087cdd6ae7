"""A model of a provider's prompt cache. It knows nothing of wire formats, turns or storage.

The cache maps a prefix to an entry. A key covers the blocks up to a position and the scope in force there (model,
host, workspace, and the settings that the level depends on), so any change to those is simply another key.

A *marker* is sent by the client. A *breakpoint* is any position at which the provider writes an entry. Where those lie
depends on `Rules.caching`: at the markers ("markers"); at the markers and after the last message ("breakpoints"); or,
for a cache that matches any prefix by itself ("prefix"), after the setup and at the end, which stand for all the rest.
`Rules.exact` says that the cache is deterministic, and not best-effort.

* An entry is written only at a breakpoint, and only if the prefix reaches the minimum size.
* It can be read once the response that wrote it has begun, and until its lifetime has passed since its last use.
* A request reads the longest live entry at or behind one of its breakpoints, within the lookback.
* A *probe* is one position that the provider tests in that search.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from breakwatch.detector.prompts.blocks import Run
from breakwatch.detector.prompts.hashes import DIGEST_BYTES, key_of
from breakwatch.providers import Kind, Role
from breakwatch.providers.rules import Rules

_MAX_WINDOW = 400  # blocks, where the lookback counts messages


class Entry(NamedTuple):
    """Times are seconds since the epoch, or None for traffic that has no times."""

    tokens: int
    written: float | None  # when the request that wrote it started
    readable: float | None  # when its response began
    used: float | None
    lifetime: float

    def idle(self, now: float | None) -> float:
        return 0 if now is None or self.used is None else now - self.used

    def pending(self, now: float | None) -> bool:
        """Whether the request that writes it has yet to be answered."""
        return now is not None and self.readable is not None and now < self.readable

    def exists(self, now: float | None) -> bool:
        return now is None or self.written is None or self.written <= now


class Breakpoint(NamedTuple):
    position: int
    lifetime: float


class Hit(NamedTuple):
    position: int = 0
    tokens: int = 0


@dataclass(slots=True)
class Prefix:
    """A prompt as the cache sees it."""

    rules: Rules
    run: Run
    breakpoints: Sequence[Breakpoint]  # in order
    scopes: Sequence[tuple[int, int]]  # (last position, scope) for tools, system and messages

    def key(self, position: int) -> int:
        for end, scope in self.scopes:
            if position <= end:
                return key_of(memoryview(self.run.digests)[: position * DIGEST_BYTES], scope)
        raise IndexError(position)

    def probes(self) -> dict[int, int]:
        """The key at each position that the provider tests, longest prefix first."""
        return dict(self.each_probe())

    def each_probe(self) -> Iterator[tuple[int, int]]:
        lowest = len(self.run) + 1
        for mark in reversed(self.breakpoints):
            for position in self.window(mark.position):
                if position < lowest:
                    lowest = position
                    yield position, self.key(position)

    def window(self, start: int) -> Iterator[int]:
        """The positions that a breakpoint at `start` looks back to.

        Where sources disagree on what counts as a step, this counts fewer, so it never predicts a false miss.
        """
        steps, roles, kinds = 0, self.run.roles, self.run.kinds
        by_message = self.rules.caching != "markers"
        for position in range(start, 0, -1):
            if position < start:
                kind, next_kind = kinds[position - 1], kinds[position]
                if by_message and roles[position - 1] == Role.ASSISTANT:
                    continue
                in_run = (kind in Kind.RESULTS and next_kind in Kind.RESULTS) or kind == next_kind == Kind.CALL
                in_message = by_message and roles[position - 1] == roles[position]
                if not (in_run or in_message or kind == Kind.THINKING):
                    steps += 1
                if steps >= self.rules.lookback or (by_message and start - position > _MAX_WINDOW):
                    return
            yield position


def is_live(entry: Entry, rules: Rules, now: float | None) -> bool:
    """On a best-effort cache it is not known when an entry becomes readable, so it counts as readable at once."""
    if not entry.exists(now) or (rules.exact and entry.pending(now)):
        return False
    return entry.idle(now) <= max(entry.lifetime, rules.max_lifetime)


def read(rules: Rules, probes: Iterable[tuple[int, int]], entries: Mapping[int, Entry], now: float | None) -> Hit:
    for position, key in probes:
        if (entry := entries.get(key)) is not None and is_live(entry, rules, now):
            return Hit(position, entry.tokens)
    return Hit()


def write(
    prefix: Prefix,
    entries: Mapping[int, Entry],
    hit: Hit,
    tokens_at: Callable[[int], int],
    now: float | None,
    readable: float | None,
) -> dict[int, Entry]:
    """The entries that a request adds or renews. `entries` must hold what its probes found."""
    changed = {}
    if hit.position:
        found = entries[key := prefix.key(hit.position)]
        changed[key] = Entry(found.tokens, found.written, found.readable, _last_use(found, now), found.lifetime)
    for position, lifetime in prefix.breakpoints:
        key, tokens = prefix.key(position), tokens_at(position)
        known = entries.get(key)
        if known is not None and known.exists(now) and known.idle(now) <= known.lifetime:
            sooner = known.readable if readable is None or not known.pending(readable) else readable
            changed[key] = Entry(
                known.tokens, known.written, sooner, _last_use(known, now), max(lifetime, known.lifetime)
            )
        elif tokens >= prefix.rules.minimum:
            changed[key] = Entry(tokens, now, readable, now, lifetime)
    return changed


def _last_use(entry: Entry, now: float | None) -> float | None:
    return now if entry.used is None or entry.idle(now) > 0 else entry.used


class SimulatedCache:
    """A whole cache in memory, for replay and the demo."""

    def __init__(self) -> None:
        self._entries: dict[int, Entry] = {}

    def send(self, prefix: Prefix, tokens_at: Callable[[int], int], now: float | None, readable: float | None) -> Hit:
        hit = read(prefix.rules, prefix.each_probe(), self._entries, now)
        self._entries.update(write(prefix, self._entries, hit, tokens_at, now, readable))
        return hit
