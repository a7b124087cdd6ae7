"""Each kind of step, held against the bill of traffic that really takes it."""

import random
import re

import pytest

from tests.support.billing import SONNET_USD, Call, Endpoint, conversation, markers_of, one_shots, text
from tests.support.log import rows, run

CLAUDE = Endpoint()
SYSTEM = [text("system", 3000)]
ON_SYSTEM = {"system[0]": "5m"}
USUAL = {"system[0]": "5m", "last": "5m"}


def uneven(count, low, high):
    pick = random.Random(0)
    return [pick.randint(low, high) for _ in range(count)]


def planned(calls, markers, endpoint=CLAUDE):
    run("import", "-", stdin=endpoint.log(calls, markers))
    [workload] = rows("workloads")
    return workload


def said(*command):
    return " ".join(run(*command).stdout.split())


def assert_reaches(workload, before, after, within=0.01):
    assert workload["best_usd"] / workload["input_usd"] == pytest.approx(after / before, abs=within)


def only_markers(calls, today, endpoint=CLAUDE):
    """The plan's one step, which must save what it says."""
    workload = planned(calls, today, endpoint)
    [step] = workload["plan"]
    assert step["remedy"] == "place_markers"
    assert_reaches(workload, endpoint.bill(calls, today), endpoint.bill(calls, markers_of(step)))
    return step


def test_a_prefix_just_short_of_the_minimum_is_lengthened():
    calls = one_shots([text("short", 860)], uneven(30, 5, 60), tokens=40)
    workload = planned(calls, ON_SYSTEM)
    [step] = workload["plan"]
    assert step["remedy"] == "lengthen"
    assert step["changes"] == "content"
    tokens = int(re.search(r"Add at least (\d+)", step["fix"])[1])
    longer = [each._replace(system=(text("short", 860 + tokens),)) for each in calls]
    assert_reaches(workload, CLAUDE.bill(calls, ON_SYSTEM), CLAUDE.bill(longer, ON_SYSTEM), 0.02)


@pytest.mark.parametrize(("model", "tokens"), [(None, 400), ("claude-haiku-4-5", 1000)])
def test_no_marker_is_put_under_the_minimum(model, tokens):
    calls = one_shots([text("short", tokens)], uneven(20, 5, 60), tokens=20)
    assert planned(calls, {}, Endpoint(model=model))["plan"] == []


def test_a_batch_whose_prefixes_expire_before_they_come_round_is_grouped():
    systems = [(text("rules", 300), text(("document", number), 3000)) for number in range(8)]
    calls = [Call(60 * n, systems[n % 8], (text(("question", n), 60),)) for n in range(48)]
    today = {"system[1]": "5m"}
    run("import", "-", stdin=CLAUDE.log(calls, today, tags={"workload": "batch"}))
    [workload] = rows("workloads")
    assert [step["remedy"] for step in workload["plan"]] == ["group"]
    grouped = [each._replace(at=60 * n) for n, each in enumerate(sorted(calls, key=lambda each: each.system))]
    assert_reaches(workload, CLAUDE.bill(calls, today), CLAUDE.bill(grouped, today))


def test_conversations_that_alternate_between_releases_get_a_price_for_pinning_and_no_step():
    systems = {release: (f"{text(release, 30)}\n{SYSTEM[0]}",) for release in ("v1", "v2")}
    calls, pinned = [], []
    for number in range(6):
        for turn, call in enumerate(conversation(SYSTEM, [20] * 6, tokens=900, start=130 * number)):
            release = "v2" if number and turn % 2 else "v1"
            calls.append(call._replace(system=systems[release], release=release))
            pinned.append(call._replace(system=systems["v1"]))
    workload = planned(calls, USUAL)
    [tried] = [line for line in rows("whatif") if line["remedy"] == "pin_release"]
    assert workload["plan"] == []
    assert tried["saved_usd"] == pytest.approx(
        SONNET_USD * (CLAUDE.bill(calls, USUAL) - CLAUDE.bill(pinned, USUAL)), rel=0.02
    )
    assert "v1" not in [each["since_release"] for each in rows("why")]
    assert "new in v1" not in said("why").lower()


def test_a_rag_chat_gets_the_fix_that_replays_best():
    calls, mended = [], []
    for number in range(5):
        for call in conversation(SYSTEM, [20] * 6, start=130 * number):
            passages = f"## Passages\n{text(('passages', call.at), 1500)}"
            calls.append(call._replace(system=(f"## Rules\n{SYSTEM[0]}\n\n{passages}",)))
            mended.append(call._replace(system=(f"## Rules\n{SYSTEM[0]}",)))
    workload = planned(calls, USUAL)
    assert [step["remedy"] for step in workload["plan"]] == ["send_last"]
    assert_reaches(workload, CLAUDE.bill(calls, USUAL), CLAUDE.bill(mended, USUAL) + 1504 * len(calls), 0.02)
    assert "once per conversation" not in said("why")
    [fix] = {cause["fix"] for cause in rows("why") if cause["cause"] == "system_changed"}
    assert fix.startswith(workload["plan"][0]["fix"])


@pytest.mark.parametrize("dialect", ["responses", "chat"])
def test_unique_payloads_on_gpt_5_6_get_a_breakpoint_and_explicit_mode(dialect):
    calls = one_shots(SYSTEM, uneven(20, 5, 90), tokens=2000)
    step = only_markers(calls, {"last": "30m"}, Endpoint(dialect, "gpt-5.6"))
    assert list(markers_of(step).values()) == ["30m"]
    assert '"prompt_cache_breakpoint": {"mode": "explicit"}' in step["fix"]
    assert '"prompt_cache_options": {"mode": "explicit"}' in step["fix"]


def test_gpt_5_6_entries_last_half_an_hour_so_longer_pauses_get_12_hours():
    calls, today = one_shots(SYSTEM, uneven(20, 2400, 20_000)), {"input[0].content[0]": "30m"}
    step = only_markers(calls, today, Endpoint("responses", "gpt-5.6"))
    assert markers_of(step) == {"input[0].content[0]": "12h"}
    assert '"ttl": "12h"' in step["fix"]


@pytest.mark.parametrize(
    ("endpoint", "today", "gaps"),
    [
        (Endpoint("chat", "gpt-5.6"), {"messages[0].content[0]": "30m"}, (2400, 20_000)),
        (Endpoint("converse", "us.anthropic.claude-sonnet-4-20250514-v1:0"), ON_SYSTEM, (400, 3000)),
    ],
)
def test_a_lifetime_that_the_endpoint_lacks_is_never_advised(endpoint, today, gaps):
    assert only_markers(one_shots(SYSTEM, uneven(20, *gaps)), today, endpoint)["markers"] == []
    assert not any(ttl in said("why") for ttl in ('"1h"', '"12h"'))


def test_bedrock_is_told_of_cache_points():
    step = only_markers(one_shots(SYSTEM, uneven(20, 400, 3000)), ON_SYSTEM, Endpoint("converse"))
    assert '{"cachePoint": {"type": "default", "ttl": "1h"}} after system[0]' in step["fix"]
    assert "cache_control" not in said("why")


def test_a_marker_on_the_last_tool_is_priced_right():
    tools = [text(("tool", number), 600) for number in range(5)]
    calls = [each._replace(system=(text(each.at, 400),)) for each in one_shots([], uneven(20, 5, 60), tools=tools)]
    workload = planned(calls, {})
    [step] = workload["plan"]
    assert markers_of(step) == {"tools[4]": "5m"}
    saved = CLAUDE.bill(calls, {}) - CLAUDE.bill(calls, markers_of(step))
    assert step["saved_usd"] == pytest.approx(saved * SONNET_USD, rel=0.03)


def test_writes_that_nothing_reads_are_named():
    calls = one_shots(SYSTEM, uneven(20, 5, 60), tokens=2000)
    assert markers_of(only_markers(calls, USUAL)) == ON_SYSTEM
    [waste] = rows("why")
    assert (waste["cause"], waste["lost_tokens"]) == ("unread_writes", pytest.approx(20 * 2000, rel=0.01))
    assert waste["lost_usd"] == pytest.approx(20 * 2000 * 0.25 * SONNET_USD, rel=0.01)
    assert not any(phrase in said("why") for phrase in ("healthy", "Nothing was lost"))


def test_a_lifetime_that_is_longer_than_needed_is_named():
    calls, today = conversation(SYSTEM, [20] * 14, tokens=900), {"system[0]": "1h", "last": "1h"}
    step = only_markers(calls, today)
    assert set(markers_of(step).values()) == {"5m"}
    [waste] = rows("why")
    assert (waste["cause"], waste["lost_usd"]) == ("needless_lifetime", pytest.approx(step["saved_usd"], rel=0.01))
    assert "healthy" not in said("why")


def test_expiries_that_a_lifetime_would_spare_are_not_called_unavoidable():
    assert markers_of(only_markers(one_shots(SYSTEM, uneven(20, 400, 3000)), ON_SYSTEM)) == {"system[0]": "1h"}
    assert "not avoidable" not in said("why").lower()


def test_a_healthy_bill_gets_no_step():
    workload = planned([call for n in range(4) for call in conversation(SYSTEM, [20] * 6, start=130 * n)], USUAL)
    assert (workload["plan"], workload["best_usd"]) == ([], workload["input_usd"])
    assert "healthy" in said("why")


def test_a_marker_on_the_first_of_two_system_blocks_is_replayed_where_it_is_and_kept():
    calls = one_shots([*SYSTEM, text("examples", 2000)], uneven(20, 5, 60))
    assert markers_of(only_markers(calls, ON_SYSTEM)) == {"system[0]": "5m", "system[1]": "5m"}
    assert rows("whatif")[0]["replay_error"] == pytest.approx(0, abs=0.01)


def test_the_words_name_a_marker_that_only_other_requests_than_the_example_have():
    """Those with two system blocks are marked well already, so the example is one of the others."""
    gaps, tags = uneven(20, 400, 1500), {"workload": "both"}
    short = one_shots(SYSTEM, gaps)
    long = one_shots([text("other", 3000), text("more", 3000)], gaps, start=7)
    log = CLAUDE.log(short, ON_SYSTEM, tags) + CLAUDE.log(long, {"system[0]": "1h", "system[1]": "1h"}, tags)
    run("import", "-", stdin="".join(sorted(log.splitlines(keepends=True))))
    [step] = rows("workloads")[0]["plan"]
    assert markers_of(step) == {"system[0]": "1h"}
    assert step["fix"].endswith("In a request that has system[1], also mark that for 1h.")
