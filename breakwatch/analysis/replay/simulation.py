"""Sends requests through the detector's model of the cache, and bills them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter, sub

from breakwatch.analysis.replay.traffic import Job, Mark, Request, Step
from breakwatch.detector import DIGEST_BYTES, Breakpoint, Prefix, Run, SimulatedCache
from breakwatch.providers import Kind, Role
from breakwatch.providers.prices import Price

# Claude's ratios, so that remedies for a model with no known price can still be weighed against each other.
NOMINAL = Price(3e-6, 0.3e-6, 3.75e-6, 6e-6)
_SIZE_ERROR = 0.05


@dataclass(slots=True)
class Bill:
    unread: int = 0  # tokens paid for in full, or with a write premium
    usd: float = 0
    nominal_usd: float = 0  # for the turns that have no price
    written: int = 0
    written_long: int = 0

    @property
    def worth(self) -> float:
        return self.usd + self.nominal_usd

    def less(self, other: "Bill") -> "Bill":
        return Bill(*map(sub, _figures(self), _figures(other)))

    @classmethod
    def of(cls, parts: Iterable["Bill"]) -> "Bill":
        return cls(*map(sum, zip(*map(_figures, parts), strict=True)))


_figures = attrgetter(*Bill.__match_args__)


@dataclass(slots=True)
class Replay:
    bills: Mapping[Job, Bill]
    reads: list[int]  # for each step
    costs: list[float]

    @property
    def total(self) -> Bill:
        return Bill.of(self.bills.values())


class Prompt(Prefix):
    """A request whose content is settled. It remembers its keys, so that many sets of markers are cheap to try."""

    def __init__(self, step: Step, request: Request) -> None:
        self.step, self.request, setup = step, request, request.setup
        fixed = request.fixed
        first = Run(fixed.identity.to_bytes(DIGEST_BYTES), Role.SYSTEM, Kind.TEXT, [0]) if fixed else Run()
        run = Run.joined([first, setup.run, request.messages])
        self.start, self.end = len(first) + len(setup.run), len(run)
        self._tools_end = 0 if step.rules.system_first else len(setup.tools)
        scopes = list(zip((self._tools_end, self.start, self.end), request.scopes, strict=True))
        super().__init__(step.rules, run, (), scopes)
        self._estimates = list(accumulate(run.estimates, initial=0))
        self._keys: dict[int, int] = {}
        self._tokens: dict[int, int] = {}
        self._windows: dict[tuple[int, int], list[int]] = {}
        self.setup_digests, self._is_new_setup = first.digests + setup.run.digests, False
        self.size = max(0, self.tokens_at(self.end) + step.rest + round(request.after_markers * step.sizing.scale))

    def key(self, position: int) -> int:
        if (key := self._keys.get(position)) is None:
            key = self._keys[position] = Prefix.key(self, position)
        return key

    def each_probe(self) -> Iterator[tuple[int, int]]:
        """No entry can lie in the messages behind a setup that was never sent, so they are not hashed in vain."""
        if not self._is_new_setup:
            return super().each_probe()
        return ((at, self.key(at)) for position, _ in reversed(self.breakpoints) for at in self._in_setup(position))

    def _in_setup(self, position: int) -> list[int]:
        """The part of a breakpoint's window that lies there."""
        if (key := (position, self.rules.lookback)) not in self._windows:
            self._windows[key] = [at for at in self.window(position) if at <= self.start]
        return self._windows[key]

    def tokens_at(self, position: int) -> int:
        if position not in self._tokens:
            request = self.request
            tokens = self.step.sizing.tokens(
                self._estimates[position] + (request.extra if position > self.start else 0)
            )
            if request.fixed:  # the fixed text is taken out of the blocks that follow
                tokens = max(tokens, request.fixed.tokens)
            self._tokens[position] = tokens + request.padding if position else 0
        return self._tokens[position]

    def position_of(self, mark: Mark) -> int:
        """0 if this request has no such place."""
        if mark.after is None:
            return max(self.start, self.end - mark.back)
        if mark.after in self.step.first_paths:
            return min(self.end, self.start + self.step.first_paths.index(mark.after) + 1)
        setup = self.request.setup
        levels = {"tools": self._tools_end, "system": len(setup.run)}
        return setup.block_ends.get(mark.after) or levels.get(mark.after) or setup.ends.get(mark.after, 0)

    def send(self, marks: Sequence[Mark], cache: SimulatedCache, *, is_new_setup: bool = False) -> tuple[int, int, int]:
        """How much is read, written, and written for the long lifetime."""
        step, request, rules = self.step, self.request, self.step.rules
        lifetimes = {position: mark.lifetime for mark in marks if (position := self.position_of(mark))}
        if request.fixed:
            longest = max([mark.lifetime for mark in marks], default=rules.lifetime)
            lifetimes = {1: longest, **{at: lifetime for at, lifetime in lifetimes.items() if at > self.start}}
        self.breakpoints = marked = [Breakpoint(*each) for each in sorted(lifetimes.items())]
        # Without its automatic marker, a request must be in explicit mode, which does not look back.
        is_explicit = step.is_explicit if marks is step.request.marks else self.end not in lifetimes
        self.rules = step.job.without_lookback if rules.caching == "breakpoints" and is_explicit else rules
        readable = request.time if request.time is None or request.is_warmed else request.time + step.first_byte
        self._is_new_setup = is_new_setup
        hit = cache.send(self, self.tokens_at, request.time, readable)

        cached = self.tokens_at(marked[-1].position) if marked else 0
        reaches_floor = rules.caching == "prefix" or cached >= step.floor * (1 - _SIZE_ERROR)
        read = min(self.size, max(hit.tokens, step.floor if reaches_floor else 0))
        if rules.caching == "prefix" or cached < rules.minimum:
            return read, 0, 0
        long_end = max([at for at, lifetime in marked if lifetime > rules.lifetime], default=0)
        long = self.tokens_at(long_end)
        return read, max(0, cached - read), max(0, long - read) if long >= rules.minimum else 0


def prompts_of(requests: Mapping[Step, Request]) -> list[Prompt]:
    """In the order in which they are sent."""
    prompts = [Prompt(step, request) for step, request in requests.items()]
    is_reordered = any(each.request.time != each.step.request.time for each in prompts)
    return sorted(prompts, key=lambda each: each.request.time or 0) if is_reordered else prompts


def replay(prompts: Sequence[Prompt], marks: Mapping[Job, Sequence[Mark]] | None = None) -> Replay:
    """`marks` take the place of those jobs' own."""
    cache, result, marks = SimulatedCache(), Replay(defaultdict(Bill), [], []), marks or {}
    setups: set[bytes] = set()
    for prompt in prompts:
        step, is_new = prompt.step, prompt.setup_digests not in setups
        setups.add(prompt.setup_digests)
        read, written, written_long = prompt.send(marks.get(step.job, prompt.request.marks), cache, is_new_setup=is_new)
        cost, bill = (step.price or NOMINAL).bill(prompt.size, read, written, written_long), result.bills[step.job]
        bill.unread += prompt.size - read
        bill.written += written
        bill.written_long += written_long
        if step.price is None:
            bill.nominal_usd += cost
        else:
            bill.usd += cost
        result.reads.append(read)
        result.costs.append(cost)
    return result
