import pytest

from tests.support.log import Log, clock_log, run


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
    assert run("check", tmp_path / "missing.jsonl", status=2).stdout == "No request was checked.\n"
