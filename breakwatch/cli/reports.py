"""The commands that read a store and report on it."""

import os
import sys
from pathlib import Path
from typing import Any

import click
from rich.text import Text

from breakwatch.analysis.bill import bill_by
from breakwatch.analysis.causes import evidence_of, template_written_at
from breakwatch.analysis.planning.learning import fits_in
from breakwatch.analysis.planning.planner import plans_of
from breakwatch.analysis.prefixes import prefix_groups_of
from breakwatch.analysis.report import Depth, report_of
from breakwatch.analysis.scopes import turn_numbered
from breakwatch.analysis.source.search import Project
from breakwatch.analysis.steps import with_plans_fix
from breakwatch.analysis.store import Quotes
from breakwatch.analysis.timeline import column_of
from breakwatch.cli import common
from breakwatch.cli.common import db_option, json_option, open_store, print_json, rules_option, scope_options
from breakwatch.core.words import listed, visible
from breakwatch.present import rows
from breakwatch.present.bill import bill_table, write_csv
from breakwatch.present.caches import caches_text
from breakwatch.present.finding import explanation
from breakwatch.present.report import commands_after, report_text
from breakwatch.present.turn import sections_table, title_of, turns_table
from breakwatch.present.workloads import prefixes_text, workload_text, workloads_table

_LISTED_TURNS = _LISTED_GROUPS = 50
_LISTED_PROBLEMS = 5
_LISTED_WORKLOADS = 30
_IN_A_FILE = Depth(problems=20, workloads=12, has_charts=True)


@click.command()
@db_option
@scope_options
@click.option(
    "--limit", type=click.IntRange(1), help=f"How many problems. Default: {_LISTED_PROBLEMS}, or all with --json."
)
@common.source_option
@rules_option
@json_option
def why(db: str | None, limit: int | None, source: Path | None, rules: str | None, as_json: bool, **scope: Any) -> None:
    """Why the bill rose, what a fix has saved, and each problem with its cost and its fix."""
    store = open_store(db, rules, **scope)
    with common.progress("replaying") as advance:
        found = rows.why_rows(store, limit, Project(source), advance) if as_json else None
        report = None if as_json else report_of(store, Depth(limit or _LISTED_PROBLEMS), Project(source), advance)
    if report is None:
        print_json(found or ())
    elif report.totals.turns:
        common.show(report_text(report), common.next_steps(store, commands_after(report)))
    else:
        common.say_nothing_found(store)


@click.command()
@db_option
@scope_options
@click.option(
    "--limit", type=click.IntRange(1, 10_000), help=f"The latest so many. Default: {_LISTED_TURNS}, or all with --json."
)
@json_option
def turns(db: str | None, limit: int | None, as_json: bool, **scope: Any) -> None:
    """The stored verdicts, oldest first."""
    store = open_store(db, **scope)
    if as_json:
        print_json(rows.turn_rows(store, limit))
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
    store = open_store(db, rules)
    if as_json:
        print_json([rows.turn_row(store, turn)])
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
    store = open_store(db, rules, **scope)
    common.note_emptied(store)
    if as_json:
        print_json(rows.prefix_rows(store))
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
    store = open_store(db, rules, **scope)
    common.note_emptied(store)
    with common.progress("fitting") as advance:
        fits = fits_in(store, advance)
    if as_json:
        print_json(rows.cache_rows(fits))
    elif not (totals := store.totals_by("status")):
        common.say_nothing_found(store)
    elif fits:
        common.show(caches_text(fits, sum(sums.turns for (status,), sums in totals.items() if status != "failed")))
    else:
        click.echo("Every request failed, so there is nothing to learn from.", err=True)


@click.command()
@click.argument("name", required=False)
@db_option
@scope_options
@click.option("--limit", type=click.IntRange(1), help=f"How many. Default: {_LISTED_WORKLOADS}, or all with --json.")
@rules_option
@json_option
def workloads(
    name: str | None, db: str | None, limit: int | None, rules: str | None, as_json: bool, **scope: Any
) -> None:
    """The jobs that send requests, and each one's template.

    NAME is a workload's id, or part of its name.
    """
    store = open_store(db, rules, **{**scope, "workload": name or scope["workload"]})
    common.note_emptied(store)
    with common.progress("replaying") as advance:
        report = report_of(store, Depth(workloads=limit or (None if as_json else _LISTED_WORKLOADS)), None, advance)
    if as_json:
        print_json(rows.workload_rows(report))
    elif not report.jobs:
        common.say_nothing_found(store)
    elif report.scope.workload:
        first = report.jobs[0].workload
        text = workload_text(first, report.steps, written_at=template_written_at(first, Project()))
        common.show(
            text, Text(), common.next_steps(store, [f"{step} --workload {first.id}" for step in ("why", "whatif")])
        )
    else:
        more = [Text("--limit shows more.", "dim")] * (report.workloads > len(report.jobs))
        steps = common.next_steps(store, [f"workloads {report.jobs[0].workload.id}"])
        common.show(workloads_table(report.jobs), *more, Text(), steps)


@click.command()
@click.option(
    "--by",
    "keys",
    default=["workload"],
    multiple=True,
    metavar="KEY",
    help="workload, conversation, project, model, release, day or tag:NAME. Repeatable. Default: workload.",
)
@db_option
@scope_options
@rules_option
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
def bill(keys: tuple[str, ...], db: str | None, rules: str | None, as_json: bool, as_csv: bool, **scope: Any) -> None:
    """The bill by workload, conversation, project, model, release, day or tag."""
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    store = open_store(db, rules, **scope)
    is_complete = store.queries.is_complete()
    if as_json:
        print_json(rows.bill_rows(store, keys))
    elif as_csv:
        write_csv(rows.BILL_KEYS, rows.bill_rows(store, keys), keys, sys.stdout)
    elif groups := bill_by(store, keys):
        common.show(bill_table(groups, keys, _LISTED_GROUPS, is_complete=is_complete))
        if len(groups) > _LISTED_GROUPS:
            click.echo("--csv and --json list every row.", err=True)
    else:
        common.say_nothing_found(store)
    sys.exit(0 if is_complete else 2)  # a script must not take part of a bill for the whole


@click.command()
@click.option(
    "--output", required=True, type=click.Path(path_type=Path), metavar="FILE", help="Ends in .html, .md or .json."
)
@click.option("--text", "with_text", is_flag=True, help="Also quote text that varies, which may be your users'.")
@click.option("--no-text", is_flag=True, help="Leave out all prompt text, and the names and titles taken from it.")
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@db_option
@scope_options
@common.source_option
@rules_option
def report(
    output: Path,
    with_text: bool,
    no_text: bool,
    force: bool,
    db: str | None,
    source: Path | None,
    rules: str | None,
    **scope: Any,
) -> None:
    """Write the findings as one file to send: HTML, Markdown or JSON."""
    from breakwatch.present.document import FORMS, NOTICES, rendered  # only this command needs the template engine

    if (form := output.suffix.lower()) not in FORMS:
        raise common.BadInput(f"{output}: the name must end in {listed(FORMS)}, which chooses the format")
    if with_text and no_text:
        raise click.UsageError("Give --text or --no-text, not both.")
    quotes: Quotes = "all" if with_text else "none" if no_text else "own"
    store = open_store(db, rules, **scope).for_sending(quotes, names_tags=not no_text)
    with common.progress("replaying") as advance:
        found = report_of(store, _IN_A_FILE, Project(source), advance)
    text = rendered(found, store, form)
    try:
        # It may hold prompts, so it is as private as the store.
        with open(output, "wb" if force else "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as out:
            out.write(text.encode())
    except FileExistsError:
        raise common.BadInput(f"{output} exists. --force replaces it") from None
    except OSError as error:
        raise common.BadInput(f"{output} cannot be written: {error.strerror}") from None
    if not found.totals.turns:
        common.say_nothing_found(store)
    click.echo(f"Wrote {visible(str(output))}. {NOTICES[quotes]}")
    common.note_damage(store)
