"""`report`: the findings as one file to send."""

import os
from pathlib import Path
from typing import Any, Literal

import click

from breakwatch.cli import common
from breakwatch.core.words import visible

_FORMS: dict[str, Literal["html", "md"]] = {".html": "html", ".md": "md"}


@click.command()
@click.option("--output", required=True, type=click.Path(path_type=Path), metavar="FILE", help="FILE.html or FILE.md.")
@click.option("--text", "with_text", is_flag=True, help="Also quote text that varies, which may be your users'.")
@click.option("--no-text", is_flag=True, help="Leave out all prompt text, and the names and titles taken from it.")
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@common.db_option
@common.scope_options
@common.source_option
@common.rules_option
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
    """Write the findings as one file to send: HTML or Markdown."""
    from breakwatch.analysis.document import document_of
    from breakwatch.analysis.source.search import Project
    from breakwatch.present.document import rendered
    from breakwatch.present.document.quoting import NOTICES, Quotes

    if (form := _FORMS.get(output.suffix.lower())) is None:
        raise common.BadInput(f"{output}: the name must end in .html or .md, which chooses the format")
    if with_text and no_text:
        raise click.UsageError("Give --text or --no-text, not both.")
    quotes: Quotes = "all" if with_text else "none" if no_text else "own"
    store = common.open_store(db, rules, **scope)
    with common.progress("replaying") as advance:
        document = document_of(store if with_text else store.for_sending(), Project(source), advance)
    text = rendered(document, form, quotes)
    try:
        # It may hold prompts, so it is as private as the store.
        with open(output, "wb" if force else "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as out:
            out.write(text.encode())
    except FileExistsError:
        raise common.BadInput(f"{output} exists. --force replaces it") from None
    except OSError as error:
        raise common.BadInput(f"{output} cannot be written: {error.strerror}") from None
    if not document.report.totals.turns:
        common.say_nothing_found(store)
    click.echo(f"Wrote {visible(str(output))}. {NOTICES[quotes]}")
    common.note_damage(store)
