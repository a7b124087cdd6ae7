"""The bill by one key, as a table and as CSV."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

from rich.table import Table
from rich.text import Text

from breakwatch.analysis import money
from breakwatch.analysis.bill import Group
from breakwatch.core import words
from breakwatch.storage import Spent

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # some spreadsheets run the full-width signs too


def spending_table(groups: Sequence[Group], by: str, limit: int, *, is_complete: bool = True) -> Table:
    """The groups beyond the limit share one row. Of days, those are the earliest."""
    table = Table(box=None, pad_edge=False)
    table.add_column(Text(words.visible(by)), overflow="fold")
    for title in ("requests", "input", "read", "written", "bill", "lost"):
        table.add_column(title, justify="right", no_wrap=True)
    shown, rest = (groups[-limit:], groups[:-limit]) if by == "day" else (groups[:limit], groups[limit:])
    for group in shown:
        table.add_row(*_cells(group.name, group.spent))
    if rest:
        table.add_row(*_cells(f"{len(rest):,} more", Spent.of(each.spent for each in rest)), style="dim")
    table.add_row(
        *_cells("total" if is_complete else "total of what is stored", Spent.of(each.spent for each in groups)),
        style="bold",
    )
    return table


def _cells(name: str, spent: Spent) -> list[Text | str]:
    is_priced = money.input_usd(spent) is not None
    at_least = "at least " if spent.unpriced else ""
    amounts = spent.input_usd, spent.lost_usd
    dollars = [at_least + words.dollars(usd) if is_priced and (usd or not at_least) else "no price" for usd in amounts]
    tokens = map(words.compact, (spent.input, spent.read, spent.write))
    return [Text(words.visible(name)), f"{spent.turns:,}", *tokens, *dollars]


def write_csv(keys: Sequence[str], rows: Iterable[Mapping[str, Any]], out: TextIO) -> None:
    # Text is always quoted, so that a spreadsheet which splits at semicolons finds no formula inside a cell.
    writer = csv.writer(out, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    csv.writer(out, lineterminator="\n").writerow(keys)
    writer.writerows([_inert(row[key]) for key in keys] for row in rows)


def _inert(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    text = words.visible(cell)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
