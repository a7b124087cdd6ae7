import json
import os
import random
import re
import subprocess
from contextlib import closing
from datetime import timedelta

import breakwatch
from breakwatch.storage import Database
from breakwatch.storage.writing import retention
from tests.runtime.processes import host
from tests.support.chat import Chat, prose
from tests.support.hosts import claude, converse, recorded
from tests.support.log import CLOCK, COMMAND, START, Log, blame, rows, run, statuses, stored, tick
from tests.support.mixed import comparable


def bulky(seed, size=40_000):
    """A conversation that opens with text which does not compress."""
    return Chat(messages=[random.Random(seed).randbytes(size // 2).hex(), "Noted."])


def daily_log(days):
    log = Log()
    for day in range(days):
        log.now = (day - 400) * 86400  # in the past, whenever the test runs
        log.talk(3, bulky(day), change=tick)
    return log


def test_pruning_by_age_leaves_the_rest_whole(store, tmp_path):
    run("import", "-", stdin=daily_log(4).text())
    before = stored()
    [pruned] = rows("prune", "--older-than", (START - timedelta(days=398.5)).isoformat())
    assert (pruned["conversations"], pruned["turns"]) == (2, 6)
    for verdict in (*before, *(after := stored())):  # what is left is too little for a plan, which had worded the fix
        verdict["findings"] = [{**finding, "fix": None} for finding in verdict["findings"]]
    assert after == before[6:]
    assert sum(each["lost_tokens"] for each in rows("why")) == sum(each["tokens"]["lost"] for each in before[6:])
    run("export", tmp_path / "rest.jsonl")
    assert blame(rows("check", tmp_path / "rest.jsonl")[-1]) == [CLOCK]


def without_excerpts(verdicts):
    return [
        {**turn, "findings": [{**each, "before": None, "after": None} for each in turn["findings"]]}
        for turn in verdicts
    ]


def test_pruning_by_size_takes_the_oldest_text_and_keeps_every_figure(store, tmp_path):
    run("import", "-", stdin=daily_log(60).text())
    before, size, bill = stored(), rows("info")[0]["bytes"], rows("bill", "--by", "day")
    [pruned] = rows("prune", "--max-mb", size / 2 / 2**20)
    emptied = pruned["without_text"]
    assert (size / 4 < pruned["bytes"] <= size / 2, pruned["turns"], 60 < emptied < 180) == (True, 0, True)
    assert stored() == without_excerpts(before[:emptied]) + before[emptied:]
    assert (rows("bill", "--by", "day", status=0), rows("info")[0]["without_text"]) == (bill, emptied)
    exported = run("export")
    assert (len(exported.stdout.splitlines()), f"left out {emptied} turns" in exported.stderr) == (180 - emptied, True)
    for command in ("why", "workloads", "whatif", "prefixes", "show 2", f"report --output {tmp_path}/r.html"):
        assert "damaged" not in run(*command.split()).stderr
    for said in (run("why").stdout, run("whatif").stderr, (tmp_path / "r.html").read_text()):
        assert f"has taken the text of {emptied} requests" in said
    assert "added 0 turns" in run("import", "-", stdin=daily_log(60).text()).stdout


def test_figures_go_only_when_they_fill_the_store_and_then_no_bill_passes_as_whole(store):
    log = Log()
    log.now = -400 * 86400
    for number in range(600):
        log.send(Chat({"Role": "Be brief."}, {}).ask(f"Question {number}"), after=3600)
    run("import", "-", stdin=log.text())
    [pruned] = rows("prune", "--max-mb", 0.4)
    [info], partial = rows("info"), run("bill", "--by", "model", "--json", status=2)
    assert 0 < pruned["turns"] == info["pruned"] == 600 - info["turns"] < 600
    assert info["without_text"] < info["turns"]  # the newest keep their text
    assert (json.loads(partial.stdout)["complete"], f"{pruned['turns']} requests pruned" in partial.stderr) == (
        False,
        True,
    )
    assert "The real bill is higher" in run("why").stdout
    since = re.search(r"--since (\S+)", partial.stderr)[1]
    assert [
        (row["requests"], row["complete"]) for row in rows("bill", "--by", "model", "--since", since, status=0)
    ] == [(info["turns"], True)]


def test_a_gate_cannot_tell_once_the_only_measure_of_a_prompt_is_gone():
    for release, words in (("old", 500), ("new", 3000)):
        log = Log("chat", usage=False)
        log.now, log.lines = words, [{}] * words
        log.talk(20, Chat({"Role": prose("role", words)}, model="unheard-of"), tags={"workload": "job"})
        del log.lines[:words]
        run("import", "-", "--release", release, stdin=log.text())
    run("compare", "old", "new", "--max-increase-percent", 10, status=1)
    with closing(Database(os.environ["BREAKWATCH_DB"], create=False)) as database:
        list(retention.Pruning(database)._empty(40))
    assert "cannot tell" in run("compare", "old", "new", "--max-increase-percent", 10, status=2).stderr


def test_programs_that_end_at_once_still_keep_under_the_cap(db, provider):
    code = "talk('a', 1, Chat(messages=[os.urandom(300_000).hex(), 'Noted.']))"
    for _ in range(5):
        host(provider, f"breakwatch.configure(max_store_mb=1); {code}")
    [info] = rows("info")
    assert (info["turns"], info["bytes"] <= 2**20, info["without_text"] > 0) == (5, True, True)


def test_a_pruning_that_is_paused_after_every_step_ends_and_spares_what_is_written_meanwhile(store, monkeypatch):
    monkeypatch.setattr(retention, "_STEP", 200)
    monkeypatch.setattr(retention, "_TURNS_PER_STEP", 20)
    log = daily_log(30)
    run("import", "-", stdin=log.text())
    target, pauses = rows("info")[0]["bytes"] * 0.7, 0
    with closing(Database(store, create=False)) as database:
        while next((pruning := retention.Pruning(database, max_bytes=target)).steps(), False) is not False:
            pruning.pause()
            if (pauses := pauses + 1) == 6:  # the oldest conversation comes again, when its text is already unmarked
                log.now, log.lines[:] = 0, [{}] * 500
                log.talk(1, bulky(0))
                run("import", "-", stdin=json.dumps(log.lines[-1]))
            assert pauses < 100
    [info], exported = rows("info"), run("export")
    assert (pauses > 6, info["bytes"] <= target, info["turns"], "damaged" in exported.stderr) == (True, True, 91, False)
    assert 0 < info["without_text"] < 80
    assert bulky(0).messages[0] in exported.stdout.splitlines()[-1]


def test_ids_are_not_reused_and_pruned_content_can_come_back(store):
    log = daily_log(1)
    run("import", "-", stdin=log.text())
    run("prune", "--max-mb", 0)
    assert stored() == []
    run("import", "-", stdin=log.text())
    assert [each["turn"] for each in stored()] == [4, 5, 6]
    assert [blame(each) for each in stored()] == [blame(each) for each in comparable(log.verdicts())]


def test_live_recording_keeps_under_the_cap(store, provider):
    breakwatch.configure(max_store_mb=1)
    client = breakwatch.wrap(claude(provider))
    for seed in range(60):
        converse(client, 1, chat=bulky(seed, 100_000))
        assert breakwatch.flush(30)
    assert [each["turn"] for each in recorded()] == list(range(1, 61))
    assert 20 < rows("info")[0]["without_text"] < 57


def test_a_writer_stores_again_what_another_process_pruned(store, provider, tmp_path):
    client = breakwatch.wrap(claude(provider))
    chat = converse(client, 2)
    assert breakwatch.flush(30)
    subprocess.run([*COMMAND, "prune", "--max-mb", "0"], check=True, capture_output=True)
    converse(client, 2, chat=chat)
    assert statuses(recorded())[-1] == "hit"
    run("export", tmp_path / "out.jsonl")
    assert prose("Rules").partition("\n")[0] in (tmp_path / "out.jsonl").read_text()


def test_pruning_beside_a_writer_loses_nothing_new(store, provider, tmp_path):
    run("import", "-", stdin=daily_log(40).text())
    client, chat, sent = breakwatch.wrap(claude(provider)), Chat(), 0
    with subprocess.Popen([*COMMAND, "prune", "--older-than", "1d"], stdout=subprocess.DEVNULL) as pruner:
        while pruner.poll() is None or sent < 2:
            converse(client, 1, chat=chat)
            assert breakwatch.flush(30)
            sent += 1
    assert pruner.returncode == 0
    run("export", tmp_path / "out.jsonl")
    assert statuses(rows("check", tmp_path / "out.jsonl"))[1:] == statuses(recorded())[1:] == ["hit"] * (sent - 1)


def test_prune_needs_a_limit():
    assert "--older-than" in run("prune", status=2).stderr


def test_the_cap_belongs_to_the_store(store, provider, monkeypatch):
    monkeypatch.setattr(retention, "DEFAULT_CAP_MB", 0.1)
    monkeypatch.setenv("BREAKWATCH_MAX_STORE_MB", "5000")
    run("import", "-", stdin=daily_log(20).text())
    monkeypatch.delenv("BREAKWATCH_MAX_STORE_MB")
    client = breakwatch.wrap(claude(provider))
    for _ in range(5):
        converse(client, 1)
        assert breakwatch.flush(30)
    assert (len(stored()), rows("info")[0]["max_store_mb"]) == (65, 5000)
