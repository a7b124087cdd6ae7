"""What prompt tokens cost: the user's own prices first, then the list that ships with genai-prices, offline."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import msgspec

from breakwatch.detector.rules import bare_host, matches
from breakwatch.detector.turn import Turn

Dollars = Annotated[float, msgspec.Meta(ge=0, le=1e9)]

_LISTED_AS = {
    "aws.bedrock": "aws",
    "azure.ai.inference": "azure",
    "azure.ai.openai": "azure",
    "gcp.gemini": "google",
    "gcp.vertex_ai": "google",
    "mistral_ai": "mistral",
    "x_ai": "x-ai",
}
_UNPRICED = ("self-hosted", "other")
_LONG_WRITE = 2  # times the short write price. OpenAI's 12-hour writes cost this, and the list has no unit for them
_MILLION = 1e6


class PriceRow(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Dollars per million tokens."""

    model: list[str]
    host: list[str]
    input: Dollars
    read: Dollars
    write: Dollars | None = None
    write_long: Dollars | None = None


class Price(NamedTuple):
    """Dollars per token."""

    input: float
    read: float
    write: float
    write_long: float

    def bill(self, size: int, read: int, written: int, written_long: int) -> float:
        """`written` includes `written_long`."""
        uncached = max(0, size - read - written)
        writes = (written - written_long) * self.write + written_long * self.write_long
        return uncached * self.input + read * self.read + writes


class PriceList:
    def __init__(self, rows: Sequence[PriceRow] = ()) -> None:
        self._rows = rows
        self._own = lru_cache(maxsize=256)(self._find_own)

    def of(self, turn: Turn, now: float) -> Price | None:
        """By the model that answered, failing that the one asked for: a deployment's name says nothing."""
        models = [model for model in (turn.reply.model, turn.context.model) if model]
        for model in models:
            if price := self._own(turn.context.host, model):
                return price
        hour = int((now if turn.time is None else turn.time) // 3600)
        for model in models if turn.rules.provider not in _UNPRICED else ():
            if listed := _listed(turn.rules.provider, model, hour):
                return _price(*(_at_size(rate, turn.size) for rate in listed))
        return None

    def _find_own(self, host: str, model: str) -> Price | None:
        for row in reversed(self._rows):
            if matches(row.model, model) and matches(row.host, bare_host(host)):
                return _price(row.input, row.read, row.write, row.write_long)
        return None


def _price(uncached: float | None, read: float | None, write: float | None, write_long: float | None) -> Price | None:
    if uncached is None or read is None:
        return None
    if write_long is None:
        write_long = uncached if write is None else write * _LONG_WRITE
    rates = uncached, read, uncached if write is None else write, write_long
    return Price(*(rate / _MILLION for rate in rates))


def _at_size(rate: Any, size: int) -> float | None:
    """A long prompt crosses into a tier that reprices all of it."""
    if not hasattr(rate, "tiers"):
        return None if rate is None else float(rate)
    return float(next((tier.price for tier in reversed(rate.tiers) if size > tier.start), rate.base))


@lru_cache(maxsize=1024)
def _listed(provider: str, model: str, hour: int) -> tuple[Any, ...] | None:
    """Cached by the hour, because list prices depend on the date and some on the time of day."""
    import genai_prices  # takes a third of a second, which commands that price nothing are spared

    try:
        listed = genai_prices.calc_price(
            genai_prices.Usage(input_tokens=1),
            model,
            provider_id=_LISTED_AS.get(provider, provider),
            genai_request_timestamp=datetime.fromtimestamp(hour * 3600, UTC),
        ).model_price
    except LookupError:
        return None
    names = "input_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok"
    return tuple(getattr(listed, name, None) for name in names)


def warm_up() -> None:
    """Loads the list, so that a short-lived host does not have to wait for that at exit."""
    _listed("anthropic", "", 0)


def costs(turn: Turn, price: Price, reusable: int, lost: int) -> tuple[float, float]:
    """What the prompt cost, and how much of that was paid for lost tokens over their read price."""
    read = reusable - lost
    written = turn.usage.write
    if written is None:
        written = 0 if turn.rules.caching == "prefix" else max(0, turn.cached - read)
    long_marks = [mark.position for mark in turn.layout.breakpoints if mark.lifetime > turn.rules.lifetime]
    written_long = min(written, max(0, turn.tokens_at(max(long_marks, default=0)) - read))
    paid_for_lost = price.bill(lost, 0, min(lost, written), min(lost, written_long))
    bill = price.bill(turn.usage.input or turn.size, read, written, written_long)
    return bill, max(0.0, paid_for_lost - lost * price.read)
