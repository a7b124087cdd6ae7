"""Each fault is charged what undoing it saves in the tests' own cache, which shares no code with the judge."""

import random

import pytest

from tests.support.chat import MARK, Chat, prose
from tests.support.log import Log, rows, run, stored, tick
from tests.support.reads import last

TURNS = 7


def rotate_tools(chat, turn):
    names = sorted(chat.tools)
    chat.tools = {name: chat.tools[name] for name in names[turn % 3 :] + names[: turn % 3]}


def edit_a_tool(chat, turn):
    chat.tools["write"] = prose(("write", turn == TURNS - 1), 60)


def edit_a_message(chat, turn):
    if turn == TURNS - 1:
        chat.messages[chat.edited] = prose("edited", 600)


def edit_the_rules(chat, turn):
    chat.sections["Rules"] = prose(("Rules", turn == TURNS - 1), 100) + prose("more rules", 900)


# Each with the cause and the section that it is to be charged to. At most one of each group is planted.
FAULTS = [
    {rotate_tools: ("tools_changed", "tools"), edit_a_tool: ("tools_changed", "tools > write")},
    {edit_the_rules: ("system_changed", "system > Rules")},
    {tick: ("system_changed", "system > Environment")},
    {edit_a_message: ("history_changed", "messages > user")},
]


def sent_with(faults, seed):
    pick = random.Random(seed)
    log, chat = Log(pick.choice(["anthropic", "converse", "chat"])), Chat()
    chat.sections["Role"] = prose("Role", pick.randrange(1200, 3000))
    edit_the_rules(chat, 0)
    edit_a_tool(chat, 0)
    chat.edited = 2 * pick.randrange(1, TURNS - 2)
    for turn in range(TURNS):
        chat.ask(prose((seed, turn), pick.randrange(600, 1200)))
        for fault in faults:
            fault(chat, turn)
        log.send(chat)
    return log


def read_with(faults, seed):
    usage = sent_with(faults, seed).lines[-1]["response"]["usage"]
    return usage.get("cache_read_input_tokens", usage.get("cacheReadInputTokens")) or (
        usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    )


@pytest.mark.parametrize("seed", range(40))
def test_one_or_two_random_faults(seed):
    pick = random.Random(seed)
    planted = dict(pick.choice(list(group.items())) for group in pick.sample(FAULTS, pick.choice([1, 2, 2])))
    as_sent, sound = read_with(planted, seed), read_with([], seed)
    alone = {fault: read_with(planted.keys() - {fault}, seed) - as_sent for fault in planted}
    first = max(alone, key=alone.get)
    if alone[first] > sound * 0.02:  # the other saves the rest, on top of that
        expected = {fault: alone[first] if fault is first else sound - as_sent - alone[first] for fault in planted}
    else:  # they hide each other
        expected = dict.fromkeys(planted, (sound - as_sent) / len(planted))
    charged = {(each["cause"], each["section"]): each["lost"] for each in last(sent_with(planted, seed))["findings"]}
    assert charged == pytest.approx({planted[fault]: saved for fault, saved in expected.items()}, abs=sound * 0.05)


def test_a_clock_behind_rotating_tools_gets_most_of_the_money():
    run("import", "-", stdin=sent_with([rotate_tools, tick], 1).text())
    tools, clock = stored()[-1]["findings"]
    assert (clock["lost"] > tools["lost"] > 0, "alone saves little" in tools["fix"]) == (True, True)
    by_cause = {each["cause"]: each for each in rows("why")}
    for cause, row in by_cause.items():
        shares = [(turn, each) for turn in stored() for each in turn["findings"] if each["cause"] == cause]
        assert row["lost_tokens"] == sum(each["lost"] for _, each in shares)
    assert sum(row["lost_usd"] for row in by_cause.values()) == pytest.approx(
        sum(each["lost_usd"] for each in stored())
    )
    assert next(iter(by_cause)) == "system_changed"


def test_a_late_edit_is_not_charged_for_the_providers_miss():
    log, chat = Log(), Chat()
    for turn in range(4):
        chat.ask(prose(turn, 1500))
        log.send(chat)
    chat.messages[-2] = prose("another", 1500)
    sizes = [each["response"]["usage"] for each in log.lines]
    cached = [each["cache_read_input_tokens"] + each["cache_creation_input_tokens"] for each in sizes]
    log.send(chat.ask(), usage=(cached[-1] + 300, 0, cached[-1] + 297))
    assert [(each["cause"], each["lost"]) for each in last(log)["findings"]] == [
        ("history_changed", cached[-1] - cached[-2]),
        ("provider_miss", cached[-2]),
    ]
    assert "intact" not in last(log)["findings"][1]["fix"]


def test_a_clock_is_charged_for_the_long_lived_entry_and_the_pause_for_the_rest():
    log, chat = Log(), Chat()
    for turn in range(2):
        tick(chat.ask(prose(turn, 1500)), turn)
        body = chat.body()
        body["system"][0]["cache_control"] = {**MARK, "ttl": "1h"}
        log.send(chat, body=body, after=900)
    pause, clock = last(log)["findings"]
    assert (pause["cause"], clock["cause"], clock["avoidable"]) == ("expired", "system_changed", True)
    assert (pause["lost"], clock["lost"]) == pytest.approx((len(prose(0, 1500)) / 4, 2100), rel=0.1)
