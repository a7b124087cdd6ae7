"""A plan is for what a workload does now, on an ordinary day. The true savings come from the tests' own cache."""

import random
from typing import NamedTuple

import pytest

from breakwatch.analysis.planning import sampling
from tests.support.billing import SONNET_USD, Endpoint, one_shots, text
from tests.support.chat import MARK, Chat, prose
from tests.support.days import Days
from tests.support.jobs import RUBRIC, add, broken_grader, payload
from tests.support.log import Log, rows, run

RULES = text("rules", 3000)


class Day(NamedTuple):
    """Of a job that sends a question after fixed rules."""

    has_clock: bool = False  # ahead of the rules
    is_slow: bool = False  # its pauses outlast the short lifetime
    ttl: str = "5m"
    model: str | None = None
    requests: int = 30
    release: str | None = None

    def calls(self, number):
        pick = random.Random(number)
        gaps = [pick.choice([400, 900, 1500] if self.is_slow else [3, 20, 90]) for _ in range(self.requests)]
        return [
            call._replace(
                system=(f"Time: 2026-11-03 {at // 60:02}:{at % 60:02}:0{number}\n" * self.has_clock + RULES,),
                release=self.release,
            )
            for at, call in enumerate(one_shots([], gaps, start=number * 86400))
        ]

    def usd(self, number):
        return Endpoint().bill(self.calls(number), {"system[0]": self.ttl}) * SONNET_USD


def log_of(*days):
    return "".join(
        Endpoint(model=day.model).log(day.calls(number), {"system[0]": day.ttl}, {"workload": "job"})
        for number, day in enumerate(days)
    )


def planned(log):
    run("import", "-", stdin=log)
    return [line for line in rows("whatif") if line["title"]]


@pytest.fixture(params=[1000, 40], ids=["the change is in the sample", "the change is before the sample"])
def sample(request, monkeypatch):
    monkeypatch.setattr(sampling, "_MOST", request.param)


@pytest.mark.parametrize("before", [Day(has_clock=True, is_slow=True, ttl="1h"), Day(is_slow=True)])
def test_a_step_that_has_been_taken_is_no_step(before, sample):
    assert planned(log_of(before, before, *[Day(is_slow=True, ttl="1h")] * 2)) == []


def test_a_release_that_has_mended_a_fault_ends_its_step_as_soon_as_why_calls_it_gone():
    assert planned(log_of(Day(has_clock=True, release="v1"), Day(requests=5, release="v2"))) == []
    assert rows("why")[0]["gone_since"] == "v2"


def test_what_is_left_to_save_after_a_fix_is_not_scaled_by_the_bill_before_it(sample):
    broken, slow = Day(has_clock=True, requests=60), Day(is_slow=True)
    [step] = planned(log_of(broken, broken, slow, slow))
    true = sum(slow.usd(day) - slow._replace(ttl="1h").usd(day) for day in (2, 3))
    assert step["saved_usd"] == pytest.approx(true, rel=0.05)


def test_a_new_faults_saving_is_not_spread_over_the_traffic_before_it(sample):
    sound, broken = Day(requests=100), Day(has_clock=True)
    steps = planned(log_of(sound, sound, broken, broken))
    true = sum(broken.usd(day) - Day().usd(day) for day in (2, 3))
    assert sum(step["saved_usd"] for step in steps) == pytest.approx(true, rel=0.05)
    assert sum(step["monthly_usd"] for step in steps) == pytest.approx(30 * true / 2, rel=0.15)


def test_a_lifetime_is_not_advised_once_the_pauses_have_gone():
    assert planned(log_of(*[Day(is_slow=True)] * 3, Day())) == []


@pytest.mark.parametrize("tail", [Day(requests=12), Day(is_slow=True, model="claude-opus-4-8", requests=9)])
def test_a_burst_or_a_fallback_to_another_model_does_not_end_a_weeks_plan(tail):
    slow = Day(is_slow=True)
    [step] = planned(log_of(*[slow] * 6, tail))
    true = sum(slow.usd(day) - slow._replace(ttl="1h").usd(day) for day in range(6))
    assert step["saved_usd"] == pytest.approx(true, rel=0.1)


def test_a_marker_stays_with_its_text_when_a_later_step_lengthens_that():
    """This model's minimum is above the rules' size, so they must be moved ahead of the clock and then padded."""
    steps = planned(log_of(Day(has_clock=True, model="claude-haiku-4-5")))
    assert [step["remedy"] for step in steps] == ["move_fixed_first", "lengthen"]
    assert [row["about"] for row in steps[1]["outline"]["after"] if row["marker"]] == ["fixed text"]


def test_a_step_is_priced_for_the_model_that_the_job_uses_now():
    old, new = Day(is_slow=True, model="claude-opus-4-8"), Day(is_slow=True)
    [step] = planned(log_of(old, old, new, new, new))
    a_day = new.usd(4) - new._replace(ttl="1h").usd(4)
    assert step["monthly_usd"] == pytest.approx(30 * a_day, rel=0.15)  # the days do not all end at the same hour


def test_a_job_that_has_moved_to_another_provider_gets_no_step_for_the_old_one():
    moved = Endpoint("responses", "gpt-5.6").log(Day().calls(3), {"input[0].content": "30m"}, {"workload": "job"})
    assert planned(log_of(*[Day(is_slow=True)] * 3) + moved) == []


@pytest.mark.parametrize("flooded", [range(3), range(9, 12)], ids=["over", "going on"])
@pytest.mark.parametrize("sample", [1000, 60], ids=["all is sampled", "the flood fills the sample"])
def test_a_flood_of_duplicates_gives_no_marker_step(flooded, sample, monkeypatch):
    monkeypatch.setattr(sampling, "_MOST", sample)
    log, pick = Log(), random.Random(0)
    for day in range(4):
        log.now = day * 86400
        for number in range(12):
            for _ in range(20 if day == 3 and number in flooded else 1):
                add(log, [RUBRIC, payload((day, number), 2000)], marked=0, line={"after": pick.choice([3, 9, 60])})
    assert planned(log.text()) == []
    assert "Stop the duplicate" in rows("why")[0]["fix"]


def nightly(grouped_from, nights=4):
    """Each night, six rubrics are sent five times each, a minute apart."""
    log = Log()
    for night in range(nights):
        log.now, order = night * 86400, [*range(6)] * 5
        for rubric in sorted(order) if night >= grouped_from else order:
            system = f"{prose('intro', 400)}\n{prose(rubric, 1500)}"
            content = [{"type": "text", "text": payload(len(log.lines))}]
            body = {"model": "claude-sonnet-4-6", "system": [{"type": "text", "text": system, "cache_control": MARK}]}
            body["messages"] = [{"role": "user", "content": content}]
            log.send(Chat(), body=body, after=60, tags={"workload": "nightly"})
    return log.text()


def test_a_batch_is_told_to_group_its_requests_and_its_expiries_agree():
    [step] = planned(nightly(grouped_from=4))
    assert step["remedy"] == "group"
    assert [cause["fix"] for cause in rows("why")] == [step["fix"]]


def test_a_batch_that_has_been_mended_has_no_step():
    assert planned(nightly(grouped_from=2)) == []
    assert "Nothing more is needed" in rows("why")[0]["fix"]


def test_a_monthly_figure_uses_the_latest_weeks_rate():
    log = Log()
    for day in range(14):
        log.now = day * 86400
        broken_grader(count=4 if day < 6 else 12, log=log)
    [step] = planned(log.text())
    per_request = step["saved_usd"] / len(log.lines)
    assert step["monthly_usd"] == pytest.approx(per_request * 12 * 30, rel=0.1)


def test_a_fault_that_began_days_ago_is_planned_from_then_on(tmp_path):
    days = Days().day(5).day(2, is_broken=True).imported(tmp_path)
    [step] = rows("workloads")[0]["plan"]
    assert step["monthly_usd"] == pytest.approx(30 * (days.spent[6] - days.spent[0]), rel=0.1)
