"""The bills of two runs, side by side."""

from collections.abc import Callable, Mapping

from rich.table import Table

from breakwatch.core import words
from breakwatch.storage import Totals

_ROWS: dict[str, Callable[[Totals], str]] = {
    "requests": lambda totals: f"{totals.turns:,}",
    "avoidable breaks": lambda totals: f"{totals.alarms:,}",
    "input tokens": lambda totals: f"{totals.input:,}",
    "read from the cache": lambda totals: f"{totals.read:,}",
    "lost": lambda totals: f"{totals.lost:,}",
    "input bill": lambda totals: words.dollars(totals.input_usd),
}


def bills_table(bills: Mapping[str, Totals]) -> Table:
    table = Table("", box=None, pad_edge=False, padding=(0, 2))
    for name in bills:
        table.add_column(name, justify="right")
    for title, value_of in _ROWS.items():
        table.add_row(title, *map(value_of, bills.values()), style="bold" if title == "input bill" else None)
    return table
