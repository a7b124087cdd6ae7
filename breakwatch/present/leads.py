"""The report's leads."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from breakwatch.analysis.leads import LeadGroup
from breakwatch.core.words import counted, percent, visible
from breakwatch.present.finding import cost_of
from breakwatch.present.style import Palette


def leads_text(groups: Sequence[LeadGroup], palette: Palette) -> Iterator[Text]:
    if groups:
        yield Text()
        yield Text("What came just before the losses that have no proved cause. These are leads, not proof.", "bold")
    for group in groups:
        line = f"   {group.misses:,} of {counted(group.calls, 'call')} after {visible(group.event)} missed"
        yield Text(
            line + ("." if group.rate_of_rest is None else f", against {percent(group.rate_of_rest)} of the rest.")
        )
        survived = f"{percent(group.survived)} of the prefix survived"
        yield Text(f"      {cost_of(group.lost, group.lost_usd)} · {survived}", palette.muted)
