"""The `compare` report."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from breakwatch.analysis import money
from breakwatch.analysis.comparison import CauseChange, Comparison, Passage, Side, TemplateChange
from breakwatch.core import words
from breakwatch.core.words import counted, visible
from breakwatch.present.finding import headline, labelled
from breakwatch.present.report import remedy_of
from breakwatch.present.style import TERMINAL, Palette
from breakwatch.present.workloads import excerpt_of, shares_of

_MAX_DETAILED = 8
_MAX_PASSAGES = 3
_TELLING_TOKENS = 100
_OUTCOMES = {
    "worse": "worse",
    "better": "better",
    "same": "no change in caching",
    "new": "only in {1}",
    "gone": "only in {0}",
    "unknown": "too little in {1} to tell",
}


def comparison_text(found: Sequence[Comparison], names: Sequence[str], palette: Palette = TERMINAL) -> Group:
    names = [visible(name) for name in names]
    parts: list[RenderableType] = [_summary(found, names, palette)]
    for each in sorted(found, key=lambda each: not _extra(each))[:_MAX_DETAILED]:
        style = palette.muted if not _extra(each) else palette.bad if each.extra_tokens > 0 else palette.good
        title = Text.assemble((visible(each.workload.name), "bold"), "  ", (each.workload.id, palette.muted), "  ")
        title.append(_OUTCOMES[each.outcome].format(*names) + _extra(each), style)
        parts += [Text(), title, Padding(Group(*_details(each, palette)), (0, 0, 0, 3), expand=False)]
    if rest := found[_MAX_DETAILED:]:
        parts += [Text(), Text(f"… and {counted(len(rest), 'more workload')}. --json lists them all.", palette.muted)]
    return Group(*parts)


def _summary(found: Sequence[Comparison], names: Sequence[str], palette: Palette) -> Text:
    counts = Counter("worse" if each.extra_tokens > 0 else "better" for each in found if _extra(each))
    said = " and ".join(f"{count:,} cache{'s' * (count == 1)} {how}" for how, count in counts.items())
    line = f"{names[0]} → {names[1]}: of {counted(len(found), 'workload')}, {said or 'none is seen to cache worse'}."
    return Text(line, f"bold {palette.bad if counts['worse'] else palette.good if counts else ''}")


def _extra(comparison: Comparison) -> str:
    usd, tokens = comparison.extra_usd, round(comparison.extra_tokens)
    if comparison.outcome not in ("worse", "better", "new") or not tokens:
        return ""
    amount = counted(abs(tokens), "token") if usd is None else words.dollars(abs(usd))
    return f": {amount} {'more' if tokens > 0 else 'less'} lost"


def _both(values: Iterable[str]) -> str:
    return " → ".join(dict.fromkeys(values))


def _details(comparison: Comparison, palette: Palette) -> Iterator[RenderableType]:
    sides = [side for side in (comparison.before, comparison.after) if side]
    figures = [
        f"{_both(shares_of(side.totals)[0] for side in sides)} read",
        f"{_both(map(_per_request, sides))} a request",
        f"{_both(f'{side.totals.turns:,}' for side in sides)} requests",
        f"{_both(words.compact(side.totals.input // side.totals.turns) for side in sides)} tokens each",
    ]
    yield Text(" · ".join(figures))
    models = [visible(side.workload.model or "unknown") for side in sides]
    notes = [f"It went from {models[0]} to {models[1]}."] if len(set(models)) > 1 else []
    if notes := notes + list(_template_notes(change) if (change := comparison.template) else ()):
        yield labelled("Template:", "\n".join(notes), "bold")
    for cause in comparison.causes if comparison.after else ():
        yield from _cause(cause, palette)


def _per_request(side: Side) -> str:
    bill = money.input_usd(side.totals)
    return "?" if bill is None else words.dollars(bill / side.totals.turns)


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
    finding = cause.evidence.finding
    style = palette.good if cause.change == "went" else palette.bad if finding.avoidable else palette.warn
    turns = f"  {cause.before:,} → {counted(cause.after, 'turn')}{'' if finding.avoidable else ', not avoidable'}"
    yield Text.assemble((f"{cause.change.capitalize()}: ", f"bold {style}"), headline(finding), (turns, palette.muted))
    if cause.change == "came" and (finding.avoidable or finding.before):
        yield Padding(Group(*remedy_of(cause.evidence, cause.example, palette)), (0, 0, 0, 2), expand=False)
