"""`tui`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from breakwatch.cli import common

if TYPE_CHECKING:
    from breakwatch.analysis.store import Store


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE]...")
@common.db_option
@common.scope_options
@common.source_option
@common.dialect_option
@common.rules_option
def tui(
    files: tuple[str, ...], db: str | None, source: Path | None, dialect: str | None, rules: str | None, **scope: Any
) -> None:
    """The live dashboard, on the store or on recordings."""
    from breakwatch.cli.recordings import Recordings
    from breakwatch.storage import NoStore, StoreBusy

    recordings = Recordings(dialect)
    if "-" in files:
        raise click.UsageError("The dashboard reads its keys from standard input, so give it a file.")
    store = recordings.store_of(files, db, rules, scope)
    try:
        if not store.queries.state().last_turn:
            recordings.exit_if_bad()
    except (NoStore, StoreBusy):
        if not sys.stdout.isatty():  # the dashboard itself says so, and waits
            raise
    require_terminal()
    run_dashboard(
        store, ", ".join(files) or store.database.name, recordings.problems, following=not files, folder=source
    )
    recordings.exit_if_bad()


def require_terminal() -> None:
    if not sys.stdout.isatty():
        raise common.BadInput("the dashboard needs a terminal. `breakwatch why` prints a report")


def run_dashboard(
    store: "Store", source: str, bad_lines: int = 0, *, following: bool = True, folder: Path | None = None
) -> None:
    from breakwatch.analysis.source.search import Project
    from breakwatch.tui.app import CRASHED, Dashboard
    from breakwatch.tui.feed import Place

    dashboard = Dashboard(store, source, bad_lines, start=Place(following=following), project=Project(folder))
    dashboard.run()
    if dashboard.return_code:
        click.echo(dashboard.crash_report or f"{CRASHED}.", err=True)
        sys.exit(dashboard.return_code)
