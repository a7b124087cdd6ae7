"""A prompt that lives in an installed package."""

import runpy

import breakwatch
from tests.support.chat import prose
from tests.support.hosts import claude, recorded
from tests.support.log import rows, run

JOBS = """def grade(send, time, rest):
    text = f"You grade the essays of a school.\\nThe current time is {time}.\\n{rest}"
    return with_retry(send, text)


def with_retry(send, text):
    system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]
    return send(model="claude-sonnet-4-5", max_tokens=9, system=system, messages=[{"role": "user", "content": "Go"}])
"""


def test_its_frame_and_its_package_are_named_also_after_export(provider, store, tmp_path, monkeypatch):
    site = tmp_path / ".venv/lib/python3.11/site-packages"
    files = {
        "judge/jobs.py": JOBS,
        "judge/report.py": "print(f'The current time is {now}')",
        "judge/__init__.py": "raise SystemExit('imported')",
        "essay_judge-1.2.dist-info/RECORD": "judge/jobs.py,,\n",
    }
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    grade, client = runpy.run_path(str(site / "judge/jobs.py"))["grade"], breakwatch.wrap(claude(provider))
    for minute in range(4):
        grade(client.messages.create, f"09:0{minute}:00", prose(1) * 4)
    assert len(recorded()) == 4
    cause = rows("why")[0]
    assert (cause["package"], cause["written_at"]) == ("essay-judge 1.2", "judge/jobs.py:2")
    assert "Through judge/jobs.py:3 in grade" in run("why").stdout
    run("export", "out.jsonl")
    run("import", "out.jsonl", "--db", "other.db")
    assert rows("workloads", "--db", "other.db")[0]["library_frame"] == "judge/jobs.py:3 in grade"
