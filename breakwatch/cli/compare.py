"""`compare`: two releases, or two spans of time."""

from datetime import date, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from breakwatch.cli import common

if TYPE_CHECKING:
    from breakwatch.analysis.store import Store

_LISTED_RELEASES = 10


@click.command()
@click.argument("before")
@click.argument("after")
@common.db_option
@common.scope_options
@common.source_option
@common.rules_option
@common.json_option
def compare(
    before: str, after: str, db: str | None, source: Path | None, rules: str | None, as_json: bool, **scope: Any
) -> None:
    """Two releases or spans of time by workload, the worst first.

    BEFORE and AFTER are each a release, a day such as 2026-11-03, or a span such as 2d..1d, 1d.. or
    2026-11-03T09:00..2026-11-03T12:00.
    """
    from breakwatch.analysis import comparison
    from breakwatch.analysis.source.search import Project
    from breakwatch.present.comparison import comparison_json, comparison_text

    store = common.open_store(db, rules, **scope)
    found = comparison.compare(_side(store, before), _side(store, after), Project(source))
    if as_json:
        common.print_json(map(comparison_json, found))
    else:
        common.show(comparison_text(found, (before, after)))


def _side(store: "Store", given: str) -> "Store":
    scope, by_release = store.queries.scope, store.queries.totals_by("release")
    if given and (given,) in by_release:
        return store.within(scope._replace(release=given))
    if (span := _span_of(given)) is None:
        latest = [name for (name,) in sorted(by_release, key=lambda key: by_release[key].first_at) if name]
        known = f"It has {', '.join(latest[-_LISTED_RELEASES:])}" if latest else "No turn has a release"
        raise common.BadInput(f"{given!r} is neither a span, such as 2d..1d, nor a release in the store. {known}")
    since = max((each for each in (span[0], scope.since) if each is not None), default=None)
    side = store.within(scope._replace(since=since, until=span[1]))
    if not side.queries.totals_by("status"):
        raise common.BadInput(f"no request lies in {given}")
    return side


def _span_of(given: str) -> tuple[float | None, float | None] | None:
    start, dots, end = given.partition("..")
    if dots:
        return common.moment(start) if start else None, common.moment(end) if end else None
    try:
        day = date.fromisoformat(given)
        return common.moment(day.isoformat()), common.moment((day + timedelta(days=1)).isoformat())
    except (ValueError, OverflowError):
        return None
