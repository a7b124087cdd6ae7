"""The input bill by one key. Each turn is in exactly one group, so every key gives the same total."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from breakwatch.analysis.scopes import ScopeError
from breakwatch.analysis.store import Store
from breakwatch.analysis.workloads import name_of
from breakwatch.core.agents import AGENTS
from breakwatch.core.verdict import conversation_name, moment_of
from breakwatch.storage import Spending, Spent

_SESSION_NAME = re.compile(r"(?P<project>.+?)(: .*)? \[[^\[\]]*\]", re.DOTALL)


class Group(NamedTuple):
    key: str | None  # None for the turns that have no such key
    name: str
    spent: Spent


class _Grouping(NamedTuple):
    columns: tuple[str, ...]
    key_of: Callable[..., str | None]  # takes the columns' values


def project_of(service: str | None, conversation: str | None) -> str | None:
    """A coding agent's session is named `project: title [id]`, or `project [id]`. `session` stands for no project."""
    found = _SESSION_NAME.fullmatch(conversation or "") if service in AGENTS else None
    return found["project"] if found and found["project"] != "session" else None


def _local_day(at: float) -> str | None:
    moment = moment_of(at)
    return moment.astimezone().date().isoformat() if moment else None


_GROUPINGS = {
    "workload": _Grouping(("workload",), lambda workload: workload),
    "conversation": _Grouping(("label", "unlabelled_thread"), conversation_name),
    "project": _Grouping(("service", "label"), project_of),
    "model": _Grouping(("model",), lambda model: model),
    "release": _Grouping(("release",), lambda release: release),
    "day": _Grouping(("quarter_hour",), _local_day),
}


def _grouping(by: str) -> _Grouping:
    kind, _, tag = by.partition(":")
    if kind == "tag" and tag:
        return _Grouping(("tags",), lambda tags: json.loads(tags or "{}").get(tag))
    if by not in _GROUPINGS:
        raise ScopeError(f"the bill cannot be grouped by {by!r}. Choose {', '.join(_GROUPINGS)} or tag:NAME")
    return _GROUPINGS[by]


def bill_by(store: Store, by: str) -> list[Group]:
    """Days are in order. Other groups come dearest first."""
    return bills_by(store, by)[0]


def bills_by(store: Store, *keys: str) -> list[list[Group]]:
    """Gives the bill by each of the keys, from one pass over the turns."""
    columns = list(dict.fromkeys(column for by in keys for column in _grouping(by).columns))
    with store.snapshot():
        rows = Spending(store.database, store.queries.scope).by(*columns)
        named = [(dict(zip(columns, values, strict=True)), spent) for values, spent in rows]
        return [_groups_of(store, by, named) for by in keys]


def _groups_of(store: Store, by: str, rows: list[tuple[dict[str, object], Spent]]) -> list[Group]:
    grouping = _grouping(by)
    parts: dict[str | None, list[Spent]] = defaultdict(list)

    def name(key: str | None) -> str:
        if key is None:
            return f"(no {by.removeprefix('tag:')})"
        return name_of(store, key) if by == "workload" else key

    for values, spent in rows:
        parts[grouping.key_of(*map(values.get, grouping.columns)) or None].append(spent)
    groups = [Group(key, name(key), Spent.of(each)) for key, each in parts.items()]
    if by == "day":
        return sorted(groups, key=lambda group: group.name)
    return sorted(groups, key=lambda group: (-group.spent.input_usd, -group.spent.input, group.key or ""))
