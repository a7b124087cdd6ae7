"""Keeps a large store's plans in it, for as long as its traffic stays much the same."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import version

import msgspec

from breakwatch import storage
from breakwatch.analysis.store import Store
from breakwatch.detector import Plan, Plans
from breakwatch.storage import StoreError, Totals

_MIN_TURNS = 2000  # a smaller store's plans are made in a moment
_MAX_GROWTH = 0.05
_MAX_AGE_SECONDS = 900  # of traffic, after which a fix that has been deployed must show


class _Kept(msgspec.Struct):
    seen: dict[str, tuple[int, float, float]]  # each workload's turns, bill and latest time when the plans were made
    plans: dict[str, Plan]


def or_made(store: Store, purpose: str, make: Callable[[Mapping[str, Totals]], Plans]) -> Plans:
    """`make` takes each workload's totals."""
    totals, name = store.workloads, f"{purpose} {_name_of(store)}"
    if sum(sums.turns for sums in totals.values()) < _MIN_TURNS:
        return make(totals)
    if (plans := _recall(store, name, totals)) is None:
        seen = {workload: (sums.turns, sums.input_usd, sums.last_at) for workload, sums in totals.items()}
        plans = dict(make(totals))
        with suppress(StoreError):  # a store that cannot be written is planned afresh each time
            storage.keep_plans(store.database, name, msgspec.json.encode(_Kept(seen, plans)))
    return plans


def _name_of(store: Store) -> str:
    """A span such as the last seven days moves with the clock, so it counts to the hour."""
    scope = store.queries.scope
    rounded = scope._replace(since=scope.since and scope.since // 3600, until=scope.until and scope.until // 3600)
    return repr(
        (rounded, sorted(store.ignore), store.tables.signature, version("breakwatch-llm"), version("genai-prices"))
    )


def _recall(store: Store, name: str, totals: Mapping[str, Totals]) -> dict[str, Plan] | None:
    if (found := storage.kept_plans(store.database, name)) is None:
        return None
    try:
        kept = msgspec.json.decode(found, type=_Kept)
    except msgspec.DecodeError:
        return None
    turns = sum(each.turns for each in totals.values())
    changed = sum(abs(each.turns - kept.seen.get(workload, (0,))[0]) for workload, each in totals.items())
    age = max(each.last_at for each in totals.values()) - max(last_at for _, _, last_at in kept.seen.values())
    if changed > turns * _MAX_GROWTH or age > _MAX_AGE_SECONDS or not kept.plans.keys() <= totals.keys():
        return None
    return {workload: _as_of(plan, kept.seen[workload], totals[workload]) for workload, plan in kept.plans.items()}


def _as_of(plan: Plan, seen: tuple[int, float, float], now: Totals) -> Plan:
    turns, usd, _ = seen
    growth = now.input_usd / usd if usd else now.turns / turns
    return msgspec.structs.replace(plan.scaled(growth), months=plan.months and plan.months / growth)
