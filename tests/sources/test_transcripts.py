"""Coding agents' own files."""

import pytest

from tests.support.chat import Chat, prose
from tests.support.log import CLOCK, Log, blame, clock_log, rows, run, statuses, stored
from tests.support.transcripts import claude_rows, codex_rows, gemini_rows, opencode_database, saved

EVERYTHING = ["tools", "system", "messages", "markers"]


def checked(tmp_path, written):
    return rows("check", saved(tmp_path / "session.jsonl", written))


def healthy(dialect="anthropic", turns=3):
    log = Log(dialect)
    log.talk(turns)
    return log


def switching(dialect, **change):
    log = Log(dialect)
    chat = log.talk(2)
    vars(chat).update(change)
    log.cache._entries.clear()
    log.talk(1, chat)
    return log


def test_claude_codes_requests_are_rebuilt_and_judged_like_the_wire(tmp_path):
    log = clock_log()
    found = checked(tmp_path, claude_rows(log))
    assert [(blame(each), each["tokens"]) for each in found] == [
        (blame(each), each["tokens"]) for each in log.verdicts()
    ]
    assert (found[-1]["unseen"], found[-1]["service"], found[-1]["release"]) == ([], "claude-code", "2.1.400")
    assert "--append-system-prompt" in found[-1]["findings"][0]["fix"]


def test_a_request_whose_message_is_missing_falls_back_to_its_usage(tmp_path):
    written = claude_rows(clock_log(3))
    [row for row in written if row["type"] == "api-request"][-1]["tail"][0] = "unknown"
    last = checked(tmp_path, written)[-1]
    assert (last["unseen"], blame(last), last["parent"]) == (EVERYTHING, [("unexplained", None, None)], 2)


def test_parallel_tool_results_are_one_message(tmp_path):
    log, results = healthy(turns=2), [{"type": "text", "text": prose(each)} for each in "ab"]
    log.lines[1]["request"]["messages"][-1]["content"] = results
    written = claude_rows(log)
    at = max(index for index, row in enumerate(written) if row["type"] == "user")
    written[at : at + 1] = [{**written[at], "message": {"role": "user", "content": [each]}} for each in results]
    assert [each["unseen"] for each in checked(tmp_path, written)] == [[], []]


def test_usage_alone_names_what_is_visible_and_no_more(tmp_path):
    log = switching("anthropic", model="claude-opus-4-1")
    chat = Chat(
        model="claude-opus-4-1", messages=[each["content"][0]["text"] for each in log.lines[-1]["request"]["messages"]]
    )
    chat.messages.append("Done.")
    log.send(chat.ask(), after=900)
    chat.sections["Role"] = prose("another")
    log.send(chat.ask())
    found = checked(tmp_path, claude_rows(log, with_requests=False))
    assert [[each["cause"] for each in verdict["findings"]] for verdict in found] == [
        [],
        [],
        ["model_changed"],
        ["expired"],
        ["unexplained"],
    ]
    assert [each["tokens"]["lost"] for each in found[:4]] == [each["tokens"]["lost"] for each in log.verdicts()[:4]]
    assert "CLAUDE_CODE_PROMPT_CACHE_TTL" in found[3]["findings"][0]["fix"]
    assert (found[4]["status"], found[4]["findings"][0]["avoidable"], found[4]["static_hash"]) == ("miss", False, None)
    assert "Upgrade Claude Code" in found[4]["findings"][0]["fix"]


def test_a_pause_within_the_real_lifetime_is_not_called_expiry(tmp_path):
    log = Log()
    log.talk(2, after=900)
    for line in log.lines:
        line["response"]["usage"]["cache_creation"] = {"ephemeral_1h_input_tokens": 2000}
    assert blame(checked(tmp_path, claude_rows(log, with_requests=False))[1]) == [("unexplained", None, None)]


def test_a_compaction_is_named_from_usage_and_loses_no_more_than_the_session_began_with(tmp_path):
    log = Log()
    log.talk(3)
    log.cache._entries.clear()
    log.talk(1, Chat().ask(prose("summary")))
    written = claude_rows(log, with_requests=False)
    boundary = {
        "type": "system",
        "subtype": "compact_boundary",
        "uuid": "b",
        "parentUuid": None,
        "sessionId": "session-00000a",
    }
    written[-3:-2] = [boundary, {**written[-3], "parentUuid": "b"}]
    first, *_, last = checked(tmp_path, written)
    assert (blame(last), last["tokens"]["lost"]) == (
        [("history_changed", "compacted", "messages")],
        first["tokens"]["write"],
    )


def test_rows_that_another_session_copied_count_once(tmp_path):
    written = claude_rows(healthy(), with_requests=False)
    saved(tmp_path / "logs/a.jsonl", written)
    saved(tmp_path / "logs/resumed.jsonl", [{**row, "sessionId": "b"} for row in written])
    saved(tmp_path / "logs/background.jsonl", [{**row, "sessionId": "c", "requestSessionId": "a"} for row in written])
    assert statuses(rows("check", tmp_path / "logs", status=0)) == ["cold", "hit", "hit"]


def test_a_sub_agent_has_a_conversation_of_its_own(tmp_path):
    log = healthy()
    saved(tmp_path / "logs/a.jsonl", claude_rows(log, with_requests=False))
    log.talk(2, Chat(sections={"Role": prose("helper", 1500)}))
    del log.lines[:3]
    saved(
        tmp_path / "logs/a/subagents/agent-1.jsonl",
        claude_rows(log, with_requests=False, isSidechain=True, agentId="agent-1"),
    )
    assert [each["parent"] for each in rows("check", tmp_path / "logs")] == [None, 1, 2, None, 4]


def test_what_only_the_vendor_can_mend_is_shown_apart(tmp_path):
    log = Log()
    chat = log.talk(2)
    chat.tools = dict(reversed(chat.tools.items()))
    log.talk(1, chat)
    del chat.tools["read"]
    log.talk(1, chat)
    run("import", saved(tmp_path / "session.jsonl", claude_rows(log)))
    shuffled, removed = (each["findings"][0] for each in stored()[2:])
    assert [(each["vendor"], each["avoidable"]) for each in (shuffled, removed)] == [(True, False), (False, True)]
    report = run("why").stdout
    assert report.index("MCP servers") < report.index("A new order in tools") < report.index("only the agent's maker")
    assert "new in" not in report


def test_a_session_is_named_by_project_and_title_unless_no_text_is_kept(tmp_path):
    written = [*claude_rows(healthy(turns=2)), {"type": "ai-title", "aiTitle": "Mend the till"}]
    path = saved(tmp_path / "session.jsonl", written)
    assert {each["conversation"] for each in rows("check", path)} == {"shop: Mend the till [00000a]"}
    run("import", path, "--content", "hashes")
    assert {each["conversation"] for each in stored()} == {"session [00000a]"}


@pytest.mark.parametrize(
    ("form", "unseen"),
    [({}, []), ({"with_tools": False}, ["tools", "system", "markers"]), ({"with_records": False}, EVERYTHING)],
)
def test_codex_in_each_form(tmp_path, form, unseen):
    found = checked(tmp_path, codex_rows(switching("responses", extra={"reasoning": {"effort": "high"}}), **form))
    assert statuses(found) == ["cold", "hit", "break"]
    assert (blame(found[2]), found[2]["unseen"]) == ([("setting_changed", None, "effort")], unseen)


def test_codexs_summary_request_went_to_the_old_model(tmp_path):
    written = codex_rows(healthy("responses"))
    [row for row in written if row["type"] == "token_usage_record"][-1]["payload"]["model"] = "gpt-5"
    last = checked(tmp_path, [*written, {"type": "compacted", "payload": {"replacement_history": []}}])[-1]
    assert (last["status"], last["model"], last["unseen"]) == ("hit", "gpt-4.1", EVERYTHING)


def test_gemini_cli_names_a_first_message_that_was_rewritten(tmp_path):
    written = gemini_rows(switching("gemini"))
    assert blame(checked(tmp_path, written)[2]) == [("unexplained", None, None)]
    written.insert(-4, {"$patch": {"updates": [{"id": "u0", "content": [{"text": "Other files."}]}]}})
    found = checked(tmp_path, written)
    assert (statuses(found), blame(found[2])) == (["cold", "hit", "break"], [("history_changed", "edited", "messages")])


def test_opencode_is_read_and_left_as_it_was(tmp_path):
    path = opencode_database(tmp_path / "data/opencode.db", switching("anthropic"), {2: "plan"})
    before = path.read_bytes()
    found = rows("check", path.parent)
    assert (statuses(found), blame(found[2])) == (["cold", "hit", "break"], [("setting_changed", None, "agent")])
    assert found[0]["conversation"] == "shop: Tidy the docs [00000d]"
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_unknown_rows_and_a_half_written_last_line_are_passed_over(tmp_path):
    written = claude_rows(healthy())
    path = saved(
        tmp_path / "session.jsonl", [{"type": "new"}, *written[:3], {"type": "user", "message": 7}, *written[3:]]
    )
    path.write_text(path.read_text() + '{"type":"assis')
    assert len(rows("check", path, status=0)) == 3


def test_a_version_that_cannot_be_read_is_named(tmp_path):
    written = claude_rows(healthy(), version="9.0.0")
    for row in written:
        row.get("message", {}).pop("usage", None)
    assert "Claude Code 9.0.0 wrote this" in run("check", saved(tmp_path / "a.jsonl", written), status=2).stderr


@pytest.mark.parametrize("text", ['{"level":"info"}\n' * 200, "a,b\n" * 200, '{"level":"info"}'])
def test_an_unknown_format_gets_one_message(text):
    [message] = run("import", "-", stdin=text, status=2).stderr.splitlines()
    assert "no format that breakwatch reads" in message
    assert "Codex" in message


@pytest.mark.parametrize("wire_first", [True, False])
@pytest.mark.parametrize("has_ids", [True, False])
def test_a_call_from_two_sources_is_stored_once_and_fully(store, tmp_path, wire_first, has_ids):
    log = clock_log()
    if has_ids:
        transcript = saved(tmp_path / "session.jsonl", claude_rows(log, with_requests=False))
    else:
        transcript = opencode_database(tmp_path / "opencode.db", log)
    for path in [log.save(tmp_path / "wire.jsonl"), transcript][:: 1 if wire_first else -1] * 2:
        run("import", path)
    assert [(blame(each), each["unseen"]) for each in stored()] == [([], []), *[([CLOCK], [])] * 3]
    assert rows("why")[0]["lost_tokens"] == sum(each["tokens"]["lost"] for each in log.verdicts())


def test_a_session_that_was_partly_proxied_goes_on(tmp_path):
    log = clock_log()
    transcript = opencode_database(tmp_path / "opencode.db", log)
    del log.lines[2:]
    run("import", log.save(tmp_path / "wire.jsonl"), transcript)
    assert [each["parent"] for each in stored()] == [None, 1, 2, 3]


@pytest.mark.parametrize("with_requests", [True, False])
def test_every_report_works_and_an_export_gives_the_same_verdicts(store, tmp_path, with_requests):
    run("import", saved(tmp_path / "session.jsonl", claude_rows(clock_log(), with_requests=with_requests)))
    for command in (["why"], ["workloads", "Claude"], ["prefixes"], ["whatif"], ["show", 2], ["turns"]):
        assert run(*command).output
    run("export", tmp_path / "out.jsonl")
    assert [{key: each[key] for key in stored()[0]} for each in rows("check", tmp_path / "out.jsonl")] == stored()
