import pytest

from breakwatch.cli.main import cli
from tests.support.chat import Chat, prose
from tests.support.log import Log, clock_log, rows, run, tick
from tests.support.mixed import mixed_log


def load(log, *options):
    run("import", "-", *options, stdin=log.text())


def test_why_ranks_causes_by_money_and_accounts_for_every_lost_token():
    load(log := mixed_log())
    causes = rows("why")
    assert [each["lost_usd"] for each in causes] == sorted((each["lost_usd"] for each in causes), reverse=True)
    assert (causes[0]["pattern"], causes[0]["section"], causes[0]["turns"]) == ("timestamp", "system > Environment", 3)
    assert sum(each["lost_tokens"] for each in causes) == sum(each["tokens"]["lost"] for each in log.verdicts())


def test_why_gives_the_place_the_text_the_cost_and_the_fix():
    load(clock_log(4))
    output = run("why").stdout
    for part in ("A timestamp in system > Environment", "09:00:02", "09:00:03", "tokens", "$0.0", "newest"):
        assert part in output


def test_since_counts_only_later_turns():
    load(clock_log(4))
    assert rows("why", "--since", "2026-11-03T09:00:35Z")[0]["turns"] == 1
    assert "--since" in run("why", "--since", "soon", status=2).stderr


def test_why_says_which_release_brought_a_cause():
    log = Log()
    chat = log.talk(2)
    load(log, "--service", "api", "--release", "v1")
    log.lines.clear()
    log.talk(2, chat, tick)
    load(log, "--service", "api", "--release", "v2")
    assert "new in v2" in run("why").stdout
    assert rows("why", "--release", "v1") == rows("why", "--service", "other") == []


def test_an_unknown_price_is_said():
    log = Log()
    log.talk(2, Chat(model="claude-unheard-of"), tick)
    load(log)
    assert "price unknown" in run("why").stdout


def test_show_sets_sections_against_the_parent():
    load(clock_log(2))
    lines = run("show", 2).stdout.splitlines()
    assert any("Environment" in line and "changed" in line for line in lines)
    assert "no turn" in run("show", 99, status=2).stderr.lower()


def test_prefixes_names_the_sections_that_split_an_agent():
    log = Log()
    for flags in ("aa", "ab", "ba", "bb"):
        chat = Chat().ask(f"Question {flags}.")
        chat.sections |= {"Beta": f"Flag {flags[0]}.", "Voice": f"Flag {flags[1]}."}
        log.send(chat)
    load(log)
    assert len({each["static_hash"] for each in rows("prefixes")}) == 4
    output = run("prefixes").stdout
    assert "Beta" in output and "Voice" in output and "Rules" not in output


def test_prefixes_points_out_a_clock_that_has_not_broken_anything_yet():
    log = Log()
    log.talk(2, change=lambda chat, turn: tick(chat, 0))
    load(log)
    assert "Environment" in run("prefixes").stdout
    assert rows("why") == []


@pytest.mark.parametrize("command", ["why", "turns", "show 2 --all", "prefixes", "whatif", "check -"])
def test_prompt_text_stays_text(command):
    hostile = "[/INST] [bold]\x1b[31m\x1b]0;x\x07\u202e"
    log = Log()
    log.talk(3, change=lambda chat, turn: chat.sections.update({hostile: f"{hostile} {'abc'[turn]} {prose(1)}"}))
    load(log, "--service", hostile)
    output = run(*command.split(), stdin=log.text(), status=None).output
    assert not {"\x1b", "\x07", "\u202e"} & set(output)
    assert "[/INST] [bold]\\x1b[" in output


@pytest.mark.parametrize("command", ["why", "turns", "prefixes", "whatif", "export"])
def test_with_no_store_a_command_says_how_to_start_and_makes_none(command, db):
    assert "breakwatch.wrap" in run(command, status=None).stderr
    assert not db.exists()


@pytest.mark.parametrize("command", cli.list_commands(None))
def test_every_command_has_help(command):
    assert f"{command} [OPTIONS]" in run(command, "--help").stdout
