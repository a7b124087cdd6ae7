"""Plans for a coding agent's user, who can change a setting and not the prompt. They need usage alone."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field

from breakwatch.analysis.store import Store
from breakwatch.core.verdict import cause_name
from breakwatch.core.words import counted, dollars
from breakwatch.detector import (
    EDITS,
    MIN_REQUESTS,
    MIN_SHARE,
    Bill,
    Plan,
    PlanStep,
    Traffic,
    Turn,
    applied,
    made_up_prompt,
    price_of,
    simulate,
)
from breakwatch.providers.prices import Price
from breakwatch.storage import PAGE, Charge, Totals

_SHORT, _LONG = 300, 3600
_ROUNDING_USD = 1e-9
_VARIABLES = "CLAUDE_CODE_PROMPT_CACHE_TTL", "CLAUDE_CODE_SUBAGENT_PROMPT_CACHE_TTL"  # by `Charge.sub_agent`


@dataclass
class _Calls:
    """The sums of the calls that wrote with one lifetime. A bill is linear in its tokens, so those are enough."""

    count: int = 0
    # The environment variables that set these calls' lifetime. A workload can hold both main and sub-agent calls.
    variables: set[str] = field(default_factory=set)
    paused: int = 0  # calls that the other lifetime would treat otherwise
    lost: deque[int] = field(default_factory=lambda: deque(maxlen=PAGE))  # the latest of those that lost tokens
    # By price and minutes of pause: the tokens that were sent again, and those that were new.
    tokens: dict[tuple[Price, int], list[int]] = field(default_factory=lambda: defaultdict(lambda: [0, 0]))

    def add(self, charge: Charge, price: Price, *, is_long: bool) -> None:
        # The other lifetime could treat these otherwise: read under the long one, or lost to the short one.
        again = charge.read if is_long else min(charge.expired, charge.write)
        # What was read after a longer pause had been kept alive by another session.
        sums = self.tokens[price, math.ceil(min(charge.pause, _LONG if is_long else _LONG + 1) / 60)]
        sums[0] += again
        sums[1] += charge.write - (0 if is_long else again)
        self.count += 1
        self.variables.add(_VARIABLES[charge.sub_agent])
        if again and _SHORT < charge.pause <= _LONG:
            self.paused += 1
            self.lost += [charge.id] if charge.lost else []


def habits_plan(store: Store, workload: str, totals: Totals) -> Plan:
    """The other lifetime than the one last written with, if that would have cost less."""
    latest = store.history.turn(totals.last_turn)
    if totals.turns < MIN_REQUESTS or latest is None or latest.context.client != "claude-code":
        return Plan()
    calls, is_long = _calls(store.of_workload(workload))
    traffic, edit = _made_up(latest, calls, _LONG if is_long else _SHORT), EDITS["lifetime"]("5m" if is_long else "1h")
    before, after = (
        Bill.of(bill for number, bill in simulate(prompts).items() if traffic[number].price)
        for prompts in (traffic, applied([edit], traffic))
    )
    if (saved := before.usd - after.usd) <= totals.input_usd * MIN_SHARE:
        return Plan()
    struck = store.queries.turns(list(calls.lost)).values()
    found = [finding for stored in struck for finding in stored.verdict.findings if finding.cause == "expired"]
    settings = " and ".join(f"{variable}={edit.argument}" for variable in sorted(calls.variables))
    step = PlanStep(
        remedy=edit.name,
        argument=edit.argument,
        changes=edit.changes,
        fix=f"Set {settings} before you start Claude Code.",
        evidence=(
            f"In a replay of {counted(calls.count, 'call')}, with {counted(calls.paused, 'pause')} of 5 to 60 minutes, "
            f"the other lifetime costs {dollars(saved)} less."
        ),
        saved_share=saved / totals.input_usd,
        saved_tokens=before.unread - after.unread,
        saved_usd=saved,
        causes=sorted(set(map(cause_name, found))),
    )
    return Plan(steps=[step])


def _made_up(like: Turn, calls: _Calls, lifetime: float) -> Traffic:
    """Two prompts for each price and length of pause. The first, which is not billed, sends all that such calls sent
    again. The second follows after the pause, and adds all that was new."""
    traffic = Traffic()
    for number, ((price, minutes), (again, added)) in enumerate(calls.tokens.items()):
        old, new = (f"old {number}", again), (f"new {number}", added)
        traffic[2 * number] = made_up_prompt(like, [old], lifetime).but(time=0, first_byte=0)
        traffic[2 * number + 1] = made_up_prompt(like, [old, new], lifetime).but(time=60 * minutes, price=price)
    return traffic


def _calls(store: Store) -> tuple[_Calls, bool]:
    """Sums the calls with the lifetime that was last written with, and says whether that is the long one.

    A call's bill shows which lifetime it wrote with. One that wrote nothing is taken to be as the one before.
    """
    is_long, by_lifetime = False, (_Calls(), _Calls())
    prices: dict[str | None, Price | None] = {}
    for charge in store.queries.every_charge():
        # Loading a turn is slow, so the model's last price stands for as long as it gives the stored bill.
        if not ((price := prices.get(charge.model)) and _explains(price, charge)):
            turn = store.history.turn(charge.id)
            price = prices[charge.model] = price_of(turn, store.tables.prices, charge.at) if turn else None
        if price:
            if charge.write:
                is_long = charge.input_usd > price.bill(charge.input, charge.read, charge.write, charge.write // 2)
            by_lifetime[is_long].add(charge, price, is_long=is_long)
    return by_lifetime[is_long], is_long


def _explains(price: Price, charge: Charge) -> bool:
    excess = charge.input_usd - price.bill(charge.input, charge.read, charge.write, 0)
    return (
        abs(excess) <= _ROUNDING_USD or abs(excess - charge.write * (price.write_long - price.write)) <= _ROUNDING_USD
    )
