"""One pass of traffic through the model of the cache."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from breakwatch.analysis.replay.traffic import Job, Request, Step
from breakwatch.detector import DIGEST_BYTES, Breakpoint, Prefix, Run, SimulatedCache
from breakwatch.providers import Kind, Role
from breakwatch.providers.prices import Price

# Claude's ratios, so that remedies for a model with no known price can still be weighed against each other.
_NOMINAL = Price(3e-6, 0.3e-6, 3.75e-6, 6e-6)


@dataclass(slots=True)
class Bill:
    unread: int = 0  # tokens paid for in full, or with a write premium
    usd: float = 0
    nominal_usd: float = 0  # for the turns that have no price

    @property
    def worth(self) -> float:
        return self.usd + self.nominal_usd

    def less(self, other: "Bill") -> "Bill":
        return Bill(self.unread - other.unread, self.usd - other.usd, self.nominal_usd - other.nominal_usd)

    @classmethod
    def of(cls, parts: Iterable["Bill"]) -> "Bill":
        return cls(*map(sum, zip(*((part.unread, part.usd, part.nominal_usd) for part in parts), strict=True)))


@dataclass(slots=True)
class Replay:
    bills: Mapping[Job, Bill]
    reads: list[int]  # for each step

    @property
    def total(self) -> Bill:
        return Bill.of(self.bills.values())


def replay(steps: Sequence[Step], requests: Sequence[Request]) -> Replay:
    cache = SimulatedCache()
    result = Replay(defaultdict(Bill), [])
    for step, request in zip(steps, requests, strict=True):
        size, read, written, written_long = _send(step, request, cache)
        bill = result.bills[step.job]
        bill.unread += size - read
        if step.price is None:
            bill.nominal_usd += _NOMINAL.bill(size, read, written, written_long)
        else:
            bill.usd += step.price.bill(size, read, written, written_long)
        result.reads.append(read)
    return result


def _send(step: Step, request: Request, cache: SimulatedCache) -> tuple[int, int, int, int]:
    """The prompt's size, and how much of it is read, written, and written for the long lifetime."""
    setup, rules = request.setup, step.rules
    fixed, ahead = request.fixed, 1 if request.fixed else 0
    first = Run(fixed.identity.to_bytes(DIGEST_BYTES), Role.SYSTEM, Kind.TEXT, [0]) if fixed else Run()
    run = Run.joined([first, setup.run, request.messages])
    start, end = ahead + len(setup.run), len(run)

    def tokens_at(position: int) -> int:
        tokens = round((sum(run.estimates[:position]) + (request.extra if position > start else 0)) * step.scale)
        return max(tokens, fixed.tokens) if fixed else tokens  # the fixed text is taken out of the blocks that follow

    tools_end = 0 if rules.system_first else len(setup.tools)
    places = {"tools": tools_end, "system": start}
    marks = {
        max(start, end - mark.back) if mark.after is None else places.get(mark.after, setup.ends.get(mark.after)): mark
        for mark in request.marks
    }
    breakpoints = sorted([Breakpoint(position, mark.lifetime) for position, mark in marks.items() if position])
    if fixed:
        lifetime = max([mark.lifetime for mark in request.marks], default=rules.lifetime)
        breakpoints = [Breakpoint(1, lifetime), *(mark for mark in breakpoints if mark.position > start)]
    scopes = list(zip((tools_end, start, end), request.scopes, strict=True))
    readable = step.time if step.time is None or request.is_warmed else step.time + step.first_byte
    hit = cache.send(Prefix(rules, run, breakpoints, scopes), tokens_at, step.time, readable)

    size = max(0, tokens_at(end) + step.rest)
    read = min(size, max(hit.tokens, step.floor))
    if rules.caching == "prefix" or not breakpoints or tokens_at(breakpoints[-1].position) < rules.minimum:
        return size, read, 0, 0
    long_end = max([mark.position for mark in breakpoints if mark.lifetime > rules.lifetime], default=0)
    return size, read, max(0, tokens_at(breakpoints[-1].position) - read), max(0, tokens_at(long_end) - read)
