"""`check`: a gate for CI."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from breakwatch.cli import common
from breakwatch.cli.common import dialect_option, json_option, rules_option
from breakwatch.core import words
from breakwatch.core.verdict import Finding, Verdict, alarms, place_of, public_section
from breakwatch.core.words import counted, visible


@dataclass
class _Tally:
    """Of avoidable loss only."""

    turns: int = 0
    breaks: int = 0
    reusable: int = 0
    lost: int = 0
    usd: float = 0
    unpriced: int = 0

    def add(self, verdict: Verdict, is_alarm: bool) -> None:
        self.turns += 1
        self.reusable += verdict.tokens.reusable or 0
        if is_alarm:
            self.breaks += 1
            self.lost += verdict.tokens.lost or 0
            self.usd += verdict.lost_usd or 0
            self.unpriced += 1 if verdict.lost_usd is None else 0

    def excesses(self, tokens: int | None, usd: float | None, percent: float | None) -> Iterator[str]:
        if tokens is None and usd is None and percent is None and self.breaks:
            yield "no loss is allowed"
        if tokens is not None and self.lost > tokens:
            yield f"more than {counted(tokens, 'token')}"
        if usd is not None and (self.usd > usd or self.unpriced):
            yield f"more than {words.dollars(usd)}" if self.usd > usd else "some of it has no known price"
        if percent is not None and self.lost * 100 > percent * self.reusable:
            yield f"more than {percent:g}% of the reusable tokens"


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--ignore", multiple=True, metavar="CAUSE", help="A deliberate cause, section or workload. Repeatable.")
@click.option("--max-lost-tokens", type=click.IntRange(0), help="Allow this much avoidable loss, over all files.")
@click.option("--max-lost-usd", type=click.FloatRange(0), help="The same in dollars.")
@click.option("--max-lost-percent", type=click.FloatRange(0, 100), help="The same as a share of reusable tokens.")
@click.option(
    "--format",
    "style",
    type=click.Choice(["text", "json", "github"]),
    default="text",
    help="github prints annotations.",
)
@common.source_option
@dialect_option
@rules_option
@json_option
def check(
    files: tuple[str, ...],
    ignore: tuple[str, ...],
    max_lost_tokens: int | None,
    max_lost_usd: float | None,
    max_lost_percent: float | None,
    style: str,
    source: Path | None,
    dialect: str | None,
    rules: str | None,
    as_json: bool,
) -> None:
    """Judge recordings with no store, and fail on avoidable loss.

    Each FILE is judged on its own. The exit status is 1 for avoidable loss, and 2 for bad input.
    """
    from breakwatch.analysis.evidence import Evidence, evidence_of
    from breakwatch.analysis.source.search import Project
    from breakwatch.cli.recordings import Recordings
    from breakwatch.present.finding import cost_of, explanation
    from breakwatch.sources.files import files_in

    settings, style = common.settings_with(rules=rules), "json" if as_json else style
    ignored = settings.ignore | common.settings_with(ignore=",".join(ignore)).ignore
    recordings, tally, project = Recordings(dialect), _Tally(), Project(source)
    for name in files_in(files):
        store, lines = recordings.in_memory(settings, [name])
        told: dict[tuple[object, ...], list[Evidence]] = {}
        for stored in store.queries.every_turn(as_judged=True):
            verdict, line = stored.verdict, lines[stored.id]
            found = alarms(verdict, ignored)
            tally.add(verdict, bool(found))
            kinds = verdict.workload, *((finding.cause, finding.pattern, place_of(finding)) for finding in found)
            if style == "json":
                common.print_json([{"file": name, "line": line, **verdict.as_dict()}])
            elif found:
                if is_new := kinds not in told:
                    told[kinds] = [each for each in evidence_of(store, stored, project) if each.finding in found]
                if style == "github":
                    for finding, evidence in zip(found, told[kinds], strict=True):
                        click.echo(_annotation(name, line, verdict, finding, evidence.written_at))
                    continue
                cost = cost_of(verdict.tokens.lost or 0, verdict.lost_usd)
                click.echo(f"{visible(name)}:{line}: {verdict.status}: {_headline(found[0])} ({cost})")
                if is_new:
                    common.show(explanation(verdict, told[kinds], nested=True))
        store.database.close()
    excesses = list(tally.excesses(max_lost_tokens, max_lost_usd, max_lost_percent))
    if style != "json":
        loss = cost_of(tally.lost, None if tally.unpriced == tally.breaks else tally.usd, is_partial=tally.unpriced > 0)
        outcome = f"avoidable loss in {tally.breaks:,} ({loss})" if tally.breaks else "no avoidable loss"
        limit = (
            f" FAILED: {' and '.join(excesses)}."
            if excesses
            else (" That is within the limits." if tally.breaks else "")
        )
        click.echo(
            f"{counted(tally.turns, 'request')} checked: {outcome}.{limit}"
            if tally.turns
            else "No request was checked."
        )
    recordings.exit_if_bad()
    sys.exit(1 if excesses else 0)


def _headline(finding: Finding) -> str:
    return words.headline(finding.cause, finding.pattern, finding.section)


def _annotation(name: str, line: int, verdict: Verdict, finding: Finding, written_at: tuple[str, int] | None) -> str:
    """A workflow command. Its escapes keep a section's or a file's name from ending it and starting another."""
    title = words.headline(finding.cause, finding.pattern, public_section(finding))
    message = f"{finding.cause}: {title}. {verdict.tokens.lost:,} tokens lost. {visible(finding.fix)}"
    if written_at:
        message += f" Seen in {visible(name)}:{line}."
        name, line = written_at
    message = message.replace("%", "%25")
    file, title = (text.replace("%", "%25").replace(":", "%3A").replace(",", "%2C") for text in (visible(name), title))
    return f"::error file={file},line={line},title={title}::{message}"
