"""Plans for a coding agent's user, who can change a setting and not the prompt. They need usage alone."""

from collections.abc import Iterator
from typing import NamedTuple

from breakwatch.analysis.planning.search import MIN_REQUESTS, MIN_SHARE
from breakwatch.analysis.plans import NO_PLAN, Plan, PlanStep
from breakwatch.analysis.store import Store
from breakwatch.core.verdict import place_of
from breakwatch.core.words import counted, dollars
from breakwatch.detector import price_of
from breakwatch.providers.prices import Price
from breakwatch.storage import StoredTurn, Totals

_SHORT, _LONG = 300, 3600
_DAY = 86400


class _Call(NamedTuple):
    stored: StoredTurn
    price: Price
    is_long: bool
    pause: float  # since the request that it continues


def habits_plan(store: Store, workload: str, totals: Totals) -> Plan:
    """The other lifetime than the one last written with, if that would have cost less."""
    own = store.within(store.queries.scope._replace(workload=workload))
    latest = store.history.turn(totals.last_turn)
    if totals.turns < MIN_REQUESTS or latest is None or latest.context.client != "claude-code":
        return NO_PLAN
    calls = list(_calls(own))
    is_long = next((each.is_long for each in reversed(calls) if each.stored.verdict.tokens.write), False)
    calls = [each for each in calls if each.is_long == is_long]
    moved = {each.stored.id: _at_stake(each) for each in calls}
    premium = rewrites = 0.0
    for stored, price, *_ in calls:
        # Both are of the hour against five minutes: what its writes cost more, and what its reads spare.
        written = (stored.verdict.tokens.write or 0) - (0 if is_long else moved[stored.id])
        premium += written * (price.write_long - price.write)
        rewrites += moved[stored.id] * (price.write - price.read)
    saved = premium - rewrites if is_long else rewrites - premium
    if saved <= totals.input_usd * MIN_SHARE:
        return NO_PLAN
    struck = [each.stored for each in calls if moved[each.stored.id]]
    found = [each for stored in struck for each in stored.verdict.findings if each.cause == "expired" and not is_long]
    ttl, variable = "5m" if is_long else "1h", "SUBAGENT_PROMPT" if latest.context.agent else "PROMPT"
    step = PlanStep(
        remedy="lifetime",
        section=None,
        title=f"Keep the cache for {'5 minutes' if is_long else 'an hour'}",
        fix=f"Set CLAUDE_CODE_{variable}_CACHE_TTL={ttl} before you start Claude Code.",
        evidence=(
            f"An hour's lifetime spares {dollars(rewrites)} after {counted(len(struck), 'pause')} of 5 to 60 minutes, "
            f"and its writes cost {dollars(premium)} more."
            if struck
            else "No request read the cache after a pause of 5 to 60 minutes, so the dearer writes bought nothing."
        ),
        saved_share=saved / totals.input_usd,
        saved_tokens=sum(moved.values()) * (-1 if is_long else 1),
        saved_usd=saved,
        certainty=1,
        causes=sorted({(each.cause, each.pattern or "", place_of(each)) for each in found}),
    )
    return Plan(steps=[step], requests=len(calls), days=(totals.last_at - totals.first_at) / _DAY)


def _calls(store: Store) -> Iterator[_Call]:
    """A call's bill shows which lifetime it wrote with. One that wrote nothing is taken to be as the one before."""
    is_long = False
    times: dict[int | None, float] = {}
    prices: dict[str | None, Price | None] = {}
    for stored in store.queries.every_turn():
        verdict, tokens = stored.verdict, stored.verdict.tokens
        times[stored.id] = stored.at
        if not stored.input_usd or not tokens.input:
            continue
        counts = tokens.input, tokens.read or 0, tokens.write or 0
        price = prices.get(verdict.model)
        # Loading a turn is slow, so the model's last price stands for as long as it gives the stored bill.
        if not price or all(abs(price.bill(*counts, n) - stored.input_usd) > 1e-9 for n in (0, counts[2])):
            turn = store.history.turn(stored.id)
            price = prices[verdict.model] = price_of(turn, store.tables.prices, stored.at) if turn else None
        if price:
            is_long = stored.input_usd > price.bill(*counts, counts[2] // 2) if counts[2] else is_long
            yield _Call(stored, price, is_long, stored.at - times.get(verdict.parent, stored.at))


def _at_stake(call: _Call) -> int:
    """The tokens that an hour's lifetime reads and one of five minutes writes again."""
    verdict = call.stored.verdict
    if not _SHORT < call.pause <= _LONG:
        return 0
    if call.is_long:
        return verdict.tokens.read or 0
    has_only_expired = {each.cause for each in verdict.findings} == {"expired"}
    return min(verdict.tokens.lost or 0, verdict.tokens.write or 0) if has_only_expired else 0
