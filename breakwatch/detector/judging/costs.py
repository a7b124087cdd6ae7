"""A turn's tokens in dollars."""

from breakwatch.detector.parse.turn import Turn
from breakwatch.providers.prices import Price, PriceList


def price_of(turn: Turn, prices: PriceList, now: float) -> Price | None:
    """By the model that answered, failing that the one asked for: a deployment's name says nothing."""
    models = [model for model in (turn.reply.model, turn.context.model) if model]
    return prices.of(turn.rules.provider, turn.context.host, models, turn.size, now if turn.time is None else turn.time)


def costs_of(turn: Turn, price: Price, reusable: int, lost: int) -> tuple[float, float]:
    """What the prompt cost, and how much of that was paid for lost tokens over their read price."""
    read = reusable - lost
    written = turn.usage.write
    if written is None:
        written = 0 if turn.rules.caching == "prefix" else max(0, turn.cached - read)
    long_marks = [mark.position for mark in turn.layout.breakpoints if mark.lifetime > turn.rules.lifetime]
    written_long = min(written, max(0, turn.tokens_at(max(long_marks, default=0)) - read))
    paid_for_lost = price.bill(lost, 0, min(lost, written), min(lost, written_long))
    bill = price.bill(turn.usage.input or turn.size, read, written, written_long)
    return round(bill, 9), round(max(0.0, paid_for_lost - lost * price.read), 9)
