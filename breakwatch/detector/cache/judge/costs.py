"""A turn's tokens in dollars."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from breakwatch.core.verdict import Tokens, moment_of
from breakwatch.detector.prompts.hashes import setting_hash
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.detector.prompts.prompt import Prompt
from breakwatch.providers import PRICED_TIERS, Usage
from breakwatch.providers.prices import Price, PriceList

_TIER_IN_USAGE = "gemini", "bedrock"

Pricing = Callable[[int, float], Price | None]  # takes a prompt's size and its time


class Account(NamedTuple):
    """Each token of a prompt was read, is new, was paid for again (`lost`), or cannot be accounted for."""

    served: int = 0
    fresh: int = 0
    unknown: int = 0  # with no cache figures, all that was not predicted to be lost
    output: int = 0
    input_usd: float | None = None
    lost_usd: float | None = None  # over the read price
    read_usd: float | None = None
    fresh_usd: float | None = None
    unknown_usd: float | None = None
    uncached_usd: float | None = None  # what the prompt would cost with no cache, which shows a change of price
    output_usd: float | None = None


def price_of(turn: Turn, prices: PriceList, now: float) -> Price | None:
    return pricing_of(turn, prices)(turn.size, now if turn.time is None else turn.time)


def pricing_of(turn: Turn, prices: PriceList) -> Pricing:
    """By the model that answered, failing that the one asked for: a deployment's name says nothing."""
    context = turn.context
    models = [model for model in (turn.reply.model, context.model) if model]
    if turn.traits.provider == "aws.bedrock":  # only the request says whether the profile is global or regional
        models.reverse()
    tier = next((name for name in PRICED_TIERS if context.has("service_tier", name)), None)
    is_asked_fast = context.settings.get("speed") == setting_hash("speed", "fast")
    is_fast = context.has("speed", "fast") or (is_asked_fast and not context.has("speed", "standard"))
    is_in_us = context.has("inference_geo", "us") or context.settings.get("inference_geo") == setting_hash("", "us")
    terms = {
        "service_tier": turn.reply.route.get("service_tier") or (tier if context.dialect in _TIER_IN_USAGE else None),
        "speed": "fast" if is_fast else None,
        "processing": "batch" if context.has("processing", "batch") else None,
        "inference_geo": "us" if is_in_us else None,
    }
    stated = tuple((name, value) for name, value in terms.items() if value)
    return partial(prices.of, turn.traits.provider, context.host, models, terms=stated, factor=turn.traits.price_factor)


def account_of(prompt: Prompt, price: Price | None, tokens: Tokens, unjudged: int) -> Account:
    turn = prompt.turn
    size, lost = turn.usage.input or turn.size, tokens.lost or 0
    read = (tokens.reusable or 0) - lost
    rest = max(0, size - read - lost)
    unknown = min(rest, unjudged) if tokens.read is not None else read + rest
    served, fresh = (0, 0) if tokens.read is None else (read, rest - unknown)
    counts = served, fresh, unknown, (output := _output_of(turn.usage))
    if price is None:
        stated = turn.reply.prompt_usd
        if stated is None or tokens.read != 0 or turn.usage.write:  # with tokens at several prices it cannot be split
            return Account(*counts, input_usd=stated, unknown_usd=stated)
        rate = stated / (size or 1)
        return Account(*counts, input_usd=stated, fresh_usd=fresh * rate, unknown_usd=unknown * rate)
    (written, written_long), storage_usd = writes_of(prompt, read), _storage_usd(turn)
    input_usd = price.bill(size, read, written, written_long) + storage_usd
    if further := turn.reply.further_passes:
        input_usd += price.bill(further[0], further[1], further[2], 0)
    paid_for_lost = price.bill(lost, 0, min(lost, written), min(lost, written_long))
    read_usd = served * price.read + storage_usd
    rest_usd = max(0.0, input_usd - read_usd - paid_for_lost)
    fresh_usd = rest_usd * fresh / (fresh + unknown or 1)
    dollars = input_usd, max(0.0, paid_for_lost - lost * price.read), read_usd, fresh_usd, rest_usd - fresh_usd
    return Account._make([*counts, *(round(usd, 9) for usd in dollars), *price.without_cache(size, output)])


def account_of_hit(price: Price | None, usage: Usage, written_long: int, stated_usd: float | None) -> Account:
    """The same for a request that lost nothing, and of which nothing is unknown."""
    size, read, output = usage.input or 0, usage.read or 0, _output_of(usage)
    if price is None:
        return Account(read, size - read, 0, output, input_usd=stated_usd, unknown_usd=stated_usd)
    input_usd, read_usd = price.bill(size, read, usage.write or 0, written_long), read * price.read
    dollars = round(input_usd, 9), 0.0, round(read_usd, 9), round(max(0.0, input_usd - read_usd), 9), 0.0
    return Account(read, size - read, 0, output, *dollars, *price.without_cache(size, output))


def _output_of(usage: Usage) -> int:
    return (usage.output or 0) + (usage.more_output or 0)


def writes_of(prompt: Prompt, read: int) -> tuple[int, int]:
    """The tokens that a request wrote, and those of them that have the long lifetime."""
    turn = prompt.turn
    if (written := turn.usage.write) is None:
        written = 0 if turn.traits.caching == "prefix" else max(0, turn.cached - read)
    return written, min(written, _written_long(prompt, read))


def _written_long(prompt: Prompt, read: int) -> int:
    """As the response states it, or else all that lies between the read and the last long-lived breakpoint."""
    turn = prompt.turn
    if turn.reply.written_long is not None:
        return turn.reply.written_long
    if turn.lacks_messages and turn.context.lifetime > turn.traits.lifetime:
        return turn.size
    long_marks = [mark.position for mark in prompt.breakpoints if mark.lifetime > turn.traits.lifetime]
    return max(0, prompt.share_up_to(max(long_marks, default=0)) - read)


def _storage_usd(turn: Turn) -> float:
    """For keeping a named cache since its last use."""
    if not turn.stored_token_hours or (moment := moment_of(turn.time)) is None:
        return 0
    rates = [usd for start, usd in sorted(turn.traits.storage_usd.items()) if start <= moment.date()]
    return turn.stored_token_hours * rates[-1] / 1e6 if rates else 0
