import pytest

from tests.support.chat import Chat, prose
from tests.support.log import Log, blame


def changed(old, new):
    """The finding when a system section's last lines go from `old` to `new`."""
    log = Log(usage=False)
    log.talk(2, change=lambda chat, turn: chat.sections.update(Rules=f"{prose('Rules')}\n{new if turn else old}"))
    return blame(log.verdicts()[1])


each_pattern = pytest.mark.parametrize(
    ("pattern", "old", "new"),
    [
        ("timestamp", "Today is Monday, November 2, 2026.", "Today is Tuesday, November 3, 2026."),
        ("timestamp", "now=2026-11-03T09:00:24.120Z", "now=2026-11-03T09:00:36.004Z"),
        ("timestamp", "It is 9:59 AM", "It is 10:01 AM"),
        ("identifier", "Run 6f1c2a9e-1111-4222-8333-94d1c0ffee01", "Run 0b7d55c3-4444-4555-9666-a1b2c3d4e5f6"),
        ("identifier", "HEAD is 3f9a1c7be2", "HEAD is c81d04aa97"),
        ("counter", "You have 12 steps left.", "You have 11 steps left."),
        ("reordered", "- alpha\n- beta\n- gamma", "- gamma\n- alpha\n- beta"),
        ("key_order", '{"a": "x", "b": "y"}', '{"b": "y", "a": "x"}'),
        ("whitespace", "one\ntwo", "one\r\ntwo"),
        ("encoding", "caf\u00e9", "cafe\u0301"),
        ("edited", "Be brief.", "Be thorough."),
    ],
)


@each_pattern
def test_the_narrowest_pattern_is_given(pattern, old, new):
    assert changed(old, new) == [("system_changed", pattern, "system > Rules")]


@each_pattern
@pytest.mark.parametrize("content", ["text", "hashes"])
@pytest.mark.parametrize("words", [3000, 40_000], ids=["in chunks", "too long to search whole"])
def test_a_change_at_both_ends_of_a_long_section(pattern, old, new, content, words, monkeypatch):
    monkeypatch.setenv("BREAKWATCH_CONTENT", content)
    middle = prose("middle", words)
    assert changed(f"{old}\n{middle}\n{old}", f"{new}\n{middle}\n{new}")[0][1] == pattern


def test_a_heading_in_a_code_fence_starts_no_section():
    assert changed("```\n# Script\nold\n```", "```\n# Script\nnew\n```")[0][2] == "system > Rules"


def test_a_tag_names_a_section():
    assert "memory" in changed("<memory>\nold\n</memory>", "<memory>\nnew\n</memory>")[0][2]


@pytest.mark.parametrize(
    ("names", "pattern", "section"),
    [
        ("read search write plan", "added", "tools > plan"),
        ("read write", "removed", "tools > search"),
        ("write read search", "reordered", "tools"),
    ],
)
def test_a_changed_tool_list(names, pattern, section):
    log = Log()
    chat = log.talk(1)
    chat.tools = {name: prose(name, 60) for name in names.split()}
    log.talk(1, chat)
    assert blame(log.verdicts()[1]) == [("tools_changed", pattern, section)]


def test_key_order_inside_a_schema_counts():
    log, chat = Log(), Chat()
    body = log.talk(1, chat).ask().body()
    schema = body["tools"][1]["input_schema"]
    schema["properties"] = dict(reversed(schema["properties"].items()))
    log.send(chat, body=body)
    assert blame(log.verdicts()[1]) == [("tools_changed", "key_order", "tools > search")]


def test_a_cleared_tool_result():
    log, chat = Log(), Chat()
    log.talk(2, chat)
    log.talk(1, chat)
    for line, result in zip(log.lines, [None, prose("result"), "[Old tool result content cleared]"], strict=True):
        del line["response"]["usage"]
        if result:
            messages = line["request"]["messages"]
            messages[1]["content"].append({"type": "tool_use", "id": "toolu_1", "name": "read", "input": {}})
            messages[2]["content"].insert(0, {"type": "tool_result", "tool_use_id": "toolu_1", "content": result})
    assert blame(log.verdicts()[2])[0][:2] == ("history_changed", "cleared")
