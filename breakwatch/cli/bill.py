"""`bill`: the input bill by one key."""

import sys
from typing import Any

import click

from breakwatch.cli import common

_LISTED = 50


@click.command()
@click.option(
    "--by",
    default="workload",
    metavar="KEY",
    help="workload, conversation, project, model, release, day or tag:NAME. Default: workload.",
)
@common.db_option
@common.scope_options
@common.rules_option
@common.json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
def bill(by: str, db: str | None, rules: str | None, as_json: bool, as_csv: bool, **scope: Any) -> None:
    """The input bill by workload, conversation, project, model, release, day or tag."""
    from breakwatch.analysis.bill import bill_by
    from breakwatch.analysis.rows import GROUP_KEYS, group_rows
    from breakwatch.present.spending import spending_table, write_csv

    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    store = common.open_store(db, rules, **scope)
    is_complete = store.queries.is_complete()
    if as_json:
        common.print_json(group_rows(store, by))
    elif as_csv:
        write_csv(GROUP_KEYS, group_rows(store, by), sys.stdout)
    elif groups := bill_by(store, by):
        common.show(spending_table(groups, by, _LISTED, is_complete=is_complete))
        if len(groups) > _LISTED:
            click.echo("--csv and --json list every row.", err=True)
    else:
        common.say_nothing_found(store)
    sys.exit(0 if is_complete else 2)  # a script must not take part of a bill for the whole
