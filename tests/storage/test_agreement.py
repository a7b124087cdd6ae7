"""However traffic reaches a store, it gets the verdicts that `check` gives."""

import json
import random
import subprocess

import pytest

import breakwatch
from tests.support.chat import DIALECTS, Chat
from tests.support.hosts import claude, recorded
from tests.support.jobs import broken_grader, mended_grader, payload
from tests.support.log import CLOCK, COMMAND, Log, blame, clock_log, rows, run, statuses, stored, tick
from tests.support.mixed import comparable, mixed_log


def import_elsewhere(lines, *options):
    text = "".join(json.dumps(line) + "\n" for line in lines)
    subprocess.run([*COMMAND, "import", "-", *options], input=text, text=True, check=True, capture_output=True)


def test_import_gives_the_verdicts_of_check(store):
    log = mixed_log()
    run("import", "-", stdin=log.text())
    assert stored() == comparable(log.verdicts())
    assert {"hit", "cold", "break"} <= set(statuses(stored()))


@pytest.mark.parametrize("cut", [1, 6, 9])
def test_two_halves_by_two_processes(store, cut):
    log = mixed_log()
    import_elsewhere(log.lines[:cut])
    import_elsewhere(log.lines[cut:])
    assert stored() == comparable(log.verdicts())


def test_importing_twice_adds_nothing(store):
    log = mixed_log()
    log.lines.append(log.lines[-1])  # an equal line is another request
    [first], [second] = (json.loads(f"[{run('import', '-', '--json', stdin=log.text()).stdout}]") for _ in range(2))
    assert (first["added"], second["added"], second["already_stored"]) == (len(log.lines), 0, len(log.lines))
    assert len(stored()) == len(log.lines)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_an_export_gives_the_stored_verdicts(store, dialect, tmp_path):
    log = Log(dialect, streamed=True)
    log.talk(2, log.talk(2), change=tick)
    run("import", "-", "--service", "shop", "--release", "7", stdin=log.text())
    run("export", tmp_path / "out.jsonl")
    assert comparable(rows("check", tmp_path / "out.jsonl")) == stored()
    assert blame(stored()[-1]) == [CLOCK]


def test_export_never_replaces_a_file(db):
    run("import", "-", stdin=clock_log().text())
    assert "exists" in run("export", db, status=2).stderr
    assert len(stored()) == 4


def test_hashes_mode_gives_the_same_verdicts_without_the_text(store):
    log = mixed_log()
    import_elsewhere(log.lines[:5], "--content", "hashes")
    import_elsewhere(log.lines[5:], "--content", "hashes")
    expected, found = log.verdicts(), stored()
    expected[8]["findings"][0]["section"] = "messages[0]"  # in messages, a position stands in for the name
    assert [(blame(each), each["tokens"]) for each in found] == [(blame(each), each["tokens"]) for each in expected]
    assert {finding[side] for each in found for finding in each["findings"] for side in ("before", "after")} == {None}
    assert "no text to export" in run("export", status=2).stderr


def test_a_parent_that_is_stored_after_its_child_is_found(store):
    log = clock_log(3)
    for index in (0, 2, 1):
        import_elsewhere([log.lines[index]])
    first, second, third = sorted(stored(), key=lambda each: each["time"])
    assert (second["parent"], third["parent"]) == (first["turn"], second["turn"])
    assert [each["tokens"] for each in (first, second, third)] == [each["tokens"] for each in log.verdicts()]
    assert rows("why")[0]["lost_tokens"] == sum(each["tokens"]["lost"] for each in log.verdicts())


def test_a_conversation_stored_backwards_becomes_one(store):
    log = Log()
    log.talk(3)
    for line in reversed(log.lines):
        import_elsewhere([line])
    found = sorted(stored(), key=lambda each: each["time"])
    assert statuses(found) == ["cold", "hit", "hit"]
    assert len({each["conversation"] for each in found}) == rows("info")[0]["conversations"] == 1


def test_responses_that_finish_out_of_order_are_judged_as_they_started(store, provider, tmp_path):
    client, chat = breakwatch.wrap(claude(provider)), Chat().ask()
    release = provider.hold_next_stream()
    slow = client.messages.create(**chat.body(), stream=True)
    chat.messages.append("This is answer number 1.")
    tick(chat, 1)
    client.messages.create(**chat.ask().body())
    release.set()
    list(slow)
    first, second = recorded()
    assert (second["response_id"], second["parent"]) == (json.loads(provider.sent[1])["id"], first["turn"])
    run("export", tmp_path / "out.jsonl")
    assert comparable(rows("check", tmp_path / "out.jsonl")) == [first, second]


@pytest.mark.parametrize("seed", range(3))
def test_workers_that_store_in_any_order_agree_with_check_on_their_export(store, seed, tmp_path):
    log = mended_grader(count=5, log=broken_grader(count=5))
    for number in range(5):
        tick(chat := Chat().ask(payload(number)), number)
        log.talk(1, log.send(chat))
    chance = random.Random(seed)
    for _, line in sorted(enumerate(log.lines), key=lambda each: each[0] + chance.uniform(0, 6)):
        run("import", "-", stdin=json.dumps(line))
    run("export", tmp_path / "out.jsonl")
    live, replayed = stored(), rows("check", tmp_path / "out.jsonl")
    for key in ("time", "status", "tokens", "findings", "workload"):
        assert [each[key] for each in live] == [each[key] for each in replayed]
    assert statuses(live) == statuses(log.verdicts())


@pytest.mark.parametrize("content", ["text", "hashes"])
def test_a_workload_is_found_across_processes(store, content):
    log = broken_grader(count=3)
    for line in log.lines:
        import_elsewhere([line], "--content", content)
    assert (statuses(stored()), len(rows("workloads"))) == (["cold", "cold", "break"], 1)
