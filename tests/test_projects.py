"""Projects share the default store, and a report covers the one that it is run in."""

import json

import pytest

import breakwatch
from breakwatch import query
from tests.support.chat import Chat, prose
from tests.support.hosts import claude, converse
from tests.support.log import Log, rows, run, stored, tick


@pytest.fixture
def enter(tmp_path, monkeypatch):
    monkeypatch.delenv("BREAKWATCH_DB")

    def enter(name, sign=".git"):
        (folder := tmp_path / name).mkdir(parents=True, exist_ok=True)
        if sign:
            (folder / sign).touch()
        monkeypatch.chdir(folder)

    return enter


def chat_of(name):
    return Chat({"Role": f"You work for the {name} company.\n{prose(name, 1500)}"}, {})


def record(name, turns):
    log = Log()
    log.now = -400 * 86400  # in the past, whenever the test runs
    log.lines = [{}] * 10 * turns  # so that its responses get ids of their own
    log.talk(turns, chat_of(name), tick)
    del log.lines[: 10 * turns]
    run("import", "-", stdin=log.text())


def test_a_report_covers_its_project_says_so_and_says_how_to_see_all(enter, provider, tmp_path):
    enter("alder")
    converse(breakwatch.wrap(claude(provider)), 2, tick, chat_of("alder"))
    assert breakwatch.flush(30)
    assert run("why").stderr == ""
    enter("beech", "package.json")
    record("beech", 3)
    enter("beech/src/deep", None)
    written = run("report", "--text", "--output", tmp_path / "r.md")
    assert f"only the project in {tmp_path / 'beech'}. --all-projects" in written.stderr
    shown = (tmp_path / "r.md").read_text() + "".join(
        run(name).stdout for name in ("why", "bill", "workloads", "export")
    )
    assert ("project=beech" in shown, "beech company" in shown, "alder" in shown) == (True, True, False)
    assert [len(stored()), len(stored("--all-projects")), len(query.turns()), len(query.turns(all_projects=True))] == [
        3,
        5,
        3,
        5,
    ]
    assert "only the project" in run("compare", "2020-01-01..", "2020-01-01..").stderr
    assert (rows("info")[0]["turns"], rows("show", 1)[0]["turn"]) == (5, 1)
    enter("alder")
    assert [row["requests"] for row in rows("bill")] == [2]


def test_elsewhere_a_report_covers_the_whole_store_and_says_so(enter):
    enter("", ".git")  # a home folder under version control is no project
    record("nobody", 2)
    enter("alder")
    record("alder", 3)
    assert len(stored()) == 3
    enter("new")
    assert (len(stored()), "covers the whole store" in run("why").stderr) == (5, True)
    enter("", None)
    assert len(stored()) == 5


def test_a_store_that_the_user_chose_is_not_divided(enter, monkeypatch, db):
    monkeypatch.setenv("BREAKWATCH_DB", str(db))
    for name, turns in (("alder", 2), ("beech", 3)):
        enter(name)
        record(name, turns)
    assert (len(stored()), run("why").stderr) == (5, "")


def test_a_scanned_session_belongs_to_the_project_that_its_agent_ran_in(enter, tmp_path):
    enter("alder")
    enter("beech")
    (sessions := tmp_path / ".claude/projects/p").mkdir(parents=True)
    for name in ("alder", "beech"):
        usage = {"input_tokens": 3, "cache_creation_input_tokens": 5000, "output_tokens": 5}
        message = {"id": f"msg_{name}", "model": "claude-sonnet-4-5", "content": [], "usage": usage}
        row = {"type": "assistant", "uuid": name, "parentUuid": None, "sessionId": name, "message": message}
        place = {"cwd": str(tmp_path / name), "timestamp": "2026-11-03T09:00:00Z", "version": "2.1.0"}
        (sessions / f"{name}.jsonl").write_text(json.dumps(row | place) + "\n")
    run("scan")
    assert [row["key"] for row in rows("bill", "--by", "project")] == ["beech"]
    assert len(stored("--all-projects")) == 2


def test_requests_that_another_project_lost_do_not_make_this_ones_bill_incomplete(enter, provider):
    enter("alder")
    record("alder", 2)
    enter("beech")
    converse(breakwatch.wrap(claude(provider)), 2, chat=chat_of("beech"))
    assert breakwatch.flush(30)
    assert rows("prune", "--older-than", "1h")[0]["turns"] == 2
    assert [(row["requests"], row["complete"]) for row in query.bill()] == [(2, True)]
    assert [row["complete"] for row in query.workloads(all_projects=True)] == [False]
