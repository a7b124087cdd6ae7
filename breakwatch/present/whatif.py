"""What a replay found."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from breakwatch.analysis.advising import Advised
from breakwatch.analysis.planning.search import MIN_REQUESTS
from breakwatch.analysis.planning.wording import title_of
from breakwatch.analysis.replay.baseline import Fidelity
from breakwatch.analysis.replay.remedies import Remedy
from breakwatch.analysis.whatif import Outlook, Saving
from breakwatch.core import words
from breakwatch.core.words import counted, visible
from breakwatch.present.plan import plan_text
from breakwatch.present.style import TERMINAL, Palette

_LOOSE_FIT = 0.1


def _title(remedy: Remedy | None) -> str:
    return visible(title_of(remedy)) if remedy else "Together"


def _amounts(saving: Saving) -> tuple[str, str]:
    """Tokens and dollars, as a range where the cache promises nothing."""
    saved = saving.saved
    tokens, usd = f"{saved.unread:,}", words.dollars(saved.usd)
    if saving.helps and saving.certainty < 0.995:
        lows = f"{round(saved.unread * saving.certainty):,}", words.dollars(saved.usd * saving.certainty)
        tokens, usd = (
            high if low == high else f"{low} to {high}" for low, high in zip(lows, (tokens, usd), strict=True)
        )
    return tokens, usd if saving.is_priced else "price unknown"


def _effect(saving: Saving) -> str:
    if saving.helps:
        tokens, usd = _amounts(saving)
        if saving.saved.unread > 0:
            return f"saves {tokens} tokens, {usd}"
        return f"saves {usd} in write premiums" if saving.is_priced else "saves on write premiums"
    if saving.saved.worth > -saving.before.worth * 1e-6:
        return "saves nothing" + (" by itself" if saving.remedy is not None else "")
    return "would cost more" + (f", by {words.dollars(-saving.saved.usd)}" if saving.is_priced else "")


def saving_text(saving: Saving) -> str:
    return f"{_title(saving.remedy)}: {_effect(saving)}, over the latest {counted(saving.turns, 'turn')}."


def outlook_text(outlook: Outlook, steps: Sequence[Advised], palette: Palette = TERMINAL) -> Group:
    parts: list[RenderableType] = (
        [*_fidelity(outlook.turns, outlook.fidelity, palette), Text()] if outlook.turns else []
    )
    together = outlook.together
    if together is None:
        parts.append(plan_text(outlook.totals, steps, palette))
        others = Text("No plan takes these. Each is replayed by itself, over those turns.", "bold")
        parts += [Text(), others, _table(outlook.savings, palette)] if outlook.savings else []
        return Group(*parts)
    if outlook.savings:
        parts += [_table([*outlook.savings, *([together] if len(outlook.savings) > 1 else [])], palette), Text()]
    if together.helps:
        parts.append(Text(_change(together), f"bold {palette.good}"))
    elif outlook.turns < MIN_REQUESTS and not outlook.savings:
        parts.append(
            Text(f"No finding suggests a remedy, and a plan needs {MIN_REQUESTS} requests of one workload.", "bold")
        )
    else:
        parts.append(Text("Nothing that was tried would lower this bill.", "bold"))
    if together.certainty < 0.995:
        note = "This cache is best-effort. A range runs from its likely hit rate to a hit every time."
        parts.append(Text(note, palette.muted))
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


def _table(savings: Sequence[Saving], palette: Palette) -> Table:
    table = Table(box=None, header_style=palette.muted, pad_edge=False)
    table.add_column("remedy", overflow="fold")
    for title in ("tokens saved", "saved", "bill after"):
        table.add_column(title, justify="right")
    for saving in savings:
        name = Text(_title(saving.remedy)) + Text("" if saving.helps else f": {_effect(saving)}", palette.warn)
        after = words.dollars(saving.after.usd) if saving.is_priced else ""
        table.add_row(name, *_amounts(saving), after, style=None if saving.remedy else "bold")
    return table


def _change(saving: Saving) -> str:
    before, after = saving.before, saving.after
    tokens = f"Tokens not read from the cache go from {before.unread:,} to {after.unread:,}"
    bill = f", and the input bill from {words.dollars(before.usd)} to {words.dollars(after.usd)}"
    return f"{tokens}{bill if saving.is_priced else ''}."
