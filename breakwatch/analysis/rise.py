"""Finds the days on which spend stood clearly above what such a day had cost, and the hour in which that began.

A day is held against its *peers*: the weekdays, or the days of a weekend, of the two weeks before the rise.
"""

import math
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from itertools import accumulate, groupby, takewhile
from statistics import fmean, median, stdev
from typing import NamedTuple

from breakwatch.analysis.bill import HOUR, midnight
from breakwatch.analysis.change import BillChange, Spans, change_of
from breakwatch.analysis.store import Store, summed
from breakwatch.detector import DAY
from breakwatch.storage import Totals

_DAYS = 14  # in which a rise may have begun, and before it, in which its peers lie
_FIGURES = "turns output input_usd output_usd unpriced_turns unpriced_output".split()
_LONGEST_DAY = 25  # hours, when the clocks go back
_MIN_PEERS = 2
_STANDARD_ERRORS = 3
_OUTLIER = 1.5  # times the next dearest peer
_PAST_RATIO = 2.5  # a rise that is over is worth telling only if it was this large
_MAX_UNPRICED = 0.1  # more of a peer's traffic than of the day's. Past that, it only looks cheaper


class Rise(NamedTuple):
    began: float  # the start of the hour
    ended: date | None  # its last day, if later days have cost less
    up_to: float | None  # if the day is not over yet, its figures and its peers' stop at this time of day
    extra_usd: float  # over all its days
    change: BillChange  # for one day


class Day(NamedTuple):
    date: date
    hours: dict[int, Totals]  # by the hour of the day, counted from 0
    end: int = _LONGEST_DAY  # the first hour that is left out

    @property
    def totals(self) -> Totals:
        return Totals.of(totals for hour, totals in self.hours.items() if hour < self.end)

    @property
    def usd(self) -> float:
        return sum(totals.usd for hour, totals in self.hours.items() if hour < self.end)

    @property
    def is_whole(self) -> bool:
        return self.end == _LONGEST_DAY

    def is_of_kind(self, other: "Day") -> bool:
        return (self.date.weekday() > 4) == (other.date.weekday() > 4)

    def span_in(self, store: Store) -> Store:
        start = midnight(self.date)
        return store.during(start, midnight(self.date + timedelta(1)) if self.is_whole else start + self.end * HOUR)


class HighDays(NamedTuple):
    days: list[Day]  # those that stand out
    earlier: list[Day]
    is_over: bool

    @property
    def extra_usd(self) -> float:
        return sum(day.usd - fmean(peer.usd for peer in _peers(day, self.earlier)) for day in self.days)


def rise_of(store: Store) -> Rise | None:
    whole = store.totals
    if not whole.usd or whole.last_at - whole.first_at < DAY:
        return None
    days = _days_in(store)
    if (run := run_in(days)) is None:
        return None
    began, first = _beginning(run, days)
    earlier, shown = [day for day in run.earlier if day.date < first.date] or run.earlier, run.days
    if not run.is_over:  # its first and its latest day may hold only a part of it
        shown = [day for day in shown if day.is_whole and day is not first] or shown[:1]
    peers = [_peers(day, earlier) or _peers(day, run.earlier) for day in shown]
    weights: dict[tuple[date, int], float] = {}
    for own in peers:
        for peer in own:
            weights[peer.date, peer.end] = weights.get((peer.date, peer.end), 0) + 1 / len(own) / len(shown)
    before: Spans = [(Day(day, {}, end).span_in(store), weight) for (day, end), weight in weights.items()]
    change = change_of(before, [(day.span_in(store), 1 / len(shown)) for day in shown], began=began)
    up_to = None if shown[0].is_whole else midnight(shown[0].date) + shown[0].end * HOUR
    return Rise(began, run.days[-1].date if run.is_over else None, up_to, run.extra_usd, change)


def _days_in(store: Store) -> list[Day]:
    """Those that had traffic. The first is left out, and the last cut short, if the recording covers only a part."""
    pruned = [gap.last_at + DAY for gap in store.queries.gaps() if gap.kind == "pruned"]
    since = midnight(date.fromtimestamp(max([store.totals.last_at - 2 * _DAYS * DAY, *pruned])))
    parts = store.during(since).queries.totals_by("hour", "duplicate", only=_FIGURES).items()
    # Duplicates add to what a day cost, but not to how busy it was.
    hours = sorted(summed((key[:1], sums._replace(turns=0) if key[1] else sums) for key, sums in parts).items())
    days = [
        Day(day, {int((hour * HOUR - midnight(day)) // HOUR): totals for (hour,), totals in rows})
        for day, rows in groupby(hours, lambda row: date.fromtimestamp(row[0][0] * HOUR))
    ]
    if days[1:] and max(days[-1].hours) + 1 < median(max(day.hours) for day in days[:-1]):
        days[-1] = days[-1]._replace(end=max(days[-1].hours) + 1)
    return days[bool(days[1:]) and min(days[0].hours) - 1 > median(min(day.hours) for day in days[1:]) :]


def run_in(days: Sequence[Day]) -> HighDays | None:
    """The rise that still goes on or, failing that, the one that cost most."""
    return max(_runs(days), key=lambda run: (not run.is_over, run.extra_usd), default=None)


def _runs(days: Sequence[Day]) -> Iterator[HighDays]:
    for at, first in enumerate(days):
        earlier = [day for day in days[:at] if (first.date - day.date).days <= _DAYS]
        if (days[-1].date - first.date).days >= _DAYS or not _stands_out(first, earlier):
            continue
        # A day cannot end the rise if it is not over, or if no day of its kind came before.
        high = {day.date for day in days[at:] if _stands_out(day, earlier)}
        silent = {day.date for day in days[at:] if not (day.is_whole and any(map(day.is_of_kind, earlier)))}
        found = [day for day in takewhile(lambda day: day.date in high | silent, days[at:]) if day.date in high]  # noqa: B023
        run = HighDays(found, earlier, any(day.is_whole and day.date > found[-1].date for day in days))
        spent = sum(day.usd for day in found)
        if not run.is_over or spent >= _PAST_RATIO * (spent - run.extra_usd):
            yield run


def _peers(day: Day, earlier: Sequence[Day]) -> list[Day]:
    """One earlier spike is left out, so that it does not hide a new rise. On the same weekday it may be a habit."""
    totals = day.totals
    priced = [peer for peer in earlier if _unpriced(peer.totals) <= _unpriced(totals) + _MAX_UNPRICED]
    alike = list(filter(day.is_of_kind, priced))
    chosen = alike if len(alike) >= _MIN_PEERS else priced
    peers = sorted((peer._replace(end=day.end) for peer in chosen), key=lambda peer: peer.usd)
    has_spike = len(peers) > _MIN_PEERS and peers[-1].usd > _OUTLIER * peers[-2].usd
    return peers[:-1] if has_spike and peers[-1].date.weekday() != day.date.weekday() else peers


def _unpriced(totals: Totals) -> float:
    return max(totals.unpriced_turns / (totals.turns or 1), totals.unpriced_output / (totals.output or 1))


def _stands_out(day: Day, earlier: Sequence[Day]) -> bool:
    """It must top every peer, and lie beyond both their spread and the chance in the number of their requests."""
    if len(peers := _peers(day, earlier)) < _MIN_PEERS:
        return False
    # A weekend says what a request costs, but not how many a weekday brings.
    busy = fmean(peer.totals.turns for peer in [*filter(day.is_of_kind, peers)] or [day])
    scales = [1 if day.is_of_kind(peer) else max(1, busy / (peer.totals.turns or busy or 1)) for peer in peers]
    spent = [peer.usd * scale for peer, scale in zip(peers, scales, strict=True)]
    usual, requests = fmean(spent), fmean(peer.totals.turns for peer in peers)
    spread = max(stdev(spent) / (usual or 1), 1 / math.sqrt(requests or 1))
    noise = usual * ((1 + spread) ** _STANDARD_ERRORS - 1)  # spend varies by factors, so high days lie further out
    least = usual * (0.25 + 1 / len(peers) ** 1.5)  # a few peers say little of the spread
    whole_day = fmean(peer._replace(end=_LONGEST_DAY).usd for peer in peers)
    return day.usd > max(*spent, usual + max(noise, least, whole_day * 0.25))


def _beginning(run: HighDays, days: Sequence[Day]) -> tuple[float, Day]:
    """The hour, on the run's first day or the one before, from which the spend is most like the new level."""
    first = run.days[0]
    tried = [day for day in days if 0 <= (first.date - day.date).days <= 1]
    peers = _peers(first, [day for day in run.earlier if day not in tried]) or _peers(first, run.earlier)
    halfway = 1 + min(1, run.extra_usd / 2 / (len(run.days) * fmean(peer.usd for peer in peers) or 1))
    hours = [(day, hour) for day in tried for hour in range(-1, day.end) if hour in day.hours][::-1]
    usual = (fmean(peer.hours.get(hour, Totals()).usd for peer in peers) for _, hour in hours)
    gains = accumulate(day.hours[hour].usd - halfway * usd for (day, hour), usd in zip(hours, usual, strict=True))
    day, hour = max(zip(gains, hours, strict=True), key=lambda pair: pair[0])[1]
    return midnight(day.date) + hour * HOUR, day
