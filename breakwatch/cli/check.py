"""`check`: a gate for CI."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from breakwatch.cli import common
from breakwatch.cli.common import dialect_option, json_option, rules_option
from breakwatch.core import words
from breakwatch.core.causes import CAUSES
from breakwatch.core.verdict import Finding, Verdict, alarms, is_ignored, place_of, public_section
from breakwatch.core.words import counted, visible

if TYPE_CHECKING:
    from breakwatch.analysis.evidence import Evidence
    from breakwatch.analysis.source.search import Project
    from breakwatch.analysis.store import Store

_NO_FIGURES = "{:,} had usage with no cache figures, and got a prediction. A gateway may drop markers or figures.\n"


@dataclass
class _Loss:
    turns: int = 0
    tokens: int = 0
    usd: float = 0
    unpriced: int = 0  # turns

    def add(self, verdict: Verdict) -> None:
        self.turns += 1
        self.tokens += verdict.tokens.lost or 0
        self.usd += verdict.lost_usd or 0
        self.unpriced += 1 if verdict.lost_usd is None else 0

    def __str__(self) -> str:
        from breakwatch.present.finding import cost_of

        cost = cost_of(self.tokens, None if self.unpriced == self.turns else self.usd, is_partial=self.unpriced > 0)
        return f"{self.turns:,} ({cost})"

    def excesses(self, reusable: int, tokens: int | None, usd: float | None, percent: float | None) -> Iterator[str]:
        if tokens is None and usd is None and percent is None and self.turns:
            yield "no loss is allowed"
        if tokens is not None and self.tokens > tokens:
            yield f"more than {counted(tokens, 'token')}"
        if usd is not None and (self.usd > usd or self.unpriced):
            yield f"more than {words.dollars(usd)}" if self.usd > usd else "some of it has no known price"
        if percent is not None and self.tokens * 100 > percent * reusable:
            yield f"more than {percent:g}% of the reusable tokens"


class _Gate:
    """Prints each loss, and keeps the sums."""

    def __init__(self, ignored: frozenset[str], style: str, project: "Project") -> None:
        self._ignored, self._style, self._project = ignored, style, project
        self.turns = self.failed = self.predicted = self.reusable = 0
        self.avoidable, self.unavoidable = _Loss(), _Loss()
        self.used = set(CAUSES)  # names for `ignore` that stand for something

    def look_at(self, store: "Store", places: dict[int | None, tuple[str, int]]) -> None:
        from breakwatch.analysis.evidence import evidence_of
        from breakwatch.present.finding import cost_of, explanation

        told: dict[tuple[object, ...], list[Evidence]] = {}
        for stored in store.queries.every_turn(as_judged=True):
            verdict, (name, line) = stored.verdict, places[stored.id]
            found = self._count(verdict)
            if self._style == "json":
                common.print_json([{"file": name, "line": line, **verdict.as_dict()}])
            elif found:
                kinds = verdict.workload, *((each.cause, each.pattern, place_of(each)) for each in found)
                if is_new := kinds not in told:
                    told[kinds] = [each for each in evidence_of(store, stored, self._project) if each.finding in found]
                if self._style == "github":
                    for finding, evidence in zip(found, told[kinds], strict=False):
                        click.echo(_annotation(name, line, verdict, finding, evidence.written_at))
                    continue
                cost = cost_of(verdict.tokens.lost or 0, verdict.lost_usd)
                click.echo(f"{visible(name)}:{line}: {verdict.status}: {_headline(found[0])} ({cost})")
                if is_new:
                    common.show(explanation(verdict, told[kinds], nested=True))

    def _count(self, verdict: Verdict) -> list[Finding]:
        """Gives the findings to show."""
        self.turns += 1
        self.failed += verdict.status == "failed"
        self.predicted += verdict.evidence == "predicted" and verdict.tokens.input is not None
        self.reusable += verdict.tokens.reusable or 0
        self.used.update(filter(None, (verdict.workload, verdict.tags.get("workload"))))
        for finding in verdict.findings:
            self.used.update(name for name in self._ignored if is_ignored(finding, frozenset({name})))
        if found := alarms(verdict, self._ignored):
            self.avoidable.add(verdict)
        elif verdict.tokens.lost and not alarms(verdict) and not is_ignored(verdict.findings[0], self._ignored):
            self.unavoidable.add(verdict)
            return list(verdict.findings[:1]) if self._style == "text" else []
        return found

    def summary(self, excesses: list[str]) -> str:
        outcome = f"avoidable loss in {self.avoidable}" if self.avoidable.turns else "no avoidable loss"
        if self.unavoidable.turns:
            outcome += f", and other loss in {self.unavoidable}, which does not fail this check"
        limit = f" FAILED: {' and '.join(excesses)}." if excesses else ""
        limit = limit or (" That is within the limits." if self.avoidable.turns else "")
        doubt = _NO_FIGURES.format(self.predicted) if self.predicted else ""
        return f"{doubt}{counted(self.turns, 'request')} checked: {outcome}.{limit}"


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

    Each FILE is judged on its own, and coding agents' transcripts together.
    The exit status is 1 for avoidable loss, and 2 for bad input.
    """
    from breakwatch.analysis.source.search import Project
    from breakwatch.cli.recordings import Recordings

    settings, style = common.settings_with(rules=rules), "json" if as_json else style
    ignored = settings.ignore.union(*(common.settings_with(ignore=name).ignore for name in ignore))
    recordings, gate = Recordings(dialect), _Gate(ignored, style, Project(source))
    for names in recordings.groups_in(files):
        store, places = recordings.in_memory(settings, names)
        gate.look_at(store, places)
        store.database.close()
    excesses = list(gate.avoidable.excesses(gate.reusable, max_lost_tokens, max_lost_usd, max_lost_percent))
    if style != "json" and gate.turns:
        click.echo(gate.summary(excesses))
    for name in ignore:
        if gate.used.isdisjoint(common.settings_with(ignore=name).ignore):
            click.echo(f"breakwatch: --ignore {name!r} matched no cause, section or workload.", err=True)
    recordings.exit_if_bad()
    if gate.turns == gate.failed:
        raise common.BadInput(
            f"{'every request had failed' if gate.turns else 'no request was checked'}, so this proves nothing"
        )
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
