"""Every command speaks from one plan, which a large store keeps."""

import re

import pytest

from breakwatch import query
from breakwatch.analysis.planning import kept, planner
from tests.support.billing import Endpoint, conversation, one_shots, text
from tests.support.cache import Cache
from tests.support.chat import Chat, prose
from tests.support.jobs import add, payload
from tests.support.log import Log, clock_log, rows, run

CLAUDE = Endpoint()
USUAL = {"system[0]": "5m", "last": "5m"}


def unread_writes(count=20, start=0, markers=USUAL):
    return CLAUDE.log(one_shots([text("grader", 3000)], [7, 40] * (count // 2), tokens=2000, start=start), markers)


def service():
    """Three workloads, each with a fault of its own."""
    pauses = conversation([f"Answer in French.\n{text('helper', 4000).upper()}"], [500, 2000] * 7, start=0.5)
    return unread_writes() + CLAUDE.log(pauses, USUAL) + clock_log(14).text()


def test_why_workloads_and_whatif_agree_to_the_cent():
    run("import", "-", stdin=service())
    workloads = rows("workloads")
    assert [bool(each["plan"]) for each in workloads] == [True] * 3
    steps = {(each["workload"], step["title"]): step["saved_usd"] for each in workloads for step in each["plan"]}
    assert {(each["workload"], each["title"]): each["saved_usd"] for each in rows("whatif") if each["title"]} == steps
    bill, best, output = (sum(row[key] for row in workloads) for key in ("input_usd", "best_usd", "output_usd"))
    assert bill - best == pytest.approx(sum(steps.values()), abs=1e-5)
    for command in ("why", "whatif"):
        said = " ".join(run(command).stdout.split())
        figures = re.search(r"The bill was \$([\d.]+)[.:].* With \d+ changes it would have been \$([\d.]+),", said)
        assert list(map(float, figures.groups())) == pytest.approx([bill + output, best + output], abs=0.005)
    for each in workloads:
        assert rows("workloads", "--workload", each["workload"])[0]["plan"] == each["plan"]


def test_hashes_mode_gives_the_same_plan(tmp_path):
    plans = {}
    for content in ("text", "hashes"):
        run("import", "-", "--content", content, "--db", tmp_path / content, stdin=service())
        plans[content] = [step for each in rows("workloads", "--db", tmp_path / content) for step in each["plan"]]
    assert len(plans["text"]) >= 3
    for with_text, without in zip(plans["text"], plans["hashes"], strict=True):
        assert all(without[key] == with_text[key] for key in ("remedy", "section", "markers"))
        assert without["saved_usd"] == pytest.approx(with_text["saved_usd"], rel=0.02)


@pytest.mark.parametrize(("log", "status"), [(unread_writes, 0), (lambda: clock_log(14).text(), 1)])
def test_check_prints_the_plan_and_its_exit_status_is_that_of_the_findings(log, status):
    assert "Step 1." in run("check", "-", stdin=log(), status=status).stdout


@pytest.fixture
def plannings(monkeypatch):
    """Counts the times that plans are made, and lets a small store keep them."""
    made, make = [], planner.plans_for
    monkeypatch.setattr(kept, "_MIN_TURNS", 10)
    monkeypatch.setattr(planner, "plans_for", lambda *arguments: made.append(arguments) or make(*arguments))
    return made


def test_plans_are_kept_until_the_traffic_changes(store, plannings):
    run("import", "-", stdin=unread_writes(60))
    [first] = rows("workloads")
    assert first["plan"]
    assert rows("workloads") == [first]
    run("why")
    assert len(plannings) == 1

    run("import", "-", stdin=unread_writes(2, start=1420))
    [grown] = rows("workloads")
    assert len(plannings) == 1
    assert grown["input_usd"] > first["input_usd"]
    assert grown["best_usd"] / grown["input_usd"] == pytest.approx(first["best_usd"] / first["input_usd"])

    run("import", "-", stdin=unread_writes(20, start=1500, markers={"system[0]": "5m"}))
    assert rows("workloads")[0]["plan"] == []
    assert len(plannings) == 2


def test_kept_plans_are_dropped_when_a_little_traffic_comes_much_later(store, plannings):
    for log in (unread_writes(60), unread_writes(2, start=9000)):
        run("import", "-", stdin=log)
        run("why")
    assert len(plannings) == 2


def test_one_fault_in_six_rubrics_of_a_batch_job_is_one_problem():
    log, rubrics = Log(), [f"Judge criterion {number}.\n{prose(number, 1500)}" for number in range(6)]
    for number in range(72):
        add(log, [rubrics[number % 6], payload(number)], marked=0, line={"after": 70})
    run("import", "-", stdin=log.text())
    assert len([row for row in rows("why") if row["cause"] == "expired"]) == 6
    [problem] = query.report()["problems"]
    assert len(problem["workloads"]) == 6


def test_the_providers_misses_in_five_workloads_are_one_problem():
    log = Log("chat")
    for number in range(5):
        tags = {"workload": f"job {number}"}
        chat = log.talk(6, Chat({"Role": prose(number, 1500)}, {}).ask(prose(("first", number))).ask(), tags=tags)
        log.cache = Cache()
        log.talk(3, chat, tags=tags)
    run("import", "-", stdin=log.text())
    assert len([row for row in rows("why") if row["cause"] == "provider_miss"]) == 5
    assert [len(problem["workloads"]) for problem in query.report()["problems"]] == [5]
