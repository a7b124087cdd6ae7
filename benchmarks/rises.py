"""How often a rise in spend is reported, on made-up days that hold one and on days that hold none."""

import random
from collections.abc import Iterator
from datetime import date, timedelta
from itertools import product
from pathlib import Path
from statistics import fmean

from benchmarks.measuring import Figure
from breakwatch.analysis.rise import Day, run_in
from breakwatch.storage import Totals

_TRIALS = 1000


def days_of(seed: int, count: int, spread: float, busier: float, dearer: float) -> list[Day]:
    """A weekday has about 1,000 requests, and a day of a weekend 300. The last two days hold the rise.

    The number of requests varies by `spread`, and what one costs by a third of that.
    """
    chance, days = random.Random(seed), []
    for number in range(count):
        day, has_risen = date(2026, 11, 2) + timedelta(seed % 7 + number), number >= count - 2
        requests = chance.lognormvariate(0, spread) * (300 if day.weekday() > 4 else 1000) * busier**has_risen
        usd = requests * chance.lognormvariate(0, spread / 3) * dearer**has_risen
        days.append(Day(day, {9: Totals(turns=round(requests), input_usd=usd)}))
    return days


def share_reported(count: int, spread: float, busier: float = 1, dearer: float = 1, trials: int = _TRIALS) -> float:
    return fmean(run_in(days_of(seed, count, spread, busier, dearer)) is not None for seed in range(trials))


def run(folder: Path) -> Iterator[Figure]:
    rises = {"no rise": (1, 1), "twice the requests": (2, 1), "twice the cost for a request": (1, 2)}
    for count, spread, (label, rise) in product((5, 10, 21), (0.1, 0.3), rises.items()):
        yield Figure(f"{count} days that vary by {spread:.0%}: {label}", share_reported(count, spread, *rise), "{:.1%}")
