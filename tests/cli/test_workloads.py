"""What the reports say of loss between requests."""

import pytest

import breakwatch
import breakwatch.testing
from tests.support.chat import prose
from tests.support.hosts import claude
from tests.support.jobs import RUBRIC, broken_grader, job, mended_grader, payload, read_by_provider, request_of
from tests.support.log import Log, clock_log, rows, run, stored

TITLES = f"Write a title for the text.\n{prose('titles', 1200)}"


@pytest.fixture
def two_jobs(store):
    log = job(lambda number: [payload(number), TITLES], count=6, log=broken_grader(), marked=1, system="Be terse.")
    run("import", "-", stdin=log.text())
    return log


def test_each_workload_has_its_own_cause_and_diff(two_jobs):
    grader, titles = rows("why")
    assert (grader["workload_name"], titles["workload_name"]) == (RUBRIC.split(".")[0], TITLES.split(".")[0])
    assert (grader["after"][:8], titles["after"][:9]) == ("Essay 7:", "Essay 13:")
    assert rows("why", "--workload", "a TITLE") == rows("why", "--workload", titles["workload"]) == [titles]
    assert "fits 2 workloads" in run("why", "--workload", "the", status=2).stderr
    assert "no workload is called" in run("turns", "--workload", "nothing", status=2).stderr


def test_the_account_adds_up_to_the_bill(two_jobs):
    for each in rows("workloads"):
        assert each["read"] + each["new"] + each["lost"] + each["unknown"] == each["input"]
        assert each["best_usd"] == pytest.approx(each["input_usd"] - sum(step["saved_usd"] for step in each["plan"]))
    assert sum(each["input"] for each in rows("workloads")) == sum(each["tokens"]["input"] for each in stored())
    assert all(words in run("why").stdout for words in ("paid again", "not known", "input bill"))


def test_a_template_shows_its_parts(two_jobs):
    [grader] = rows("workloads", "grade")
    assert [(part["fixed"], part["marked"]) for part in grader["template"]] == [
        (True, False),
        (False, False),
        (True, True),
    ]
    assert grader["template"][2]["tokens"] == pytest.approx(len(RUBRIC) / 4, rel=0.05)
    text = run("workloads", "grade").stdout
    assert text.index("varies") < text.index("Essay 7:") < text.rindex("Grade the essay") < text.index("marker")


def test_hashes_mode_finds_the_same_loss_and_names_no_text():
    log = broken_grader()
    run("import", "-", "--content", "hashes", stdin=log.text())
    assert [each["tokens"] for each in stored()] == [each["tokens"] for each in log.verdicts()]
    [workload] = rows("workloads")
    shown = "".join(run(*command).stdout for command in (["why"], ["workloads"], ["workloads", workload["workload"]]))
    assert "fixed tokens to claude-sonnet-4-6" in shown
    assert not any(word in shown for word in ("Essay", "rubric"))


@pytest.mark.parametrize("log_of", [lambda: broken_grader(count=2), lambda: mended_grader(log=Log(usage=False))])
def test_too_little_evidence_is_not_called_healthy(log_of):
    run("import", "-", stdin=log_of().text())
    assert "of the input could not be judged" in run("why").stdout


@pytest.mark.parametrize("dialect", ["anthropic", "chat", "gemini", "converse"])
def test_whatif_prices_the_new_order(dialect, tmp_path):
    best = rows("whatif", broken_grader(dialect, 12).save(tmp_path / "log.jsonl"))[0]
    assert best["saved_tokens"] == pytest.approx(read_by_provider(mended_grader(dialect, 12)), rel=0.15)


def test_ignore_names_a_workload_by_id_or_tag(tmp_path):
    path = broken_grader(line={"tags": {"workload": "grader"}}).save(tmp_path / "log.jsonl")
    for name, status in (("grader", 0), (rows("check", path)[0]["workload"], 0), ("titles", 1)):
        run("check", path, "--ignore", name, status=status)


def test_prefixes_does_not_send_a_clock_behind_the_boundary():
    run("import", "-", stdin=clock_log().text())
    text = run("prefixes").stdout
    assert "newest message" in text
    assert "boundary" not in text


def send_essays(client, count):
    for number in range(count):
        client.messages.create(**request_of("anthropic", [payload(number), RUBRIC], marked=1)[1])


def test_one_fault_logs_one_warning(provider, caplog):
    send_essays(breakwatch.wrap(claude(provider)), 20)
    assert breakwatch.flush(30)
    assert len([record for record in caplog.records if "tokens lost" in record.getMessage()]) == 1


def test_the_test_helper_fails_on_a_one_shot_job(provider):
    with breakwatch.testing.watch() as watched:
        send_essays(claude(provider), 3)
    with pytest.raises(AssertionError, match="Fixed text comes after what varies"):
        watched.assert_no_breaks()


def test_an_id_from_a_log_is_kept_only_if_it_is_plain(tmp_path):
    for given, is_kept in (("w0123456789", True), ("\x1b[2J; rm x", False)):
        log, db = mended_grader(line={"breakwatch": {"workload": given}}), tmp_path / f"{is_kept}.db"
        run("import", "-", "--db", db, stdin=log.text())
        [row] = rows("workloads", "--db", db)
        assert (row["workload"] == given, row["workload"].isalnum()) == (is_kept, True)
