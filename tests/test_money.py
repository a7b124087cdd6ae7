"""Losses and bills as the commands give them, against sums done by hand.

Sonnet costs $3 a million tokens, $0.30 to read, $3.75 to write and $6 to write for an hour. Past 200,000 tokens,
Sonnet 4.5 costs twice that.
"""

import json
import re

import pytest

from tests.support.chat import MARK, Chat, prose
from tests.support.log import Log, rows, run, statuses, tick


def dollars(millionths):
    return pytest.approx(millionths / 1e6, abs=1e-9)


def two_turns(first, second, *, model=None, ttl="5m", change=tick, dialect="anthropic", **line):
    """The usages are (input, read, write)."""
    log, chat = Log(dialect), Chat(model=model)
    for turn, usage in enumerate([first, second]):
        change(chat.ask(), turn)
        body = json.dumps(chat.body(dialect)).replace(json.dumps(MARK), json.dumps({**MARK, "ttl": ttl}))
        log.send(chat, body=json.loads(body), usage=usage, **line)
    return log


def workloads_of(log):
    run("import", "-", stdin=log.text())
    return rows("workloads")


def bill_of(log):
    return sum(each["input_usd"] for each in workloads_of(log))


@pytest.mark.parametrize(("ttl", "write"), [("5m", 3.75), ("1h", 6)])
def test_a_write_costs_what_its_lifetime_costs(ttl, write):
    log = two_turns((4010, 0, 4000), (4510, 0, 4500), ttl=ttl)
    verdict = log.verdicts()[1]
    assert (verdict["tokens"]["lost"], verdict["lost_usd"]) == (4000, dollars(4000 * (write - 0.3)))
    assert bill_of(log) == dollars(8500 * write + 20 * 3)


def test_a_healthy_turn_pays_for_what_it_reads_and_what_it_adds():
    log = two_turns((4010, 0, 4000), (4510, 4000, 500), ttl="1h", change=lambda chat, turn: None)
    assert (log.verdicts()[1]["lost_usd"], bill_of(log)) == (0, dollars(4500 * 6 + 4000 * 0.3 + 20 * 3))


def test_the_bill_is_split_into_read_new_and_paid_again():
    log, chat = Log(), Chat()
    for usage, clock in [((40_000, 0, 40_000), 0), ((90_000, 40_000, 50_000), 0), ((110_000, 0, 100_000), 1)]:
        tick(chat.ask(), clock)
        log.send(chat, usage=usage)
    run("import", "-", stdin=log.text())
    table = re.findall(r"(read|new|paid again) +([\d,]+) tokens +\$([\d.]+)", run("why").stdout)
    assert table == [
        ("read", "40,000", "0.012"),
        ("new", "110,000", "0.41"),  # 100,000 written, and 10,000 that were not
        ("paid again", "90,000", "0.34"),
    ]


def test_a_write_that_is_not_reported_is_taken_from_the_marker():
    log = two_turns((4000, 0, 0), (9000, 4000, 0), change=lambda chat, turn: None)
    for line in log.lines:
        del line["response"]["usage"]["cache_creation_input_tokens"]
    assert bill_of(log) == dollars(9000 * 3.75 + 4000 * 0.3)


@pytest.mark.parametrize("model", ["claude-sonnet-4-6", "claude-sonnet-9-9"], ids=["priced", "unpriced"])
@pytest.mark.parametrize(("has_figures", "split"), [(True, [4000, 9000, 0]), (False, [0, 0, 9000])])
def test_tokens_are_read_or_new_only_where_the_figures_say_so(model, has_figures, split):
    """Marked requests that never get a cache figure are `no_cache`, so there the 4,000 that repeat are paid again."""
    log = two_turns((4000, 0, 4000), (9000, 4000, 5000), model=model, change=lambda chat, turn: None)
    for line, size in zip(log.lines, (4000, 9000), strict=True):
        line["response"] |= {} if has_figures else {"usage": {"input_tokens": size}}
    [workload] = workloads_of(log)
    assert [workload[name] for name in ("read", "new", "unknown")] == split


def test_a_cache_that_writes_for_free_loses_the_discount_alone():
    """gpt-4.1 costs $2 a million tokens, and $0.50 to read."""
    log = two_turns((4096, 0, 0), (4500, 0, 0), dialect="chat")
    verdict = log.verdicts()[1]
    assert (verdict["tokens"]["lost"], verdict["lost_usd"]) == (4096, dollars(4096 * (2 - 0.5)))
    assert bill_of(log) == dollars(8596 * 2)


def test_a_prompt_that_grows_into_the_long_context_tier_is_repriced_whole():
    log = two_turns((199_010, 0, 199_000), (201_010, 0, 201_000), model="claude-sonnet-4-5")
    assert log.verdicts()[1]["lost_usd"] == dollars(199_000 * (7.5 - 0.6))
    assert bill_of(log) == dollars(199_000 * 3.75 + 10 * 3 + 201_000 * 7.5 + 10 * 6)


def test_a_loss_with_two_findings_is_counted_once():
    def change(chat, turn):
        tick(chat, turn)
        chat.tools["read"] = prose(("read", turn), 60)

    run("import", "-", stdin=two_turns((4010, 0, 4000), (4510, 0, 4500), change=change).text())
    half = 2000, dollars(2000 * (3.75 - 0.3))  # neither saves anything without the other
    charges = {each["cause"]: (each["lost_tokens"], each["lost_usd"]) for each in rows("why")}
    assert charges == {"tools_changed": half, "system_changed": half}


def test_a_read_renews_the_entry_that_it_reads():
    """Each fork reads the first turn's entry, and marks only its own end."""
    log = Log(usage=False)
    first = log.talk(1)
    for number in range(3):
        log.send(first.copy().ask(prose(("fork", number), 150)), after=200)
    assert [(each["status"], each["tokens"]["lost"]) for each in log.verdicts()[1:]] == [("hit", 0)] * 3


@pytest.mark.parametrize(("read", "cause"), [(0, "system_changed"), (9984, "provider_miss")])
def test_a_change_is_not_blamed_if_the_provider_read_past_it(read, cause):
    log, chat = Log("chat"), Chat(messages=[prose("long", 12_000), "Noted."])
    for turn, usage in enumerate([(16_000, 0, 0), (16_300, read, 0)]):
        tick(chat.ask(), turn)
        log.send(chat, usage=usage)
    verdict = log.verdicts()[1]
    assert [each["cause"] for each in verdict["findings"]] == [cause]
    assert verdict["lost_usd"] == dollars((16_000 - read) * (2 - 0.5))


@pytest.mark.parametrize(("release", "status"), [("1.0", "break"), ("1.1", "cold")])
def test_a_release_that_edits_the_template_starts_cold_without_fault(release, status):
    log = Log()
    for number, label in enumerate(["1.0", release]):
        tick(chat := Chat().ask(prose(("question", number), 40)), number)
        log.send(chat, breakwatch={"release": label})
    verdicts = log.verdicts()
    assert statuses(verdicts) == ["cold", status]
    assert (verdicts[1]["lost_usd"] > 0) == (status == "break")
