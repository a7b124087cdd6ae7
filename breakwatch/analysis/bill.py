"""The bill by any keys, and over time. Each turn is in exactly one group, so every key gives the same total."""

import json
import math
import re
import time
from collections.abc import Callable, Sequence
from datetime import date, datetime, timedelta
from itertools import count, pairwise, takewhile
from typing import NamedTuple

from breakwatch.analysis.scopes import ScopeError
from breakwatch.analysis.store import Parts, Store, summed
from breakwatch.analysis.workloads import name_of
from breakwatch.core.agents import AGENTS
from breakwatch.core.exchange import TENANT
from breakwatch.core.verdict import conversation_name
from breakwatch.detector import DAY
from breakwatch.storage import StoredTurn, Totals

HOUR = 3600
LISTED = 5
_BILLED = "turns input read write output input_usd output_usd lost_usd unpriced_turns unpriced_output".split()
_DRAWN = "turns input output lost input_usd output_usd lost_usd".split()
_SESSION_NAME = re.compile(r"(?P<project>.+?)(: .*)? \[[^\[\]]*\]", re.DOTALL)
_WIDTHS = 1, 5, 15, 60, 300, 900, HOUR, DAY, 7 * DAY, 28 * DAY  # of a chart's periods, in seconds
_MAX_PERIODS = 60
_MAX_SAMPLED = 20_000  # turns whose tags are read
_ONE_IN = 1, 3, 7, 31, 127, 509, 2039  # primes, so that a sample does not fall in step with a rota of tenants


class BillGroup(NamedTuple):
    keys: tuple[str | None, ...]  # each is None for the turns that have no such key
    names: tuple[str, ...]
    totals: Totals


class _Grouping(NamedTuple):
    columns: tuple[str, ...]
    key_of: Callable[..., str | None]  # takes the columns' values


def project_of(service: str | None, conversation: str | None) -> str | None:
    """A coding agent's session is named `project: title [id]`, or `project [id]`. `session` stands for no project."""
    found = _SESSION_NAME.fullmatch(conversation or "") if service in AGENTS else None
    return found["project"] if found and found["project"] != "session" else None


def tags_in(stored: str | None) -> dict[str, str]:
    tags: dict[str, str] = json.loads(stored or "{}")
    return tags


def _grouping(by: str) -> _Grouping:
    kind, _, tag = by.partition(":")
    has_whole_hours = not (time.timezone % HOUR or time.altzone % HOUR)  # only then do the hourly totals make up days
    column, unit = ("hour", HOUR) if has_whole_hours else ("quarter_hour", 1)
    groupings = {
        "workload": _Grouping(("workload",), str),
        "conversation": _Grouping(("label", "unlabelled_thread"), conversation_name),
        "project": _Grouping(("service", "label"), project_of),
        "model": _Grouping(("model",), str),
        "release": _Grouping(("release",), str),
        "day": _Grouping((column,), lambda start: date.fromtimestamp(start * unit).isoformat()),
    }
    if kind == "tag" and tag:
        return _Grouping(("tags",), lambda tags: tags_in(tags).get(tag))
    if by not in groupings:
        raise ScopeError(f"the bill cannot be grouped by {by!r}. Choose {', '.join(groupings)} or tag:NAME")
    return groupings[by]


def bill_by(store: Store, keys: Sequence[str], figures: Sequence[str] = _BILLED) -> list[BillGroup]:
    """In the order of the first key, and then of the next. Days are in order, and other values come dearest first."""
    groupings = list(map(_grouping, keys))
    columns = list(dict.fromkeys(column for grouping in groupings for column in grouping.columns))
    places = [(grouping.key_of, list(map(columns.index, grouping.columns))) for grouping in groupings]

    def keys_of(values: Sequence[object]) -> tuple[str | None, ...]:
        return tuple(key_of(*(values[at] for at in wanted)) or None for key_of, wanted in places)

    def name(by: str, key: str | None) -> str:
        return f"(no {by.removeprefix('tag:')})" if key is None else name_of(store, key) if by == "workload" else key

    with store.snapshot():
        rows = store.queries.totals_by(*columns, only=figures)
        groups = summed((keys_of(values), totals) for values, totals in rows.items())
        # A value is ranked by all that it spent under the keys before it.
        spent = [summed((found[:end], totals) for found, totals in groups.items()) for end in range(1, len(keys) + 1)]

        def rank(found: tuple[str | None, ...]) -> list[tuple[float, int, str]]:
            parts = (sums[found[:end]] if keys[end - 1] != "day" else Totals() for end, sums in enumerate(spent, 1))
            return [(-part.usd, -part.input, key or "") for part, key in zip(parts, found, strict=True)]

        return [BillGroup(found, tuple(map(name, keys, found)), groups[found]) for found in sorted(groups, key=rank)]


def sampling_rate(turns: float) -> int:
    """One turn in so many is read. Tags have no running totals, so all of a large store would take too long."""
    return next((rate for rate in _ONE_IN if turns / rate <= _MAX_SAMPLED), _ONE_IN[-1])


def by_tag(rows: Parts) -> dict[tuple[str, str], Totals]:
    """For each name and value. The first key of `rows` is the turns' tags."""
    pairs = ((pair, totals) for (tags, *_), totals in rows.items() for pair in tags_in(tags).items())
    return summed((pair, totals) for pair, totals in pairs if pair[0] != "workload")


class TagBills(NamedTuple):
    values: list[tuple[tuple[str, str], Totals]]  # the tenants first, and then the dearest
    is_sampled: bool


def tag_bills(store: Store, limit: int) -> TagBills:
    """Without the values that one request has to itself, such as its id."""
    rate = sampling_rate(store.totals.turns)
    found = by_tag(store.queries.totals_by("tags", one_in=rate)).items()
    shared = [(tag, totals.scaled(rate)) for tag, totals in found if totals.turns > 1 or tag[0] == TENANT]
    shared.sort(key=lambda row: (row[0][0] != TENANT, -row[1].usd, -row[1].input, row[0]))
    return TagBills(shared[:limit], rate > 1)


class Period(NamedTuple):
    start: float
    end: float
    spent: float  # in dollars, or in tokens if nothing has a price
    lost: float


def midnight(day: date) -> float:
    return datetime(day.year, day.month, day.day).timestamp()


def first_hour(day: date) -> float:
    """Where a day starts in the hourly totals. In some zones that is half an hour past midnight."""
    return math.ceil(midnight(day) / HOUR) * HOUR


def periods_of(store: Store) -> list[Period]:
    """Equal spans that cover the traffic, and begin on round times of the local clock."""
    whole = store.totals
    width = next((width for width in _WIDTHS if whole.last_at - whole.first_at < width * _MAX_PERIODS), None)
    width = width or math.ceil((whole.last_at - whole.first_at) / _MAX_PERIODS / DAY) * DAY
    start = midnight(day := date.fromtimestamp(whole.first_at))
    start += (whole.first_at - start) // width * width
    edges = (midnight(day + timedelta(seconds=at * width)) if width >= DAY else start + at * width for at in count())
    periods = []
    for since, until in takewhile(lambda span: span[0] <= whole.last_at, pairwise(edges)) if whole.turns else ():
        part = store.during(since, until).queries.totals(_DRAWN)
        figures = (part.usd, part.lost_usd) if whole.usd else (part.input + part.output, part.lost)
        periods.append(Period(since, until, *figures))
    return periods


class AgentBills(NamedTuple):
    """Where a coding agent's bill went, by the names that its user knows."""

    projects: list[BillGroup]
    sessions: list[BillGroup]  # the costliest
    losses: list[StoredTurn]  # the requests that lost most


def overview_of(store: Store) -> AgentBills:
    with store.snapshot():
        pairs = bill_by(store, ["project", "conversation"], [*_BILLED, "first_at"])
        losses = store.queries.costliest_losses(LISTED)
    projects = summed(((group.keys[:1], group.names[:1]), group.totals) for group in pairs)
    sessions = sorted(pairs, key=lambda group: (-group.totals.usd, -group.totals.input))[:LISTED]
    return AgentBills([BillGroup(*project, totals) for project, totals in projects.items()], sessions, losses)
