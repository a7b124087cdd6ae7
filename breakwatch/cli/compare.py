"""`compare`: two releases, spans of time or recordings."""

import sys
from pathlib import Path
from typing import Any

import click

from breakwatch.analysis import comparison
from breakwatch.analysis.cost_gate import decide
from breakwatch.analysis.recordings import opened_sides
from breakwatch.analysis.source.search import Project
from breakwatch.cli import common
from breakwatch.core import settings
from breakwatch.present.comparison import comparison_text, gate_text
from breakwatch.present.rows import compared_rows


@click.command()
@click.argument("before")
@click.argument("after")
@click.option(
    "--max-increase-percent",
    "limit",
    type=click.FloatRange(0),
    metavar="N",
    help="Exit 1 if a workload's input cost for a request rose by more, and 2 if that cannot be told.",
)
@click.option("--ignore", multiple=True, metavar="WORKLOAD", help="An id or tag that the limit spares. Repeatable.")
@common.db_option
@common.scope_options
@common.source_option
@common.dialect_option
@common.rules_option
@common.json_option
def compare(
    before: str,
    after: str,
    limit: float | None,
    ignore: tuple[str, ...],
    db: str | None,
    source: Path | None,
    dialect: str | None,
    rules: str | None,
    as_json: bool,
    **scope: Any,
) -> None:
    """What moved the bill between two releases, spans of time or recordings.

    BEFORE and AFTER are each a release, a day such as 2026-11-03, a span such as 2d..1d, 1d.. or
    2026-11-03T09:00..2026-11-03T12:00, or a file or folder of recordings. A name that the store has means the
    store's turns, and ./NAME always means a file. The exit status is 2 if there is nothing to compare.
    """
    ignored = settings.checked("ignore", ignore)
    with opened_sides(common.settings_with(db=db, rules=rules), before, after, dialect, **scope) as (old, new):
        common.note_coverage(old, new)
        if limit is not None and not as_json:  # a gate's words end up in a CI log or a mail
            old, new = old.for_sending(), new.for_sending()
        with common.progress("replaying") as advance:
            compared = comparison.compare(old, new, Project(source), advance)
        found = compared.workloads
        ruling = None if limit is None else decide(old, new, found, limit, ignored)
    if as_json:
        common.print_json(compared_rows(found, ruling.decisions if ruling else None))
    else:
        common.show(comparison_text(compared, (before, after)), *([gate_text(found, ruling)] if ruling else []))
    if ruling and ruling.doubt:
        raise common.BadInput(ruling.doubt)
    sys.exit(1 if ruling and ruling.failures else 0)
