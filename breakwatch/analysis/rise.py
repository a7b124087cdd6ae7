"""Finds the days on which spend stood clearly above what such a day had cost, and the hour in which that began.

A day is held against its *peers*: the days of its kind in the two weeks before the rise. The days of a quiet weekend
are one kind, and all others the other.
"""

import math
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from itertools import accumulate, groupby, takewhile
from statistics import fmean, median, stdev
from typing import NamedTuple

from breakwatch.analysis.bill import HOUR, first_hour
from breakwatch.analysis.change import MAX_UNPRICED, BillChange, Spans, change_of, unpriced_share
from breakwatch.analysis.store import Store, summed
from breakwatch.detector import DAY
from breakwatch.storage import Totals

_DAYS = 14  # in which a rise may have begun, and before it, in which its peers lie
_FIGURES = "turns output input_usd output_usd unpriced_turns unpriced_output".split()
_LONGEST_DAY = 25  # hours, when the clocks go back
_MIN_PEERS = 2
_STANDARD_ERRORS = 3
_OUTLIER = 1.5  # times the next dearest peer
_PAST_RATIO = 2.5  # for a rise that is over, and that was only a busy spell
_QUIET = 0.75  # of a weekday's requests


class Rise(NamedTuple):
    began: float  # the start of the hour
    ended: date | None  # its last day, if later days have cost less
    up_to: float | None  # if the day is not over yet, its figures and its peers' stop at this time of day
    change: BillChange  # for one day


class Day(NamedTuple):
    date: date
    hours: dict[int, Totals]  # by the hour of the day, counted from 0
    end: int = _LONGEST_DAY  # the first hour that is left out
    is_quiet: bool = False  # it is a Saturday or Sunday, and has clearly fewer requests than a weekday

    @property
    def totals(self) -> Totals:
        return Totals.of(totals for hour, totals in self.hours.items() if hour < self.end)

    @property
    def usd(self) -> float:
        return sum(totals.usd for hour, totals in self.hours.items() if hour < self.end)

    @property
    def request_usd(self) -> float:
        return self.usd / (self.totals.turns or 1)

    @property
    def is_whole(self) -> bool:
        return self.end == _LONGEST_DAY

    def is_of_kind(self, other: "Day") -> bool:
        return self.is_quiet == other.is_quiet

    def span_in(self, store: Store) -> Store:
        start = first_hour(self.date)
        return store.during(start, first_hour(self.date + timedelta(1)) if self.is_whole else start + self.end * HOUR)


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
        shown = [day for day in shown if day.is_whole and day.date != first.date] or shown[:1]
    peers = [_peers(day, earlier) or _peers(day, run.earlier) for day in shown]
    weights: dict[tuple[date, int], float] = {}
    for own in peers:
        for peer in own:
            weights[peer.date, peer.end] = weights.get((peer.date, peer.end), 0) + 1 / len(own) / len(shown)
    before: Spans = [(Day(day, {}, end).span_in(store), weight) for (day, end), weight in weights.items()]
    change = change_of(before, [(day.span_in(store), 1 / len(shown)) for day in shown], began=began)
    up_to = None if shown[0].is_whole else first_hour(shown[0].date) + shown[0].end * HOUR
    rise = Rise(began, run.days[-1].date if run.is_over else None, up_to, change)
    # The day on which it began is no peer here. With fewer peers an earlier spike is kept, and may outweigh the rise.
    return rise if change.after.usd > change.before.usd else None


def _days_in(store: Store) -> list[Day]:
    """Those that had traffic. The first is left out, and the last cut short, if the recording covers only a part."""
    pruned = [gap.last_at + DAY for gap in store.queries.gaps() if gap.kind == "pruned"]
    since = first_hour(date.fromtimestamp(max([store.totals.last_at - 2 * _DAYS * DAY, *pruned])))
    parts = store.during(since).queries.totals_by("hour", "duplicate", only=_FIGURES).items()
    # Duplicates add to what a day cost, but not to how busy it was.
    hours = sorted(summed((key[:1], sums._replace(turns=0) if key[1] else sums) for key, sums in parts).items())
    days = [
        Day(day, {int((hour * HOUR - first_hour(day)) // HOUR): totals for (hour,), totals in rows})
        for day, rows in groupby(hours, lambda row: date.fromtimestamp(row[0][0] * HOUR))
    ]
    days = [day for day in days if day.usd] or days  # a day on which all requests failed says nothing
    if days[1:] and max(days[-1].hours) + 1 < median(max(day.hours) for day in days[:-1]):
        days[-1] = days[-1]._replace(end=max(days[-1].hours) + 1)
    return days[bool(days[1:]) and min(days[0].hours) - 1 > median(min(day.hours) for day in days[1:]) :]


def run_in(days: Sequence[Day]) -> HighDays | None:
    """The rise that still goes on or, failing that, the one that cost most. A much steeper one replaces an earlier."""
    days = [day._replace(is_quiet=_is_quiet(day, days[:at])) for at, day in enumerate(days)]
    runs, chosen = list(_runs(days)), None
    for run in (run for run in runs if not run.is_over):
        if chosen is None or run.extra_usd / len(run.days) > _OUTLIER * chosen.extra_usd / len(chosen.days):
            chosen = run
    return chosen or _drift(days) or max(runs, key=lambda run: run.extra_usd, default=None)


def _drift(days: Sequence[Day]) -> HighDays | None:
    """A rise too slow for any day to stand out: each of the last seven cost more than the day a week before it."""
    earlier, later = days[-14:-7], days[-7:]
    pairs = zip(earlier, later, strict=False)
    if len(earlier) < 7 or any(now.usd <= was._replace(end=now.end).usd for was, now in pairs):
        return None
    run = HighDays(list(later), list(earlier), is_over=False)
    is_priced = all(_peers(day, earlier) for day in later)
    return run if is_priced and run.extra_usd > sum(day.usd for day in earlier) / 2 else None


def _is_quiet(day: Day, earlier: Sequence[Day]) -> bool:
    weekdays = [peer._replace(end=day.end).totals.turns for peer in earlier if peer.date.weekday() < 5]
    return day.date.weekday() > 4 and (not weekdays or day.totals.turns < _QUIET * median(weekdays))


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
        is_large = spent >= _PAST_RATIO * (spent - run.extra_usd)
        if not run.is_over or is_large or _has_dearer_requests(first, _peers(first, earlier), _OUTLIER):
            yield run


def _peers(day: Day, earlier: Sequence[Day]) -> list[Day]:
    """One earlier spike is left out, so that it does not hide a new rise. On the same weekday it may be a habit."""
    totals = day.totals
    priced = [peer for peer in earlier if unpriced_share(peer.totals) <= unpriced_share(totals) + MAX_UNPRICED]
    alike = list(filter(day.is_of_kind, priced))
    chosen = _since_last_fall(alike) if len(alike) >= _MIN_PEERS else priced
    peers = sorted((peer._replace(end=day.end) for peer in chosen), key=lambda peer: peer.usd)
    has_spike = len(peers) > _MIN_PEERS and peers[-1].usd > _OUTLIER * peers[-2].usd
    return peers[:-1] if has_spike and peers[-1].date.weekday() != day.date.weekday() else peers


def _since_last_fall(days: list[Day]) -> list[Day]:
    """The dear days before a fix must not hide that the fault has come back."""
    costs = [day.request_usd for day in days]
    falls = (at for at in range(len(days) - _MIN_PEERS, 0, -1) if costs[at - 1] > _OUTLIER * max(costs[at:]))
    return days[next(falls, 0) :]


def _stands_out(day: Day, earlier: Sequence[Day]) -> bool:
    """It must clearly top every peer, and be beyond chance either in its spend or in what a request cost."""
    if len(peers := _peers(day, earlier)) < _MIN_PEERS:
        return False
    # A quiet weekend says what a request costs, but not how many a weekday brings.
    busy = fmean(peer.totals.turns for peer in [*filter(day.is_of_kind, peers)] or [day])
    spent = [max(peer.usd, peer.request_usd * busy * (peer.is_quiet > day.is_quiet)) for peer in peers]
    least = fmean(spent) * (0.25 + 1 / len(peers) ** 1.5)  # a few peers say little of the spread
    whole_day = fmean(peer._replace(end=_LONGEST_DAY).usd for peer in peers)
    is_high = day.usd > max(*spent, fmean(spent) + max(least, whole_day * 0.25))
    return is_high and (_is_beyond_chance(day.usd, spent, peers) or _has_dearer_requests(day, peers))


def _has_dearer_requests(day: Day, peers: Sequence[Day], times: float = 1.25) -> bool:
    costs = [peer.request_usd for peer in peers]
    return day.request_usd > fmean(costs) * times and _is_beyond_chance(day.request_usd, costs, peers)


def _is_beyond_chance(value: float, usual: Sequence[float], peers: Sequence[Day]) -> bool:
    """Spend varies by factors, so the spread is taken as one. Few requests make it wide, whatever the peers show."""
    spread = max(stdev(usual) / (fmean(usual) or 1), 1 / math.sqrt(sum(peer.totals.turns for peer in peers) or 1))
    return value > fmean(usual) * (1 + spread) ** _STANDARD_ERRORS


def _beginning(run: HighDays, days: Sequence[Day]) -> tuple[float, Day]:
    """The hour, on the run's first day or the one before, from which the spend is most like the new level."""
    first = run.days[0]
    tried = [day for day in days if 0 <= (first.date - day.date).days <= 1]
    peers = _peers(first, [day for day in run.earlier if day.date < tried[0].date]) or _peers(first, run.earlier)
    halfway = 1 + min(1, run.extra_usd / 2 / (len(run.days) * fmean(peer.usd for peer in peers) or 1))
    hours = [(day, hour) for day in tried for hour in range(day.end) if hour in day.hours][::-1]
    usual = (fmean(peer.hours.get(hour, Totals()).usd for peer in peers) for _, hour in hours)
    gains = accumulate(day.hours[hour].usd - halfway * usd for (day, hour), usd in zip(hours, usual, strict=True))
    day, hour = max(zip(gains, hours, strict=True), key=lambda pair: pair[0])[1]
    return first_hour(day.date) + hour * HOUR, day
