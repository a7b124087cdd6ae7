"""The reports in Python. Each function returns the rows that its command prints with `--json`, as dicts.

The keywords are the command's options. `db` is a path or URL, and defaults to the store that is recorded into. `since`
is a length such as "7d", a date, a `datetime` or seconds since 1970. `tags` maps names to values.

An argument that cannot be read, or that names nothing in the store, raises `ValueError`. A store that is missing or
cannot be used raises `StoreError`.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, TypedDict, Unpack

from breakwatch.analysis import comparison, cost_gate, scopes
from breakwatch.analysis.causes import MAX_CAUSES
from breakwatch.analysis.planning.learning import fits_in
from breakwatch.analysis.recordings import opened_sides
from breakwatch.analysis.report import Depth, report_of
from breakwatch.analysis.source.search import Project
from breakwatch.analysis.store import Store
from breakwatch.core import settings
from breakwatch.present import rows
from breakwatch.present.rows import Row
from breakwatch.storage import StoreError

__all__ = ["StoreError", "bill", "caches", "compare", "report", "turns", "why", "workloads"]

_Path = str | os.PathLike[str]


class _Options(TypedDict, total=False):
    """The keywords that every function takes."""

    db: _Path | None
    rules: _Path | None
    since: str | float | datetime | None
    service: str | None
    release: str | None
    workload: str | None
    conversation: str | None
    tags: Mapping[str, str] | None
    all_projects: bool


def report(*, limit: int | None = None, source: _Path | None = None, **options: Unpack[_Options]) -> Row:
    """The whole report as one dict: the bill, its rise, what fixes have delivered, and the problems."""
    with _opened(**options) as store:
        return rows.report_row(report_of(store, Depth(_checked(limit) or MAX_CAUSES), _project(source)))


def why(*, limit: int | None = None, source: _Path | None = None, **options: Unpack[_Options]) -> list[Row]:
    """One row for each cause of loss."""
    with _opened(**options) as store:
        return rows.why_rows(store, _checked(limit), _project(source))


def workloads(name: str | None = None, *, limit: int | None = None, **options: Unpack[_Options]) -> list[Row]:
    """One row for each workload, with its bill and plan. `name` is a workload's id, or part of its name."""
    options["workload"] = name or options.get("workload")
    with _opened(**options) as store:
        return rows.workload_rows(report_of(store, Depth(workloads=_checked(limit))))


def caches(**options: Unpack[_Options]) -> list[Row]:
    """One row for each endpoint, with its fitted traits."""
    with _opened(**options) as store:
        return rows.cache_rows(fits_in(store))


def bill(by: str | Sequence[str] = "workload", **options: Unpack[_Options]) -> list[Row]:
    """The bill by "workload", "conversation", "project", "model", "release", "day" or "tag:NAME", or by several."""
    with _opened(**options) as store:
        return rows.bill_rows(store, [by] if isinstance(by, str) else by or ["workload"])


def compare(
    before: str,
    after: str,
    *,
    max_increase_percent: float | None = None,
    ignore: Iterable[str] = (),
    dialect: str | None = None,
    source: _Path | None = None,
    **options: Unpack[_Options],
) -> list[Row]:
    """One row for each workload. Each side is a release, a day, a span such as "2d..1d", or a recording's path.

    With a limit, the gate has failed if a row's `gate` is "failed". If it cannot tell, this raises `ValueError`.
    """
    chosen = _settings(options.pop("db", None), options.pop("rules", None))
    with opened_sides(chosen, before, after, dialect, **options) as sides:
        found = comparison.compare(*sides, _project(source)).workloads
        if max_increase_percent is None:
            return rows.compared_rows(found)
        ruling = cost_gate.decide(*sides, found, max_increase_percent, settings.checked("ignore", ignore))
        if ruling.doubt:
            raise scopes.ScopeError(ruling.doubt)
        return rows.compared_rows(found, ruling.decisions)


def turns(*, limit: int | None = None, **options: Unpack[_Options]) -> list[Row]:
    """The stored verdicts, oldest first. `limit` keeps the latest so many."""
    with _opened(**options) as store:
        return list(rows.turn_rows(store, _checked(limit)))


@contextmanager
def _opened(db: _Path | None = None, rules: _Path | None = None, **scope: Any) -> Iterator[Store]:
    store = scopes.open_store(_settings(db, rules), **scope)
    with closing(store.database):
        yield store


def _settings(db: _Path | None, rules: _Path | None) -> settings.Settings:
    given = {name: settings.checked(name, value) for name, value in (("db", db), ("rules", rules)) if value is not None}
    return replace(settings.current(), **given)


def _checked(limit: int | None) -> int | None:
    if limit is not None and limit < 1:
        raise ValueError(f"limit must be 1 or more, not {limit}")
    return limit


def _project(source: _Path | None) -> Project:
    if source is not None and not Path(source).is_dir():
        raise ValueError(f"source must be a folder, and {os.fspath(source)!r} is not")
    return Project(None if source is None else Path(source))
