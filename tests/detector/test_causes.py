"""Each cause, from the smallest conversation that shows it."""

import pytest

from breakwatch import BOUNDARY
from tests.support.chat import DIALECTS, MARK, Chat, prose
from tests.support.log import CLOCK, Log, blame, clock_log, rows, statuses, tick


def after_two_turns(change, dialect="anthropic", *, reports=True, **sending):
    log = Log(dialect, usage=reports)
    chat = log.talk(2).ask()
    change(chat)
    log.send(chat, **sending)
    return log.verdicts()[-1]


def causes(verdict):
    return verdict["status"], [each["cause"] for each in verdict["findings"]]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_clock_in_the_system_prompt(dialect):
    last = clock_log(3, dialect).verdicts()[-1]
    assert (last["status"], blame(last)) == ("break", [CLOCK])
    [finding] = last["findings"]
    assert "09:00:01" in finding["before"] and "09:00:02" in finding["after"]
    assert "newest" in finding["fix"]


def test_the_loss_is_what_the_parent_left_and_costs_the_write_premium():
    first, second = clock_log(2).verdicts()
    lost = first["tokens"]["write"]
    assert (second["tokens"]["reusable"], second["tokens"]["lost"]) == (lost, lost)
    assert second["lost_usd"] == pytest.approx(lost * (3.75 - 0.30) / 1e6)


def test_path_and_offset_point_into_the_request():
    log = clock_log(2)
    [finding] = log.verdicts()[1]["findings"]
    old, new = (line["request"]["system"][0]["text"] for line in log.lines)
    assert finding["path"] == "system[0]"
    assert old[: finding["offset"]] == new[: finding["offset"]]
    assert old[finding["offset"] :][:20] != new[finding["offset"] :][:20]


def test_every_cause_is_listed_in_prefix_order():
    def everything(chat):
        chat.model = "claude-opus-4-1"
        chat.tools["read"] += " Edited."
        chat.sections["Rules"] += " Edited."
        chat.messages[0] += " Edited."

    expected = ["model_changed", "tools_changed", "system_changed", "history_changed"]
    assert causes(after_two_turns(everything)) == ("break", expected)


def test_a_change_after_the_boundary_keeps_the_static_hash_and_still_loses():
    log, chat = Log(), Chat()
    chat.sections["Rules"] += f"\n{BOUNDARY}"
    log.talk(2, chat, tick)
    first, second = log.verdicts()
    assert first["static_hash"] == second["static_hash"]
    assert (second["status"], second["findings"][0]["zone"]) == ("break", "dynamic")


@pytest.mark.parametrize(
    ("dialect", "field", "cause", "section"),
    [
        ("anthropic", {"tool_choice": {"type": "any"}}, "setting_changed", "tool_choice"),
        ("anthropic", {"thinking": {"type": "enabled", "budget_tokens": 2000}}, "setting_changed", "thinking"),
        ("chat", {"response_format": {"type": "json_object"}}, "setting_changed", "output format"),
        ("chat", {"prompt_cache_key": "other"}, "route_changed", "prompt_cache_key"),
    ],
)
def test_a_setting_or_route_is_named(dialect, field, cause, section):
    verdict = after_two_turns(lambda chat: chat.extra.update(field), dialect, reports=False)
    assert (verdict["evidence"], blame(verdict)) == ("predicted", [(cause, None, section)])


def test_an_unconfirmed_rule_explains_a_loss_and_never_predicts_one():
    beta = {"request_headers": {"anthropic-beta": "something-2026-01-01"}}
    assert after_two_turns(id, reports=False, **beta)["status"] == "hit"
    assert causes(after_two_turns(id, usage=(3000, 0, 2997), **beta)) == ("break", ["setting_changed"])


def test_a_dropped_marker():
    assert causes(after_two_turns(lambda chat: setattr(chat, "marked", False))) == ("break", ["marker_dropped"])


def test_too_many_blocks_since_the_last_entry():
    def with_blocks(count):
        log = Log()
        chat = log.talk(2).ask()
        body = chat.body()
        body["messages"][-1]["content"][:0] = [{"type": "text", "text": f"Page {page}."} for page in range(count)]
        log.send(chat, body=body)
        return causes(log.verdicts()[-1])

    assert with_blocks(17) == ("hit", [])
    assert with_blocks(18) == ("break", ["lookback_exceeded"])


def test_idle_time_has_a_cost_and_no_alarm():
    verdict = after_two_turns(id, after=400)
    assert causes(verdict) == ("break", ["expired"])
    assert verdict["lost_usd"] > 0 and not verdict["findings"][0]["avoidable"]


def test_each_read_renews_the_lifetime():
    log = Log(usage=False)
    log.talk(4, after=250)
    assert statuses(log.verdicts()) == ["cold", "hit", "hit", "hit"]


def test_a_fan_out_before_the_first_answer_is_a_race():
    log = Log()
    log.send(Chat().ask("One."), first_byte=3, duration=4)
    written = log.lines[0]["response"]["usage"]["cache_creation_input_tokens"]
    log.send(Chat().ask("Two."), after=0.1, usage=(written + 3, 0, written))
    assert causes(log.verdicts()[1]) == ("break", ["race"])


def test_a_marker_only_after_the_payload():
    log = Log()
    for question in ("One.", "Two."):
        body = (chat := Chat().ask(question)).body()
        del body["system"][0]["cache_control"]
        log.send(chat, body=body)
    assert causes(log.verdicts()[1]) == ("break", ["marker_misplaced"])


def test_an_id_in_the_system_prompt_is_found_across_conversations():
    log = Log()
    for session in ("6f1c2a9e-1111-4222-8333-94d1c0ffee01", "0b7d55c3-4444-4555-9666-a1b2c3d4e5f6"):
        chat = Chat().ask(f"Question of {session[:3]}.")
        chat.sections["Environment"] += f"\nSession: {session}"
        log.send(chat)
    second = log.verdicts()[1]
    assert (second["parent"], blame(second)) == (None, [("system_changed", "identifier", "system > Environment")])


def test_caching_left_off_has_its_true_cost():
    log = Log()
    log.talk(2, Chat(marked=False))
    first, second = log.verdicts()
    assert (first["status"], causes(second)) == ("cold", ("uncached", ["no_marker"]))
    assert second["tokens"]["lost"] == first["tokens"]["input"]


def test_a_prompt_below_the_minimum():
    log = Log()
    log.talk(2, Chat(sections={"Role": "Be brief."}, tools={}))
    assert causes(log.verdicts()[1]) == ("uncached", ["below_minimum"])


def test_an_intact_prefix_that_is_not_read_is_the_providers_miss():
    assert causes(after_two_turns(id, "chat", usage=(3000, 0, 0))) == ("miss", ["provider_miss"])


def test_context_editing_is_the_servers_doing():
    log = Log()
    log.send(log.talk(2).ask(), usage=(2600, 2000, 597))
    edits = [{"type": "clear_tool_uses_20250919", "cleared_tool_uses": 2, "cleared_input_tokens": 500}]
    log.lines[-1]["response"]["context_management"] = {"applied_edits": edits}
    assert causes(log.verdicts()[-1]) == ("miss", ["server_edit"])


def test_the_first_image_loses_the_messages():
    log = Log(usage=False)
    chat = log.talk(2).ask()
    body = chat.body()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}
    body["messages"][-1]["content"].append({**image, "cache_control": MARK})
    log.send(chat, body=body)
    assert blame(log.verdicts()[-1]) == [("setting_changed", None, "image")]


@pytest.mark.parametrize(("reason", "agrees"), [("system_changed", True), ("tools_changed", False)])
def test_the_providers_own_reason_stands_beside_ours(reason, agrees):
    log = clock_log(2)
    log.lines[1]["response"]["diagnostics"] = {"cache_miss_reason": {"type": reason}}
    second = log.verdicts()[1]
    assert (second["provider_reason"], second["provider_agrees"]) == (reason, agrees)


def test_an_unknown_model_gives_tokens_and_no_dollars():
    log = Log()
    log.talk(2, Chat(model="claude-unheard-of"), tick)
    second = log.verdicts()[1]
    assert second["tokens"]["lost"] > 0 and second["lost_usd"] is None


def test_a_summary_in_place_of_the_history_is_no_alarm():
    log, session = Log(), {"request_headers": {"x-claude-code-session-id": "s1"}}
    chat = log.talk(5, **session)
    chat.messages[:-2] = [f"Summary of the conversation so far: {prose('summary', 60)}", "Noted."]
    log.send(chat.ask(), **session)
    [finding] = log.verdicts()[-1]["findings"]
    assert (finding["pattern"], finding["avoidable"]) == ("compacted", False)


def test_a_sliding_window():
    def slide(chat):
        del chat.messages[:2]

    assert blame(after_two_turns(slide))[0][:2] == ("history_changed", "truncated")


@pytest.mark.parametrize(("marked", "expected"), [(0, ("hit", [])), (1, ("break", ["marker_misplaced"]))])
def test_questions_about_one_document(marked, expected, tmp_path):
    log = Log()
    for question in ("One.", "Two.", "Three."):
        blocks = [{"type": "text", "text": text} for text in (prose("document", 5000), question)]
        blocks[marked]["cache_control"] = MARK
        body = {"model": "claude-sonnet-4-6", "system": "Answer.", "messages": [{"role": "user", "content": blocks}]}
        log.send(Chat(), body=body)
    verdicts = log.verdicts()
    assert causes(verdicts[1]) == expected
    saved = rows("whatif", log.save(tmp_path / "log.jsonl"), "--remedy", "add_marker")[0]["saved_tokens"]
    assert saved == pytest.approx(sum(each["tokens"]["lost"] for each in verdicts), rel=0.01)


def test_another_agent_on_the_same_history_is_told_to_keep_the_system_text():
    log = Log()
    grader = log.talk(2).copy()
    grader.sections = {"Grading": prose("grading", 1200)}
    log.send(grader.ask("Grade it."))
    assert {finding["fix"].partition(".")[0] for finding in log.verdicts()[2]["findings"]} == {
        "Most of the system text was replaced"
    }
