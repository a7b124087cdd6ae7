"""Where the whole input bill went: to tokens that were read, new, paid for again, or that cannot be told apart."""

from typing import Any

from rich.table import Table
from rich.text import Text

from breakwatch.core import words
from breakwatch.present.style import Palette
from breakwatch.storage import Totals

_LEAST_USD = 1e-6
_DOUBTFUL_SHARE = 0.1  # of the input. With more than this not known, nothing is called healthy


def doubt_of(totals: Totals) -> str | None:
    """Why a lack of findings does not show that the cache is healthy."""
    whole = totals.served + totals.fresh + totals.lost + totals.unknown
    if totals.predicted and not whole:  # the store's first format kept no size for a turn without usage
        return "none of the input could be judged"
    if totals.unknown <= whole * _DOUBTFUL_SHARE:
        return None
    return f"{words.percent(totals.unknown / whole)} of the input could not be judged"


def bill_of(totals: Totals) -> str:
    return words.dollars(totals.input_usd) if totals.input_usd else "?"


def account_table(totals: Totals, palette: Palette) -> Table:
    paid_again = max(0.0, totals.input_usd - totals.read_usd - totals.fresh_usd - totals.unknown_usd)
    excess = f"{words.dollars(totals.lost_usd)} more than reading them" if totals.lost_usd else ""
    rows = [
        ("read", totals.served, totals.read_usd, ""),
        ("new", totals.fresh, totals.fresh_usd, ""),
        ("paid again", totals.lost, paid_again, excess),
        ("not known", totals.unknown, totals.unknown_usd, ""),
    ]
    whole, is_priced = sum(row[1] for row in rows), totals.input_usd > 0
    table = Table(box=None, pad_edge=False, show_header=False)
    for justify in ("left", "right", "right", "right", "left"):
        table.add_column(justify=justify)
    for title, tokens, usd, remark in rows:
        if tokens or (title == "not known" and usd > _LEAST_USD):  # dollars can be known where tokens are not
            size = (words.counted(tokens, "token"), words.percent(tokens / whole)) if tokens else ("", "")
            table.add_row(title, *size, words.dollars(usd) if is_priced else "", Text(remark, palette.muted))
    if is_priced:
        best = words.dollars(totals.input_usd - totals.avoidable_usd)
        remark = f"about {best} at best, with every avoidable loss mended" if totals.avoidable_usd else ""
        table.add_row("input bill", "", "", words.dollars(totals.input_usd), Text(remark, "not bold"), style="bold")
    return table


def account_json(totals: Totals) -> dict[str, Any]:
    def dollars(usd: float) -> float | None:
        return round(usd, 9) if totals.input_usd else None

    return {
        "input": totals.input,
        "read": totals.served,
        "new": totals.fresh,
        "lost": totals.lost,
        "unknown": totals.unknown,
        "input_usd": dollars(totals.input_usd),
        "lost_usd": dollars(totals.lost_usd),
        "best_usd": dollars(totals.input_usd - totals.avoidable_usd),
    }
