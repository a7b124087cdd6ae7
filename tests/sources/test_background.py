"""Background Responses, whose usage comes on a later GET."""

import json
from collections import Counter

import openai
import pytest

import breakwatch
from tests.support import replies
from tests.support.cache import Cache
from tests.support.chat import Chat
from tests.support.hosts import billed, figures, recorded
from tests.support.log import CLOCK, blame, clock_log, rows, run, tick
from tests.support.provider import Handler, Loopback
from tests.support.proxy import proxying


def queued(reply):
    return {**reply, "status": "queued", "background": True, "output": [], "usage": None}


class _Queueing(Handler):
    def do_POST(self):
        body, server = json.loads(self.receive()), self.server
        server.usages.append(usage := server.cache.use(body["model"], body))
        reply = replies.whole("responses", len(server.usages), body["model"], f"Answer {len(server.usages)}.", usage)
        server.replies[reply["id"]] = reply
        self.answer(200, json.dumps(queued(reply)).encode())

    def do_GET(self):
        self.receive()
        reply = self.server.replies[self.path.rpartition("/")[2]]
        self.server.polls[reply["id"]] += 1
        self.answer(200, json.dumps(reply if self.server.polls[reply["id"]] > 1 else queued(reply)).encode())


@pytest.fixture
def server():
    with Loopback(_Queueing) as server:
        server.cache, server.usages, server.replies, server.polls = Cache(), [], {}, Counter()
        yield server


def talk(client, between=lambda: None):
    chat = Chat()
    for turn in range(3):
        tick(chat.ask(), turn)
        response = client.responses.create(**chat.body("responses"), background=True)
        between()
        while response.status != "completed":
            response = client.responses.retrieve(response.id)
        client.responses.retrieve(response.id)
        chat.messages.append(response.output_text)


@pytest.mark.parametrize("between", [lambda: None, breakwatch.flush], ids=["one batch", "stored first"])
def test_the_usage_reaches_the_turn_and_the_callback_hears_once(server, store, between):
    breakwatch.configure(on_break=(heard := []).append)
    talk(breakwatch.wrap(openai.OpenAI(base_url=f"{server.url}/v1", api_key="dummy")), between)
    turns = recorded()
    assert (figures(turns), blame(turns[-1])) == (billed(server), [CLOCK])
    assert [(each.turn, each.evidence) for each in heard] == [(each["turn"], "reported") for each in turns[1:]]
    assert sum(each["input"] for each in rows("workloads")) == sum(usage[0] for usage in server.usages)


def test_through_the_proxy_the_get_stays_without_a_body(server):
    with proxying(server.url) as proxy:
        talk(openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="dummy"))
    assert figures(recorded()) == billed(server)
    sent = {name.lower() for each in server.received if each.method == "GET" for name, _ in each.headers}
    assert sent.isdisjoint({"content-length", "transfer-encoding"})


def test_in_a_log():
    log = clock_log(3, "responses")
    expected = log.verdicts()
    log.lines = [
        each
        for line in log.lines
        for each in (
            {**line, "response": queued(line["response"])},
            {"method": "GET", "url": f"{line['url']}/{line['response']['id']}", "response": line["response"]},
        )
    ]
    assert [(each["tokens"], blame(each)) for each in log.verdicts()] == [(e["tokens"], blame(e)) for e in expected]
    assert "added 3 turns, 2 with avoidable loss\n" in run("import", "-", stdin=log.text()).stdout
