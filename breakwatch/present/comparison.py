"""The `compare` report."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from breakwatch.analysis.comparison import CauseChange, Compared, Comparison, Passage, Side, TemplateChange
from breakwatch.analysis.cost_gate import Ruling
from breakwatch.analysis.report import Report
from breakwatch.core import words
from breakwatch.core.words import counted, visible
from breakwatch.present.finding import brief_change_of, code_of, headline, indented, label_of, labelled
from breakwatch.present.plan import cheapest_bill, saving_of
from breakwatch.present.report import change_table, from_and_to
from breakwatch.present.style import TERMINAL, Palette
from breakwatch.present.workloads import excerpt_of, models_of, read_share_of

_MAX_DETAILED = 8
_MAX_PASSAGES = 3
_TELLING_TOKENS = 100
_LEAST_USD = 0.0001
_OUTCOMES = {
    "same": "about the same cost for a request",
    "new": "only in {1}",
    "gone": "only in {0}",
    "unknown": "no cost to compare",
}


def comparison_text(comparison: Comparison, names: Sequence[str], palette: Palette = TERMINAL) -> Group:
    """Each workload that has changed gets its line, and the first few their details."""
    names, found, change = [visible(name) for name in names], comparison.workloads, comparison.change
    parts: list[RenderableType] = []
    if not comparison.is_priced_alike:
        parts += [Text("Spend is not compared, because more of one side's requests have no price.", palette.warn)]
    elif change.before.usd or change.after.usd:
        line = f"Spend went {from_and_to(change)}{' a day' * comparison.is_daily}."
        parts += [Text(line, "bold"), change_table(change, palette), Text()]
    parts += [_summary(found, names, palette), *map(_bill, names, comparison.reports)]
    changed, quiet = comparison.largest_first()
    for at, compared in enumerate([*changed, *quiet][: max(_MAX_DETAILED, len(changed))]):
        workload, spend = compared.workload, sum(compared.spend) * (compared.cost_outcome != "unknown")
        title = Text.assemble((visible(workload.name), "bold"), "  ", (workload.id, palette.muted), "  ")
        title.append(_outcome(compared, names) + _extra(compared), _style_of(compared, palette))
        title.append(f"; spend {'+' * (spend > 0)}{words.dollars(spend)}" * (abs(spend) >= _LEAST_USD))
        details = [indented(*_details(compared, names, palette))] if at < _MAX_DETAILED else []
        parts += [*[Text()] * (at <= _MAX_DETAILED), title, *details]
    if rest := quiet[max(0, _MAX_DETAILED - len(changed)) :]:
        usd = words.dollars(sum(abs(sum(compared.spend)) for compared in rest))
        line = f"… and {counted(len(rest), 'more workload')} that hardly changed, by {usd} in all. --json lists them."
        parts += [Text(), Text(line, palette.muted)]
    return Group(*parts)


def gate_text(found: Sequence[Compared], ruling: Ruling, palette: Palette = TERMINAL) -> Group:
    """Names every workload that did not simply pass, and then gives the result. A doubt is left to the error."""
    lines = [
        Text(visible(f"{comparison.workload.name}: {decision.reason}"))
        for comparison, decision in zip(found, ruling.decisions, strict=True)
        if decision.reason and not (ruling.doubt and decision.outcome == "unknown")
    ]
    if in_tokens := sum(decision.unit == "tokens" for decision in ruling.decisions):
        lines.append(Text(f"Tokens stood in for dollars in {counted(in_tokens, 'workload')} with no price."))
    if not ruling.doubt:
        judged = counted(
            sum(decision.outcome not in ("skipped", "unknown") for decision in ruling.decisions), "workload"
        )
        result, style = ("FAILED", palette.bad) if ruling.failures else ("Passed", palette.good)
        lines.append(
            Text(f"{result}: {ruling.failures:,} of {judged} rose by more than {ruling.limit:g}%.", f"bold {style}")
        )
    return Group(Text(), *lines)


def _summary(found: Sequence[Compared], names: Sequence[str], palette: Palette) -> Text:
    counts = Counter(_flood_words(each) if each.is_flooded else each.cost_outcome for each in found)
    worse = sum(each.outcome == "worse" and each.cost_outcome != "dearer" and not each.is_flooded for each in found)
    phrases = (
        (counts["dearer"], "costs more for a request", "cost more for a request"),
        *((counts[kind], f"has {kind}", f"have {kind}") for kind in ("more duplicates", "fewer duplicates")),
        (worse, "caches worse", "cache worse"),
        (counts["cheaper"], "costs less for a request", "cost less for a request"),
        (counts["same"], "has about the same input cost", "have about the same input cost"),
        (counts["new"], "is new", "are new"),
        (counts["gone"], "is gone", "are gone"),
        (counts["unknown"], "has no cost to compare", "have no cost to compare"),
    )
    said = ", ".join(f"{count:,} {one if count == 1 else many}" for count, one, many in phrases if count)
    is_bad = counts["dearer"] or counts["more duplicates"] or worse
    style = palette.bad if is_bad else palette.good if counts["cheaper"] else ""
    return Text(f"{names[0]} → {names[1]}: of {counted(len(found), 'workload')}, {said}.", f"bold {style}")


def _flood_words(comparison: Compared) -> str:
    return "more duplicates" if comparison.spend.duplicates > 0 else "fewer duplicates"


def _bill(name: str, report: Report) -> Text:
    totals = report.totals
    if not totals.usd:
        return Text(f"{name}: no request has a price.")
    line = f"{name}: the bill was {words.dollars(totals.usd)}, for {counted(totals.turns, 'request')}."
    return Text(f"{line} {cheapest_bill(totals, report.steps)}" if report.saved_usd else line)


def _outcome(comparison: Compared, names: Sequence[str]) -> str:
    share = comparison.change_share
    if comparison.is_flooded:
        return _flood_words(comparison)
    if share is None or comparison.cost_outcome == "same":
        return _OUTCOMES[comparison.cost_outcome].format(*names)
    if share >= 1:
        return f"{1 + share:,.1f} times the cost for a request"
    return f"{words.percent(abs(share))} {comparison.cost_outcome} for a request"


def _style_of(comparison: Compared, palette: Palette) -> str:
    if comparison.cost_outcome == "dearer" or (_extra(comparison) and comparison.extra_tokens > 0):
        return palette.bad
    return palette.good if comparison.cost_outcome == "cheaper" or _extra(comparison) else palette.muted


def _extra(comparison: Compared) -> str:
    usd, tokens = comparison.extra_usd, round(comparison.extra_tokens)
    if comparison.outcome not in ("worse", "better", "new") or not tokens or comparison.is_flooded:
        return ""
    amount = counted(abs(tokens), "token") if usd is None else words.dollars(abs(usd))
    return f", {amount} {'more' if tokens > 0 else 'less'} lost"


def _both(values: Iterable[str]) -> str:
    return " → ".join(dict.fromkeys(values))


def _details(comparison: Compared, names: Sequence[str], palette: Palette) -> Iterator[RenderableType]:
    sides = [side for side in (comparison.before, comparison.after) if side]
    figures = [
        f"{_both(read_share_of(side.totals) for side in sides)} read",
        f"{_both(map(_per_request, sides))} a request",
        f"{_both(f'{side.totals.turns:,}' for side in sides)} requests",
        f"{_both(words.compact(side.totals.input // side.totals.turns) for side in sides)} tokens each",
    ]
    yield Text(" · ".join(figures))
    if any(side.duplicates for side in sides):
        yield labelled(
            "Duplicates:", " → ".join(f"{side.duplicates:,}" for side in sides) + " of those requests", "bold"
        )
    if (movers := comparison.movers) and not comparison.is_flooded:
        amounts = (f"{name} {'+' * (usd >= _LEAST_USD)}{words.dollars(usd)}" for name, usd in movers)
        yield labelled("Moved by:", f"{', '.join(amounts)} a request", "bold")
    models = [models_of(side.workload) for side in sides]
    notes = [f"It went from {models[0]} to {models[1]}."] if len(set(models)) > 1 else []
    if notes := notes + list(
        _template_notes(change) if (change := comparison.template) and not comparison.is_flooded else ()
    ):
        yield labelled("Template:", "\n".join(notes), "bold")
    for cause in comparison.causes if comparison.after else ():
        yield from _cause(cause, palette)
    for name, side in zip(names, (comparison.before, comparison.after), strict=True):
        if side and side.workload.plan.steps and not comparison.is_flooded:
            yield labelled(f"Plan for {name}:", "\n".join(_plan_lines(side)), "bold")


def _per_request(side: Side) -> str:
    return words.dollars(side.cost.usd) if side.cost else "?"


def _plan_lines(side: Side) -> Iterator[str]:
    for number, step in enumerate(side.workload.plan.steps, 1):
        yield f"{number}. {visible(step.title)}: {saving_of(step)}"


def _template_notes(change: TemplateChange) -> Iterator[str]:
    was, now = change.behind
    if abs(now - was) > max(_TELLING_TOKENS, min(was, now)):
        yield f"Fixed tokens behind text that varies: {was:,} → {now:,}"
    if change.markers[0] != change.markers[1]:
        yield "Markers: {} → {}".format(*change.markers)
    for sign, passages in (("+", change.added), ("-", change.removed)):
        yield from (f"{sign} {_passage(each)}" for each in passages[:_MAX_PASSAGES])
        if more := passages[_MAX_PASSAGES:]:
            yield f"{sign} {counted(len(more), 'more passage')}"


def _passage(passage: Passage) -> str:
    size = counted(passage.tokens, "fixed token")
    return f"{excerpt_of(passage.text)} ({size})" if passage.text else size


def _cause(cause: CauseChange, palette: Palette) -> Iterator[RenderableType]:
    finding, written_at = cause.example.evidence.finding, cause.example.evidence.written_at
    style = palette.good if cause.change == "went" else palette.bad if finding.avoidable else palette.warn
    turns = f"  {cause.before:,} → {counted(cause.after, 'turn')}"
    turns += f", {cause.blame}" * (cause.blame != "avoidable")
    yield Text.assemble((f"{cause.change.capitalize()}: ", f"bold {style}"), headline(finding), (turns, palette.muted))
    if cause.change == "came" and (finding.avoidable or finding.before):
        fix = labelled(label_of(finding), visible(finding.fix), f"bold {palette.accent}")
        yield indented(
            *brief_change_of(finding, palette), *code_of(written_at, cause.example.caller, palette), fix, by=2
        )
