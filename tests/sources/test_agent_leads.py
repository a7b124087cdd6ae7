"""Each call of a coding agent counts once, and a loss gets what its file shows."""

import json
import sqlite3
from contextlib import closing

import pytest

from breakwatch.analysis.losses import leads_of
from breakwatch.sources.files.agents.folders import agent_folders, transcripts_in
from breakwatch.sources.files.entry import ReadProblem
from breakwatch.sources.files.recording import Recording, zstd
from breakwatch.storage import EventsRow
from tests.support.log import rows, run


def reply(number, read, write, tool=None, **members):
    usage = {"input_tokens": 0, "cache_read_input_tokens": read, "cache_creation_input_tokens": write}
    content = [{"type": "tool_use", "name": tool}] if tool else []
    message = {"id": f"msg_{number:020}", "model": "claude-opus-4-6", "content": content, "usage": usage, **members}
    return {"type": "assistant", "message": message}


def lines(path, entries):
    path.write_text("".join(json.dumps(each) + "\n" for each in entries))
    return path


def transcript(path, entries, **shared):
    def row(at, entry):
        place = {"uuid": f"u{at}", "parentUuid": f"u{at - 1}" if at else None}
        return {**place, "sessionId": "s", "timestamp": f"2026-03-02T09:00:{at:02}Z", **shared, **entry}

    return lines(path, [row(*each) for each in enumerate(entries)])


def inputs(path):
    return sorted(each["tokens"]["input"] for each in rows("check", path))


def last_finding(path):
    return rows("check", path)[-1]["findings"][0]


def test_a_nested_call_counts_once(tmp_path):
    nested = [reply(2, 0, 7000), reply(3, 7000, 500)]
    progress = [{"type": "progress", "data": {"agentId": "a1", "message": each}} for each in nested]
    transcript(tmp_path / "main.jsonl", [reply(1, 0, 9000), *progress])
    assert inputs(tmp_path) == [7000, 7500, 9000]
    transcript(tmp_path / "agent-a1.jsonl", nested, isSidechain=True, agentId="a1")
    assert inputs(tmp_path) == [7000, 7500, 9000]


def test_stream_json(tmp_path):
    entries = [{"type": "system", "subtype": "init"}, reply(1, 0, 9000), reply(2, 9000, 100)]
    entries.append({"type": "result", "usage": {"input_tokens": 18_100}})
    assert inputs(lines(tmp_path / "s.jsonl", [{**each, "session_id": "s"} for each in entries])) == [9000, 9100]


def test_a_compressed_transcript(tmp_path):
    plain = transcript(tmp_path / "s", [reply(1, 0, 9000)])
    (tmp_path / "s.jsonl.zst").write_bytes(zstd.compress(plain.read_bytes()))
    assert inputs(tmp_path) == [9000]


def test_usage_in_an_unknown_shape_is_reported(tmp_path):
    path = transcript(tmp_path / "s.jsonl", [reply(1, 0, 9000), {"type": "novel", "call": reply(2, 0, 9000)}])
    problems = [each for each in Recording(str(path)) if isinstance(each, ReadProblem)]
    assert problems == [ReadProblem(2, "left out 1 row with usage in an unknown shape")]


def test_the_providers_reason_is_the_cause(tmp_path):
    missed = reply(2, 9000, 41_000, diagnostics={"cache_miss_reason": {"type": "tools_changed"}})
    finding = last_finding(transcript(tmp_path / "s.jsonl", [reply(1, 0, 49_000), missed]))
    assert finding["cause"] == "tools_changed"
    assert "MCP" in finding["fix"]


def test_a_prompt_suggestion(tmp_path):
    entries = [reply(1, 0, 49_000), reply(2, 9000, 41_000)]
    path = transcript(tmp_path / "s.jsonl", entries, isSidechain=True, agentId="aprompt_suggestion-1")
    assert last_finding(path)["cause"] == "prompt_suggestion"


@pytest.mark.parametrize(
    ("between", "lead"),
    [
        ({"type": "system", "subtype": "turn_duration"}, None),
        ({"type": "attachment", "attachment": {"hookName": "SessionStart:resume"}}, "a resume"),
        ({**reply(9, 0, 0, model="<synthetic>"), "isApiErrorMessage": True, "error": "rate_limit"}, "a limit error"),
        ({"type": "user", "message": {"content": "Base directory for this skill: /s"}}, "a skill"),
    ],
)
def test_a_lead_is_what_came_before(tmp_path, between, lead):
    path = transcript(tmp_path / "s.jsonl", [reply(1, 0, 49_000), between, reply(2, 9000, 41_000)])
    assert last_finding(path)["lead"] == lead


def test_a_late_reply_is_a_lead(tmp_path):
    late = {**reply(2, 0, 50_000), "timestamp": "2026-03-02T09:20:00Z"}
    assert "wait" in last_finding(transcript(tmp_path / "s.jsonl", [reply(1, 0, 49_000), late]))["lead"]


def test_the_report_gives_a_leads_evidence(tmp_path, store):
    entries = [reply(1, 0, 40_000), reply(2, 40_000, 0, "ToolSearch"), reply(3, 10_000, 30_000), reply(4, 40_000, 9)]
    run("import", transcript(tmp_path / "s.jsonl", entries))
    said = " ".join(run("why").output.split())
    assert "1 of 1 call after ToolSearch missed, against 0% of the rest" in said
    assert "25% of the prefix survived" in said


def test_an_event_that_is_no_likelier_before_a_miss_is_no_lead():
    counts = {("a skill", "a new message"): (10, 8), ("a new message",): (50, 5), (): (100, 10)}
    found = leads_of([EventsRow(events, *each, 1000, 0, 1.0, 0) for events, each in counts.items()])
    assert [each.event for each in found] == ["a skill"]


def test_gemini_that_read_its_earlier_prefix_has_not_expired(tmp_path):
    calls = [("00", "3.1-pro", 30_000, 0), ("01", "3-flash", 40_000, 0), ("15", "3.1-pro", 40_500, 29_500)]
    entries = [{"sessionId": "s", "startTime": "", "projectHash": ""}]
    for minute, model, size, read in calls:
        call = {"id": minute, "type": "gemini", "timestamp": f"2026-03-02T09:{minute}:00Z"}
        entries.append({**call, "model": f"gemini-{model}-preview", "tokens": {"input": size, "cached": read}})
    found = rows("check", lines(tmp_path / "s.jsonl", entries))[-1]["findings"]
    assert [each["cause"] for each in found] == ["model_changed"]


def test_opencode_2_with_a_fork_and_no_cache_or_list_price(tmp_path, monkeypatch):
    path = tmp_path / "other.db"
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript(
            """CREATE TABLE session_v2 (id, parent_id, directory, title, version);
            CREATE TABLE session_message (id, session_id, type, time_created, data);
            INSERT INTO session_v2 VALUES ('a', NULL, '/shop', 'One', '2'), ('b', NULL, '/shop', 'Fork', '2')"""
        )
        for session, at in ((session, at) for session in "ab" for at in range(6)):
            time, tokens = 1_780_000_000_000 + at * 9000, {"input": 20_000 + at, "cache": {"read": 0, "write": 0}}
            data = {"model": {"id": "kimi-unlisted"}, "cost": 0.03, "tokens": tokens, "time": {"created": time}}
            values = f"{session}{at}", session, time, json.dumps(data)
            database.execute("INSERT INTO session_message VALUES (?, ?, 'assistant', ?, ?)", values)
    assert [each["input_usd"] for each in rows("check", path)] == [0.03] * 6
    assert last_finding(path)["cause"] == "no_cache"
    monkeypatch.setenv("OPENCODE_DB", str(path))
    assert [name for name, _ in transcripts_in(agent_folders()[-1])] == [str(path)]
