"""The bill by its keys, and the same rows from Python."""

import csv
from datetime import datetime

import pytest

from breakwatch import query
from breakwatch.analysis.bill import project_of
from breakwatch.sources.files.agents.session import names_of
from tests.support.days import date_of, flooded
from tests.support.jobs import broken_grader, mended_grader
from tests.support.log import Log, clock_log, rows, run, stored
from tests.support.transcripts import claude_rows, saved

FORMULA = '=SUM(1,"2")'


@pytest.fixture
def recorded(store, tmp_path):
    log = Log()
    for release, grader, tenant in (("1", mended_grader, "acme"), ("2", broken_grader, FORMULA)):
        grader(log=log, line={"breakwatch": {"release": release}, "tags": {"tenant": tenant}})
    run("import", "-", stdin=log.text())
    saved(tmp_path / ".claude/projects/-work-shop/a.jsonl", claude_rows(clock_log()))
    run("scan")
    return stored()


def test_every_key_divides_the_same_turns(recorded):
    for by in ("workload", "conversation", "project", "model", "release", "day", "tag:tenant", "tag:absent"):
        found = rows("bill", "--by", by)
        assert sum(row["requests"] for row in found) == len(recorded)
        for name in ("input", "read", "write"):
            assert sum(row[name] for row in found) == sum(turn["tokens"][name] for turn in recorded) > 0
        for name in ("input_usd", "lost_usd"):
            assert sum(row[name] for row in found) == pytest.approx(sum(turn[name] or 0 for turn in recorded))
        if by in recorded[0]:
            assert {row["key"] for row in found} == {turn[by] for turn in recorded}
    days = {datetime.fromisoformat(turn["time"]).astimezone().date().isoformat() for turn in recorded}
    assert [row["key"] for row in query.bill("day")] == sorted(days)
    assert {row["key"]: row["requests"] for row in query.bill("project")} == {"shop": 4, None: len(recorded) - 4}
    assert [row["key"] for row in query.bill("tag:tenant", release="1")] == ["acme"]
    cells = csv.DictReader(run("bill", "--by", "tag:tenant", "--csv").stdout.splitlines())
    assert {row["name"] for row in cells} == {"acme", f"'{FORMULA}", "(no tenant)"}
    assert run("bill").stdout.splitlines()[-1].split()[:2] == ["total", str(len(recorded))]


def test_two_keys_divide_each_other(tmp_path):
    days = flooded().imported(tmp_path)
    found = rows("bill", "--by", "day", "--by", "tag:tenant")
    assert found == query.bill(["day", "tag:tenant"])
    spent = {tuple(row["key"]): row["input_usd"] + row["output_usd"] for row in found}
    assert [tenant for day, tenant in spent if day == date_of(3)] == ["hooli", "acme", "initech"]
    for number, usd in enumerate(days.spent):
        assert sum(spent[key] for key in spent if key[0] == date_of(number)) == pytest.approx(usd, abs=1e-5)
    cells = csv.DictReader(run("bill", "--by", "day", "--by", "tag:tenant", "--csv").stdout.splitlines())
    assert [(row["day"], row["tag:tenant"]) for row in cells] == list(spent)
    table = run("bill", "--by", "day", "--by", "tag:tenant").stdout
    assert [date_of(3), "hooli", "60"] in [line.split()[:3] for line in table.splitlines()]


@pytest.mark.parametrize(
    ("dialect", "usage", "dollars_a_million"),
    [
        ("anthropic", {"output_tokens": 1000}, 15),
        ("chat", {"completion_tokens": 1000, "completion_tokens_details": {"reasoning_tokens": 900}}, 8),
        ("gemini", {"candidatesTokenCount": 100, "thoughtsTokenCount": 900}, 2.5),
    ],
)
def test_output_is_billed_with_its_thinking_counted_once(dialect, usage, dollars_a_million):
    log = Log(dialect)
    log.talk(1)
    (log.lines[0]["response"].get("usage") or log.lines[0]["response"]["usageMetadata"]).update(usage)
    run("import", "-", stdin=log.text())
    [row] = query.bill()
    assert (row["output"], row["output_usd"]) == (1000, pytest.approx(dollars_a_million / 1000))


def test_python_gets_the_rows_of_json(recorded):
    assert query.why() == rows("why") != []
    assert query.workloads(limit=1) == rows("workloads", "--limit", "1") != []
    assert query.bill() == rows("bill") != []
    assert query.compare("1", "2") == rows("compare", "1", "2") != []
    assert query.turns(tags={"tenant": "acme"}) == rows("turns", "--tag", "tenant=acme") != []
    for wrong in ({"by": "tag:"}, {"since": "soon"}, {"workload": "nothing"}):
        with pytest.raises(ValueError, match=next(iter(wrong.values()))):
            query.bill(**wrong)


def test_a_missing_store_is_an_exception(db):
    with pytest.raises(query.StoreError, match=db.name):
        query.turns(db=db)
    assert not db.exists()


@pytest.mark.parametrize("project", ["shop", "my shop [old]", ""])
def test_a_project_is_read_back_from_a_sessions_name(project):
    for title in ("fix: the [cart]", ""):
        without_text, name = names_of(project, title, "0123456789")
        assert project_of("codex", name) == (project or None)
        assert project_of("checkout", name) is project_of("codex", without_text) is None
