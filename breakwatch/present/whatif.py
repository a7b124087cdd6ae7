"""What a replay found."""

from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from breakwatch.analysis.replay.remedies import Remedy
from breakwatch.analysis.replay.simulation import Bill
from breakwatch.analysis.whatif import Advice, Fidelity, Outlook, Plan, Saving
from breakwatch.core import words
from breakwatch.core.words import counted, visible
from breakwatch.present.style import TERMINAL, Palette

_LOOSE_FIT = 0.1
# With an argument, and without.
_TITLES = {
    "hold": ("Hold {} still", "Hold the system text still"),
    "move_to_tail": ("Move what varies in {} to the newest message", ""),
    "sort_tools": ("Fix the tool order",) * 2,
    "keep_tools": ("Keep the tool list whole ({})", "Keep the tool list whole"),
    "reuse_prefix": ("Send side requests on their parent's prefix",) * 2,
    "keep_history": ("Replay {} as first sent", "Replay past messages as first sent"),
    "keep_setting": ("Keep {} the same", "Keep settings the same"),
    "hand_off": ("Hand the other model a brief, not the history",) * 2,
    "add_marker": ("Add a marker after {}", "Mark the shared part and the newest message"),
    "move_marker": ("Move the marker to after {}", ""),
    "move_fixed_first": ("Send the fixed text first, and what varies after it",) * 2,
    "mark_fixed": ("Mark the end of the fixed text",) * 2,
    "lifetime": ("Use a lifetime of {}", "Use the long lifetime"),
    "warm": ("Warm the cache before a fan-out",) * 2,
}


def _title(remedy: Remedy | None) -> str:
    return (
        _TITLES[remedy.name][remedy.argument is None].format(visible(remedy.argument or "")) if remedy else "Together"
    )


def _is_priced(saving: Saving) -> bool:
    return bool(saving.before.usd) and (not saving.saved.nominal_usd or bool(saving.saved.usd))


def _amounts(saving: Saving) -> tuple[str, str]:
    """Tokens and dollars, as a range where the cache promises nothing."""
    saved = saving.saved
    tokens, usd = f"{saved.unread:,}", words.dollars(saved.usd)
    if saving.helps and saving.certainty < 0.995:
        lows = f"{round(saved.unread * saving.certainty):,}", words.dollars(saved.usd * saving.certainty)
        tokens, usd = (
            high if low == high else f"{low} to {high}" for low, high in zip(lows, (tokens, usd), strict=True)
        )
    return tokens, usd if _is_priced(saving) else "price unknown"


def _effect(saving: Saving) -> str:
    if saving.helps:
        tokens, usd = _amounts(saving)
        if saving.saved.unread > 0:
            return f"saves {tokens} tokens, {usd}"
        return f"saves {usd} in write premiums" if _is_priced(saving) else "saves on write premiums"
    if saving.saved.worth > -saving.before.worth * 1e-6:
        return "saves nothing" + (" by itself" if saving.remedy is not None else "")
    return "would cost more" + (f", by {words.dollars(-saving.saved.usd)}" if _is_priced(saving) else "")


def saving_text(saving: Saving) -> str:
    return f"{_title(saving.remedy)}: {_effect(saving)}, over the latest {counted(saving.turns, 'turn')}."


def saving_json(saving: Saving | None) -> dict[str, Any]:
    keys = "remedy", "saved_tokens", "saved_usd", "saved_tokens_low", "saved_usd_low"
    if saving is None:
        return dict.fromkeys(keys)
    saved, share = saving.saved, saving.certainty if saving.helps else 1
    usd, low_usd = (round(saved.usd * each, 9) if _is_priced(saving) else None for each in (1, share))
    values = saving.remedy and saving.remedy.name, saved.unread, usd, round(saved.unread * share), low_usd
    return dict(zip(keys, values, strict=True))


def outlook_text(outlook: Outlook, palette: Palette = TERMINAL) -> Group:
    parts: list[RenderableType] = [*_fidelity(outlook.turns, outlook.fidelity, palette), Text()]
    if outlook.savings:
        parts += [_table(outlook, palette), Text()]
    if outlook.together.helps:
        parts.append(Text(_change(outlook.together), f"bold {palette.good}"))
    elif not any(advice.plan for advice in outlook.advice):
        parts.append(Text("Nothing that was tried would lower this bill.", "bold"))
    if outlook.together.certainty < 0.995:
        note = "This cache is best-effort. A range runs from its hit rate in this traffic to a hit every time."
        parts.append(Text(note, palette.muted))
    for advice in outlook.advice:
        parts += [Text(), *_advice(advice, outlook.together.helps, palette)]
    return Group(*parts)


def _fidelity(turns: int, fidelity: Fidelity, palette: Palette) -> Iterator[Text]:
    opening = f"Replayed {counted(turns, 'turn')}."
    if not fidelity.turns:
        yield Text(f"{opening} No reported figure can be held against the replay, so it is unchecked.", palette.muted)
        return
    apart = (
        "" if fidelity.error is None else f" ({fidelity.error:+.1%}; turn by turn, {fidelity.absolute_error:.1%} off)"
    )
    yield Text(
        f"{opening} With no remedy it reads {fidelity.replayed:,} tokens "
        f"where the provider reported {fidelity.reported:,}{apart}.",
        palette.muted,
    )
    if fidelity.absolute_error is None or fidelity.absolute_error > _LOOSE_FIT:
        yield Text("That is a loose fit, so take these savings as rough.", palette.warn)


def _table(outlook: Outlook, palette: Palette) -> Table:
    table = Table(box=None, header_style=palette.muted, pad_edge=False)
    table.add_column("remedy", overflow="fold")
    for title in ("tokens saved", "saved", "bill after"):
        table.add_column(title, justify="right")
    for saving in [*outlook.savings, *([outlook.together] if len(outlook.savings) > 1 else [])]:
        name = Text(_title(saving.remedy)) + Text("" if saving.helps else f": {_effect(saving)}", palette.warn)
        after = words.dollars(saving.after.usd) if _is_priced(saving) else ""
        table.add_row(name, *_amounts(saving), after, style=None if saving.remedy else "bold")
    return table


def _change(saving: Saving) -> str:
    before, after = saving.before, saving.after
    tokens = f"Tokens not read from the cache go from {before.unread:,} to {after.unread:,}"
    bill = f", and the input bill from {words.dollars(before.usd)} to {words.dollars(after.usd)}"
    return f"{tokens}{bill if _is_priced(saving) else ''}."


def _advice(advice: Advice, is_on_top: bool, palette: Palette) -> Iterator[RenderableType]:
    job, lifetime = advice.job, advice.job.rules.lifetime
    facts = f"{visible(job.model)}, prefix {job.static_hash[:8]}, {counted(len(job.steps), 'request')}"
    yield Text.assemble(("Markers for ", "bold"), facts)
    lines = []
    if advice.median_idle is not None:
        late = sum(gap > lifetime for gap in advice.idle)
        lines.append(
            f"Idle between turns: median {words.span(advice.median_idle)}, longest {words.span(max(advice.idle))}; "
            f"{late:,} of {len(advice.idle):,} over {_lifetime(lifetime)}."
        )
    if advice.plan:
        lines.append(f"{_plan(advice.plan)}: {_effect(advice.saving)}{' on top of the above' if is_on_top else ''}.")
    else:
        lines.append(
            "No other markers would do better."
            + (" The long lifetime would cost more." if advice.long_costs_more else "")
        )
    yield Padding(Text("\n".join(lines)), (0, 0, 0, 2), expand=False)


def _lifetime(seconds: float) -> str:
    return f"{seconds / 3600:g}h" if seconds >= 3600 else f"{seconds / 60:g}m"


def _plan(plan: Plan) -> str:
    if plan.system is None:
        return "Send no markers, because too little is read to pay for the writes"
    tail = f"and the newest message for {_lifetime(plan.tail)}" if plan.tail else "and no message"
    return f"Mark the system text for {_lifetime(plan.system)}, {tail}"


def outlook_json(outlook: Outlook) -> list[dict[str, Any]]:
    """Best first. What is true of the whole replay is repeated on each line."""
    together = saving_json(outlook.together)
    whole = {
        "turns": outlook.turns,
        "replay_error": outlook.fidelity.error and round(outlook.fidelity.error, 6),
        "replay_absolute_error": outlook.fidelity.absolute_error and round(outlook.fidelity.absolute_error, 6),
        "together_saved_tokens": together["saved_tokens"],
        "together_saved_usd": together["saved_usd"],
    }
    lines: list[tuple[Saving, Advice | None]] = [(saving, None) for saving in outlook.savings]
    lines += [(advice.saving, advice) for advice in outlook.advice if advice.plan]
    return [
        {
            **saving_json(saving),
            "section": saving.remedy and saving.remedy.section,
            **_bill_json("before", saving.before),
            **_bill_json("after", saving.after),
            "agent": advice and advice.job.static_hash,
            "lifetimes": advice.plan._asdict() if advice and advice.plan else None,
            **whole,
        }
        for saving, advice in sorted(lines, key=lambda line: -line[0].saved.worth)
    ]


def _bill_json(name: str, bill: Bill) -> dict[str, Any]:
    return {f"{name}_tokens": bill.unread, f"{name}_usd": round(bill.usd, 9) if bill.usd else None}
