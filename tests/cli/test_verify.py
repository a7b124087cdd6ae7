"""`verify` tries a plan on an endpoint whose cache shares no code with breakwatch's model."""

import json
import re

import pytest

from tests.analysis.test_promises import Program, record
from tests.support import jobs, replies
from tests.support.billing import Endpoint, one_shots, text
from tests.support.cache import Cache, Refused
from tests.support.chat import Chat, prose
from tests.support.log import Log, clock_log, rows, run, tick
from tests.support.upstream import Gateway, bodies_sent_to, run_on_its_clock, without_markers


@pytest.fixture
def pauses(provider, monkeypatch):
    provider.cache = Gateway()
    return run_on_its_clock(provider, monkeypatch)


@pytest.fixture
def verify(provider, pauses, tmp_path):
    def verify(log, *options, status=0, as_json=True):
        (path := tmp_path / "log.jsonl").write_text(log if isinstance(log, str) else log.text())
        command = "verify", path, "--upstream", provider.url, "--max-usd", 5, "--yes", *options
        return rows(*command, status=status) if as_json else " ".join(run(*command, status=status).output.split())

    return verify


def saving_billed_by(provider):
    """From the receipts of Claude's cache, in which the first half is the recorded run."""
    costs = [
        size - 0.9 * read + 0.25 * written.get("5m", 0) + written.get("1h", 0)
        for size, read, written in provider.cache.receipts
    ]
    return 1 - sum(costs[len(costs) // 2 :]) / sum(costs[: len(costs) // 2])


def test_a_true_plan_is_confirmed_by_what_the_endpoint_billed(verify, provider):
    [row] = verify(clock_log(12))
    assert (row["outcome"], row["requests"], len(provider.received)) == ("confirmed", 20, 20)
    assert row["measured"] == pytest.approx(saving_billed_by(provider), abs=0.001)
    assert row["promised"] == pytest.approx(row["measured"], abs=0.02)
    assert row["promised"] > 0.5
    assert [figures["read"] for figures in row["figures"]] == [receipt.read for receipt in provider.cache.receipts]
    assert [figures["run"] for figures in row["figures"]] == ["recorded"] * 10 + ["mended"] * 10


def test_the_same_plan_is_refuted_behind_a_gateway_that_strips_markers(verify, provider):
    provider.cache = Gateway(without_markers)
    [row] = verify(clock_log(12), status=1)
    assert (row["outcome"], row["promised"] > 0.5) == ("refuted", True)
    assert row["measured"] == pytest.approx(saving_billed_by(provider), abs=0.001)
    assert "drops the cache markers" in row["reason"]


def test_a_gateway_that_keeps_only_the_system_marker_delivers_too_little(verify, provider):
    provider.cache = Gateway(lambda body: body | {"messages": without_markers(body["messages"])})
    log = Log()
    log.talk(12, change=lambda chat, turn: (tick(chat, turn), chat.messages.append(chat.messages.pop() * 8)))
    [row] = verify(log, status=1)
    assert 0 < row["measured"] < row["promised"] / 2


def test_the_text_gives_both_savings_the_steps_and_each_request(verify):
    said = verify(clock_log(12), "--requests", 4, as_json=False)
    assert re.search(r"Confirmed .* Promised a saving of \d\d% of the input bill. Measured \d\d%", said)
    assert "Tried: Move what varies in system > Environment" in said
    assert (len(re.findall(r"recorded \d+ \d,\d+", said)), len(re.findall(r"mended \d+ \d,\d+", said))) == (4, 4)


@pytest.mark.parametrize(
    ("dialect", "path", "limit"),
    [
        ("anthropic", "/v1/messages", {"max_tokens": 1}),
        ("chat", "/v1/chat/completions", {"max_completion_tokens": 16}),
        ("azure", "/v1/chat/completions", {"max_completion_tokens": 16}),
        ("responses", "/v1/responses", {"max_output_tokens": 16, "store": False}),
        ("gemini", "/v1beta/models/gemini-2.5-flash:generateContent", {"generationConfig": {"maxOutputTokens": 1}}),
    ],
)
def test_each_api_is_asked_for_the_least_output(verify, provider, dialect, path, limit):
    provider.cache, log = Cache(), Log(dialect)
    extra = {"generation_config": {"max_output_tokens": 900, "candidate_count": 4}} if dialect == "gemini" else {}
    log.talk(12, Chat(extra=extra or {"stream": True}), tick)
    [row] = verify(log)
    assert (row["outcome"], {request.path for request in provider.received}) == ("confirmed", {path})
    for body in bodies_sent_to(provider):
        assert limit.items() <= body.items()
        assert not body.keys() & {"stream", "generation_config"}


def test_the_first_run_is_the_recording_but_for_its_tag_and_its_output(verify, provider):
    verify(log := clock_log(10))
    untagged = re.sub(r"\[\w{8} breakwatch verify]\\n", "", json.dumps(bodies_sent_to(provider)[:10]))
    assert json.loads(untagged) == [line["request"] | {"max_tokens": 1} for line in log.lines]


@pytest.mark.parametrize("dialect", ["anthropic", "chat", "responses", "gemini"])
@pytest.mark.parametrize("has_tools", [True, False])
def test_no_run_reads_production_or_another_run(verify, provider, dialect, has_tools):
    provider.cache, log = Cache(), Log(dialect)
    chat = Chat(tools={"read": prose("read", 1500)} if has_tools else {}, extra={"prompt_cache_key": "live"})
    log.talk(12, chat, tick)
    for line in log.lines:
        provider.cache.use(line["response"].get("model", "gemini-2.5-flash"), line["request"])
    for _ in range(2):
        [row] = verify(log)
        assert [row["figures"][first]["read"] for first in (0, 10)] == [0, 0]
    assert "live" not in {body.get("prompt_cache_key") for body in bodies_sent_to(provider)}


def test_it_says_so_where_the_runs_cannot_be_kept_apart(verify):
    log = Log()
    log.talk(12, Chat(extra={"tools": [{"type": "bash_20250124", "name": "bash"}]}), tick)
    assert "may be shared with the other run and with production" in verify(log, as_json=False)
    assert "reads no entry of the other run or of production" in verify(clock_log(12), as_json=False)


def test_a_gateway_that_joins_the_runs_proves_nothing(verify, provider):
    provider.cache = Gateway(lambda body: json.loads(re.sub(r"\[\w{8} breakwatch", "[", json.dumps(body))))
    verify(log := clock_log(12))
    [row] = verify(log)
    assert (row["outcome"], "were not apart" in row["reason"]) == ("unclear", True)


def slow_job():
    return Endpoint().log(one_shots([text("rules", 3000)], [420] * 14), {"system[0]": "5m"})


def test_a_lifetime_is_not_tried_unless_the_time_is_allowed(verify, provider):
    [row] = verify(slow_job())
    [step] = row["steps"]
    assert (row["outcome"], step["tried"], step["wait_seconds"], provider.received) == ("unclear", False, 1680, [])
    assert "Not tried: Cache system[0] for 1h. It depends on waiting, so allow that with --wait 28m." in verify(
        slow_job(), "--wait", "27m", as_json=False
    )


@pytest.mark.parametrize(("keeps_ttl", "outcome", "status"), [(True, "confirmed", 0), (False, "refuted", 1)])
def test_a_lifetime_is_tried_within_the_time_that_is_allowed(verify, provider, pauses, keeps_ttl, outcome, status):
    if not keeps_ttl:
        provider.cache = Gateway(lambda body: json.loads(json.dumps(body).replace(', "ttl": "1h"', "")))
    [row] = verify(slow_job(), "--wait", "1h", status=status)
    assert (row["outcome"], row["steps"][0]["tried"]) == (outcome, True)
    assert 1680 <= sum(pauses) <= 3600


def test_a_step_that_adds_markers_is_sent_but_its_lifetime_is_not_called_tried(verify):
    log = Endpoint().log(one_shots([text("rules", 3000)], [420] * 14), {})
    assert "Its lifetime was not tried" in verify(log, as_json=False)
    assert [step["tried"] for step in verify(log)[0]["steps"]] == [False]


@pytest.mark.parametrize(("seed", "remedy"), [(2015, "warm"), (2019, "group"), (2048, "lengthen")])
def test_steps_of_timing_and_size_are_tried_as_they_would_be_sent(provider, tmp_path, monkeypatch, seed, remedy):
    record(Program(seed), provider, tmp_path)
    provider.cache, provider.usages = Gateway(), []
    run_on_its_clock(provider, monkeypatch)
    found = rows("verify", "--upstream", provider.url, "--max-usd", 5, "--wait", "9h", "--yes", status=0)
    assert {row["outcome"] for row in found} == {"confirmed"}
    assert remedy in [step["remedy"] for row in found for step in row["steps"] if step["tried"]]


class Forgetful(Cache):
    """A best-effort cache, which misses at these requests."""

    def __init__(self, misses):
        super().__init__()
        self.misses, self.count = misses, -1

    def use(self, model, body):
        usage, self.count = super().use(model, body), self.count + 1
        return usage._replace(read=0) if self.count in self.misses else usage


@pytest.mark.parametrize(
    ("misses", "outcome"), [({13}, "confirmed"), ({12, 15, 18}, "unclear"), (range(10, 20), "refuted")]
)
def test_a_few_chance_misses_refute_nothing(verify, provider, misses, outcome):
    provider.cache = Forgetful(misses)
    [row] = verify(jobs.broken_grader("chat", 14), status=None)
    assert row["outcome"] == outcome


def test_two_misses_that_outweigh_a_small_gain_refute_nothing(verify, provider):
    log, provider.cache = Log("chat"), Forgetful({15, 17})
    log.talk(12, Chat(tools={"read": prose("read", 9000)}), tick)
    [row] = verify(log)
    assert (row["measured"] < 0, row["outcome"]) == (True, "unclear")


def test_chance_misses_of_the_recorded_run_confirm_nothing(verify, provider):
    log = Log("chat")
    log.talk(12, Chat(tools={"read": prose("read", 9000)}), tick)

    class ToolsOnly(Forgetful):
        def use(self, model, body):
            usage = super().use(model, body)
            return usage._replace(read=min(usage.read, len(json.dumps(body["tools"])) // 4))

    provider.cache = ToolsOnly(range(1, 10, 2))
    [row] = verify(log, status=None)
    assert row["measured"] > row["promised"]
    assert row["outcome"] != "confirmed"


def test_a_rejected_request_refutes_nothing_since_the_credit_may_have_run_out(verify, provider):
    def refuse_two_blocks(body):
        if len(body["messages"][-1]["content"]) > 1:
            raise Refused("only one block is allowed")
        return body

    provider.cache = Gateway(refuse_two_blocks)
    [row] = verify(clock_log(12), status=2)
    assert row["outcome"] == "unclear"
    assert re.search("all the recorded ones, and then .* only one block is allowed", row["reason"])


@pytest.mark.parametrize("words", [1500, 4000, 9000])
def test_a_cache_that_is_off_does_not_pass_by_sparing_the_write_premium(verify, provider, words):
    log = jobs.job(
        lambda n: [jobs.payload(n, words), prose("rubric", 900)], "chat", 14, Log("chat", usage=False), model="gpt-5.6"
    )
    assert verify(log)[0]["outcome"] == "confirmed"
    provider.cache, provider.usages = Gateway(without_markers), []
    assert verify(log, status=1)[0]["outcome"] == "refuted"


def test_reasoning_that_the_provider_stored_can_still_be_looked_up(verify, provider):
    log, chat, provider.cache = Log("responses"), Chat(), Cache()
    for turn in range(12):
        tick(chat.ask(), turn)
        body = chat.body("responses")
        body["input"][1:1] = [{"type": "reasoning", "id": "rs_1", "summary": []}] * bool(turn)
        log.send(chat, body=body)
    verify(log, "--requests", 12)
    assert [body.get("store") for body in bodies_sent_to(provider)[:3]] == [False, None, None]


def test_an_answer_with_no_figures_is_not_taken_for_a_miss(verify, provider, monkeypatch):
    log, whole = clock_log(12, "chat"), replies.whole
    monkeypatch.setattr(replies, "whole", lambda *args: whole(*args) | {"usage": {"prompt_tokens": args[-1].input}})
    provider.cache = Cache()
    [row] = verify(log)
    assert (row["outcome"], row["measured"], row["figures"][-1]["read"]) == ("unclear", None, None)


def test_thinking_that_is_bound_to_its_prefix_is_left_out_of_both_runs(verify, provider):
    log, chat = Log(), Chat(model="claude-opus-5-5")
    for turn in range(12):
        tick(chat.ask(), turn)
        body = chat.body()
        for number, message in enumerate(body["messages"][1::2]):
            message["content"].insert(0, {"type": "thinking", "thinking": prose(number, 30), "signature": f"s{number}"})
        log.send(chat, body=body)
    [row] = verify(log)
    assert row["outcome"] == "confirmed"
    assert not [request for request in provider.received if b"signature" in request.body]
    assert bodies_sent_to(provider)[-1]["messages"][1]["role"] == "assistant"


def test_the_short_requests_are_chosen_where_they_show_the_saving_too(verify):
    log = Log()
    log.talk(30, change=lambda chat, turn: (tick(chat, turn), chat.messages.append(chat.messages.pop() * 4)))
    [row] = verify(log)
    assert [figures["turn"] for figures in row["figures"][:10]] == [*range(1, 11)]


def test_each_workload_gets_a_row_and_one_refuted_fails_the_command(verify, provider):
    provider.cache = Gateway(without_markers)
    both = clock_log(12).text() + jobs.broken_grader("chat", 14).text()
    assert sorted(row["outcome"] for row in verify(both, status=1)) == ["confirmed", "refuted"]
    assert [row["outcome"] for row in verify(both, "--workload", "essay")] == ["confirmed"]


def test_sound_traffic_has_nothing_to_try(verify, provider):
    log = Log()
    log.talk(12)
    assert "No workload has a plan" in verify(log, as_json=False)
    assert not provider.received
