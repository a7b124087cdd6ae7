"""The one model of a provider's prompt cache. Every read that breakwatch predicts, and every saving, comes from here.

The cache maps a prefix to an entry. A key covers the segments up to a position and the scope in force there (model,
host, workspace, and the settings that the level depends on), so any change to those is simply another key.

A *marker* is sent by the client. A *breakpoint* is any position at which the provider writes an entry. Where those lie
depends on `Traits.caching`: at the markers ("markers"); at the markers and after the last message ("breakpoints"); or,
for a cache that matches any prefix by itself ("prefix"), wherever a prompt ends or two prompts part.
`Traits.exact` says that the cache is deterministic, and not best-effort.

* An entry is written only at a breakpoint, and only if the prefix reaches the minimum size.
* It can be read once the response that wrote it has begun, and until its lifetime has passed since its last use.
* A request reads the longest live entry at or behind one of its breakpoints, within the lookback.
* A best-effort cache of any prefix serves whole steps of `Traits.rounding` tokens.
* An endpoint may fall short of all that, by the traits that `fit` learns. Replicas are not modelled, being chance.
* A *probe* is one position that the provider tests in that search.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from rapidfuzz.distance import Prefix

from breakwatch.detector.prompts.hashes import DIGEST_BYTES
from breakwatch.detector.prompts.history import Entry
from breakwatch.detector.prompts.parse.layout import Breakpoint
from breakwatch.detector.prompts.prompt import Prompt, Traffic
from breakwatch.providers import Kind, Role
from breakwatch.providers.prices import Price
from breakwatch.providers.rules import Traits

# Claude's ratios, so that edits for a model with no known price can still be weighed against each other.
NOMINAL_PRICE = Price(3e-6, 0.3e-6, 3.75e-6, 6e-6)
_MAX_WINDOW = 400  # blocks, where the lookback counts messages
_NEAREST = 4  # probes
_FLOOR_ERROR = 0.05
_POOR_ERROR = 0.25
_TELLING_TURNS, _TELLING_SHARE = 4, 0.1  # of the input. Where a clock leaves little to read, any error looks large


class Hit(NamedTuple):
    position: int = 0
    tokens: int = 0
    idle: float = 0  # seconds since the entry's last use


class Bill(NamedTuple):
    """For one request or many. `written` includes `written_long`."""

    size: int = 0
    read: int = 0
    written: int = 0
    written_long: int = 0
    usd: float = 0

    @classmethod
    def of(cls, bills: Iterable["Bill"]) -> "Bill":
        return cls(*map(sum, zip(*bills, strict=True)))

    @property
    def unread(self) -> int:
        return self.size - self.read


class Fidelity(NamedTuple):
    """Reads, over the turns whose real read is known."""

    replayed: int = 0
    reported: int = 0
    turns: int = 0
    apart: int = 0  # the turns' differences, summed without their signs
    size: int = 0

    @classmethod
    def of(cls, parts: Iterable["Fidelity"]) -> "Fidelity":
        return cls(*map(sum, zip(*parts, strict=True)))

    @classmethod
    def between(cls, turns: Iterable[tuple[int, int, int]]) -> "Fidelity":
        """For each turn, its simulated read, its real read and its size."""
        return cls.of(cls(read, real, 1, abs(read - real), size) for read, real, size in turns)

    @property
    def error(self) -> float | None:
        if not self.reported:
            return None if self.replayed or not self.turns else 0
        return (self.replayed - self.reported) / self.reported

    @property
    def share_wrong(self) -> float | None:
        """Turn by turn, of the larger of the two sums."""
        return min(1, self.apart / (max(self.replayed, self.reported) or 1)) if self.turns else None

    @property
    def is_far_off(self) -> bool:
        return (self.share_wrong or 0) > _POOR_ERROR

    @property
    def is_poor(self) -> bool:
        """The cache does not work as the model has it, so the model can promise nothing."""
        return self.is_far_off and self.turns >= _TELLING_TURNS and self.apart > self.size * _TELLING_SHARE


def simulate(traffic: Traffic, entries: dict[int, Entry] | None = None) -> dict[int, Bill]:
    """Sends the prompts in the order of their times. `entries` is the cache that they find, and is changed."""
    return {number: bill for number, _, bill in served(traffic, entries)}


def served(traffic: Traffic, entries: dict[int, Entry] | None = None) -> Iterator[tuple[int, Hit, Bill]]:
    """The same, with the entry that each prompt found."""
    entries, forks, slots = {} if entries is None else entries, _forks(traffic), dict[int, set[int]]()
    is_timed = all(prompt.time is not None for prompt in traffic.values())
    for number in sorted(traffic, key=lambda number: traffic[number].time or 0) if is_timed else traffic:
        prompt, hit = traffic[number], Hit()
        marks = _honoured(prompt)
        breakpoints = _with_forks(prompt, forks) if marks and prompt.traits.caching == "prefix" else marks
        for mark in reversed(breakpoints) if entries else ():
            if mark.position > hit.position:
                hit = max(hit, read(prompt.traits, _remembered_probes(prompt, mark.position), entries, prompt.time))
        entries.update(written := write(prompt, breakpoints, entries, hit))
        if prompt.traits.slots:
            _take_slot(slots, number, prompt, set(written), entries)
        yield number, hit, _bill(prompt, marks, hit)


def is_barred(prompt: Prompt) -> bool:
    """True if a trait keeps this request from the cache altogether."""
    traits = prompt.traits
    is_cut = 0 < traits.context < prompt.body.estimates[-1]
    is_off = traits.reads_nothing or traits.ignored_markers == "all"
    return is_off or is_cut or (traits.bypass is not None and traits.bypass in prompt.turn.context.fields)


def _honoured(prompt: Prompt) -> list[Breakpoint]:
    if is_barred(prompt):
        return []
    if not (ignored := prompt.traits.ignored_markers):
        return prompt.breakpoints
    setup_end, sent = prompt.body.setup_end, prompt.sent_markers
    is_ignored = {at: (at > setup_end) == (ignored == "messages") for at in sent}
    return [mark for mark in prompt.breakpoints if not is_ignored.get(mark.position)]


def _take_slot(
    slots: dict[int, set[int]], number: int, prompt: Prompt, keys: set[int], entries: dict[int, Entry]
) -> None:
    """A slot holds the entries of one request. A request takes its parent's slot, or else the one unused longest."""
    is_full = len(slots) >= prompt.traits.slots
    evicted = slots.pop(prompt.parent if prompt.parent in slots else next(iter(slots)) if is_full else number, set())
    slots[number] = keys
    for key in evicted.difference(*slots.values()):
        del entries[key]


def _bill(prompt: Prompt, marks: Sequence[Breakpoint], hit: Hit) -> Bill:
    traits, size = prompt.traits, prompt.size
    cached = prompt.tokens_at(marks[-1].position) if marks else 0
    floor = prompt.floor if traits.caching == "prefix" or cached >= prompt.floor * (1 - _FLOOR_ERROR) else 0
    is_rounded = traits.caching == "prefix" and traits.rounding and not traits.exact
    found = min(hit.tokens - (hit.tokens % traits.rounding if is_rounded else 0), traits.cap or size)
    read, written, written_long = min(size, max(found, floor)), 0, 0
    if traits.caching != "prefix" and cached >= traits.minimum and hit.position < (marks[-1].position if marks else 0):
        written = max(0, min(cached, traits.cap or cached) - read)
        for position, lifetime in marks if traits.bills_long_writes else ():
            if lifetime > traits.lifetime and position > hit.position and prompt.tokens_at(position) >= traits.minimum:
                written_long = min(written, max(0, prompt.tokens_at(position) - read))
    elif traits.caching == "prefix" and marks and prompt.lifetime > traits.lifetime and traits.bills_long_writes:
        written = written_long = size - read
    return Bill(
        size, read, written, written_long, (prompt.price or NOMINAL_PRICE).bill(size, read, written, written_long)
    )


def _forks(traffic: Traffic) -> list[int]:
    """The positions at which two prompts part. Entries there stand for those that lie at every other position."""
    texts = sorted({prompt.body.run.digests for prompt in traffic.values() if prompt.traits.caching == "prefix"})
    shared = ((Prefix.similarity(one, other), len(one)) for one, other in pairwise(texts))
    return sorted({length // DIGEST_BYTES for length, whole in shared if DIGEST_BYTES <= length < whole})


def _with_forks(prompt: Prompt, forks: Sequence[int]) -> list[Breakpoint]:
    body, lifetime = prompt.body, prompt.lifetime or prompt.traits.lifetime
    positions = {body.tools_end, body.setup_end, body.end, *(at for at in forks if at < body.end)} - {0}
    return [Breakpoint(position, lifetime) for position in sorted(positions)]


def _remembered_probes(prompt: Prompt, start: int) -> Iterator[tuple[int, int]]:
    """A plan sends each prompt many times, with other markers. Most find their entry among the nearest probes."""
    if prompt.traits.caching == "prefix" and start < prompt.body.end:
        yield start, prompt.key(start)
        return
    memo = prompt.body.memo
    for first, end in ((0, _NEAREST), (_NEAREST, None)):
        if (key := (start, first, prompt.scopes, prompt.explicit_only)) not in memo:
            memo[key] = [(position, prompt.key(position)) for position in islice(window(prompt, start), first, end)]
        yield from memo[key]


def probes(prompt: Prompt) -> Iterator[tuple[int, int]]:
    """Each position that the provider tests, with its key. The longest prefix comes first."""
    lowest = prompt.body.end + 1
    for mark in reversed(prompt.breakpoints):
        for position in window(prompt, mark.position):
            if position < lowest:
                lowest = position
                yield position, prompt.key(position)


def window(prompt: Prompt, start: int) -> Iterator[int]:
    """The positions that a breakpoint at `start` looks back to.

    Where sources disagree on what counts as a step, this counts fewer, so it never predicts a false miss.
    """
    body, traits = prompt.body, prompt.traits
    steps, roles, kinds = 0, body.run.roles, body.run.kinds
    by_message, lookback = traits.caching != "markers", 0 if prompt.explicit_only else traits.lookback
    yield start
    for position in range(start - 1, 0, -1):
        kind, next_kind = kinds[position - 1], kinds[position]
        if (by_message and roles[position - 1] == Role.ASSISTANT) or position in body.inside_blocks:
            continue
        if next_kind == Kind.FOLD:
            return
        in_run = (kind in Kind.RESULTS and next_kind in Kind.RESULTS) or kind == next_kind == Kind.CALL
        in_message = by_message and roles[position - 1] == roles[position]
        if not (in_run or in_message or kind == Kind.THINKING):
            steps += 1
        if steps >= lookback or (by_message and start - position > _MAX_WINDOW):
            return
        yield position


def read(
    traits: Traits, probed: Iterable[tuple[int, int]], entries: Mapping[int, Entry], now: float | None, grace: float = 0
) -> Hit:
    """On a best-effort cache it is not known when an entry becomes readable, so it counts as readable at once.

    An entry may last for `grace` seconds, whatever its lifetime. No saving may count on that.
    """
    for position, key in probed:
        if key in entries:
            entry = entries[key]
            is_ready = entry.exists(now) and not (traits.exact and entry.pending(now))
            if is_ready and entry.idle(now) <= traits.kept_for(max(entry.lifetime, grace)):
                return Hit(position, entry.tokens, entry.idle(now))
    return Hit()


def write(
    prompt: Prompt, breakpoints: Sequence[Breakpoint], entries: Mapping[int, Entry], hit: Hit
) -> dict[int, Entry]:
    """The entries that a request adds or renews. `entries` must hold what its probes found."""
    changed, now = {}, prompt.time
    readable = None if now is None else now + prompt.first_byte
    if hit.position:
        found = entries[key := prompt.key(hit.position)]
        changed[key] = Entry(found.tokens, found.written, found.readable, _last_use(found, now), found.lifetime)
    for position, lifetime in breakpoints:
        known = entries.get(key := prompt.key(position))
        if known is not None and known.exists(now) and known.idle(now) <= prompt.traits.kept_for(known.lifetime):
            sooner = known.readable if readable is None or not known.pending(readable) else readable
            changed[key] = Entry(
                known.tokens, known.written, sooner, _last_use(known, now), max(lifetime, known.lifetime)
            )
        elif (tokens := prompt.tokens_at(position)) >= prompt.traits.minimum:
            changed[key] = Entry(tokens, now, readable, now, lifetime)
    return changed


def _last_use(entry: Entry, now: float | None) -> float | None:
    return now if entry.used is None or entry.idle(now) > 0 else entry.used
