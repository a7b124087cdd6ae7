import subprocess

from tests.support.log import COMMAND, stored


def demo(*args):
    return subprocess.run([*COMMAND, "demo", *args], capture_output=True, text=True, check=True)


def test_the_demo_says_that_it_is_simulated_and_leaves_the_users_store_alone(db):
    done = demo()
    for part in ("simulated", "A timestamp in system > Environment", "breakwatch tui --db"):
        assert part in done.stdout
    assert not done.stderr and not db.exists()


def test_the_demo_runs_into_several_kinds_of_break(db):
    demo("--db", db)
    causes = {finding["cause"] for each in stored() for finding in each["findings"]}
    assert causes >= {"system_changed", "tools_changed", "model_changed", "out_of_order"}


def test_the_rebuilt_agent_has_no_avoidable_break(db):
    assert demo("--fixed", "--db", db).stdout.count("$") >= 2
    verdicts = stored()
    assert len(verdicts) > 30
    assert [finding for each in verdicts for finding in each["findings"] if finding["avoidable"]] == []
