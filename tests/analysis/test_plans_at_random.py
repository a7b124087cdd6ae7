"""A plan's markers, followed to the letter on random traffic, in a cache that shares no code with the replay."""

import random

import pytest

from tests.support.billing import SONNET_USD, Endpoint, conversation, markers_of, one_shots, text
from tests.support.log import rows, run


def random_traffic(pick):
    system = [text((pick.random(), part), pick.randint(300, 2500)) for part in range(pick.randint(1, 2))]
    system[0] += text("more", 800) if sum(map(len, system)) < 4 * 1100 else ""  # `lengthen` has a test of its own

    def gaps(count, mean):
        return [2 + round(pick.expovariate(1 / mean)) for _ in range(count)]

    between, within, tokens = pick.choice([20, 200, 900, 20_000]), pick.choice([15, 150, 700]), pick.randint(50, 900)
    if pick.random() < 0.4:
        return one_shots(system, gaps(30, between), tokens=tokens)
    calls, start = [], 0
    while len(calls) < 30:
        start += gaps(1, between)[0]
        calls += conversation(system, gaps(pick.randint(2, 7), within), tokens=tokens, start=start + pick.random())
    return calls


def random_markers(pick, call):
    paths = [at for at in [*(f"system[{n}]" for n in range(len(call.system))), "last"] if pick.random() < 0.6]
    longs = pick.randint(0, len(paths))
    return {at: "1h" if number < longs else "5m" for number, at in enumerate(paths)}


@pytest.mark.parametrize("seed", range(12))
def test_a_plan_saves_what_it_says_and_is_within_5_percent_of_the_cheapest(seed):
    pick, claude = random.Random(seed), Endpoint()
    calls = random_traffic(pick)
    today = planned = random_markers(pick, calls[0])
    run("import", "-", stdin=claude.log(calls, today))
    [workload] = rows("workloads")
    for step in workload["plan"]:
        assert step["remedy"] in ("place_markers", "lifetime"), step
        planned = markers_of(step) if step["markers"] is not None else dict.fromkeys(planned, step["title"][-2:])

    before, after = (claude.bill(calls, each) * SONNET_USD for each in (today, planned))
    assert workload["input_usd"] == pytest.approx(before, rel=0.002)
    assert workload["input_usd"] - workload["best_usd"] == pytest.approx(before - after, abs=before * 0.01)
    assert after <= claude.cheapest(calls) * SONNET_USD * 1.05, (today, planned)
