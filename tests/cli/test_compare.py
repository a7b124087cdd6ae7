"""Which release, and whether it is gone now."""

import re

import pytest

from tests.support.chat import prose
from tests.support.jobs import RUBRIC, broken_grader, job, mended_grader, payload
from tests.support.log import Log, rows, run, stored, tick

TITLES = prose("titles", 1200)


def of(release, **line):
    return {"line": {"breakwatch": {"release": release}, **line}}


def titles(log, release, count=6, words=200, **line):
    return job(
        lambda n: [TITLES, payload(n, words)], count=count, log=log, marked=0, system="Terse.", **of(release, **line)
    )


def record(log):
    run("import", "-", stdin=log.text())


def test_the_release_that_broke_a_job_and_the_one_that_mended_it(store):
    log = Log()
    for release, grader in (("1.9.0", mended_grader), ("1.10.0", broken_grader), ("1.11.0", mended_grader)):
        titles(grader(log=log, **of(release)), release)
    record(log)
    worse, same = rows("compare", "1.9.0", "1.10.0")
    assert (worse["outcome"], same["outcome"], same["extra_usd"]) == ("worse", "same", 0)
    assert worse["extra_usd"] == pytest.approx(rows("why", "--release", "1.10.0")[0]["lost_usd"])
    assert [(each["cause"], each["change"]) for each in worse["findings"]] == [("out_of_order", "came")]
    assert "Fixed tokens behind text that varies: 0 → 2," in run("compare", "1.9.0", "1.10.0").stdout
    better = rows("compare", "1.10.0", "1.11.0")[-1]
    assert (better["outcome"], better["extra_usd"] < 0, better["findings"][0]["change"]) == ("better", True, "went")
    [cause] = rows("why")
    assert (cause["since_release"], cause["gone_since"], cause["live"]) == ("1.10.0", "1.11.0", False)
    assert "Every avoidable cause is gone now" in run("why").stdout


@pytest.mark.parametrize("change", [{"count": 30}, {"words": 3000}, {"after": 400}], ids=str)
def test_a_change_in_traffic_is_no_regression(change):
    record(titles(titles(Log(), "1"), "2", **change))
    [row] = rows("compare", "1", "2")
    assert (row["outcome"], row["extra_usd"]) == ("same", 0)


def rated(log, release, name="titles", *, model=None, words=20, marked=0, count=20, **line):
    options = {"marked": marked, "model": model, **of(release, tags={"workload": name}, **line)}
    return job(lambda n: [f"{name}\n{TITLES}", payload(n, words)], count=count, log=log, **options)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"words": 3000}, "size"),
        ({"model": "claude-opus-4-1"}, "model"),
        ({"marked": None}, "caching"),
        ({"after": 400}, "caching"),
    ],
    ids=str,
)
def test_a_dearer_request_is_put_down_to_what_moved_it(change, part):
    log = rated(Log(), "1")
    log.now += 4000
    record(rated(log, "2", **change))
    [row] = rows("compare", "1", "2")
    rise = row["after"]["input_usd"] / 20 - row["before"]["input_usd"] / 20
    assert (row["cost_outcome"], row["moved_by"]) == ("dearer", part)
    assert row["change_usd"] == pytest.approx(rise, abs=1e-8)
    assert sum(row["moved_usd"].values()) == pytest.approx(rise, abs=1e-8)
    assert row["moved_usd"][part] == pytest.approx(rise, rel=0.05)
    text = run("compare", "1", "2").stdout
    assert "times the cost for a request" in text and f"Moved by: {part} +$" in text


def test_a_model_at_five_times_the_price_is_400_percent_dearer():
    record(rated(rated(Log(), "1"), "2", model="claude-opus-4-1"))
    assert rows("compare", "1", "2")[0]["change_percent"] == pytest.approx(400, abs=2)
    assert rows("compare", "2", "1")[0]["cost_outcome"] == "cheaper"


def test_failed_requests_do_not_make_a_request_look_cheaper():
    log = rated(Log(), "1")
    log.now += 4000
    record(rated(rated(log, "2"), "2", status=500))
    [row] = rows("compare", "1", "2")
    assert (row["cost_outcome"], row["moved_by"], row["after"]["requests"]) == ("same", None, 40)
    assert stored()[-1]["input_usd"] is None


def test_a_side_with_no_price_has_no_cost_to_compare():
    record(rated(rated(Log(), "1"), "2", model="claude-unlisted"))
    [row] = rows("compare", "1", "2")
    assert (row["cost_outcome"], row["change_usd"], row["after"]["request_usd"]) == ("unknown", None, None)
    assert "no cost to compare" in run("compare", "1", "2").stdout
    assert stored()[-1]["input_usd"] is None


def test_the_rank_is_by_cost_for_a_request_and_names_the_new_and_the_gone():
    log = rated(rated(rated(Log(), "1", "large"), "1", "busy"), "1", "old")
    rated(rated(log, "2", "large", words=3000, count=4), "2", "busy", marked=None, count=40)
    record(rated(log, "2", "young"))
    found = [(each["name"], each["cost_outcome"]) for each in rows("compare", "1", "2")]
    assert found == [("large", "dearer"), ("busy", "dearer"), ("young", "new"), ("old", "gone")]


def test_each_sides_plan_is_the_one_that_the_other_reports_give():
    record(rated(rated(Log(), "1", after=400), "2", marked=None))
    [row], text = rows("compare", "1", "2"), run("compare", "1", "2").stdout
    for release, side in (("1", row["before"]), ("2", row["after"])):
        [own] = rows("workloads", "--release", release)
        assert side["plan"] and (side["best_usd"], side["plan"]) == (own["best_usd"], own["plan"])
        best = re.search(r"would have been (\$[\d.]+),", run("why", "--release", release).stdout)[1]
        assert re.search(rf"^{release}: .* would have been {re.escape(best)},", text, re.MULTILINE)


def test_spans_of_time_stand_in_for_releases(store):
    record(mended_grader(count=12, log=broken_grader(log=mended_grader())))
    middle, end = "2026-11-03T09:01:25Z", "2026-11-03T09:02:45Z"
    [row] = rows("compare", f"..{middle}", f"{middle}..{end}")
    assert (row["before"]["requests"], row["after"]["requests"], row["outcome"]) == (8, 8, "worse")
    assert not rows("why")[0]["live"]
    assert "no request lies in" in run("compare", "2020-01-01", f"{middle}..", status=2).stderr
    assert "No turn has a release" in run("compare", "1", "2", status=2).stderr


def test_an_edit_of_the_template_is_shown():
    log = mended_grader(**of("1"))
    record(job(lambda n: [f"{RUBRIC}\nAnswer in French.", payload(n)], log=log, marked=0, **of("2")))
    assert "+ Answer in French." in run("compare", "1", "2").stdout


def test_a_cause_that_is_gone_keeps_its_place_and_its_fix():
    log = mended_grader(log=broken_grader(count=20, **of("1")), **of("2"))
    log.talk(3, change=tick, **of("2")["line"])
    record(log)
    assert [(each["cause"], each["live"]) for each in rows("why")] == [
        ("out_of_order", False),
        ("system_changed", True),
    ]
    assert run("why").stdout.count("Fix:") == 2
    assert "1 more problem: " in run("why", "--limit", "1").stdout


@pytest.mark.parametrize(
    "later",
    [
        lambda log: mended_grader(count=2, log=log, **of("2")),
        lambda log: broken_grader(log=mended_grader(log=log, **of("2")), **of("1")),
    ],
    ids=["too few requests", "a rollback"],
)
def test_a_cause_is_not_called_gone_without_evidence(later):
    record(later(broken_grader(**of("1"))))
    assert rows("why")[0]["live"]


@pytest.mark.parametrize(("count", "has_rate"), [(8, False), (50, True)])
def test_a_daily_rate_needs_a_day(count, has_rate):
    log = Log()
    for _ in range(count):
        broken_grader(count=3, log=log)
        log.now += 3570
    record(log)
    cause = rows("why")[0]
    assert cause["daily_usd"] == (pytest.approx(cause["lost_usd"] / (count - 1) * 24, rel=0.05) if has_rate else None)


def test_a_release_whose_requests_all_failed_has_mended_nothing():
    record(broken_grader(log=broken_grader(**of("1")), **of("2", status=500)))
    [row] = rows("compare", "1", "2")
    assert (row["outcome"], row["findings"]) == ("unknown", [])
    assert "No request matches" in run("why", "--release", "\udcff").stderr
