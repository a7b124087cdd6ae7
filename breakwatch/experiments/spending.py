"""The most that a request can cost, and whether the user's limits allow it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from breakwatch.core.exchange import Exchange
from breakwatch.detector import Bill, Prompt, Turn, writes_of
from breakwatch.providers.prices import Price

_OUTPUT_OVER_INPUT = 10  # for a model whose output has no price. Nearly all listed models are within it
_ROOM = 1.5  # times our own highest estimate, for an endpoint that counts more tokens than we do


class Spend(NamedTuple):
    usd: float = 0  # of the requests that have a price
    tokens: float = 0

    @classmethod
    def of(cls, spends: Iterable["Spend"]) -> "Spend":
        return cls(*map(sum, zip(*spends, strict=True)))

    def times(self, factor: float) -> "Spend":
        return Spend(self.usd * factor, self.tokens * factor)

    def is_within(self, limit: "Spend") -> bool:
        return self.usd <= limit.usd + 1e-12 and self.tokens <= limit.tokens


@dataclass(eq=False, kw_only=True)
class Outgoing:
    """One request, and later what came of it."""

    exchange: Exchange
    model: str
    price: Price | None
    size: float  # the most tokens that its prompt is expected to have
    output: int
    asks_long_lifetime: bool
    is_apart: bool  # it can share cache entries only with its own run
    pause: float = 0  # seconds from the start of the request before
    joins_previous: bool = False  # it is sent at the same moment as the request before
    spent: Spend = Spend()
    turn: Turn | None = None  # once it has been answered

    @property
    def most(self) -> Spend:
        """If it reads nothing, writes everything, and uses all of its output."""
        if (price := self.price) is None:
            return Spend(0, self.size + self.output)
        dearest = max(price.input, price.write, price.write_long * self.asks_long_lifetime)
        return Spend(self.size * dearest + self.output * output_price(price), self.size + self.output)

    def bill(self, read: int, price: Price) -> Bill:
        """Of its input, once it has been answered."""
        assert self.turn
        size, writes = self.turn.usage.input or self.turn.size, writes_of(Prompt.of(self.turn), read)
        return Bill(size, read, *writes, price.bill(size, read, *writes))


def output_price(price: Price) -> float:
    return price.input * _OUTPUT_OVER_INPUT if price.output is None else price.output


def most_for(requests: Iterable[Outgoing]) -> Spend:
    return Spend.of(request.most for request in requests)


def spent_by(requests: Iterable[Outgoing]) -> Spend:
    return Spend.of(request.spent for request in requests)


class Allowance(NamedTuple):
    """What the user allows all the experiments together."""

    usd: float | None
    tokens: int | None
    seconds: float = 0  # of waiting

    def objection_to(self, requests: Sequence[Outgoing]) -> str | None:
        most = most_for(requests)
        if self.tokens is None and not all(request.price for request in requests):
            return "no price is known for the model, so give a limit in tokens with --max-tokens"
        if self.usd is not None and most.usd > self.usd:
            return f"it could cost ${math.ceil(most.usd * 1000) / 1000:g}, which --max-usd does not allow"
        if self.tokens is not None and most.tokens > self.tokens:
            return f"it could use {most.tokens:,.0f} tokens, which --max-tokens does not allow"
        return None

    def limit_for(self, requests: Sequence[Outgoing]) -> Spend:
        """The limit that the preview shows and the sender keeps to. It is never above what the user allowed."""
        most = most_for(requests).times(_ROOM)
        usd = most.usd if all(request.price for request in requests) else math.inf
        return Spend(min(usd, self.usd or math.inf), min(most.tokens, self.tokens) if self.tokens else math.inf)

    def shared_by(self, count: int) -> "Allowance":
        return self._replace(usd=self.usd and self.usd / count, tokens=self.tokens and self.tokens // count)

    def after(self, requests: Sequence[Outgoing]) -> "Allowance":
        most, seconds = most_for(requests), sum(request.pause for request in requests)
        usd, tokens = self.usd and self.usd - most.usd, self.tokens and self.tokens - round(most.tokens)
        return Allowance(usd, tokens, self.seconds - seconds)
