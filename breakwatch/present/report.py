"""The `why` report."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from itertools import groupby, islice

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from breakwatch.analysis import money
from breakwatch.analysis.evidence import Evidence
from breakwatch.analysis.health import State
from breakwatch.analysis.losses import Loss
from breakwatch.analysis.report import Cause, Report
from breakwatch.analysis.standing import Standing
from breakwatch.core import words
from breakwatch.core.advice import NOTHING_SHOWN
from breakwatch.core.verdict import Finding
from breakwatch.core.words import counted, visible
from breakwatch.present import finding as findings
from breakwatch.present.account import account_table
from breakwatch.present.caches import trait_text
from breakwatch.present.coverage import gaps_of, without_text
from breakwatch.present.leads import leads_text
from breakwatch.present.plan import deliberate_note, plan_text
from breakwatch.present.style import TERMINAL, Palette
from breakwatch.storage import CauseRow, StoredTurn, Totals

_MAX_LINES_A_SIDE = 3
_LEAST_STEPS = 5
_NOT_KNOWN = (
    "Tokens are not known if no cache figures came back, if the server holds the history, if they recur too seldom "
    "to tell a template from chance, or if the prompt was not seen."
)
_ROUTINE = {"cold": "cold start", "hit": "hit", "failed": "failed request"}


def period_of(totals: Totals) -> str:
    """In local time."""
    first, last = (datetime.fromtimestamp(at) for at in (totals.first_at, totals.last_at))
    start, end = (f"{each:%Y-%m-%d %H:%M}" for each in (first, last))
    return start if start == end else f"{start} to {end.removeprefix(f'{first:%Y-%m-%d} ')}"


def loss_of(row: money.Losses) -> str:
    return findings.cost_of(row.lost, money.lost_usd(row), is_partial=row.unpriced > 0)


def charge_of(row: CauseRow, finding: Finding, loss: Loss | None = None) -> str:
    """What a cause cost, or why it cost nothing."""
    if row.leading:
        return findings.waiting_of(loss) if loss else loss_of(row)
    if finding.side_effect:  # its loss is counted under the finding before it
        return "hidden behind an earlier cause"
    return "paid in full each time" if finding.cause == "below_minimum" else "would have been lost anyway"


def report_text(
    report: Report,
    palette: Palette = TERMINAL,
    *,
    brief: bool = False,
    max_steps: int | None = None,
) -> Group:
    totals = report.totals
    scope = _spread(totals.turns, "request", report.conversations)
    scope += f" from {report.workloads:,} workloads" if report.workloads > 1 else ""
    parts: list[RenderableType] = [Text(f"{scope}, {period_of(totals)}", palette.muted)]
    if caveat := caveat_of(report):
        parts.append(Text(caveat, palette.warn))
    for costly in report.losses.traits[: max(_LEAST_STEPS, max_steps or 0)]:
        parts += [*trait_text(costly, palette), Text()]
    if report.steps:
        parts += [Text("The steps below take the endpoint as it is.", palette.muted)] * bool(report.losses.live_traits)
        parts += [plan_text(totals, report.steps, palette, limit=max(_LEAST_STEPS, max_steps or 0)), Text()]
    parts.append(verdict_line(report, palette))
    parts += map(Text, remarks_of(report))
    if not brief:
        parts += [
            Text(),
            Padding(
                account_table(totals, palette, sum(each.step.saved_usd or 0 for each in report.steps)),
                (0, 0, 0, 3),
                expand=False,
            ),
        ]
    for number, cause in enumerate(report.causes, 1):
        parts += [Text(), *_cause(number, cause, report, palette, brief)]
    if report.more_causes:
        cost = f": {loss_of(report.more_lost)}" if report.more_lost.lost else ""
        parts += [Text(), Text(f"… and {counted(report.more_causes, 'more cause')}{cost}.", palette.muted)]
    parts += leads_text(report.leads, palette)
    notes = list(notes_of(report, brief))
    return Group(*parts, *([Text()] if notes else []), *(Text(note, palette.muted) for note in notes))


def caveat_of(report: Report) -> str | None:
    """For above the first total, if that is not the whole bill or the whole saving."""
    reasons = []
    if any(gap.lacks_figures for gap in report.gaps):
        reasons.append("some requests are missing from the store")
    if report.totals.input_usd and not all(model.is_billed for model in report.unpriced_models):
        reasons.append("some models have no price")
    sentences = [f"The real bill is higher than this one, because {' and '.join(reasons)}."] if reasons else []
    if report.emptied:
        sentences.append(without_text(report.emptied))
    return " ".join(sentences) or None


def _spread(turns: int, noun: str, conversations: int | None) -> str:
    """One-shot requests are not called conversations."""
    if conversations is None:
        return counted(turns, noun)
    if turns == conversations > 1:
        return counted(turns, "request")
    return f"{counted(turns, noun)} in {counted(conversations, 'conversation')}"


def verdict_line(report: Report, palette: Palette) -> Text:
    totals, (state, doubt) = report.totals, report.health
    if state is State.DOUBTFUL:
        return Text(f"No loss was found, but {doubt}.", "bold")
    if state is State.TOO_DEAR and not totals.lost:
        return Text("No request failed to read what it could. The saving lies in what is cached, and for how long.")
    if state is State.NOTHING_TO_REUSE:
        return Text("Nothing was lost: no request had anything to reuse yet.", "bold")
    if state is State.HEALTHY and report.losses.timed_turns:
        return Text("By the waits for the first token, the cache is healthy.", f"bold {palette.good}")
    if state is State.HEALTHY:
        return Text(f"The cache is healthy: all {totals.served:,} reusable tokens were read.", f"bold {palette.good}")
    share = words.percent(totals.lost / totals.reusable)
    line = f"You paid again for {totals.lost:,} of {totals.reusable:,} reusable tokens ({share})"
    if (usd := money.lost_usd(totals)) is not None:
        line += f", {'at least' if totals.unpriced else 'about'} {words.dollars(usd)}"
        line += f" of a {words.dollars(totals.input_usd)} input bill" if not totals.unpriced else ""
    elif seconds := sum(loss.seconds for loss in report.losses.by_blame.values()):
        line += f", about {words.wait(seconds)} of waiting"
    if state is State.UNAVOIDABLE:
        return Text(f"{line}. None of it was avoidable.", "bold")
    if state in (State.TOO_DEAR, State.UNEXPLAINED):
        return Text(f"{line}.", "bold")
    if state is State.MENDED:
        return Text.assemble(f"{line}. ", ("Every avoidable cause is gone now.", palette.good), style="bold")
    return Text(f"{line}.", f"bold {palette.bad}")


def remarks_of(report: Report) -> Iterator[str]:
    """What follows the verdict: how the loss divides, and what the waits show."""
    kinds = report.losses.by_blame
    if len(kinds) > 1:
        yield " ".join(f"{blame.capitalize()}: {findings.waiting_of(loss)}." for blame, loss in kinds.items())
    elif "not explained" in kinds:
        yield "This loss is not explained."
    yield from map(visible, report.notes)
    if context := report.to_measure:
        options = f"--model {shlex.quote(context.model or '')} --dialect {context.dialect}"
        is_unpriced = any(unpriced.model == context.model for unpriced in report.unpriced_models)
        limit = "--max-tokens 100000" if is_unpriced else "--max-usd 2"
        command = f"breakwatch verify {options} --upstream BASE_URL {limit}"
        yield visible(f"To test how {context.host or 'the endpoint'} caches, with filler text: {command}")


def standing_text(standing: Standing, palette: Palette) -> Text:
    text = Text.assemble((f"  new in {visible(standing.new_in)}" if standing.new_in else "", palette.accent))
    if not standing.is_live:
        since = visible(standing.gone_since or f"{datetime.fromtimestamp(standing.row.last_at):%Y-%m-%d %H:%M}")
        text.append(f"{',' if standing.new_in else ' '} gone since {since}", palette.good)
    return text


def remedy_of(
    evidence: Evidence, example: StoredTurn, palette: Palette, width: int | None = None
) -> Iterator[RenderableType]:
    """What changed, where it was written, and the fix. With a `width`, each side of the change gets one line of it."""
    finding = evidence.finding
    if finding.before is not None or finding.after is not None:
        lines = findings.change_of(finding, finding.before, finding.after, palette, 0)
        for _, side in islice(groupby(lines, key=lambda line: line.plain[:1]), 2 if width else 4):
            for line in list(side)[: 1 if width else _MAX_LINES_A_SIDE]:
                line.truncate(width or line.cell_len, overflow="ellipsis")
                yield line
    yield from findings.side_effects_of(finding, example.verdict, palette)
    yield from findings.code_of(
        evidence.written_at, example.verdict.origin, palette, example.span, example.library_frame
    )
    yield findings.labelled(findings.label_of(finding), visible(finding.fix), f"bold {palette.accent}")


def evidence_for(cause: Cause) -> str:
    is_reported = cause.row.predicted < cause.row.turns
    return "borne out by the waits" if cause.is_timed else findings.evidence_of(is_reported, cause.example.verdict)


def _cause(number: int, cause: Cause, report: Report, palette: Palette, brief: bool) -> Iterator[RenderableType]:
    row, finding = cause.row, cause.finding
    title = Text(
        f"{number}. {findings.headline(finding)}", f"bold {palette.bad if finding.avoidable else palette.warn}"
    )
    title.style = title.style if cause.standing.is_live else "bold"
    yield Text.assemble(title, standing_text(cause.standing, palette))
    cost = charge_of(row, finding, cause.loss)
    step = next((at for at, each in enumerate(report.steps[:_LEAST_STEPS], 1) if each.mends(row.key)), None)
    if daily := cause.standing.daily_usd:
        cost += f", about {words.dollars(daily)} a day"
    facts = [cost, _spread(row.turns, "turn", cause.conversations), evidence_for(cause)]
    body: list[RenderableType] = [Text(" · ".join(facts + [cause.blame] * (cause.blame != "avoidable")))]
    if report.workloads > 1:
        body.insert(0, Text.assemble(f"In {visible(cause.workload_name)}  ", (row.key.workload, palette.muted)))
    shown = replace(finding, fix=f"Step {step}, above.") if step else finding
    body += remedy_of(cause.evidence._replace(finding=shown), cause.example, palette)
    if finding.vendor:
        body.append(Text("Only the agent's maker can mend it."))
    if not brief:
        where = f", at {visible(finding.path)}" if finding.path and finding.pattern else ""
        body.append(Text(f"Latest: turn {cause.example.id}{where}", palette.muted))
    yield Padding(Group(*body), (0, 0, 0, 3), expand=False)


def notes_of(report: Report, brief: bool) -> Iterator[str]:
    yield from filter(None, [deliberate_note(report.deliberate)])
    routine = [
        counted(report.statuses[status], noun) for status, noun in _ROUTINE.items() if report.statuses.get(status)
    ]
    if routine and not brief:
        yield f"Also: {', '.join(routine)}."
    if report.first_byte and not brief:
        yield "Median time to first byte: {:.2f} s on hits, {:.2f} s on breaks.".format(*report.first_byte)
    timed = report.losses.timed_turns
    if timed:
        yield f"{counted(timed, 'request')} had no cache figure to go by, so the wait for the first token was used."
    if (predicted := report.totals.predicted - report.statuses.get("failed", 0) - timed) > 0:
        yield f"{counted(predicted, 'request')} came back with no cache figures, and got a predicted verdict."
    if (timed or predicted > 0) and not brief:
        fixes = " ".join(costly.trait.fix for costly in report.losses.traits)
        yield from (advice for advice in report.figures_advice if advice not in fixes)
    if report.health.doubt and not brief:
        yield _NOT_KNOWN
        if not (report.totals.reusable or report.totals.fresh):
            yield f"Did these come from traces? {NOTHING_SHOWN}"
    if report.poor_fits:
        names = ", ".join(report.poor_fits[:_LEAST_STEPS])
        yield f"No saving is promised for the workload {names}: the model of the cache fits its figures too poorly."
    if report.unpriced_models:
        names = visible(", ".join(each.model or "(no model named)" for each in report.unpriced_models))
        yield f"No price is known for {names}, so its tokens have no dollars. A [[price]] row in --rules sets one."
    for model, _, relative, usd in report.unpriced_models:
        if relative:
            yield f"A guess: priced like {relative}, the loss on {visible(model)} would be about {words.dollars(usd)}."
    yield from (f"{line}." for line in gaps_of(report.gaps))
