"""Opens a store, and narrows it to the turns that a user names in plain values."""

import re
import time
from collections.abc import Iterable, Mapping
from datetime import date, datetime, timedelta
from typing import Any

from breakwatch.analysis.store import Store
from breakwatch.analysis.workloads import matching
from breakwatch.core import pending
from breakwatch.core.credentials import masked_json
from breakwatch.core.settings import Settings
from breakwatch.core.words import safe_name, storable
from breakwatch.providers import tables
from breakwatch.storage import Database, NoStore, Scope, StoredTurn

When = str | float | datetime
Tags = Mapping[str, str] | Iterable[tuple[str, str]]

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_LENGTH = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])")
_LISTED_RELEASES = 10


class ScopeError(ValueError):
    """A time, tag, turn, workload or release that cannot be read or found. The message is for the user."""


def open_store(chosen: Settings, **scope: Any) -> Store:
    """Takes the keywords of `narrowed`. It never creates a store. The caller closes `store.database`."""
    known = tables.load(chosen.rules)
    pending.wait_for_ended_hosts(chosen.location)
    database = Database(chosen.location, create=False)
    try:
        store = Store(database, known, ignore=chosen.ignore)
        if chosen.project and chosen.project in _recorded_projects(store):
            store = store.within(Scope(folder=chosen.project))
        return narrowed(store, **scope)
    except BaseException:
        database.close()
        raise


def _recorded_projects(store: Store) -> set[str]:
    try:
        return store.queries.folders()
    except NoStore:  # the dashboard waits for one, and `info` describes the one that will be made
        return set()


def narrowed(
    store: Store,
    *,
    since: When | None = None,
    until: When | None = None,
    service: str | None = None,
    release: str | None = None,
    workload: str | None = None,
    conversation: str | None = None,
    tags: Tags | None = None,
    run_id: int | None = None,
    all_projects: bool = False,
) -> Store:
    """The scope replaces the store's own, except for its project. `workload` is an id, or part of a name."""
    pairs = tags.items() if isinstance(tags, Mapping) else tags or ()
    scope = Scope(
        since=None if since is None else moment(since),
        until=None if until is None else moment(until),
        service=service and safe_name(service),
        release=release and safe_name(release),
        conversation=conversation and safe_name(conversation),
        tags=tuple(pair for name, value in pairs for pair in masked_json({name: value}).items()) or None,
        run_id=run_id,
        folder=None if all_projects else store.queries.scope.folder,
    )
    named = None if workload is None else _workload_called(store.within(scope), storable(workload))
    return store.within(scope._replace(workload=named))


def moment(value: When) -> float:
    """Seconds since 1970. Text is a length of time ago, or a date or time, which is local unless it has a zone."""
    if isinstance(value, datetime):
        return value.timestamp()
    if not isinstance(value, str):
        return value
    if _LENGTH.fullmatch(value):
        return time.time() - length(value)
    try:
        return datetime.fromisoformat(value).timestamp()
    except (ValueError, OverflowError):
        raise ScopeError(
            f"{value!r} is neither a length, such as 30m, 12h or 7d, nor a date, such as 2026-11-03T09:00."
        ) from None


def length(given: str) -> float:
    """In seconds."""
    if (match := _LENGTH.fullmatch(given)) is None:
        raise ScopeError(f"{given!r} is not a length of time, such as 90s, 30m or 2h.")
    return float(match[1]) * _UNITS[match[2]]


def tag(given: str) -> tuple[str, str]:
    name, _, value = given.partition("=")
    if not (name and value):
        raise ScopeError(f"{given!r} is not NAME=VALUE.")
    return name, value


def turn_numbered(store: Store, turn: int) -> StoredTurn:
    if (stored := store.queries.turn(turn)) is None:
        raise ScopeError(f"{store.database.name} has no turn {turn}. `breakwatch turns` lists them")
    return stored


def _workload_called(store: Store, wanted: str) -> str:
    found = matching(store, wanted)
    if not found:
        raise ScopeError(f"no workload is called {wanted!r}. `breakwatch workloads` lists them")
    if len(found) > 1:
        listed = "".join(f"\n  {workload}  {name}" for workload, name in list(found.items())[:10])
        raise ScopeError(f"{wanted!r} fits {len(found)} workloads. Give the id of one:{listed}")
    return next(iter(found))


def side_of(store: Store, given: str) -> Store:
    """One side of a comparison: a release, a day, or a span such as 2d..1d."""
    scope, by_release = store.queries.scope, store.totals_by("release")
    if given and (given,) in by_release:
        return store.within(scope._replace(release=given))
    if (span := _span_of(given)) is None:
        latest = [name for (name,) in sorted(by_release, key=lambda key: by_release[key].first_at) if name]
        known = f"It has {', '.join(latest[-_LISTED_RELEASES:])}" if latest else "No turn has a release"
        if scope.folder:
            known += ". That is in this project: --all-projects looks in the whole store"
        raise ScopeError(f"{given!r} is neither a span, such as 2d..1d, nor a release in the store. {known}")
    if not (side := store.during(*span)).totals.turns:
        raise ScopeError(f"no request lies in {given}")
    return side


def _span_of(given: str) -> tuple[float | None, float | None] | None:
    start, dots, end = given.partition("..")
    if dots:
        return moment(start) if start else None, moment(end) if end else None
    try:
        day = date.fromisoformat(given)
        return moment(day.isoformat()), moment((day + timedelta(days=1)).isoformat())
    except (ValueError, OverflowError):
        return None
