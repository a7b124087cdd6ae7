"""`verify`: what it is about to send, and what came of it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from breakwatch.core.words import counted, dollars, percent, rounded, visible, wait
from breakwatch.detector import Untried
from breakwatch.experiments.plans import BY_TOKENS, Experiment
from breakwatch.experiments.results import Measurement, Result
from breakwatch.experiments.sending import Sender
from breakwatch.experiments.spending import Outgoing, Spend, spent_by
from breakwatch.present.finding import indented
from breakwatch.present.style import TERMINAL

_APART = "Each run's prompts open with a tag of its own, so it reads no entry of the other run or of production."
_NOT_APART = (
    "A request opens with one of the provider's own tools, which cannot take the tag. So an entry that ends at that "
    "tool may be shared with the other run and with production."
)
_EVICTS = "A server with few slots or little memory may drop production's entries to make room for these."
_COLOURS = {"confirmed": TERMINAL.good, "refuted": TERMINAL.bad, "unclear": TERMINAL.warn}


def spent_on(requests: Sequence[Outgoing]) -> str:
    return _amount(spent_by(requests), requests)


def _amount(spend: Spend, requests: Sequence[Outgoing]) -> str:
    has_dollars = spend.usd < math.inf and (spend.usd or any(request.price for request in requests))
    priced = [dollars(spend.usd)] if has_dollars else []
    tokens = [counted(round(spend.tokens), "token")] if spend.tokens < math.inf else []
    return " and ".join([*priced, *tokens])


def preview_lines(sender: Sender, requests: Sequence[Outgoing], experiments: Sequence[Experiment]) -> Iterator[str]:
    """With no `experiments`, the requests are filler."""
    what = "of your recorded prompts, with credentials masked," if experiments else "of filler text"
    yield f"This will send {counted(len(requests), 'request')} {what} to:"
    for url, dialect in dict.fromkeys((request.exchange.url, request.exchange.dialect) for request in requests):
        variable = sender.key_variable(dialect)
        yield f"   {url}  " + (f"with the key in {variable}" if sender.has_key(dialect) else f"with no {variable} set")
    if sender.is_tunnelled:
        yield "The connection is tunnelled through the proxy that your environment names."
    if not (sender.is_encrypted or sender.target.is_local):
        yield "The connection is not encrypted."
    for experiment in experiments:
        yield from _workload_lines(experiment)
    if experiments:
        yield _APART if all(request.is_apart for request in requests) else _NOT_APART
    if any(sender.target.traits_of(request.model, "").may_be_users_own for request in requests):
        yield _EVICTS
    if unpriced := dict.fromkeys(request.model for request in requests if not request.price):
        yield f"No price is known for {' and '.join(unpriced)}, so only the limit in tokens is sure to hold."
    seconds = sum(request.pause for request in requests)
    waiting = f" Its pauses add up to {wait(seconds)}." * bool(seconds)
    yield f"It will spend at most {_amount(sender.limit, requests)}.{waiting}"


def _workload_lines(experiment: Experiment) -> Iterator[str]:
    if runs := experiment.runs:
        models = " and ".join(dict.fromkeys(request.model for request in experiment.requests))
        counts = f"{len(experiment.recorded):,} as recorded, and then {len(experiment.mended):,} as mended"
        yield f"{experiment.name} ({models}, recorded on {experiment.latest.turn.context.host}): {counts}."
        yield from (f"   Step: {edit.title}" for edit in experiment.plan.edits if edit in runs.edits)
        if experiment.lacking:
            yield f"   Not sent, since the store does not keep their values: {', '.join(sorted(experiment.lacking))}."


def _untried(untried: Untried) -> str:
    step = f"{'Its lifetime was not tried' if untried.is_sent else 'Not tried'}: {untried.edit.title}."
    if untried.seconds:
        return f"{step} It depends on waiting, so allow that with --wait {math.ceil(untried.seconds / 60)}m."
    return f"{step} No short run shows it. More --requests may, with --wait if it depends on pauses."


def _share(share: float) -> str:
    return "-" * (share < 0) + percent(abs(share))


def result_text(result: Result) -> Group:
    experiment, body = result.experiment, list[RenderableType]()
    title = Text.assemble(
        (result.outcome.capitalize(), f"bold {_COLOURS[result.outcome]}"),
        (f"  {visible(experiment.name)}", "bold"),
        (f"  {experiment.workload}", TERMINAL.muted),
    )
    if result.promised is not None and result.measured is not None:
        whole = "the tokens evaluated" if experiment.latest.price == BY_TOKENS else "the input bill"
        promised = " to ".join(dict.fromkeys(_share(result.promised * part) for part in (experiment.certainty, 1)))
        measured = _share(result.measured) + ", by the waits" * result.is_timed
        body.append(Text(f"Promised a saving of {promised} of {whole}. Measured {measured}.", "bold"))
    lines = [result.reason]
    if experiment.runs:
        planned = _share(sum(step.saved_share for step in experiment.plan.steps))
        lines += [f"Tried: {edit.title}." for edit in experiment.plan.edits if edit in experiment.runs.tried]
        lines.append(f"This run is short and starts cold. On all the traffic, the plan promises {planned}.")
    lines += map(_untried, experiment.untried)
    lines += [f"Left out {counted(count, 'request')}, because {why}." for why, count in experiment.left_out.items()]
    body += [Text(visible(line)) for line in lines] + ([Text(), _table(result.figures)] if result.figures else [])
    return Group(title, indented(*body), Text())


def _table(answered: Sequence[Measurement]) -> Table:
    table = Table("run", box=None, pad_edge=False, header_style=TERMINAL.muted)
    for name in ("turn", "input", "expected read", "read", "written", "wait"):
        table.add_column(name, justify="right")
    for figures in answered:
        bill, turn = figures.measured, "warm-up" if figures.is_warm_up else str(figures.turn)
        counts = f"{bill.size:,}", f"{figures.expected_read:,}", f"{bill.read:,}" if figures.is_read_known else "?"
        table.add_row(figures.run, turn, *counts, f"{bill.written:,}", wait(figures.seconds))
    return table


def result_row(result: Result) -> dict[str, Any]:
    experiment, edits = result.experiment, result.experiment.runs.tried if result.experiment.runs else ()
    waits = {untried.edit: untried.seconds for untried in experiment.untried}
    return {
        "workload": experiment.workload,
        "requests": len(result.figures),
        "promised": rounded(result.promised),
        "promised_low": rounded(result.promised and result.promised * experiment.certainty),
        "measured": rounded(result.measured),
        "spent_usd": rounded(result.spent.usd) if result.is_priced else None,
        "spent_tokens": round(result.spent.tokens),
        "outcome": result.outcome,
        "reason": result.reason,
        "left_out": experiment.left_out.total(),
        "steps": [
            {"remedy": edit.name, "title": edit.title, "tried": edit in edits, "wait_seconds": waits.get(edit)}
            for edit in experiment.plan.edits
        ],
        "figures": [
            {
                "run": figures.run,
                "turn": None if figures.is_warm_up else figures.turn,
                "input": figures.measured.size,
                "expected_read": figures.expected_read,
                "read": figures.measured.read if figures.is_read_known else None,
                "write": figures.measured.written,
                "seconds": round(figures.seconds, 3),
            }
            for figures in result.figures
        ],
    }
