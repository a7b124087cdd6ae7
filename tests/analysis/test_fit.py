"""What is learned of an endpoint from its own figures or waits, and what the reports make of it."""

import json
import random

import pytest

from breakwatch import query
from breakwatch.analysis.planning.learning import fits_in
from breakwatch.analysis.store import Store
from breakwatch.core import settings
from breakwatch.runtime.pipeline import Pipeline
from tests.support.chat import Chat, prose
from tests.support.log import Log, rows, run, stored, tick
from tests.support.quirks import (
    GATEWAY,
    LOCAL,
    Changing,
    Server,
    chats_with,
    claude_behind,
    without_lifetimes,
    without_markers_in_messages,
)


def learned(log, *options):
    """The traits that differ from the rules, but for the step in which this server counts."""
    run("import", "-", *options, stdin=log.text())
    [row] = rows("caches")
    return {name: trait["value"] for name, trait in row["traits"].items() if trait["evidence"] and name != "rounding"}


def why():
    return " ".join(run("why").stdout.split())


def main_trait(log, *options):
    traits = learned(log, *options)
    traits.pop("reads", None)
    return traits


@pytest.mark.parametrize("content", ["text", "hashes"])
@pytest.mark.parametrize(
    ("server", "traffic", "expected"),
    [
        ({"lifetime": 120}, {}, {"lifetime": pytest.approx(120, rel=0.3)}),
        ({"minimum": 2048}, {"words": 100}, {"minimum": 2048}),
        ({"cap": 4096}, {}, {"cap": 4096}),
        ({"system_first": True}, {"own_system": True, "words": 600}, {"order": "system_first"}),
        ({"key": "shard"}, {}, {"key": "shard"}),
        ({"bypass": "logit_mode"}, {}, {"bypass": "logit_mode"}),
        ({"replicas": 3}, {"chats": 10}, {"replicas": pytest.approx(3, abs=1)}),
        ({"slots": 1}, {"longest_pause": 200}, {"slots": 1}),
        ({"context": 4096}, {}, {"context": pytest.approx(4096, rel=0.05)}),
        ({"key": "shard", "cap": 3584}, {"chats": 10}, {"key": "shard", "cap": 3584}),
    ],
)
def test_a_hidden_trait_is_learned_and_no_other(server, traffic, expected, content):
    assert main_trait(chats_with(Server(misses=0.04, **server), **traffic), "--content", content) == expected


@pytest.mark.parametrize("seed", range(8))
def test_chance_misses_and_idle_fields_are_no_trait_and_no_lead(seed):
    assert (
        main_trait(
            chats_with(Server(misses=0.15, chance=random.Random(seed)), chats=10, own_system=seed % 2, seed=seed)
        )
        == {}
    )
    said = why()
    assert "the misses do not go with the size, the pause, the time" in said
    assert not any(words in said for words in ("shard", "ticket", "logit_mode", "audit", "A lead", "not avoidable"))


def test_the_row_of_an_endpoint_has_what_was_expected_and_how_well_the_model_fits():
    learned(chats_with(Server(lifetime=300)))
    [row] = query.caches()
    assert [row] == rows("caches")
    assert (row["host"], row["upstream"], row["model"], row["requests"]) == ("gateway.example", None, "open-70b", 42)
    assert row["error"] < 0.05
    assert row["traits"]["lifetime"] | {"evidence": ""} == {"value": 300, "expected": None, "evidence": ""}
    assert row["traits"]["order"] == {"value": "tools_first", "expected": "tools_first", "evidence": None}
    assert "after a longer pause missed" in " ".join(run("caches").stdout.split())


def bill_of(log, tmp_path):
    run("import", "-", "--db", db := tmp_path / "other.db", stdin=log.text())
    return sum(row["input_usd"] for row in rows("bill", "--db", db))


@pytest.mark.parametrize(
    ("gateway", "expected", "title"),
    [
        (without_lifetimes, {"lifetime": 300}, "You ask for 1h, and this endpoint keeps entries for 5m"),
        (without_markers_in_messages, {"ignored_markers": "messages"}, "markers are ignored in the messages"),
    ],
)
def test_why_leads_with_what_a_gateway_drops_and_promises_what_passing_it_on_saves(gateway, expected, title, tmp_path):
    assert learned(claude_behind(gateway)) == expected
    assert title in run("why").stdout.partition("\n1. ")[2].splitlines()[0]
    [first, *_] = rows("why")
    assert (first["trait"], first["blame"]) == (*expected, "avoidable")
    saved = sum(row["input_usd"] for row in rows("bill")) - bill_of(claude_behind(lambda body: body), tmp_path)
    promised = float(why().partition("That saves $")[2].split()[0].rstrip("."))
    assert promised == pytest.approx(saved, rel=0.1)


def test_a_plan_does_not_count_on_a_lifetime_that_the_gateway_drops():
    learned(claude_behind(without_lifetimes))
    [step] = rows("workloads")[0]["plan"]
    assert {marker["ttl"] for marker in step["markers"]} == {"5m"}


def test_a_plan_moves_what_varies_out_of_a_system_text_that_is_cached_first(tmp_path):
    learned(chats_with(Server(system_first=True), own_system=True, words=600, chats=12, turns=1))
    [step] = rows("workloads")[0]["plan"]
    run("whatif", "--output", mended := tmp_path / "mended.jsonl")
    server, requests = (
        Server(system_first=True),
        [row["request"] for row in map(json.loads, mended.read_text().splitlines())],
    )
    for message in (message for request in requests for message in request["messages"]):
        if isinstance(message["content"], list):
            message["content"] = "".join(part["text"] for part in message["content"])
    unread = sum(size - read for size, read in (server.serve(request, 0) for request in requests))
    was = sum(turn["tokens"]["input"] - turn["tokens"]["read"] for turn in stored())
    assert step["saved_tokens"] == pytest.approx(was - unread, rel=0.15)


def test_no_saving_is_promised_where_the_model_fits_poorly():
    def planned(misses):
        server, log, chat = Server(misses=misses), Log("chat"), Chat(model="open-70b")
        for turn in range(16):
            chat.ask(prose(turn, 400)).sections["Environment"] = f"Day {turn // 4}.\n{prose('Environment')}"
            log.send(chat, url=GATEWAY, usage=(*server.serve(chat.body("chat"), turn), 0))
        return run("whatif", "-", stdin=log.text()).stdout

    assert "Step 1" in planned(0)
    assert ("Step 1" in planned(0.7), "too poor to promise" in planned(0.7)) == (False, True)


def test_the_three_kinds_of_loss_add_up_to_the_whole():
    learned(chats_with(Server(lifetime=200, bypass="logit_mode", misses=0.15), chats=12))
    lost = dict.fromkeys(["avoidable", "not avoidable", "not explained"], 0)
    for row in rows("why"):
        lost[row["blame"]] += row["lost_tokens"]
    assert all(lost.values())
    assert sum(lost.values()) == pytest.approx(sum(workload["lost"] for workload in rows("workloads")), abs=5)
    assert 1 <= sum(lost.values()) / sum(turn["tokens"]["lost"] for turn in stored()) < 1.05  # with small shortfalls
    assert all(f"{blame.capitalize()}: {tokens:,} tokens" in why() for blame, tokens in lost.items())


def test_stored_verdicts_stay_and_later_turns_are_judged_with_the_kept_fit():
    def causes(turns):
        return {(found["cause"], found["section"]) for turn in turns for found in turn["findings"]}

    log = chats_with(Server(bypass="logit_mode"), chats=10)
    later, log.lines = Log("chat"), (lines := log.lines)[:50]
    assert main_trait(log) == {"bypass": "logit_mode"}
    later.lines = lines[50:]
    run("import", "-", stdin=later.text())
    assert causes(stored()[:50]) == {("provider_miss", None)}
    assert causes(stored()[50:]) == {("setting_changed", "logit_mode")}
    assert [row["trait"] for row in rows("why")] == ["bypass"]


def test_a_fit_of_the_order_does_not_make_a_log_look_new():
    log = chats_with(Server(system_first=True), own_system=True, words=600)
    assert learned(log) == learned(log) == {"order": "system_first"}
    assert len(stored()) == len(log.lines)


def test_check_fails_on_a_field_that_turns_the_cache_off():
    printed = run("check", "-", stdin=chats_with(Server(bypass="logit_mode")).text(), status=1).stdout
    assert "A request that has logit_mode is not cached" in printed
    assert ("The cache is turned off by logit_mode" in printed, "A change of" in printed) == (True, False)


def test_an_endpoint_that_changes_is_fitted_from_then_on():
    assert learned(chats_with(Changing(Server(), 3000, Server(misses=1)), chats=10)) == {"reads": 0}
    assert ", since 2026-11-03" in why()


@pytest.mark.parametrize("sound", [1, 3])
@pytest.mark.parametrize(
    ("gateway", "trait"), [(without_lifetimes, "lifetime"), (without_markers_in_messages, "ignored_markers")]
)
def test_a_gateway_that_has_been_mended_is_said_to_be_so(gateway, trait, sound):
    assert learned(claude_behind(*[gateway] * 6, *[lambda body: body] * sound)) == {}
    assert [(row["trait"], row["live"]) for row in rows("why")] == [(trait, False)]
    assert ("gone since" in why(), "In a replay, that saves" in why(), "not explained" in why()) == (True, False, False)
    assert f"Before that, {trait} was" in run("caches").stdout


@pytest.mark.parametrize(
    ("before", "after", "gone"),
    [
        ({"bypass": "logit_mode"}, {}, "bypass"),
        ({"key": "shard"}, {}, "key"),
        ({"misses": 1}, {}, "reads"),
        ({"bypass": "logit_mode", "cap": 3584}, {"cap": 3584}, "bypass"),
    ],
)
def test_only_the_trait_that_was_mended_is_gone(before, after, gone):
    assert main_trait(chats_with(Changing(Server(**before), 2600, Server(**after)), chats=20)) == after
    assert {row["trait"]: row["live"] for row in rows("why") if row["trait"]} == {
        gone: False,
        **dict.fromkeys(after, True),
    }


def test_false_zeros_stay_false_when_the_cache_later_stops():
    learned(
        chats_with(
            Changing(Server(figures="zero"), 1500, Server(misses=1)), LOCAL, chats=1, turns=30, longest_pause=300
        )
    )
    lost = rows("why")
    assert (lost[0]["trait"], sum(row["turns"] for row in lost)) == ("reads", 5)
    stored_loss = sum(turn["tokens"]["lost"] for turn in stored()[-5:])
    assert sum(row["lost_tokens"] for row in lost) == pytest.approx(stored_loss, rel=0.05)
    assert "turn its prefix cache on" in lost[0]["fix"]


@pytest.mark.parametrize("figures", ["true", "none"])
def test_a_kept_fit_that_nothing_is_read_does_not_excuse_a_clock(figures):
    log = chats_with(Server(misses=1, figures=figures), LOCAL, chats=1, turns=12)
    assert learned(log) == {"reads": 0}
    chat, known = Chat(model="open-70b"), len(log.lines)
    for turn in range(6):
        tick(chat.ask(prose(turn, 400)), turn)
        log.send(chat, url=LOCAL, usage=(Server().serve(chat.body("chat"), 0)[0], 0, 0))
    run("import", "-", stdin=log.text())
    assert all("timestamp" in [found["pattern"] for found in turn["findings"]] for turn in stored()[known + 1 :])


@pytest.mark.parametrize(
    "kept", [b"{", b'[[["h", null, "m"], {}, 1e12, "more"]]', b'[[["h", null, "m"], {"cap": "x"}, 1e12]]']
)
def test_a_kept_fit_that_cannot_be_read_is_made_again(kept, monkeypatch):
    monkeypatch.setattr("breakwatch.storage.tables.kept.kept_plans", lambda database, name: kept)
    assert main_trait(chats_with(Server(bypass="logit_mode"))) == {"bypass": "logit_mode"}


def test_a_report_after_recording_starts_from_the_rules_and_not_from_the_kept_fit():
    learned(claude_behind(without_lifetimes))
    pipeline = Pipeline(settings.current())
    pipeline.record([])
    [fit] = fits_in(Store(pipeline.database, pipeline.tables))
    pipeline.database.close()
    assert fit.seen()["lifetime"][:2] == (300, 3600)


def test_a_guess_that_leaves_much_wrong_is_not_called_unavoidable():
    learned(chats_with(Server(lifetime=100, misses=0.4), chats=30, longest_pause=400))
    assert rows("caches")[0]["error"] > 0.25
    assert {row["trait"]: row["blame"] for row in rows("why")}["lifetime"] == "not explained"


@pytest.mark.parametrize("server", [{"figures": "zero"}, {"figures": "none", "misses": 1}])
def test_the_views_agree_on_what_the_waits_show(server, tmp_path):
    learned(chats_with(Server(**server), LOCAL, chats=1, turns=12))
    [workload] = rows("workloads")
    assert workload["lost"] == sum(row["lost_tokens"] for row in rows("why"))
    assert (workload["lost_seconds"] or 0) == pytest.approx(sum(row["lost_seconds"] for row in rows("why")))
    assert bool(workload["lost"]) == ("misses" in server) != bool(workload["read"])
    run("report", "--output", path := tmp_path / "report.html")
    assert " lost</title>" not in path.read_text()


@pytest.mark.parametrize("seed", range(3))
def test_two_requests_that_waited_in_a_queue_are_no_loss(seed):
    log = chats_with(Server(figures="none"), LOCAL, chats=1, turns=20, longest_pause=60, seed=seed)
    for line in (log.lines[7], log.lines[13]):
        line["first_byte"] = line["response"]["usage"]["prompt_tokens"] / 2000
    learned(log)
    assert rows("why") == []


def test_a_hosted_api_that_gives_no_figures_is_not_told_of_a_servers_flags():
    log = claude_behind(lambda body: body)
    for line in log.lines:
        line["url"] = "https://api.anthropic.com/v1/messages"
        del line["response"]["usage"]
    learned(log)
    assert "predicted verdict" in why()
    assert "vLLM" not in why() + run("caches").stdout


def test_an_upstreams_name_stays_text_in_markdown(tmp_path):
    log = chats_with(Server(), "https://openrouter.ai/api/v1/chat/completions", chats=2)
    for line in log.lines:
        line["response"]["provider"] = "sound"
    for line in chats_with(Server(misses=1), "https://openrouter.ai/api/v1/chat/completions", chats=1, seed=2).lines:
        line["response"] |= {"provider": "<img src=x>", "id": f"other-{len(log.lines)}"}
        log.lines.append(line)
    run("import", "-", stdin=log.text())
    assert "Nothing has been read through <img src=x>" in why()
    run("report", "--output", path := tmp_path / "report.md")
    [verdict] = [line for line in path.read_text().splitlines() if "Nothing has been read through" in line]
    assert " <img" not in verdict


def test_check_fails_on_hops_to_upstreams_that_never_read():
    log, chat = Log("chat"), Chat(model="open-70b")
    for turn, upstream in enumerate(["near", "far", "wide"] * 4):
        size, read = 3000 + 20 * turn, (2940 + 20 * turn) * (upstream == "near" and turn > 0)
        log.send(chat.ask(prose(turn, 15)), url="https://openrouter.ai/api/v1/chat/completions", usage=(size, read, 0))
        log.lines[-1]["response"]["provider"] = upstream
    assert {found["cause"] for verdict in log.verdicts() for found in verdict["findings"]} == {"route_changed"}


@pytest.mark.parametrize("step", [16, 64, 256])
def test_a_server_that_takes_turns_over_many_replicas_is_not_said_to_have_changed(step):
    servers, log, chat = [Server() for _ in range(12)], Log("chat"), Chat(model="open-70b")
    for turn in range(30):
        size, read = servers[turn % 12].serve(chat.ask(prose(turn, 800)).body("chat"), turn)
        log.send(chat, url=LOCAL, usage=(size, read // step * step, 0))
    assert main_trait(log) == {"replicas": pytest.approx(12, rel=0.4)}
    assert "gone" not in why()


def test_early_misses_in_one_conversation_show_no_minimum():
    log = chats_with(Changing(Server(misses=1), 900, Server(misses=0.5)), chats=1, turns=30, longest_pause=200)
    assert "minimum" not in learned(log)


@pytest.mark.parametrize(("words", "blame"), [(300, "not avoidable"), (2000, "not explained")])
def test_reads_that_stop_within_the_setup_may_be_a_gateways_doing(words, blame):
    learned(chats_with(Server(cap=4096), words=words))
    assert {row["trait"]: row["blame"] for row in rows("why")}["cap"] == blame


@pytest.mark.parametrize("figures", [True, False])
@pytest.mark.parametrize("stays", [True, False])
def test_text_that_a_template_adds_to_some_turns_is_a_loss(figures, stays):
    log, chat, kept = Log("chat"), Chat(model="open-70b"), 0
    for turn in range(9):
        text = Server().serve(chat.ask(prose(turn, 40)).body("chat"), 0)[0]
        size = text + 3000 * ((turn + 1) // 2 if stays else turn % 2)
        log.send(chat, url=LOCAL, usage=(size, kept * figures, 0), first_byte=0.02 + (size - kept) / 2000)
        kept = size if stays else text
    assert learned(log).get("moved_tokens") == (None if stays else pytest.approx(3000, rel=0.02))
    lost = {row["trait"]: row["lost_tokens"] for row in rows("why")}
    assert lost == ({} if stays else {"moved_tokens": pytest.approx(12_000, rel=0.02)})


def test_a_prefix_under_the_minimum_is_no_expiry():
    log = chats_with(Server(figures="none", misses=1), LOCAL, chats=1, turns=12, words=60, longest_pause=60)
    for line in log.lines:
        line["request"]["model"] = line["response"]["model"] = "gpt-3.5-turbo"
    learned(log)
    assert [row["trait"] for row in rows("why")] == ["reads"]
    assert "include_usage" not in why()


def test_an_endpoint_that_writes_and_never_reads_is_not_said_to_report_no_write():
    log, chat = Log(), Chat(sections={"Role": prose("Role", 2000)})
    for turn in range(6):
        log.send(chat.ask(prose(turn, 300)), usage=(5000 + 400 * turn, 0, 4997 + 400 * turn))
    assert learned(log) == {"reads": 0}
    assert [row["cause"] for row in rows("why")] == ["provider_miss"]


def test_caches_says_that_every_request_failed():
    log = chats_with(Server(), chats=1, turns=2)
    for line in log.lines:
        line |= {"status": 500, "response": {"error": {"message": "down"}}}
    run("import", "-", stdin=log.text())
    assert "Every request failed" in run("caches").stderr


def test_misses_that_go_with_one_value_of_a_field_give_a_lead():
    server, log, chance = Server(), Log("chat"), random.Random(3)
    for number in range(8):
        chat = Chat(model="open-70b", extra={"region": "ab"[number % 2]})
        for turn in range(8):
            size, read = server.serve(chat.ask(prose((number, turn), 400)).body("chat"), 0)
            log.send(chat, url=GATEWAY, usage=(size, read * (chance.random() > 0.7 * (number % 2)), 0))
    learned(log)
    assert "with the same region as turn 9 did, against 0% of the rest" in why()


@pytest.mark.parametrize("figures", ["none", "zero"])
def test_the_waits_show_a_cache_that_works_where_the_figures_do_not(figures):
    assert learned(chats_with(Server(figures=figures), LOCAL, chats=2)) == {"hides_reads": True}
    said = why()
    assert ("the cache is healthy" in said, "paid again" in said, " hits" in said) == (True, False, False)
    assert rows("why") == []


def test_the_waits_show_a_cache_that_is_off_and_what_that_costs_in_seconds():
    log = chats_with(Server(figures="none", misses=1), LOCAL, chats=1, turns=12)
    assert learned(log) == {"reads": 0}
    [row] = rows("why")
    assert row["lost_seconds"] == pytest.approx(row["lost_tokens"] / 2000, rel=0.15)
    assert ("--enable-prefix-caching" in row["fix"], "--enable-prompt-tokens-details" in row["fix"]) == (True, True)
    assert [verdict["status"] for verdict in log.verdicts()] == ["cold", *["miss"] * 11]


@pytest.mark.parametrize(
    ("server", "traffic", "expected"),
    [
        ({"lifetime": 120}, {}, {"lifetime": pytest.approx(120, rel=0.3)}),
        ({"slots": 1}, {"longest_pause": 200, "words": 40}, {"slots": 1}),
    ],
)
def test_a_trait_is_learned_from_the_waits_alone(server, traffic, expected):
    assert main_trait(chats_with(Server(figures="none", **server), LOCAL, **traffic)) == {
        **expected,
        "hides_reads": True,
    }


@pytest.mark.parametrize(
    "wait_of",
    [
        lambda turn, size: 0.8,  # a hosted model, whose wait is mostly its queue
        lambda turn, size: 0.8 + 9 * (turn == 0),  # and a first request that loads the model
        lambda turn, size: 0.001 + size / 2e6,  # a mock that parses JSON
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_waits_that_do_not_follow_the_tokens_show_nothing_and_count_no_hit(wait_of, seed):
    log, chance = chats_with(Server(figures="none"), LOCAL, chats=1, turns=14, longest_pause=60), random.Random(seed)
    for turn, line in enumerate(log.lines):
        line["first_byte"] = wait_of(turn, line["response"]["usage"]["prompt_tokens"]) * chance.lognormvariate(0, 0.2)
    assert learned(log) == {}
    said = why()
    assert ("could not be judged" in said, " hits" in said, "healthy" in said) == (True, False, False)
    assert ("hit?" in run("turns").stdout, "✓" in run("turns").stdout) == (True, False)


@pytest.mark.parametrize("seed", range(6))
def test_a_server_that_is_slow_on_every_third_hit_is_not_said_to_have_no_cache(seed):
    log, chance = chats_with(Server(figures="none"), LOCAL, chats=1, turns=16, longest_pause=60), random.Random(seed)
    for turn, line in enumerate(log.lines):
        share = 1 if turn == 0 else (0.75, 0.25, 0.45)[turn % 3]
        line["first_byte"] = line["response"]["usage"]["prompt_tokens"] / 2000 * share * chance.lognormvariate(0, 0.1)
    assert learned(log).get("reads", 1) > 0.5


def test_reads_under_the_minimum_that_the_rules_give_lower_it():
    log = Log("gemini")
    for number in range(4):
        chat = Chat({"Role": prose(number, 1200)}, {}, model="gemini-3-pro-preview")
        for turn in range(4):
            log.send(chat.ask(prose((number, turn), 200)), usage=(2400 + 400 * turn, 2000 * (turn > 0), 0))
    assert learned(log) == {"minimum": 2000}


def test_a_step_on_a_server_with_no_price_saves_seconds():
    server, log, chat = Server(), Log("chat"), Chat(model="open-70b")
    for turn in range(12):
        tick(chat.ask(prose(turn, 100 + 70 * turn)), turn)
        size, read = server.serve(chat.body("chat"), turn)
        log.send(chat, url=LOCAL, usage=(size, read, 0), first_byte=0.02 + (size - read) / 2000)
    learned(log)
    [step] = rows("workloads")[0]["plan"]
    assert step["saved_seconds"] == pytest.approx(step["saved_tokens"] / 2000, rel=0.1)
    assert "of waiting for the first token" in why()


def test_a_model_that_never_reads_beside_one_that_does_is_not_told_to_turn_the_cache_on():
    log = chats_with(Server(), LOCAL, chats=1)
    chat = Chat(model="hybrid")
    for turn in range(5):
        log.send(chat.ask(prose(turn, 400)), url=LOCAL, usage=(3000 + 600 * turn, 0, 0))
    run("import", "-", stdin=log.text())
    assert ("--ctx-checkpoints" in why(), "--enable-prefix-caching" in why()) == (True, False)


@pytest.mark.parametrize("suffix", ["html", "md"])
def test_the_report_file_has_the_trait_and_its_fix(suffix, tmp_path):
    learned(claude_behind(without_lifetimes))
    run("report", "--output", path := tmp_path / f"report.{suffix}")
    assert all(words in path.read_text() for words in ("keeps entries for 5m", "Have the gateway pass"))


def openai_chats(server, pauses):
    chance, log = random.Random(1), Log("chat")
    for number in range(4):
        chat = Chat({"Role": prose(("Role", number), 4000)}, {}, model="gpt-4o")
        for turn in range(12):
            pause = chance.choice(pauses)
            size, read = server.serve(chat.ask(prose((number, turn), 300)).body("chat"), log.now + pause)
            log.send(chat, after=pause, usage=(size, read // 128 * 128 * (read >= 1024), 0))
    return log


@pytest.mark.parametrize(
    ("server", "blame"), [({"misses": 0.4}, "not explained"), ({"lifetime": 450}, "not avoidable")]
)
def test_an_expiry_is_no_known_cause_if_other_requests_read_after_such_pauses(server, blame):
    learned(openai_chats(Server(**server), [20, 400, 420, 500]))
    assert "expired" in {found["cause"] for turn in stored() for found in turn["findings"]}
    assert {row["blame"] for row in rows("why")} == {blame}
    lost = sum(turn["tokens"]["lost"] for turn in stored())
    assert sum(row["lost_tokens"] for row in rows("why")) == pytest.approx(lost, abs=5)


def test_a_limit_that_is_only_a_lead_excuses_no_miss_when_the_turns_are_judged_again():
    log = chats_with(Server(misses=0.4))
    assert "minimum" in main_trait(log)
    assert rows("caches")[0]["error"] > 0.25
    assert [verdict["tokens"]["lost"] for verdict in log.verdicts()] == [turn["tokens"]["lost"] for turn in stored()]


@pytest.mark.parametrize("price", ["", '[[price]]\nmodel = "open-70b"\ninput = 2\nread = 0.5\n'])
def test_a_cut_history_costs_what_was_evaluated_again_however_little_each_turn_lost(price, tmp_path, monkeypatch):
    def evaluated(log):
        usages = [line["response"]["usage"] for line in log.lines]
        return sum(usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)

    (rules := tmp_path / "rules.toml").write_text(price)
    monkeypatch.setenv("BREAKWATCH_RULES", str(rules))
    cut, whole = (chats_with(server, LOCAL, turns=12) for server in (Server(context=4000), Server()))
    learned(cut)
    [row], [workload] = rows("why"), rows("workloads")
    assert (row["trait"], row["lost_tokens"]) == ("context", pytest.approx(evaluated(cut) - evaluated(whole), rel=0.15))
    assert workload["lost"] == row["lost_tokens"]
    assert f"1 cold start, {len(cut.lines) - 1 - row['turns']} hits" in why()
    if price:
        assert row["lost_usd"] == pytest.approx(row["lost_tokens"] * 1.5e-6, rel=0.01)
        assert workload["input_usd"] == pytest.approx(sum(turn["input_usd"] for turn in stored()), rel=1e-4)


def test_check_does_not_deny_that_a_gateways_loss_is_avoidable():
    printed = run("check", "-", stdin=claude_behind(without_lifetimes).text()).stdout
    assert "no avoidable loss in the requests themselves, and other loss in 9" in " ".join(printed.split())


def test_a_read_that_is_not_known_is_not_shown_as_zero():
    log = chats_with(Server(figures="none"), LOCAL)
    for line in log.lines:
        del line["first_byte"], line["duration"]
    learned(log)
    assert "0%" not in run("workloads").stdout + run("prefixes").stdout


def test_a_named_cache_is_no_poor_fit_and_its_storage_is_named():
    log = Log("gemini")
    for number in range(12):
        body = {"cachedContent": "cachedContents/contract", "contents": [{"parts": [{"text": prose(number, 20)}]}]}
        log.send(Chat(model="gemini-2.5-pro"), body=body, usage=(100_030, 100_000, 0), after=3600)
    learned(log)
    assert rows("caches")[0]["error"] is None
    assert ("fee for storing it" in why(), "too poorly" in why()) == (True, False)
    assert "no cache figures" not in run("caches").stdout


def test_until_fits_the_older_requests(tmp_path):
    log = claude_behind(*[without_lifetimes] * 3, *[lambda body: body] * 3)
    run("import", log.save(tmp_path / "log.jsonl"))
    [now], [then] = rows("caches"), rows("caches", "--until", log.lines[21]["time"])
    assert (now["traits"]["lifetime"]["value"], then["traits"]["lifetime"]["value"]) == (3600, 300)
    assert (now["requests"], then["requests"]) == (42, 21)
