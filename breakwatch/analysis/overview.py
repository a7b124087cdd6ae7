"""Where a coding agent's bill went, by the names that its user knows."""

from typing import NamedTuple

from breakwatch.analysis.bill import Group, bills_by
from breakwatch.analysis.store import Store
from breakwatch.storage import Spending, StoredTurn, Totals

LISTED = 5


class Overview(NamedTuple):
    projects: list[Group]
    sessions: list[tuple[Group, float]]  # the costliest, each with the time of its first request
    events: list[StoredTurn]  # the requests that lost most
    read_share: float  # of the input bill


def overview_of(store: Store) -> Overview:
    spending = Spending(store.database, store.queries.scope)
    with store.snapshot():
        starts, ids = spending.starts(), spending.costliest_losses(LISTED)
        projects, conversations = bills_by(store, "project", "conversation")
        sessions = [(group, starts[group.name]) for group in conversations if group.name in starts]
        turns = store.queries.turns(ids)
        whole = Totals.of(store.queries.totals_by("status").values())
        read_share = whole.read_usd / whole.input_usd if whole.input_usd else 0
        return Overview(projects, sessions[:LISTED], [turns[each] for each in ids], read_share)
