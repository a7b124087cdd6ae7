"""`compare`: two releases, or two spans of time."""

from pathlib import Path
from typing import Any

import click

from breakwatch.cli import common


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
    """Two releases or spans of time by workload, ranked by the rise in input cost for a request.

    BEFORE and AFTER are each a release, a day such as 2026-11-03, or a span such as 2d..1d, 1d.. or
    2026-11-03T09:00..2026-11-03T12:00.
    """
    from breakwatch.analysis import comparison
    from breakwatch.analysis.rows import comparison_rows
    from breakwatch.analysis.scopes import side_of
    from breakwatch.analysis.source.search import Project
    from breakwatch.present.comparison import comparison_text

    store = common.open_store(db, rules, **scope)
    if as_json:
        common.print_json(comparison_rows(store, before, after, Project(source)))
    else:
        with common.progress("replaying") as advance:
            found = comparison.compare(side_of(store, before), side_of(store, after), Project(source), advance)
        common.show(comparison_text(found, (before, after)))
