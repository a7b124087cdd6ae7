"""`info` and `prune`."""

import math
import time
from importlib.metadata import version

import click

from breakwatch.cli import common
from breakwatch.cli.common import db_option, json_option, moment
from breakwatch.core.verdict import moment_of, rfc3339
from breakwatch.core.words import counted, visible

_MB = 2**20
_KEPT = {
    "text": "prompts are kept, for diffs",
    "hashes": "no prompt text is kept, but for the names of tools and sections",
    "opaque": "no prompt text or name is kept",
}
_GAP_KINDS = "dropped", "unreadable", "interrupted"


@click.command()
@db_option
@json_option
def info(db: str | None, as_json: bool) -> None:
    """Where the store is, what it holds, and what was not recorded."""
    from breakwatch import storage
    from breakwatch.present.report import gaps_of, period_of
    from breakwatch.storage import NoStore, Totals

    settings, store = common.settings_with(db=db), common.open_store(db)
    try:
        with store.snapshot():
            totals, gaps = Totals.of(store.queries.totals_by("status").values()), store.queries.gaps()
            conversations, size = store.queries.conversation_count(), store.database.size()
            content = store.queries.latest_content()
            max_mb = storage.cap_of(store.database)
    except NoStore:
        totals, gaps, conversations, size, content = (
            Totals(),
            storage.interruptions(store.database.location),
            0,
            None,
            None,
        )
        max_mb = settings.max_store_mb or storage.DEFAULT_CAP_MB
    content = content or settings.content_mode
    cap = None if max_mb == math.inf else max_mb
    if as_json:
        first, last = (
            rfc3339(at) if totals.turns and (at := moment_of(each)) else None
            for each in (totals.first_at, totals.last_at)
        )
        facts = {
            "version": version("breakwatch-llm"),
            "db": store.database.name,
            "format": None if size is None else storage.REVISION,
            "bytes": size,
            "max_store_mb": cap,
            "content": content,
            "turns": totals.turns,
            "conversations": conversations,
            "first_time": first,
            "last_time": last,
            **{kind: sum(gap.requests for gap in gaps if gap.kind == kind) for kind in _GAP_KINDS},
            "gaps": [{"kind": gap.kind, "reason": gap.reason, "requests": gap.requests} for gap in gaps],
        }
        common.print_json([facts])
        return
    limit = "no cap" if cap is None else f"cap {cap:g} MB"
    held = (
        f"{totals.turns:,} in {counted(conversations, 'conversation')}, {period_of(totals)}" if totals.turns else "none"
    )
    rows = {
        "Version": f"{version('breakwatch-llm')}, with prices from genai-prices {version('genai-prices')}",
        "Store": visible(store.database.name),
        "Size": "not created yet" if size is None else f"{size / _MB:.1f} MB ({limit}), format {storage.REVISION}",
        "Content": f"{content}: {_KEPT[content]}",
        "Rules": visible(settings.rules or "built in"),
        "Turns": held,
        "Missing": f"\n{'':9}".join(gaps_of(gaps)) or "none dropped, none unreadable",
    }
    for name, value in rows.items():
        click.echo(f"{name:9}{value}")


@click.command()
@db_option
@click.option(
    "--older-than", type=moment, metavar="WHEN", help="Remove conversations idle since then: 12h, 30d or a date."
)
@click.option(
    "--max-mb", type=click.FloatRange(0), help="Remove the oldest conversations until the store is this small."
)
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
        common.print_json([{"conversations": pruning.conversations, "turns": pruning.turns, "bytes": after}])
    else:
        removed = f"{counted(pruning.conversations, 'conversation')} ({counted(pruning.turns, 'turn')})"
        click.echo(f"Removed {removed}. The store went from {before / _MB:.1f} to {after / _MB:.1f} MB.")
