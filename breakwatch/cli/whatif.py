"""`whatif`."""

from typing import TYPE_CHECKING, Any

import click

from breakwatch.cli import common

if TYPE_CHECKING:
    from breakwatch.analysis.replay.remedies import Remedy


def _remedy(value: str) -> "Remedy":
    from breakwatch.analysis.replay.remedies import REMEDIES, Remedy
    from breakwatch.providers import seconds

    name, _, argument = (part.strip() for part in value.partition("="))
    name = name.replace("-", "_")
    if name not in REMEDIES:
        raise click.BadParameter(f"{name!r} is not one of: {', '.join(REMEDIES)}.")
    if name in ("move_to_tail", "move_marker", "send_last") and not argument:
        raise click.BadParameter(f"name a section, as in '{name}=system > Environment'.")
    if name == "lifetime" and argument and not seconds(argument):
        raise click.BadParameter("write a lifetime as 5m, 30m, 1h or 12h.")
    if name == "lengthen" and not (argument.isascii() and argument.isdecimal() and len(argument) < 7):
        raise click.BadParameter("give the tokens to add, as in lengthen=170.")
    return Remedy(name, argument or None)


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option("--remedy", "remedies", type=_remedy, multiple=True, metavar="NAME[=WHAT]", help="Try this. Repeatable.")
@click.option(
    "--limit",
    type=click.IntRange(1, 10**9),
    help="Try remedies on the latest so many turns. Default: 2,000, or 20,000 with --remedy.",
)
@common.db_option
@common.scope_options
@common.dialect_option
@common.rules_option
@common.json_option
def whatif(
    files: tuple[str, ...],
    remedies: "tuple[Remedy, ...]",
    limit: int | None,
    db: str | None,
    dialect: str | None,
    rules: str | None,
    as_json: bool,
    **scope: Any,
) -> None:
    """Replay the store, or recordings, to see what a fix would save.

    With no --remedy it gives the plan, and tries what else the findings suggest.

    \b
    hold=SECTION  move_to_tail=SECTION  sort_tools  keep_tools  keep_history  keep_setting
    reuse_prefix  hand_off  add_marker[=SECTION]  move_marker=SECTION  lifetime[=1h]  warm
    move_fixed_first  mark_fixed  send_last=SECTION  lengthen=TOKENS  group  pin_release
    """
    from breakwatch.analysis.advising import advised
    from breakwatch.analysis.plan_rows import outlook_rows
    from breakwatch.analysis.source.search import Project
    from breakwatch.analysis.whatif import UnknownSection, outlook_of
    from breakwatch.cli.recordings import Recordings
    from breakwatch.present.whatif import outlook_text

    recordings = Recordings(dialect)
    store = recordings.store_of(files, db, rules, scope)
    common.note_emptied(store)
    try:
        with common.progress("replaying") as advance:
            outlook = outlook_of(store, remedies, limit, advance)
    except UnknownSection as error:
        raise common.BadInput(str(error)) from None
    steps = advised(store, outlook.plans, Project())
    if as_json:
        common.print_json(outlook_rows(outlook, steps))
    elif outlook.turns or steps:
        common.show(outlook_text(outlook, steps))
    else:
        click.echo("There is no request to replay. A source that gives usage alone has none.", err=True)
    common.note_damage(store)
    recordings.exit_if_bad()
