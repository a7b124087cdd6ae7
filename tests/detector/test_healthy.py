"""Traffic that must raise no alarm."""

from dataclasses import replace

import pytest

from tests.support.chat import DIALECTS, Chat, prose
from tests.support.log import Log, statuses


def findings(verdicts):
    return [finding for each in verdicts for finding in each["findings"]]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_growing_conversation_hits(dialect, streamed):
    log = Log(dialect, streamed=streamed)
    log.talk(3)
    verdicts = log.verdicts()
    assert statuses(verdicts) == ["cold", "hit", "hit"]
    assert [each["parent"] for each in verdicts] == [None, 1, 2]
    assert {each["evidence"] for each in verdicts} == {"reported"}
    assert len({each["static_hash"] for each in verdicts}) == 1
    whole = Log(dialect)
    whole.talk(3)
    assert [each["tokens"] for each in verdicts] == [each["tokens"] for each in whole.verdicts()]


def test_interleaved_conversations_find_their_parents_without_ids():
    log, chats = Log(), [Chat().ask(prose(name, 100)) for name in "abc"]
    for _ in range(3):
        for chat in chats:
            log.send(chat).ask()
    verdicts = log.verdicts()
    assert [each["parent"] for each in verdicts] == [None, None, None, 1, 2, 3, 4, 5, 6]
    assert not findings(verdicts)


def test_another_agent_under_the_same_session_id_is_cold():
    log, session = Log(), {"request_headers": {"x-claude-code-session-id": "s1"}}
    main = log.talk(2, **session)
    log.talk(1, Chat(sections={"Task": prose("title", 1500)}, tools={}), **session)
    log.talk(1, main, **session)
    assert statuses(log.verdicts()) == ["cold", "hit", "cold", "hit"]


def test_spellings_that_the_provider_ignores_are_no_change():
    log = Log(usage=False)
    chat = log.talk(1).ask()
    body = chat.body()
    body["messages"][0] = {"content": chat.messages[0], "role": "user"}
    log.send(chat, body=dict(reversed(body.items())))
    assert statuses(log.verdicts()) == ["cold", "hit"]


def test_text_after_the_last_marker_cannot_break():
    log, chat = Log(), Chat()
    for turn in range(3):
        body = chat.ask().body()
        body["messages"][-1]["content"].append({"type": "text", "text": f"It is 09:00:0{turn}."})
        log.send(chat, body=body)
    assert not findings(log.verdicts())


def test_a_fork_from_an_earlier_turn_hits():
    log = Log()
    branch = log.talk(2).copy()
    log.talk(2, branch.copy())
    log.send(branch.ask("Try another way."))
    assert not findings(log.verdicts())


def test_reported_usage_overrules_a_predicted_loss():
    log = Log()
    chat = log.talk(1)
    written = log.lines[0]["response"]["usage"]["cache_creation_input_tokens"]
    chat.sections["Role"] += " More."
    log.send(chat.ask(), usage=(written + 300, written, 297))
    assert statuses(log.verdicts()) == ["cold", "hit"]


def test_a_small_shortfall_of_a_best_effort_cache_is_noise():
    log = Log("chat")
    chat = log.talk(1)
    sent = log.lines[0]["response"]["usage"]["prompt_tokens"]
    log.send(chat.ask(), usage=(sent + 300, sent - 640, 0))
    assert statuses(log.verdicts()) == ["cold", "hit"]


def test_history_held_by_the_server_is_followed():
    log = Log("responses")
    chat = log.talk(1)
    sent = log.lines[0]["response"]["usage"]["input_tokens"]
    body = {**chat.body("responses"), "input": "And then?", "previous_response_id": "resp_0"}
    log.send(chat, body=body, usage=(sent + 80, sent // 128 * 128, 0))
    second = log.verdicts()[1]
    assert (second["parent"], second["status"]) == (1, "hit")


def test_absent_usage_is_unknown_and_not_zero():
    log = Log("chat")
    log.talk(2, Chat(model="my-own-model"), url="http://localhost:8000/v1/chat/completions")
    for line in log.lines:
        del line["response"]["usage"]["prompt_tokens_details"]
    second = log.verdicts()[1]
    assert (second["status"], second["evidence"], second["tokens"]["read"]) == ("hit", "predicted", None)


def agent(name):
    return Chat(sections={"Role": prose(name, 1500)}, tools={})


@pytest.mark.parametrize("dialect", ["anthropic", "chat"])
def test_two_agents_that_are_sent_the_same_messages_keep_their_own_caches(dialect):
    log, main, guardrail = Log(dialect), agent("main"), agent("guardrail")
    for _ in range(4):
        guardrail.messages = list(main.ask().messages)
        log.send(guardrail)
        log.send(main)
    verdicts = log.verdicts()
    assert statuses(verdicts) == ["cold"] * 2 + ["hit"] * 6
    assert [each["parent"] for each in verdicts[2:]] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("other", [agent("second"), replace(agent("first"), model="gpt-4.1-mini")])
def test_the_same_examples_and_questions_for_another_agent_or_model(other):
    log = Log("chat")
    for question in ("One.", "Two.", "Three."):
        for chat in (agent("first"), other):
            log.send(replace(chat, messages=["An example.", "positive", question]))
    assert statuses(log.verdicts()) == ["cold"] * 2 + ["hit"] * 4


def test_long_conversations_that_share_only_a_short_reply_are_not_linked():
    log = Log()
    for name in "ab":
        texts = [prose((name, number), 10)[:70] for number in range(99)]
        log.send(Chat(messages=[*texts, "Done.", f"Thanks, {name}."]))
    assert [each["parent"] for each in log.verdicts()] == [None, None]
