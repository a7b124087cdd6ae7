"""What tokens cost: the user's own prices first, then the list that ships with genai-prices, offline."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import msgspec

from breakwatch.providers.rules import bare_host, matches

Dollars = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Terms = tuple[tuple[str, str], ...]  # such as the tier, by the list's own names
_Rates = tuple[float | None, ...]

_LISTED_AS = {
    "aws.bedrock": "aws",
    "azure.ai.inference": "azure",
    "azure.ai.openai": "azure",
    "gcp.gemini": "google",
    "gcp.vertex_ai": "google",
    "mistral_ai": "mistral",
    "x_ai": "x-ai",
}
_LONG_WRITE = 2  # times the short write price. OpenAI's 12-hour writes cost this, and the list has no unit for them
_CLAUDE_HOUR = 2  # times the input price. The list lacks it for many gateways
_US_ONLY = 1.1  # times every price, for Claude's inference_geo. The list does not have it
_MILLION = 1e6


class PriceRow(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Dollars per million tokens."""

    model: list[str]
    host: list[str]
    input: Dollars
    read: Dollars
    write: Dollars | None = None
    write_long: Dollars | None = None
    output: Dollars | None = None


class Price(NamedTuple):
    """Dollars per token."""

    input: float
    read: float
    write: float
    write_long: float
    output: float | None = None

    def bill(self, size: int, read: int, written: int, written_long: int) -> float:
        """`written` includes `written_long`."""
        uncached = max(0, size - read - written)
        writes = (written - written_long) * self.write + written_long * self.write_long
        return uncached * self.input + read * self.read + writes

    def without_cache(self, size: int, output: int) -> tuple[float, float | None]:
        """What a prompt costs at the full price, and what its answer costs."""
        return size * self.input, None if self.output is None else output * self.output


class PriceList:
    def __init__(self, rows: Sequence[PriceRow] = ()) -> None:
        self._rows = rows
        self._own = lru_cache(maxsize=256)(self._find_own)

    def of(
        self,
        provider: str,
        host: str,
        models: Sequence[str],
        size: int,
        time: float,
        terms: Terms = (),
        factor: float = 1,
    ) -> Price | None:
        """Of the first of `models` that has one, for a prompt of `size` tokens. `factor` scales a listed price."""
        for model in models:
            if price := self._own(host, model):
                return price
        seller = f"https://{host}/" if provider == "other" else _LISTED_AS.get(provider, provider)
        for model in models if provider != "self-hosted" else ():
            if listed := _listed(seller, model, int(time // 3600), terms):
                factor *= _US_ONLY if ("inference_geo", "us") in terms else 1
                starts, tiers = listed
                return _scaled(model, tiers[bisect_left(starts, size)], factor)
        return None

    def _find_own(self, host: str, model: str) -> Price | None:
        for row in reversed(self._rows):
            if matches(row.model, model) and matches(row.host, bare_host(host)):
                return _price(model, row.input, row.read, row.write, row.write_long, row.output)
        return None


@lru_cache(maxsize=256)
def _price(
    model: str,
    uncached: float | None,
    read: float | None,
    write: float | None,
    write_long: float | None,
    output: float | None,
) -> Price | None:
    if uncached is None or read is None:
        return None
    if write_long is None and write is not None:
        write_long = uncached * _CLAUDE_HOUR if "claude" in model else write * _LONG_WRITE
    rates = uncached, read, *(uncached if rate is None else rate for rate in (write, write_long))
    return Price(*(rate / _MILLION for rate in rates))._replace(output=output and output / _MILLION)


@lru_cache(maxsize=256)
def _scaled(model: str, rates: _Rates, factor: float) -> Price | None:
    return _price(model, *(rate and rate * factor for rate in rates))


def _at_size(rate: Any, size: int) -> float | None:
    """A long prompt crosses into a tier that reprices all of it."""
    if not hasattr(rate, "tiers"):
        return None if rate is None else float(rate)
    return float(next((tier.price for tier in reversed(rate.tiers) if size > tier.start), rate.base))


@lru_cache(maxsize=1024)
def _listed(seller: str, model: str, hour: int, terms: Terms = ()) -> tuple[list[int], list[_Rates]] | None:
    """Gives the sizes above which the rates change, and the rates below, between and above those.

    `seller` is the list's name for a provider, or a URL. Some prices depend on the date and the time of day.
    """
    import genai_prices  # takes a third of a second, which commands that price nothing are spared

    try:
        where: Any = {"provider_api_url" if "://" in seller else "provider_id": seller}
        listed = genai_prices.calc_price(
            genai_prices.Usage(input_tokens=1),
            model,
            price_context=dict(terms),
            genai_request_timestamp=datetime.fromtimestamp(hour * 3600, UTC),
            **where,
        ).model_price
    except LookupError:
        return None
    names = "input_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok", "output_mtok"
    rates = [getattr(listed, name, None) for name in names]
    starts = sorted({tier.start for rate in rates for tier in getattr(rate, "tiers", ())})
    return starts, [tuple(_at_size(rate, start + 1) for rate in rates) for start in (-1, *starts)]


def nearest_listed(provider: str, model: str) -> str | None:
    """The newest model of the same family that is no newer than `model`."""
    from genai_prices.data import providers

    def family_and_version(name: str) -> tuple[list[str], list[int]]:
        name = name.rpartition("/")[2].lower()
        return re.findall("[a-z]+", name), [int(each) for each in re.findall(r"\d+", name) if len(each) < 3][:2]

    family, version = family_and_version(model)
    listed = [
        each.id for seller in providers if seller.id == _LISTED_AS.get(provider, provider) for each in seller.models
    ]
    older = [
        (found[1], name) for name in listed if (found := family_and_version(name))[0] == family and found[1] <= version
    ]
    return max(older)[1] if older else None
