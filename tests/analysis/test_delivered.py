"""What a fix promised, beside what it delivered."""

import pytest

from breakwatch import query
from breakwatch.analysis.planning import sampling
from tests.support.days import Days, usd_of
from tests.support.jobs import RUBRIC, job, mended_grader, payload
from tests.support.log import run


def input_usd(lines):
    return sum(usd_of(line) - line["response"]["usage"]["output_tokens"] * 15e-6 for line in lines) / len(lines)


def test_the_report_leads_with_the_promise_that_was_made_and_the_saving_that_came(tmp_path, store):
    days = Days().day(2, requests=20, is_broken=True).imported(tmp_path)
    before = query.report()
    assert not before["delivered"]
    days.day(2, requests=20, release="v2").imported(tmp_path)
    [delivery] = query.report()["delivered"]
    assert delivery["promised"] == pytest.approx(1 - before["best_usd"] / before["input_usd"], abs=0.001)
    assert delivery["delivered"] == pytest.approx(1 - input_usd(days.lines[40:]) / input_usd(days.lines[:40]), abs=0.01)
    assert (delivery["release"], delivery["requests"]) == ("v2", 40)
    text = run("why").stdout
    assert text.startswith("A fix worked: it promised to save")
    assert "No change was found" not in text
    assert "0 changes" not in text


def test_the_sound_release_before_a_fault_does_not_water_down_its_fix(tmp_path):
    days = Days().day(requests=20).grade(20, is_broken=True, release="v2").grade(20, release="v3").imported(tmp_path)
    [before] = query.workloads(release="v2")
    [delivery] = query.report()["delivered"]
    saved = 1 - input_usd(days.lines[40:]) / input_usd(days.lines[20:40])
    promised = 1 - before["best_usd"] / before["input_usd"]
    assert (delivery["promised"], delivery["delivered"]) == pytest.approx((promised, saved), abs=0.005)


def test_a_fix_that_saves_less_than_it_promised_says_so(tmp_path):
    days = Days().day(2, requests=20, is_broken=True)
    for _ in range(2):
        days.day(requests=0)
        for _ in range(10):
            days.grade(2, release="v2").now += 4000
    days.imported(tmp_path)
    [delivery] = query.report()["delivered"]
    assert delivery["delivered"] == pytest.approx(1 - input_usd(days.lines[40:]) / input_usd(days.lines[:40]), abs=0.01)
    assert run("why").stdout.startswith("A fix fell short")


def test_a_cheaper_model_is_not_counted_as_the_saving_of_a_fix(tmp_path):
    saved = []
    for name, model in {"same": None, "dearer": "claude-opus-4-1"}.items():
        days = Days().day(2, requests=20, is_broken=True, model=model).day(2, requests=20, release="v2")
        days.imported(tmp_path, "--db", tmp_path / name)
        saved += [delivery["delivered"] for delivery in query.report(db=tmp_path / name)["delivered"]]
    assert saved[1] == pytest.approx(saved[0], abs=0.01)


@pytest.mark.parametrize("later", [{"is_broken": True, "words": 50}, {"is_broken": True, "requests": 8}], ids=str)
def test_a_lower_bill_with_the_fault_still_there_is_no_delivery(tmp_path, later):
    Days().day(2, requests=20, is_broken=True).day(2, **{"requests": 20, "release": "v2", **later}).imported(tmp_path)
    assert not query.report()["delivered"]


def test_a_fix_is_found_when_the_plans_sample_no_longer_reaches_back_to_it(tmp_path, monkeypatch):
    Days().day(2, requests=20, is_broken=True).day(3, requests=20, release="v2").imported(tmp_path)
    monkeypatch.setattr(sampling, "_MOST", 30)
    [delivery] = query.report()["delivered"]
    assert (delivery["release"], delivery["requests"]) == ("v2", 60)


def test_a_marker_that_was_added_is_a_fix(tmp_path):
    log = job(lambda number: [RUBRIC, payload(number)], count=20)
    run("import", "-", stdin=mended_grader(count=20, log=log).text())
    [delivery] = query.report()["delivered"]
    before, since = log.lines[: -delivery["requests"]], log.lines[-delivery["requests"] :]
    assert delivery["delivered"] == pytest.approx(1 - input_usd(since) / input_usd(before), abs=0.01)
