"""`compare --max-increase-percent`, and the recipes that use it."""

import os
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from tests.support.chat import prose
from tests.support.jobs import RUBRIC, broken_grader, job, mended_grader, payload
from tests.support.log import ROOT, START, Log, clock_log, rows, run

PAGE = (ROOT / "docs/telemetry.md").read_text()
LIMIT = "--max-increase-percent", 10


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(before, after):
    return before.save(Path("a.jsonl")), after.save(Path("b.jsonl"))


def gates(before, after, status):
    return [row["gate"] for row in rows("compare", *saved(before, after), *LIMIT, status=status)]


def titles(log=None, **options):
    return job(lambda n: [prose("titles", 1200), payload(n)], log=log, marked=0, **options)


def talk(turns):
    log = Log()
    log.talk(turns)
    return log


def test_a_reordered_template_fails_and_its_mending_passes():
    [row] = rows("compare", *saved(mended_grader(), broken_grader()), *LIMIT, status=1)
    assert (row["gate"], row["gate_unit"], row["findings"][0]["change"]) == ("failed", "usd", "came")
    assert gates(broken_grader(), mended_grader(), 0) == ["passed"]


def test_an_edited_template_is_paired_whatever_the_order_of_the_jobs():
    longer = job(lambda n: [f"Be strict.\n{RUBRIC}\n{prose('more', 2500)}", payload(n)], log=titles(), marked=0)
    assert gates(titles(mended_grader()), longer, 1) == ["failed", "passed"]


def test_one_side_does_not_warm_the_other():
    [row] = rows("compare", *saved(mended_grader(log=Log(usage=False)), mended_grader(log=Log(usage=False))), *LIMIT)
    assert (row["change_percent"], row["gate_percent"], row["findings"]) == (0, 0, [])


@pytest.mark.parametrize("change", [{"count": 1}, {"count": 2}, {"count": 20, "line": {"after": 400}}], ids=str)
def test_first_writes_raise_no_alarm(change):
    assert gates(mended_grader(count=20), mended_grader(**change), 0) == ["traffic"]


def test_the_length_of_a_conversation_raises_no_alarm():
    assert gates(talk(12), talk(2), 0) == ["traffic"]


def test_a_few_requests_can_still_fail():
    assert gates(mended_grader(count=20), broken_grader(count=3), 1) == ["failed"]


def test_tokens_stand_in_for_one_unpriced_model_only():
    before = mended_grader(model="claude-unheard-of")
    [row] = rows("compare", *saved(before, broken_grader(model="claude-unheard-of")), *LIMIT, status=1)
    assert row["gate_unit"] == "tokens"
    assert "nothing to compare" in run("compare", *saved(before, mended_grader()), *LIMIT, status=2).stderr


def test_new_and_gone_workloads_are_named():
    assert "because it is new" in run("compare", *saved(titles(), mended_grader(log=titles())), *LIMIT).stdout
    assert "because it is gone" in run("compare", "b.jsonl", "a.jsonl", *LIMIT).stdout


def test_it_refuses_when_there_is_nothing_to_compare():
    assert "no workload in common" in run("compare", *saved(titles(), mended_grader()), *LIMIT, status=2).stderr
    assert "b.jsonl holds no request" in run("compare", *saved(titles(), Log()), *LIMIT, status=2).stderr
    assert "No file is called 'c.jsonl'" in run("compare", "a.jsonl", "c.jsonl", status=2).stderr
    Path("b.jsonl").write_text(titles().text() + "{broken\n")
    assert "b.jsonl:9: " in run("compare", "a.jsonl", "b.jsonl", status=2).stderr


def test_a_release_goes_before_a_file_of_its_name():
    run("import", "-", "--release", "main", stdin=mended_grader().text())
    broken_grader().save(Path("main"))
    run("compare", "main", "main", *LIMIT, status=0)
    run("compare", "main", "./main", *LIMIT, status=1)


def test_check_prints_one_annotation_for_a_cause():
    output = run("check", *saved(clock_log(6), clock_log(4)), "--format", "github", status=1).stdout
    [annotation] = [line for line in output.splitlines() if line.startswith("::")]
    assert "tokens lost in 8 requests" in annotation


def shell(script, **env):
    env = os.environ | env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(["bash", "-eo", "pipefail", "-c", script], capture_output=True, text=True, env=env)


EVALS = """
import json, httpx
for line in map(json.loads, open("calls.jsonl")):
    transport = httpx.MockTransport(lambda request: httpx.Response(200, json=line["response"]))
    httpx.Client(transport=transport).post(line["url"], json=line["request"])
"""


def test_the_github_recipe():
    workflow = yaml.safe_load(re.search(r"```yaml\n(on: .*?)```", PAGE, re.S)[1])
    record, compare = (step["run"] for step in workflow["jobs"]["cost"]["steps"] if "name" in step)
    for side, log in (("base", mended_grader()), ("branch", broken_grader())):
        Path(side).mkdir()
        log.save(Path(side, "calls.jsonl"))
        Path(side, "evals.py").write_text(EVALS)
    assert (done := shell(record)).returncode == 0, done.stderr
    assert (done := shell(compare, GITHUB_STEP_SUMMARY="summary.md")).returncode == 1, done.stdout
    assert "    FAILED: 1 of 1 workload rose by more than 10%." in Path("summary.md").read_text()


@pytest.mark.parametrize(("yesterday", "is_mailed"), [(mended_grader, False), (broken_grader, True)])
def test_the_cron_recipe(yesterday, is_mailed):
    log = Log()
    log.now = (datetime.now(UTC) - START).total_seconds() - 36 * 3600
    mended_grader(log=log).now += 24 * 3600
    run("import", "-", stdin=yesterday(log=log).text())
    mail = shell(re.search(r"```crontab\n0 0 \* \* \* (.*)", PAGE)[1]).stdout
    assert "FAILED" in mail if is_mailed else mail == ""
