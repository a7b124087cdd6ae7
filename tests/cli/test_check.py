import pytest

from tests.support.log import Log, clock_log, rows, run
from tests.support.reads import with_reads


@pytest.fixture
def clocked(tmp_path):
    return clock_log(3).save(tmp_path / "clock.jsonl")


def test_healthy_traffic_passes_and_makes_no_store(tmp_path, db):
    log = Log()
    log.talk(3)
    run("check", log.save(tmp_path / "log.jsonl"), status=0)
    assert not db.exists()


def test_unavoidable_loss_passes(tmp_path):
    log = Log()
    log.talk(2, after=1000)
    assert log.verdicts()[1]["tokens"]["lost"] > 0
    run("check", log.save(tmp_path / "log.jsonl"), status=0)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("", 1),
        ("--ignore system_changed", 0),
        ("--ignore Environment", 0),
        ("--ignore tools_changed", 1),
        ("--max-lost-tokens 100000", 0),
        ("--max-lost-tokens 100", 1),
        ("--max-lost-usd 1", 0),
        ("--max-lost-usd 0.001", 1),
        ("--max-lost-percent 100", 0),
        ("--max-lost-percent 5", 1),
    ],
)
def test_gates(clocked, options, status):
    assert run("check", clocked, *options.split(), status=None).exit_code == status


def test_the_report_shows_the_place_and_the_diff(clocked):
    output = run("check", clocked, status=1).stdout
    assert "A timestamp in system > Environment" in output and "09:00:0" in output


def test_github_annotations_name_file_and_line(clocked):
    lines = [line for line in run("check", clocked, "--format", "github", status=1).stdout.splitlines() if "::" in line]
    assert lines[0].startswith(f"::error file={clocked},line=2")


def test_each_file_is_judged_alone(tmp_path):
    log = clock_log(2)
    for number, line in enumerate(log.text().splitlines()):
        (tmp_path / f"{number}.jsonl").write_text(line)
    run("check", tmp_path / "0.jsonl", tmp_path / "1.jsonl", status=0)


def test_nothing_checked_is_not_called_healthy(tmp_path):
    assert run("check", tmp_path / "missing.jsonl", status=2).stdout == ""


def test_misses_are_shown_with_their_cost_and_do_not_fail_it(tmp_path):
    text = run("check", with_reads([0, 0, 0]).save(tmp_path / "log.jsonl")).stdout
    assert "log.jsonl:3: miss: The provider missed (9,000 tokens, $" in text
    assert "other loss in 2 (15,000 tokens" in text


def test_files_with_no_request_do_not_pass(tmp_path):
    (tmp_path / "empty.jsonl").write_text("\n")
    assert "proves nothing" in run("check", tmp_path / "empty.jsonl", status=2).stderr
    run("check", tmp_path / "empty.jsonl", with_reads([0]).save(tmp_path / "log.jsonl"))


def test_ignore_takes_a_name_with_a_comma_and_says_when_one_matches_nothing(tmp_path):
    log = Log()
    log.talk(2, change=lambda chat, turn: chat.sections.update({"Date, time": f"It is 09:0{turn}:00."}))
    path = log.save(tmp_path / "log.jsonl")
    assert not run("check", path, "--ignore", "Date, time", "--ignore", "race,expired").stderr
    assert "'Dtae' matched no" in run("check", path, "--ignore", "Dtae", status=1).stderr


def test_the_replays_errors_do_not_cancel_out(tmp_path):
    [row, *_] = rows(
        "whatif", with_reads([0, 3000, 12000], "anthropic").save(tmp_path / "log.jsonl"), "--remedy", "sort_tools"
    )
    assert (abs(row["replay_error"]) < 0.1, row["replay_absolute_error"] > 0.3) == (True, True)


def test_requests_that_all_failed_do_not_pass():
    log = Log()
    log.talk(2, status=500)
    assert "every request had failed" in run("check", "-", stdin=log.text(), status=2).stderr
