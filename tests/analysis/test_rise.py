"""Why the bill jumped: when, by which parts, and who did it."""

import random
import time
from datetime import datetime, timedelta

import pytest

from benchmarks.rises import share_reported
from breakwatch import query
from tests.support.chat import prose
from tests.support.days import DAY, Days, date_of, flooded, usd_of
from tests.support.log import START, rows, run

CHANGES = {
    "requests": ({"requests": 100}, "more requests"),
    "duplicates": ({"copies": 4}, "duplicates"),
    "size": ({"words": 2000}, "larger prompts"),
    "model": ({"model": "claude-opus-4-1"}, "a dearer model"),
    "caching": ({"is_broken": True}, "worse caching"),
    "answers": ({"answer": 900}, "longer answers"),
}


def parts_of(rise):
    return {part["part"]: part for part in rise["parts"]}


@pytest.mark.parametrize("part", CHANGES)
def test_a_rise_with_one_reason_is_put_down_to_it_and_to_its_release(tmp_path, part):
    change, label = CHANGES[part]
    days = Days().day(3, requests=40).day(release="v2", **{"requests": 40, **change}).imported(tmp_path)
    rise, extra = query.report()["rise"], days.spent[3] - sum(days.spent[:3]) / 3
    assert datetime.fromisoformat(rise["began"]) == START + timedelta(3)
    assert rise["after_usd"] - rise["before_usd"] == pytest.approx(extra, abs=1e-5)
    assert sum(found["usd"] for found in rise["parts"]) == pytest.approx(extra, abs=1e-5)
    assert parts_of(rise)[part]["usd"] == pytest.approx(extra, rel=0.08)
    assert parts_of(rise)[part]["release"] == "v2"
    assert not [found for found in rise["parts"] if found["tag"]]
    first, second = run("why").stdout.splitlines()[:2]
    assert first.startswith("Spend rose from $")
    assert label in second


def test_a_flood_is_put_down_to_its_tenant_and_not_to_the_cache(tmp_path, store):
    flooded().imported(tmp_path)
    report = query.report()
    assert (report["rise"]["parts"][0]["part"], report["rise"]["parts"][0]["tag"]) == (
        "duplicates",
        {"tenant": "hooli"},
    )
    assert [(problem["turns"], problem["aim"][:4]) for problem in report["problems"] if problem["aim"]] == [
        (58, "Stop")
    ]
    for text in (run("why").stdout, run("compare", date_of(2), date_of(3)).stdout):
        assert "duplicates" in (line := text.splitlines()[1])
        assert "from tenant=hooli" in line


def test_two_reasons_in_two_workloads_are_told_apart(tmp_path):
    days, other = Days(), {"rubric": f"You review contracts.\n{prose('contracts', 1500)}"}
    for _ in range(3):
        days.day().grade(**other)
    days.day(is_broken=True, release="v2").grade(**other).grade(1, copies=25, tags={"tenant": "hooli"}, **other)
    days.imported(tmp_path)
    parts, names = parts_of(query.report()["rise"]), {row["workload"]: row["name"] for row in query.workloads()}
    assert "contract" in names[parts["duplicates"]["workload"]]
    assert "contract" not in names[parts["caching"]["workload"]]
    assert [parts[name]["release"] for name in ("caching", "duplicates")] == ["v2", None]


def test_a_tag_value_that_always_had_the_traffic_is_not_blamed(tmp_path):
    tags = {"tags": {"region": "eu"}}
    Days().day(3, **tags).day(requests=40, **tags).imported(tmp_path)
    assert parts_of(query.report()["rise"])["requests"]["tag"] is None


def test_the_printed_parts_add_up_to_the_printed_rise(tmp_path):
    Days().day(3).day(requests=25, words=700, answer=333, copies=2, model="claude-opus-4-1").imported(tmp_path)
    headline, *lines = run("why").stdout.split("\n\n")[0].splitlines()
    was, now = (float(word[1:]) for word in headline.split() if word[0] == "$")
    assert len(lines) >= 5
    assert sum(float(line.split()[0].replace("$", "")) for line in lines) == pytest.approx(now - was)


def test_a_rise_that_is_over_says_so(tmp_path):
    Days().day(4, requests=40).grade(1, copies=36, tags={"tenant": "hooli"}).day(requests=40).imported(tmp_path)
    assert query.report()["rise"]["ended"] == date_of(3)
    assert "It fell again after" in run("why").stdout.splitlines()[0]


def test_a_flood_is_told_when_the_days_show_no_rise(tmp_path):
    Days().day(2).grade(2, copies=30, tags={"tenant": "hooli"}).day().imported(tmp_path)
    for scope in ({}, {"since": date_of(1)}, {"tags": {"tenant": "hooli"}}):
        report = query.report(**scope)
        assert (report["rise"], report["problems"][0]["turns"], report["problems"][0]["aim"][:4]) == (None, 58, "Stop")
    assert "from tenant=hooli" in run("why").stdout


def test_a_flood_does_not_make_its_payload_look_like_fixed_text(tmp_path):
    flooded().imported(tmp_path)
    assert [line.split()[0] for line in run("workloads", "essay").stdout.splitlines() if "Essay " in line] == ["varies"]


def test_a_job_that_always_sends_each_request_three_times_has_no_flood(tmp_path):
    Days().day(4, copies=3).imported(tmp_path)
    assert "duplicates" not in [row["cause"] for row in query.why()]


def test_a_tenant_is_not_blamed_for_all_of_a_flood_that_it_shares(tmp_path):
    flooded().grade(1, copies=25, tags={"tenant": "umbrella"}).imported(tmp_path)
    assert run("why").stdout.count("mostly from tenant=hooli") == 2


def test_the_hits_of_a_flood_mend_no_fault(tmp_path):
    Days().day(4, is_broken=True).grade(2, copies=30, is_broken=True, tags={"tenant": "hooli"}).imported(tmp_path)
    report = query.report()
    assert [(problem["live"], bool(problem["saved_usd"])) for problem in report["problems"]] == [(True, True)] * 2
    assert not report["delivered"]


def earlier_fault():
    return Days().day(3, is_broken=True).day(3, release="v2").day(2, is_broken=True, release="v3")


def earlier_flood():
    return flooded().day(2, release="v2").day(2, is_broken=True, release="v3")


def earlier_rise():
    return Days().day(3).day(3, requests=24).day(2, requests=24, model="claude-opus-4-1", release="v3")


@pytest.mark.parametrize("days", [earlier_fault, earlier_flood, earlier_rise])
def test_what_came_before_neither_hides_a_rise_nor_moves_its_start(tmp_path, days):
    days().imported(tmp_path)
    rise = query.report()["rise"]
    assert (datetime.fromisoformat(rise["began"]), rise["parts"][0]["release"]) == (START + timedelta(6), "v3")


def test_a_release_is_not_blamed_if_it_ran_at_the_old_cost_or_one_comes_every_day(tmp_path):
    daily = Days()
    for number in range(7):
        daily.day(release=f"v{number}", requests=12 if number < 5 else 40)
    innocent = Days().day(4).day(2, release="v2").day(2, release="v2", words=3000)
    for name, days in {"requests": daily, "size": innocent}.items():
        days.imported(tmp_path, "--db", tmp_path / name)
        parts = query.report(db=tmp_path / name)["rise"]["parts"]
        assert parts[0]["part"] == name
        assert [part for part in parts if part["release"] or part["tag"]] == []


def test_a_slow_drift_is_a_rise(tmp_path):
    days = Days()
    for number in range(14):
        days.day(words=int(200 * 1.28**number))
    days.imported(tmp_path)
    assert query.report()["rise"]["parts"][0]["part"] == "size"


def test_compare_holds_a_part_of_a_day_and_an_idle_weekend_against_whole_days(tmp_path):
    days = Days()
    for number in range(8):
        days.day(requests=0)
        for hour in range(0 if number in (4, 5) else 6):
            days.now = number * DAY + hour * 3600
            days.grade(3, release="v2" if number == 7 and hour > 3 else "v1")
    days.imported(tmp_path)
    [row] = rows("compare", "v1", "v2")
    assert row["spend_moved_usd"]["requests"] == pytest.approx(0, abs=days.spent[0] / 100)


def test_compare_does_not_call_requests_without_a_price_fewer_requests(tmp_path):
    days = Days().day(2).day(2, release="v2")
    for line in days.lines[24:]:
        line["request"]["model"] = line["response"]["model"] = "claude-unheard-of"
    days.imported(tmp_path)
    text = run("compare", "v1", "v2").stdout
    assert text.startswith("Spend is not compared")
    assert "fewer requests" not in text
    assert [row["spend_moved_usd"] for row in rows("compare", "v1", "v2")] == [None]


def test_a_day_that_is_not_over_is_held_against_the_same_hours(tmp_path):
    def morning_and_evening(days):
        days.day().now += 6 * 3600
        return days.grade(40)

    days = Days()
    for _ in range(3):
        morning_and_evening(days)
    days.day(copies=6).imported(tmp_path)
    assert days.spent[3] < 1.5 * days.spent[2]
    rise = query.report()["rise"]
    assert rise["after_usd"] > 3 * rise["before_usd"]
    assert " by " in run("why").stdout.splitlines()[0]


@pytest.fixture
def zone(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", request.param)
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize("zone", ["Asia/Kolkata", "America/St_Johns", "Pacific/Marquesas"], indirect=True)
def test_a_zone_that_is_half_an_hour_off_does_not_change_the_rise(tmp_path, zone):
    """In the Marquesas, midnight falls within the hour of these requests."""
    days = Days()
    for copies in (1, 1, 1, 5):
        days.day(requests=0).now += 2400
        days.grade(copies=copies)
    days.imported(tmp_path)
    rise = query.report()["rise"]
    assert (rise["before_usd"], rise["after_usd"]) == pytest.approx((days.spent[2], days.spent[3]), rel=0.01)
    assert datetime.fromisoformat(rise["began"]) == START + timedelta(3)


@pytest.mark.parametrize(
    "counts", [(12, 12, 12, 12), (12, 30), (10, 14, 11, 15), (30, 30, 30, 10), (30, 30, 30, 30, 5, 5, 30)], ids=str
)
def test_ordinary_days_and_too_few_days_are_no_rise(tmp_path, counts):
    days = Days()
    for count in counts:
        days.day(requests=count)
    days.imported(tmp_path)
    assert query.report()["rise"] is None


@pytest.mark.parametrize("count", [10, 21])
def test_noise_and_weekends_are_seldom_taken_for_a_rise_and_a_doubling_is_found(count):
    assert share_reported(count, 0.1, trials=100) <= 0.02
    assert share_reported(count, 0.1, busier=2, trials=100) >= 0.9
    assert share_reported(count, 0.3, dearer=2, trials=100) >= 0.8


@pytest.mark.parametrize(
    ("monday", "part"), [({}, None), ({"is_broken": True}, "caching"), ({"copies": 4}, "duplicates")], ids=str
)
def test_after_a_quiet_weekend_a_monday_is_a_rise_only_by_more_than_its_requests(tmp_path, monday, part):
    Days().day(4, requests=0).day(2).day(requests=60, **monday).imported(tmp_path)
    rise = query.report()["rise"]
    assert (rise and rise["parts"][0]["part"]) == part


def test_compare_hides_no_large_change_among_many_workloads(tmp_path):
    days, jobs = Days(), [{"rubric": prose(job, 1200), "tags": {"workload": f"job {job:02}"}} for job in range(14)]
    for release in ("v1", "v2"):
        days.day(requests=0)
        for at, job in enumerate(jobs):
            days.grade(20 if release == "v2" and at > 3 else 3, release=release, **job)
    days.imported(tmp_path)
    text = run("compare", "v1", "v2").stdout
    assert [at for at in range(14) if f"job {at:02}" in text] == list(range(4, 14))
    assert "4 more workloads that hardly changed" in text
    moved = sum(sum(row["spend_moved_usd"].values()) for row in rows("compare", "v1", "v2"))
    assert moved == pytest.approx(days.spent[1] - days.spent[0], abs=1e-4)


def erratic_days(seed):
    """Two jobs at odd hours, with new releases, floods and failures."""
    chance, days, habits = random.Random(seed), Days(), {}
    for number in range(chance.randint(2, 16)):
        days.day(requests=0)
        if chance.random() < 0.3:
            habits |= chance.choice([{"words": 1500}, {"answer": 900}, {"is_broken": True}, {"is_broken": False}])
            habits["release"] = f"v{number}"
        for _ in range(chance.choice([0, 1, 1, 2])):
            days.now += chance.randint(0, 40_000)
            rubric, copies = prose(chance.randrange(2), 1200), chance.choice([1, 1, 1, 12])
            days.grade(chance.choice([1, 3, 6]), rubric=rubric, copies=copies, **habits)
    for line in chance.sample(days.lines, len(days.lines) // 20):
        line.update(status=529, response={"type": "error"})
    return days


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata"], indirect=True)
@pytest.mark.parametrize("seed", range(6))
def test_on_erratic_days_a_rise_is_one_and_its_parts_add_up(tmp_path, zone, seed):
    days = erratic_days(seed).day(copies=8).imported(tmp_path)
    report, spent = query.report(), sum(usd_of(line) for line in days.lines if "status" not in line)
    assert report["input_usd"] + report["output_usd"] == pytest.approx(spent, abs=1e-5)
    if rise := report["rise"]:
        assert sum(part["usd"] for part in rise["parts"]) == pytest.approx(
            rise["after_usd"] - rise["before_usd"], abs=1e-5
        )
        assert rise["after_usd"] > rise["before_usd"]
