"""The commands that read a store and report on it."""

from pathlib import Path
from typing import Any

import click

from breakwatch.cli import common
from breakwatch.cli.common import db_option, json_option, open_store, print_json, rules_option, scope_options

_LISTED_TURNS = 50


@click.command()
@db_option
@scope_options
@click.option("--limit", type=click.IntRange(1), help="How many causes and steps. Default: 5, or all with --json.")
@common.source_option
@rules_option
@json_option
def why(
    db: str | None,
    limit: int | None,
    source: Path | None,
    rules: str | None,
    as_json: bool,
    **scope: Any,
) -> None:
    """The bill, the cheapest bill and the steps to it, then what broke the cache."""

    from breakwatch.analysis.report import report_of
    from breakwatch.analysis.rows import why_rows
    from breakwatch.analysis.source.search import Project
    from breakwatch.present.report import report_text

    store = open_store(db, rules, **scope)
    if as_json:
        with common.progress("replaying") as advance:
            rows = why_rows(store, limit, Project(source), advance)
        print_json(rows)
        return
    with common.progress("replaying") as advance:
        report = report_of(store, limit or 5, Project(source), counts_all=False, progress=advance)
    if not report.totals.turns:
        common.say_nothing_found(store)
    else:
        steps = [f"show {report.causes[0].example.id}", "whatif", "tui"] if report.causes else ["workloads", "tui"]
        steps[:0] = ["caches"] * bool(report.losses.traits or report.poor_fits or report.notes)
        common.show(report_text(report, max_steps=limit), common.next_steps(store, steps))


@click.command()
@db_option
@scope_options
@click.option(
    "--limit", type=click.IntRange(1, 10_000), help=f"The latest so many. Default: {_LISTED_TURNS}, or all with --json."
)
@json_option
def turns(db: str | None, limit: int | None, as_json: bool, **scope: Any) -> None:
    """The stored verdicts, oldest first."""
    from breakwatch.analysis.rows import turn_rows
    from breakwatch.present.turn import turns_table

    store = open_store(db, **scope)
    if as_json:
        print_json(turn_rows(store, limit))
    elif latest := store.queries.latest(limit or _LISTED_TURNS):
        common.show(turns_table([stored.verdict for stored in latest], common.console().width))
        if not limit and len(latest) == _LISTED_TURNS:
            click.echo(f"These are the latest {_LISTED_TURNS}. --limit shows more.", err=True)
    else:
        common.say_nothing_found(store)


@click.command()
@click.argument("turn", type=int)
@db_option
@click.option("--all", "open_all", is_flag=True, help="List every tool and message.")
@common.source_option
@rules_option
@json_option
def show(turn: int, db: str | None, open_all: bool, source: Path | None, rules: str | None, as_json: bool) -> None:
    """One turn: its section hashes against its parent's, and the diff."""
    from rich.text import Text

    from breakwatch.analysis.advising import with_plans_fix
    from breakwatch.analysis.column import column_of
    from breakwatch.analysis.evidence import evidence_of
    from breakwatch.analysis.planning.planner import plans_of
    from breakwatch.analysis.rows import turn_row
    from breakwatch.analysis.scopes import turn_numbered
    from breakwatch.analysis.source.search import Project
    from breakwatch.present.finding import explanation
    from breakwatch.present.turn import sections_table, title_of

    store = open_store(db, rules)
    if as_json:
        print_json([turn_row(store, turn)])
    else:
        with store.snapshot():
            stored = turn_numbered(store, turn)
            column, found = column_of(store, stored), evidence_of(store, stored, Project(source))
        if found:
            with common.progress("replaying") as advance:
                plans = plans_of(store, advance)
            found = [with_plans_fix(evidence, stored.verdict, plans) for evidence in found]
        table = (sections_table(column, open_all=open_all), Text()) if column.message_count or column.setup else ()
        common.show(title_of(stored), Text(), *table, explanation(stored.verdict, found))
    common.note_damage(store)


@click.command()
@db_option
@scope_options
@rules_option
@json_option
def prefixes(db: str | None, rules: str | None, as_json: bool, **scope: Any) -> None:
    """The static prefixes in use, and the sections that split them."""
    from breakwatch.analysis.prefixes import prefix_groups_of
    from breakwatch.analysis.rows import prefix_rows
    from breakwatch.present.prefixes import prefixes_text

    store = open_store(db, rules, **scope)
    common.note_emptied(store)
    if as_json:
        print_json(prefix_rows(store))
    elif agents := prefix_groups_of(store):
        common.show(prefixes_text(agents))
    else:
        common.say_nothing_found(store)


@click.command()
@db_option
@scope_options
@click.option("--until", type=common.moment, metavar="WHEN", help="Only turns before then, to fit older traffic.")
@rules_option
@json_option
def caches(db: str | None, rules: str | None, as_json: bool, **scope: Any) -> None:
    """How each endpoint really caches, as learned from its own figures or its waits."""
    from breakwatch.analysis.planning.learning import fits_in
    from breakwatch.analysis.rows import cache_rows
    from breakwatch.present.caches import caches_text

    store = open_store(db, rules, **scope)
    common.note_emptied(store)
    with common.progress("fitting") as advance:
        fits = fits_in(store, advance)
    if as_json:
        print_json(cache_rows(fits))
    elif not (totals := store.queries.totals_by("status")):
        common.say_nothing_found(store)
    elif fits:
        common.show(caches_text(fits, sum(sums.turns for (status,), sums in totals.items() if status != "failed")))
    else:
        click.echo("Every request failed, so there is nothing to learn from.", err=True)
