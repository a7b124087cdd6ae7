"""Dollars that may not be known. What has no price is None, and never $0."""

from typing import Protocol

from breakwatch.storage import Spent, Totals


class Losses(Protocol):
    """Any sum of lost tokens."""

    @property
    def lost(self) -> int: ...

    @property
    def unpriced(self) -> int: ...

    @property
    def lost_usd(self) -> float: ...


def lost_usd(row: Losses) -> float | None:
    """None if no lost token has a price. If only some have one, it is a lower bound."""
    return None if row.unpriced == row.lost > 0 else row.lost_usd


def whole_lost_usd(row: Losses) -> float | None:
    """None unless every lost token has a price, for where there is no room to say "at least"."""
    return None if row.unpriced else row.lost_usd


def input_usd(totals: Totals | Spent) -> float | None:
    """The input bill. None if no request has a price."""
    return totals.input_usd or None


def best_usd(totals: Totals, saved_usd: float) -> float | None:
    """The input bill less what its plan saves."""
    return None if input_usd(totals) is None else totals.input_usd - saved_usd


def rounded(usd: float | None) -> float | None:
    """Without the noise that adding floats leaves."""
    return None if usd is None else round(usd, 9)
