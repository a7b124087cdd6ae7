"""A call that cannot be judged is still billed, and one that is no model call is neither billed nor stored."""

import httpx2
import pytest

import breakwatch
from breakwatch.runtime import link
from tests.support.chat import Chat
from tests.support.hosts import billed, claude, converse, figures, recorded
from tests.support.log import Log, rows, run, statuses
from tests.test_privacy import raw

NOWHERE = "http://127.0.0.1:9"


def answering(reply, status=200):
    return breakwatch.wrap(httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(status, json=reply))))


def test_a_full_queue_keeps_the_usage_and_the_conversation_goes_on(provider, monkeypatch):
    client = breakwatch.wrap(claude(provider))
    chat = converse(client, 2)
    assert breakwatch.flush(30)
    with monkeypatch.context() as full:
        full.setattr(link, "MAX_HELD_BYTES", -1)
        chat.sections["Rules"] += " One more."  # the break falls on a request whose body is not kept
        converse(client, 2, chat=chat)
        assert breakwatch.flush(30)
    converse(client, 2, chat=chat)
    verdicts = recorded()
    assert figures(verdicts) == billed(provider)
    assert (statuses(verdicts)[-2:], [turn["findings"] for turn in verdicts]) == (["hit", "hit"], [[]] * 6)
    assert verdicts[-1]["workload"] == verdicts[0]["workload"]
    assert [(row["requests"], row["complete"]) for row in rows("bill", "--by", "model", status=0)] == [(6, True)]
    assert "2 requests billed but not judged: the queue was full" in run("info").stdout


@pytest.mark.parametrize("dialect", ["anthropic", "chat", "responses", "converse", "invoke", "gemini"])
def test_calls_with_equal_figures_cost_the_same_with_or_without_their_bodies(dialect, monkeypatch):
    log = Log(dialect)
    log.talk(1)
    [line] = log.lines
    client = answering({name: value for name, value in line["response"].items() if name not in ("id", "responseId")})
    client.post(line["url"], json=line["request"])
    client.post(line["url"], content=iter([b"a body that is streamed"]))
    assert breakwatch.flush(30)
    monkeypatch.setattr(link, "MAX_HELD_BYTES", -1)
    for _ in range(2):
        client.post(line["url"], json=line["request"])
    first, *others = [turn["input_usd"] for turn in recorded()]
    assert (first > 0, others) == (True, [first] * 3)


def test_an_hours_write_keeps_its_price(monkeypatch):
    written = {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 100_000}
    usage = {"input_tokens": 0, "cache_creation_input_tokens": 100_000, "cache_creation": written}
    monkeypatch.setattr(link, "MAX_HELD_BYTES", -1)
    client = answering({"type": "message", "model": "claude-sonnet-4-6", "content": [], "usage": usage})
    client.post(f"{NOWHERE}/v1/messages", json=Chat().ask().body())
    assert recorded()[0]["input_usd"] == pytest.approx(0.6)


def test_a_bill_says_which_rows_lack_a_price():
    log = Log()
    log.talk(2, tags={"team": "a"})
    log.talk(1, Chat(model="claude-unheard-of"), tags={"team": "a"})
    run("import", "-", stdin=log.text())
    assert [(row["requests"], row["unpriced"]) for row in rows("bill", "--by", "tag:team")] == [(3, 1)]
    assert "≥$" in run("bill", "--by", "tag:team").stdout
    assert "higher than this one, because some models have no price" in run("why").stdout


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/surveys/7/responses", {"input": "marmalade"}, 200),
        ("/surveys/7/responses", {"input": "marmalade"}, 422),
        ("/cars/responses", {"model": "Estate 2", "input": "marmalade"}, 201),
        ("/crm/v1/interactions", {"input": "marmalade"}, 200),
        ("/sms/v1/messages", {"messages": [{"role": "user", "content": "marmalade"}]}, 200),
        ("/sms/v1/messages", {"to": "5550123", "text": "marmalade"}, 202),
    ],
)
def test_another_services_call_leaves_no_trace(db, path, body, status):
    answering({"type": "message", "content": []}).post(f"{NOWHERE}/v1/messages", json=Chat().ask().body())
    answering({"id": "17", "saved": True}, status).post(NOWHERE + path, json=body)
    assert (len(recorded()), rows("info")[0]["gaps"], b"marmalade" in raw(db)) == (1, [], False)
