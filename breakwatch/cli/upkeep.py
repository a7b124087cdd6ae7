"""`info`, `upgrade` and `prune`."""

import math
import time
from contextlib import closing
from importlib.metadata import version

import click

from breakwatch.cli import common
from breakwatch.cli.common import db_option, json_option, moment
from breakwatch.core.words import counted, visible

_MB = 2**20
_KEPT = {
    "text": "prompts are kept, for diffs",
    "hashes": "no prompt text is kept, but for the names of tools and sections",
    "opaque": "no prompt text or name is kept",
}


@click.command()
@db_option
@json_option
def info(db: str | None, as_json: bool) -> None:
    """Where the store is, what it holds, and what was not recorded."""
    from breakwatch.analysis.store import gap_words, inventory_of
    from breakwatch.present.report import period_of
    from breakwatch.present.rows import inventory_row

    settings = common.settings_with(db=db)
    found = inventory_of(common.open_store(db), settings)
    if as_json:
        common.print_json([inventory_row(found)])
        return
    name, size, cap, content, totals, conversations, gaps, _, emptied = found
    limit = "no cap" if cap is None else f"cap {cap:g} MB"
    held = (
        f"{totals.turns:,} in {counted(conversations, 'conversation')}, {period_of(totals)}" if totals.turns else "none"
    )
    rows = {
        "Version": f"{version('breakwatch-llm')}, with prices from genai-prices {version('genai-prices')}",
        "Store": visible(name),
        "Size": "not created yet" if size is None else f"{size / _MB:.1f} MB ({limit}), format {found.format}",
        "Content": f"{content}: {_KEPT[content]}",
        "Rules": visible(settings.rules or "built in"),
        "Turns": held + (f". The size cap has taken the text of {emptied:,}" if emptied else ""),
        "Missing": f"\n{'':9}".join(map(gap_words, gaps)) or "none dropped, none unreadable",
    }
    for title, value in rows.items():
        click.echo(f"{title:9}{value}")


@click.command()
@db_option
def upgrade(db: str | None) -> None:
    """Migrate the store to this release's format. Hosts on an older release can then no longer record into it."""
    from breakwatch.storage import REVISION, Database

    with closing(Database(common.settings_with(db=db).location, create=True, patience=60)) as database:
        with database.transaction():
            found = database.revision_found
        done = {None: "was created in", REVISION: "already has"}.get(found, f"was upgraded from format {found} to")
        click.echo(f"{visible(database.name)} {done} format {REVISION}.")


@click.command()
@db_option
@click.option(
    "--older-than", type=moment, metavar="WHEN", help="Remove conversations idle since then: 12h, 30d or a date."
)
@click.option("--max-mb", type=click.FloatRange(0), help="Make the store this small. The oldest text goes first.")
@json_option
def prune(db: str | None, older_than: float | None, max_mb: float | None, as_json: bool) -> None:
    """Remove old conversations. Safe while programs are recording."""
    from breakwatch.storage import Pruning

    if older_than is None and max_mb is None:
        raise click.UsageError("Give --older-than, --max-mb or both.")
    database = common.open_store(db).database
    database.patience = 60
    before = database.size()
    pruning = Pruning(database, before=older_than, max_bytes=math.inf if max_mb is None else max_mb * _MB)
    for _ in pruning.steps():
        time.sleep(0.01)  # SQLite's lock is not fair, so writers need a gap to get in
    if pruning.was_refused:
        raise common.BadInput(f"{database.name}: another process is pruning it. Try again in a minute")
    after = database.size()
    if as_json:
        counts = {"conversations": pruning.conversations, "turns": pruning.turns, "without_text": pruning.emptied}
        common.print_json([{**counts, "bytes": after}])
    else:
        removed = f"{counted(pruning.conversations, 'conversation')} ({counted(pruning.turns, 'turn')})"
        removed += f", and the text of {counted(pruning.emptied, 'turn')}" if pruning.emptied else ""
        click.echo(f"Removed {removed}. The store went from {before / _MB:.1f} to {after / _MB:.1f} MB.")
