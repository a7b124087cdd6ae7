"""How `scan` opens: projects, sessions and single losses."""

from collections.abc import Iterator
from datetime import datetime

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from breakwatch.analysis import money
from breakwatch.analysis.overview import LISTED, Overview
from breakwatch.core.words import compact, dollars, percent, visible
from breakwatch.present.finding import headline
from breakwatch.present.spending import spending_table

_NOTABLE_READS = 0.25


def overview_text(overview: Overview) -> Iterator[RenderableType]:
    sessions, events = _table("costliest sessions", "began", "bill"), _table("costliest losses", "when", "turn", "lost")
    for group, at in overview.sessions:
        bill = _cost(money.input_usd(group.spent), group.spent.input)
        sessions.add_row(Text(visible(group.name)), _when(at), bill)
    for each in overview.events:
        verdict = each.verdict
        lines = [visible(verdict.conversation or ""), *(f"  {headline(found)}" for found in verdict.findings[:1])]
        lost = _cost(verdict.lost_usd, verdict.tokens.lost or 0)
        events.add_row(Text("\n".join(lines)), _when(each.at), str(each.id), lost)
    for table in (spending_table(overview.projects, "project", LISTED), sessions, events):
        if table.row_count:
            yield from (table, Text())
    if overview.read_share >= _NOTABLE_READS:
        yield Text(
            f"Reading the context from the cache was {percent(overview.read_share)} of the input bill. "
            "Each request reads all of it, so start a new session when the task changes.\n"
        )


def _table(title: str, *figures: str) -> Table:
    table = Table(title, box=None, pad_edge=False)
    for each in figures:
        table.add_column(each, justify="right", no_wrap=True)
    return table


def _when(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M}"


def _cost(usd: float | None, tokens: int) -> str:
    return f"{compact(tokens)} tokens" if usd is None else dollars(usd)
