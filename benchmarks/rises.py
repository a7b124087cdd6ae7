"""How often a rise in spend is reported, on made-up days that hold one and on days that hold none."""

import random
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path

from benchmarks.measuring import Figure
from breakwatch.analysis.rise import Day, run_in
from breakwatch.storage import Totals

_TRIALS = 1000


def days_of(seed: int, count: int, spread: float, last_days_times: float = 1) -> list[Day]:
    """A weekday has about 1,000 requests, and a day of a weekend 300. The last two days hold the rise."""
    chance, days = random.Random(seed), []
    for number in range(count):
        day = date(2026, 11, 2) + timedelta(seed % 7 + number)
        usd = chance.lognormvariate(0, spread) * (0.3 if day.weekday() > 4 else 1)
        usd *= last_days_times if number >= count - 2 else 1
        days.append(Day(day, {9: Totals(turns=round(1000 * usd), input_usd=usd)}))
    return days


def share_reported(count: int, spread: float, last_days_times: float = 1, trials: int = _TRIALS) -> float:
    return sum(run_in(days_of(seed, count, spread, last_days_times)) is not None for seed in range(trials)) / trials


def run(folder: Path) -> Iterator[Figure]:
    for count in (5, 10, 21):
        for spread in (0.1, 0.3):
            for label, times in (("no rise", 1), ("half as much again", 1.5), ("twice", 2), ("three times", 3)):
                name = f"{count} days that vary by {spread:.0%}: {label}"
                yield Figure(name, share_reported(count, spread, times), "{:.1%}")
