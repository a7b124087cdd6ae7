"""The list of workloads, one workload's template, and the static prefixes in use."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from breakwatch.analysis.prefixes import PrefixGroup, Split, Variant
from breakwatch.analysis.report import Job
from breakwatch.analysis.source.search import Line
from breakwatch.analysis.steps import Step
from breakwatch.analysis.workloads import Template, Workload
from breakwatch.core import words
from breakwatch.core.causes import PATTERNS
from breakwatch.core.words import counted, visible
from breakwatch.present.bill import account_table, bill_of
from breakwatch.present.finding import code_of, labelled, short_loss_of
from breakwatch.present.plan import plan_text
from breakwatch.present.style import MARKER, TERMINAL, Palette
from breakwatch.storage import Totals

_MAX_PARTS = 24
_EXCERPT = 90
_MAX_MODELS = 3
_MAX_LISTED = 6
_MAX_ADVICE = 3
_FOR_A_VALUE = "Send a clock or an id in the newest message. Anywhere in the system text, it spoils all that follows."
_FOR_TEXT = "Move text that varies behind the boundary. Before it, each on/off section doubles the number of prefixes."


def workloads_table(jobs: Sequence[Job], palette: Palette = TERMINAL) -> Table:
    table = Table(box=None, pad_edge=False, header_style=palette.muted)
    table.add_column("id", no_wrap=True, min_width=11, style=palette.accent)
    table.add_column("workload", overflow="fold", ratio=1)
    for title in ("requests", "read", "bill", "lost", "at best"):
        table.add_column(title, justify="right", no_wrap=True)
    callers = Counter(job.workload.provenance.origin for job in jobs)
    for workload, _, loss in jobs:
        totals, name = workload.totals, Text(visible(workload.name))
        origin, library_frame = workload.provenance.origin, workload.provenance.library_frame
        if library_frame and (origin is None or callers[origin] > 1):
            origin = library_frame.rpartition("/")[2]
        name.append(f"\n{visible(origin)}" if origin else "", palette.muted)
        lost, best = (
            Text(short_loss_of(loss), palette.bad if totals.alarms else ""),
            Text(cheapest_of(workload), palette.good),
        )
        table.add_row(workload.id, name, f"{totals.turns:,}", read_share_of(totals), bill_of(totals), lost, best)
    return table


def cheapest_of(workload: Workload) -> str:
    """Its whole bill with its plan. Empty if it has none."""
    plan = workload.plan
    if plan.saved_usd:
        return words.dollars(workload.totals.usd - plan.saved_usd)
    return f"-{words.percent(sum(step.saved_share for step in plan.steps))}" if plan.steps else ""


def read_share_of(totals: Totals) -> str:
    """Of the input."""
    is_known = totals.input and not (totals.predicted == totals.turns and totals.read_share is None)
    return words.percent(totals.read / totals.input) if is_known else "?"


def models_of(workload: Workload) -> str:
    more = [counted(len(workload.models) - _MAX_MODELS, "more model")] if workload.models[_MAX_MODELS:] else []
    return visible(" and ".join([*workload.models[:_MAX_MODELS], *more])) or "unknown model"


def workload_text(
    workload: Workload, steps: Sequence[Step], palette: Palette = TERMINAL, written_at: Line | None = None
) -> Group:
    facts = [workload.id, models_of(workload), counted(workload.totals.turns, "request")]
    parts: list[RenderableType] = [Text(visible(workload.name), "bold"), Text(" · ".join(facts), palette.muted)]
    parts += code_of(written_at, workload.provenance, palette)
    if workload.template:
        parts += [Text(), template_text(workload.template, palette)]
    parts += [Text(), account_table(workload.totals, palette)]
    parts += [Text(), plan_text(workload.totals, steps, palette)] if steps else []
    return Group(*parts)


def template_text(template: Template, palette: Palette) -> Group:
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(justify="right", no_wrap=True)
    table.add_column(no_wrap=True, style=palette.muted)
    table.add_column(no_wrap=True, overflow="ellipsis", ratio=1)
    table.expand, is_behind = True, False
    for part in template.parts[:_MAX_PARTS]:
        kind = Text("varies", palette.accent)
        if part.is_fixed:
            kind = Text("fixed" if template.requests > 1 else "sent", palette.warn if is_behind else palette.good)
        is_behind |= not part.is_fixed
        table.add_row(kind, f"{part.tokens:,}", Text(visible(part.place)), Text(excerpt_of(part.text or "")))
        if part.is_marked:
            table.add_row(Text(f"{MARKER} marker", palette.muted))
    more = [Text(f"… and {counted(rest, 'more part')}")] if (rest := len(template.parts[_MAX_PARTS:])) else []
    return Group(Text(_basis_of(template), palette.muted), table, *more)


def excerpt_of(text: str) -> str:
    line = " ".join(text[: 4 * _EXCERPT].split())
    return visible(line if len(line) <= _EXCERPT else line[:_EXCERPT] + "…")


def _basis_of(template: Template) -> str:
    if template.requests == 1:
        return "Its one opening request, in tokens. What varies cannot be told from one."
    return f"Its template in tokens, from the latest {template.requests} opening requests:"


def prefixes_text(agents: Sequence[PrefixGroup], palette: Palette = TERMINAL) -> Group:
    parts: list[RenderableType] = []
    for agent in agents:
        name = Text.assemble((visible(agent.name), "bold"), "  ", (agent.variants[0].row.workload, palette.muted))
        body = Group(title_of(agent, palette), agent_text(agent, palette))
        parts += [Text(), name, Padding(body, (0, 0, 0, 2), expand=False)]
    return Group(*parts[1:])


def title_of(agent: PrefixGroup, palette: Palette) -> Text:
    first, count = agent.variants[0], len(agent.variants)
    tools = sum(name.startswith("tools") for name in first.sections)
    facts = (
        f"{visible(first.row.model) or 'unknown model'}, {counted(tools, 'tool')}, {counted(agent.turns, 'request')}"
    )
    return Text.assemble((facts, "bold"), ": ", (counted(count, "prefix"), palette.warn if count > 1 else palette.good))


def agent_text(agent: PrefixGroup, palette: Palette) -> Group:
    parts: list[RenderableType] = [_variant(variant, palette) for variant in agent.variants[:_MAX_LISTED]]
    if len(agent.variants) > _MAX_LISTED:
        parts.append(Text(f"… and {len(agent.variants) - _MAX_LISTED} more", palette.muted))
    if splits := agent.splits:
        parts.append(labelled("Split by:", "\n".join(map(_split, splits[: 2 * _MAX_LISTED])), f"bold {palette.warn}"))
        advice = " ".join(
            dict.fromkeys(_FOR_A_VALUE if PATTERNS[each.pattern].varying else _FOR_TEXT for each in splits)
        )
        parts.append(labelled("Fix:", advice, f"bold {palette.accent}"))
    for each in agent.advice[:_MAX_ADVICE]:
        kind = "a date or time" if each.pattern == "timestamp" else "an id"
        what = f"{visible(each.section)} holds {kind} ({visible(each.text)})"
        parts.append(labelled("Advice:", f"{what}. It will split the prefix if it changes.", palette.muted))
    return Group(*parts)


def _variant(variant: Variant, palette: Palette) -> Text:
    row = variant.row
    read = f", {words.percent(row.read / row.input)} of input read" if row.read and row.input else ", no read reported"
    return Text.assemble(
        (row.static_hash[:8], palette.accent),
        f"  {counted(variant.tokens, 'token')}, {counted(row.turns, 'request')}{read}",
    )


def _split(split: Split) -> str:
    is_switch = split.pattern == "added" and split.versions == 2
    return f"{visible(split.section)} ({'on or off' if is_switch else f'{split.versions} versions, {split.pattern}'})"
