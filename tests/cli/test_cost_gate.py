"""`compare --max-increase-percent`, and the recipes that use it."""

import os
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from breakwatch import query
from breakwatch.core.settings import current
from breakwatch.runtime.pipeline import Pipeline
from breakwatch.storage import Gap
from tests.support.chat import prose
from tests.support.jobs import RUBRIC, add, broken_grader, job, mended_grader, payload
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


@pytest.mark.parametrize("change", [{"count": 1}, {"count": 2}], ids=str)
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
    assert "--rules gives a model a price" in run("compare", *saved(before, mended_grader()), *LIMIT, status=2).stderr


def uneven(count, texts_of=lambda essay: [RUBRIC, essay], marked=0, **options):
    """The payloads differ so much that no average of them proves anything."""
    log = Log()
    for number in range(count):
        add(log, texts_of(payload(number, 6000 if number in (2, 5) else 20)), marked=marked, **options)
    return log


def test_noise_excuses_neither_a_price_nor_an_avoidable_loss():
    before = uneven(8, model="claude-sonnet-4-5")
    assert gates(before, uneven(9, model="claude-opus-4-5"), 1) == ["failed"]
    assert gates(before, uneven(9, lambda essay: [essay, RUBRIC], 1, model="claude-sonnet-4-5"), 1) == ["failed"]
    assert gates(before, uneven(9, model="claude-sonnet-4-5"), 0) == ["passed"]


def test_a_rise_within_the_noise_is_not_a_pass():
    assert gates(uneven(5), uneven(6), 2) == ["unknown"]
    with pytest.raises(ValueError, match="other payloads could explain"):
        query.compare("./a.jsonl", "./b.jsonl", max_increase_percent=10)


@pytest.mark.parametrize("line", [{"after": 400}, {"after": 0.01}], ids=["pauses", "a fan-out"])
def test_a_rise_from_the_pace_is_not_a_pass(line):
    after = mended_grader(line=line)
    for sent in after.lines:
        sent["response"]["usage"] = after.lines[0]["response"]["usage"] | {"input_tokens": 300}
    after.lines[-1]["response"]["usage"]["input_tokens"] += 1
    assert gates(mended_grader(), after, 2) == ["unknown"]


def test_a_rise_from_longer_conversations_is_not_a_pass():
    assert gates(talk(30), talk(120), 2) == ["unknown"]


def test_more_requests_do_not_hide_a_dearer_model():
    before, after = mended_grader(count=2, model="claude-sonnet-4-5"), mended_grader(count=30, model="claude-opus-4-5")
    [row] = rows("compare", *saved(before, after), *LIMIT, status=1)
    assert row["change_percent"] < 0


def test_a_mocks_usage_does_not_hide_a_longer_prompt():
    sides = mended_grader(), job(lambda n: [f"{RUBRIC}\n{prose('more', 2500)}", payload(n)], marked=0)
    for line in (*sides[0].lines, *sides[1].lines):
        line["response"]["usage"] = {"input_tokens": 10}
    assert gates(*sides, 1) == ["failed"]
    assert gates(mended_grader(), sides[0], 2) == ["unknown"]


def test_requests_with_no_price_are_not_left_out_of_a_workload():
    tagged = {"line": {"tags": {"workload": "grader"}}}
    after = mended_grader(log=mended_grader(**tagged), model="claude-unheard-of", **tagged)
    assert gates(mended_grader(**tagged), after, 2) == ["unknown"]
    assert gates(after, after, 0) == ["passed"]


def test_a_workload_whose_later_requests_failed_is_not_a_pass():
    after = mended_grader(log=titles(), line={"status": 500, "tags": {"workload": "grader"}})
    before = mended_grader(log=titles(), line={"tags": {"workload": "grader"}})
    assert sorted(gates(before, after, 2)) == ["passed", "unknown"]


def test_a_new_workload_must_fit_in_the_limit_or_be_ignored():
    with_side_request = job(lambda n: ["Name this chat."], count=1, log=titles(), system="You name chats.")
    assert sorted(gates(titles(), with_side_request, 0)) == ["passed", "skipped"]
    said = run("compare", *saved(titles(), mended_grader(log=titles())), *LIMIT, status=2).stderr
    run("compare", "a.jsonl", "b.jsonl", *LIMIT, "--ignore", re.search(r"--ignore (\w+)", said)[1], status=0)
    assert "because it is gone" in run("compare", "b.jsonl", "a.jsonl", *LIMIT).stdout


def test_a_rewritten_job_is_held_against_the_one_that_is_gone():
    rewritten = job(lambda n: [prose("other rubric", 6000), payload(n)], log=titles(), marked=0)
    said = run("compare", *saved(mended_grader(log=titles()), rewritten), *LIMIT, status=1).stdout
    assert "taken for a rewrite of" in said
    run("compare", "b.jsonl", "a.jsonl", *LIMIT, status=0)


def test_a_failure_outranks_a_doubt():
    assert sorted(gates(mended_grader(), titles(broken_grader()), 1)) == ["failed", "unknown"]


@pytest.mark.parametrize(("dropped_at", "status"), [(-9000, 0), (1040, 2), (9000, 0)])
def test_requests_that_the_store_lacks_count_only_in_a_sides_time(dropped_at, status):
    log = mended_grader()
    run("import", "-", "--release", "old", stdin=log.text())
    log.now = 1000
    later = mended_grader(log=log).text().splitlines()[8:]
    run("import", "-", "--release", "new", stdin="\n".join(later))
    pipeline, at = Pipeline(current()), START.timestamp() + dropped_at
    pipeline.record([], [Gap("dropped", "the queue was full", 3, at, at)])
    pipeline.database.close()
    said = run("compare", "old", "new", *LIMIT, status=status).stderr
    assert ("The later side lacks at least 3 requests" in said) == bool(status)


def test_it_refuses_when_there_is_nothing_to_compare():
    other = mended_grader(count=1, system="You grade essays.")
    assert "no workload in common" in run("compare", *saved(titles(), other), *LIMIT, status=2).stderr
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
