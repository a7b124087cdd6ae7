"""Options and output that the commands share."""

import functools
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from breakwatch.core import settings
from breakwatch.core.credentials import masked
from breakwatch.core.exchange import CONTENT_MODES
from breakwatch.core.settings import Settings
from breakwatch.core.words import HOW_TO_KEEP_TEXT, HOW_TO_START, counted, visible
from breakwatch.providers import DIALECTS

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

    from breakwatch.analysis.store import Store

_Command = TypeVar("_Command", bound=Callable[..., Any])
_Value = TypeVar("_Value")
_QUIET_SECONDS = 0.5


class BadInput(click.ClickException):
    exit_code = 2

    def show(self, file: Any = None) -> None:
        click.echo(f"breakwatch: {visible(masked(self.message), keep=chr(10))}", err=True)


def moment(value: str) -> float:
    from breakwatch.analysis import scopes

    return _parsed(scopes.moment, value)


def length(value: str) -> float:
    from breakwatch.analysis import scopes

    return _parsed(scopes.length, value)


def _tag(value: str) -> tuple[str, str]:
    from breakwatch.analysis import scopes

    return _parsed(scopes.tag, value)


def _parsed(parse: Callable[[str], _Value], value: str) -> _Value:
    """As click's own error, so that the message names the option."""
    try:
        return parse(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _stacked(*options: Callable[[_Command], _Command]) -> Callable[[_Command], _Command]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


db_option = click.option("--db", metavar="PATH|URL", help="The store. Default: $BREAKWATCH_DB, or your data folder.")
rules_option = click.option("--rules", metavar="FILE", help="A TOML file of cache rules and prices.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
source_option = click.option(
    "--source",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where to look for the line that wrote the text. Default: this folder, if it is a project's.",
)
DIALECT_CHOICE = click.Choice([name for name, dialect in DIALECTS.items() if dialect.paths])
dialect_option = click.option("--dialect", type=DIALECT_CHOICE, help="The format of lines that have no URL.")
scope_options = _stacked(
    click.option("--since", type=moment, metavar="WHEN", help="Only turns from then on: 30m, 12h, 7d or a date."),
    click.option("--service", help="Only this service's turns."),
    click.option("--release", help="Only this release's turns."),
    click.option("--workload", metavar="ID|NAME", help="Only this workload's turns. Part of its name will do."),
    click.option("--conversation", help="Only this conversation's turns. A project or a session's title will do."),
    click.option("--tag", "tags", multiple=True, metavar="NAME=VALUE", type=_tag, help="Only turns so tagged."),
    click.option("--all-projects", is_flag=True, help="Every project in the default store, and not only this one."),
)
content_option = click.option(
    "--content",
    type=click.Choice(CONTENT_MODES),
    help="Keep prompt text, or hashes with the names of tools and sections, or hashes alone.",
)
recording_options = _stacked(
    db_option,
    rules_option,
    content_option,
    click.option("--service", help="Label the turns with this service."),
    click.option("--release", help="Label the turns with this release."),
)


def settings_with(**options: Any) -> Settings:
    try:
        given = {
            name: settings.checked(name, value, f"--{name}") for name, value in options.items() if value is not None
        }
        return replace(settings.current(), **given)
    except ValueError as error:
        raise BadInput(str(error)) from None


def open_store(db: str | None, rules: str | None = None, **scope: Any) -> "Store":
    """Given `scope_options`, it is for a report, and says on standard error what that report leaves out."""
    from breakwatch.analysis import scopes

    context = click.get_current_context()
    context.meta["names_store"] = db is not None
    store = scopes.open_store(settings_with(db=db, rules=rules), **{"all_projects": True, **scope})
    context.call_on_close(store.database.close)
    if "all_projects" in scope:
        note_coverage(store)
    return store


def note_coverage(*stores: "Store") -> None:
    from breakwatch.analysis.store import coverage_notes
    from breakwatch.storage import StoreError

    with suppress(StoreError):  # whatever reads the store next meets it too, and knows what to do
        for note in dict.fromkeys(note for store in stores for note in coverage_notes(store)):
            click.echo(f"breakwatch: {note}", err=True)


def say_nothing_found(store: "Store") -> None:
    if any(each is not None for each in store.queries.scope):
        click.echo("No request matches.", err=True)
    else:
        click.echo(f"The store is empty. {HOW_TO_START}", err=True)


def next_steps(store: "Store", steps: Iterable[str]) -> "RenderableType":
    from rich.text import Text

    is_named = click.get_current_context().meta.get("names_store")
    where = f" (with --db {visible(store.database.name)})" if is_named else ""
    return Text("Next: " + "  |  ".join(f"breakwatch {step}" for step in steps) + where, "dim")


def note_emptied(store: "Store") -> None:
    """For a command that works from prompts, and not from figures."""
    from breakwatch.analysis.store import without_text

    if emptied := store.queries.emptied():
        click.echo(f"breakwatch: {without_text(emptied)}", err=True)


def note_damage(store: "Store") -> None:
    if damaged := sorted(store.history.damaged):
        which = ", ".join(map(str, damaged[:10])) + (" and more" if len(damaged) > 10 else "")
        left_out = f"turn {which} is damaged, so it" if len(damaged) == 1 else f"turns {which} is damaged, so they"
        were = "was" if len(damaged) == 1 else "were"
        click.echo(f"breakwatch: the stored content of {left_out} {were} left out.", err=True)


def ensure_store(chosen: Settings) -> None:
    """Before recording starts, so that a wrong rules file or store is an error now and not a warning later."""
    from breakwatch.runtime.pipeline import Pipeline

    pipeline = Pipeline(chosen, patience=10)
    try:
        pipeline.record([])
    finally:
        pipeline.database.close()


@contextmanager
def stop_signal() -> Iterator[threading.Event]:
    """Is set by the first Ctrl-C or SIGTERM. A second one does not wait."""
    stop, numbers = threading.Event(), (signal.SIGINT, signal.SIGTERM)

    def restore() -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)

    def on_signal(number: int, frame: object) -> None:
        restore()
        stop.set()

    for number in numbers:
        signal.signal(number, on_signal)
    try:
        yield stop
    finally:
        restore()


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    # Piped output is wide, so that what is searched for is not broken across lines.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=None if is_terminal else 200)


@contextmanager
def progress(title: str) -> Iterator[Callable[[int, int | None], None]]:
    """Gives a function of (done, total). The bar appears only once the job has turned out to be long."""
    started, bar = time.monotonic(), list[Any]()
    with ExitStack() as stack:

        def advance(done: int, total: int | None) -> None:
            if not bar and time.monotonic() - started > _QUIET_SECONDS and sys.stderr.isatty():
                from rich import progress as bars

                columns = (
                    bars.TextColumn("{task.description}", markup=False),
                    bars.BarColumn(),
                    bars.TaskProgressColumn(),
                    bars.TimeRemainingColumn(),
                )
                shown = bars.Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False)
                bar.extend([stack.enter_context(shown), shown.add_task(visible(title))])
            if bar:
                bar[0].update(bar[1], completed=done, total=total)

        yield advance


def show(*parts: "RenderableType", stderr: bool = False) -> None:
    from rich.console import Group

    from breakwatch.present.style import plain

    out = console(stderr=stderr)
    if out.is_terminal:
        out.print(Group(*parts))
    else:
        click.echo(plain(Group(*parts), out.width), err=stderr)


def print_json(rows: Iterable[dict[str, Any]]) -> None:
    for row in rows:
        sys.stdout.write(json.dumps(row) + "\n")


def require_text(store: "Store", verb: str) -> None:
    if store.queries.lacks_text():
        raise BadInput(f"these turns were recorded in `hashes` or `opaque` mode, so there is no text to {verb}")
    if skimmed := store.queries.skimmed():
        lack = f"`scan` did not keep the messages of {counted(skimmed, 'turn')}"
        click.echo(f"breakwatch: {lack}. {HOW_TO_KEEP_TEXT}.", err=True)


def write_log(file: str, lines: Iterable[str]) -> None:
    if file == "-":
        sys.stdout.writelines(lines)
        return
    try:
        # The log holds prompts, so it is as private as the store. It never replaces a file, which might be the store.
        with open(file, "x", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as out:
            out.writelines(lines)
    except OSError as error:
        raise BadInput(f"{file}: {error.strerror}") from None
