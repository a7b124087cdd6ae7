"""Turns as lines of a list, and one turn's sections against its parent's."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from breakwatch.analysis.timeline import Column, cells_of, short_hash
from breakwatch.core import words
from breakwatch.core.verdict import Verdict
from breakwatch.core.words import visible
from breakwatch.present.finding import headline, status_of
from breakwatch.present.style import GLYPHS, MARKER, TERMINAL, Palette
from breakwatch.storage import StoredTurn

_WIDE = 110
BAR_KEY = "█ read  ▒ written  ░ uncached"


def clock_of(verdict: Verdict, pattern: str = "%H:%M:%S") -> str:
    return format(verdict.time.astimezone(), pattern) if verdict.time else "-"


def bar_of(verdict: Verdict, width: int, palette: Palette) -> Text:
    tokens = verdict.tokens
    if not tokens.input or tokens.read is None:
        return Text(("" if verdict.status == "failed" else "no usage")[:width].ljust(width), palette.muted)
    read, cached = (
        min(width, round(width * part / tokens.input)) for part in (tokens.read, tokens.read + (tokens.write or 0))
    )
    return Text.assemble(
        ("█" * read, palette.good), ("▒" * (cached - read), palette.warn), ("░" * (width - cached), palette.muted)
    )


def lost_of(verdict: Verdict) -> str:
    """An estimate has a tilde."""
    lost = verdict.tokens.lost
    return ("~" if verdict.evidence == "predicted" else "") + words.compact(lost) if lost else ""


def reason_of(verdict: Verdict) -> str:
    others = sum(not each.side_effect for each in verdict.findings) - 1
    return headline(verdict.findings[0]) + (f" (+{others})" if others > 0 else "") if verdict.findings else ""


def turns_table(verdicts: Sequence[Verdict], width: int, palette: Palette = TERMINAL) -> Table:
    is_wide = width >= _WIDE
    table = Table(
        box=None,
        header_style=palette.muted,
        pad_edge=False,
        padding=(0, 1, 0, 0),
        caption=Text(BAR_KEY, palette.muted),
        caption_justify="left",
    )
    for title in (
        "turn",
        "time",
        "conversation",
        "status",
        "input",
        *([""] if is_wide else []),
        "lost",
        *(["cost"] if is_wide else []),
    ):
        table.add_column(
            title, justify="right" if title in ("turn", "input", "lost", "cost") else "left", no_wrap=True, max_width=20
        )
    table.add_column("why", overflow="fold")
    for verdict in verdicts:
        cost = words.dollars(verdict.lost_usd) if verdict.lost_usd else ""
        table.add_row(
            str(verdict.turn),
            clock_of(verdict, "%m-%d %H:%M:%S" if is_wide else "%H:%M:%S"),
            Text(visible(verdict.conversation or "")),
            status_of(verdict, palette),
            words.compact(verdict.tokens.input),
            *([bar_of(verdict, 12, palette)] if is_wide else []),
            lost_of(verdict),
            *([cost] if is_wide else []),
            Text(reason_of(verdict)),
        )
    table.caption = table.caption if is_wide else None
    return table


def title_of(stored: StoredTurn, palette: Palette = TERMINAL) -> Text:
    verdict, tokens = stored.verdict, stored.verdict.tokens
    basis = (
        f"continues turn {verdict.parent}"
        if verdict.parent
        else stored.sibling and f"compared with turn {stored.sibling}"
    )
    facts = [verdict.conversation, verdict.model, verdict.time and clock_of(verdict, "%Y-%m-%d %H:%M:%S"), basis]
    title = Text.assemble((f"Turn {verdict.turn}  ", "bold"), status_of(verdict, palette), "  ")
    title.append(visible(" · ".join(str(fact) for fact in facts if fact)), palette.muted)
    figures = {"input": tokens.input, "read": tokens.read, "written": tokens.write}
    if known := ", ".join(f"{count:,} {name}" for name, count in figures.items() if count is not None):
        title.append(f"\nTokens: {known}", palette.muted)
    about = [f"{name}={value}" for name, value in verdict.tags.items()]
    about += [f"through {stored.library_frame}"] if stored.library_frame else []
    about += [f"in the span {stored.span}"] if stored.span else []
    about += [f"called from {verdict.origin}"] if verdict.origin and not verdict.findings else []
    if about:
        title.append("\n" + visible(" · ".join(about)), palette.muted)
    return title


def sections_table(column: Column, *, open_all: bool, palette: Palette = TERMINAL) -> Table:
    table = Table(box=None, header_style=palette.muted, pad_edge=False)
    table.add_column("section", overflow="fold")
    table.add_column("tokens", justify="right", no_wrap=True)
    for title in (f"turn {column.basis.id}" if column.basis else "", f"turn {column.stored.id}", ""):
        table.add_column(title, no_wrap=True)
    for row, cell in cells_of(column, open_all=open_all):
        if row.kind == "boundary":
            table.add_row(Text("── boundary ──", palette.accent))
        elif cell is not None:
            style = palette.of_state(cell.state)
            word = "moved" if cell.has_moved else cell.state if cell.hash else "removed"
            state = Text(f"{GLYPHS[cell.state]} {word:7}", style)
            state.append((f" {MARKER} marker" if cell.marked else ""), palette.accent)
            hashes = (
                Text(short_hash(cell.was) or "", palette.muted),
                Text(short_hash(cell.hash) or "", palette.muted if cell.hash == cell.was else ""),
            )
            table.add_row(
                Text(visible(row.label), style if cell.state == "changed" else ""), f"{cell.tokens:,}", *hashes, state
            )
    return table
