import asyncio
import itertools
import json

import pytest

import breakwatch
from breakwatch import prompt as bp
from tests.support.chat import CLAUDE, prose
from tests.support.hosts import claude, recorded
from tests.support.log import blame, statuses

ROLE = bp.static("Role", prose("role", 1300))


def started(*sections, tools=None, **options):
    conversation = bp.Conversation(bp.Prompt(*sections, tools=tools), **{"model": CLAUDE, **options})
    conversation.add("Hello.")
    return conversation


def system(request):
    return [block["text"] for block in request["system"]]


def counting():
    numbers = itertools.count()
    return lambda: f"Number {next(numbers)}"


def test_sections_go_from_most_to_least_shared_and_none_is_left_out():
    request = started(
        bp.context("Files", "files"),
        bp.dangerously_uncached("Load", "load", reason="it is live"),
        bp.dynamic("Date", lambda state: state),
        bp.dynamic("Absent", lambda: None),
        bp.dynamic("Rules", "rules", scope="project"),
        bp.static("Role", "role"),
        state="date",
    ).request()
    assert system(request) == ["role", "rules", "date", "load"]
    assert ["cache_control" in block for block in request["system"]] == [True, True, True, False]
    assert [block["text"] for block in request["messages"][0]["content"]] == [
        "<system-reminder>\nFiles:\nfiles\n</system-reminder>",
        "Hello.",
    ]
    assert not any(word in json.dumps(request) for word in (breakwatch.BOUNDARY, "scope", "Role"))


def test_dynamic_sections_and_betas_are_held_until_clear_and_never_shared():
    betas = itertools.count()
    prompt = bp.Prompt(bp.dynamic("Count", counting()))
    one, other = (bp.Conversation(prompt, model=CLAUDE, betas=lambda: [f"b{next(betas)}"]) for _ in range(2))
    one.add("Hello."), other.add("Hello.")

    def held(conversation):
        request = conversation.request()
        return *system(request), request["extra_headers"]["anthropic-beta"]

    assert [held(each) for each in (one, other, one)] == [("Number 0", "b0"), ("Number 1", "b1"), ("Number 0", "b0")]
    one.clear()
    one.add("Again.")
    assert [held(each) for each in (one, other)] == [("Number 2", "b2"), ("Number 1", "b1")]


@pytest.mark.parametrize("inside_a_loop", [False, True])
def test_async_sections_resolve_together(inside_a_loop):
    barrier = asyncio.Barrier(2)

    async def meeting():
        await asyncio.wait_for(barrier.wait(), 30)
        return "met"

    conversation = started(bp.dynamic("A", meeting), bp.dynamic("B", meeting))
    assert system(asyncio.run(conversation.request_async()) if inside_a_loop else conversation.request()) == ["met"] * 2


def test_a_static_section_that_changes_is_an_error_that_names_it():
    conversation = started(bp.static("Count", counting()))
    conversation.request()
    with pytest.raises(bp.StaticSectionChanged, match="'Count'"):
        conversation.request()


def test_flags_that_split_the_static_prefix_are_listed():
    def build(voice, plan, user):
        sections = bp.static("Voice", voice), bp.static("Role", "role"), bp.dynamic("User", user)
        return bp.Prompt(*sections, tools=bp.ToolSet(*[bp.Tool("plan", "Plans.")] * plan))

    found = bp.splitting_sections(build, voice=["dry", "warm"], plan=[False, True], user=["a", "b"])
    assert found == {"system > Voice": ["voice"], "tools > plan": ["plan"]}


@pytest.mark.parametrize("strongest", range(5))
def test_precedence(strongest):
    order = ["override", "coordinator", "agent", "custom", "default"]
    given = {name: name for name in order[strongest:-1]}
    request = started(bp.static("Role", "default"), append="appended", **given).request()
    assert system(request) == [order[strongest], "appended"]


def test_precedence_is_settled_once():
    late = []
    conversation = started(bp.static("Role", "default"), override=lambda: "".join(late))
    conversation.request()
    late.append("override")
    assert system(conversation.request()) == ["default"]


def test_long_lifetimes_come_first_and_scope_is_sent_only_when_asked_for():
    sections = ROLE, bp.dynamic("Rules", "rules", scope="project"), bp.dynamic("Date", "date")
    request = started(*sections, long_lived="project", send_scope=True).request()
    markers = [block["cache_control"] for block in (*request["system"], request["messages"][0]["content"][0])]
    assert [(each.get("ttl"), each.get("scope")) for each in markers] == [
        *(("1h", "global"), ("1h", None), (None, None), (None, None))
    ]


def test_modes_and_deferred_tools_leave_the_list_alone():
    schema = {"type": "object", "properties": {}}
    listed = bp.Tool("write", "Writes.", schema), bp.Tool("read", "Reads.")
    modes = [bp.Mode("plan", "Only look.", allows=["read"])]
    tools = bp.ToolSet(*listed, bp.Tool("deploy", "Ships a release.", deferred=True), modes=modes)
    conversation = started(ROLE, tools=tools)
    first = conversation.request()["tools"]
    names = "call_tool enter_plan_mode exit_plan_mode read search_tools write".split()
    assert [each["name"] for each in first] == names
    schema["properties"]["late"] = {}
    assert "Only look." in conversation.route("enter_plan_mode", {})
    assert "was not run" in conversation.route("write", "{}")
    assert "was not run" in conversation.route("call_tool", {"name": "deploy"})
    conversation.route("exit_plan_mode", {})
    conversation.add_tools(bp.Tool("rollback", "Undoes a release."))
    assert [each["name"] for each in json.loads(conversation.route("search_tools", {"query": "release"}))] == [
        *("deploy", "rollback")
    ]
    assert conversation.route("call_tool", {"name": "deploy", "arguments": {"a": 1}}) == ("deploy", {"a": 1})
    assert conversation.request()["tools"] == first


def test_a_changed_section_is_told_once_and_the_reminder_stays():
    conversation = started(ROLE, bp.dynamic("Servers", "none"))
    before = conversation.request()
    for text in ("none", "github", "github"):
        conversation.add({"role": "assistant", "content": "Yes."}, "More.")
        conversation.update("Servers", text)
        request = conversation.request()
    assert request["system"] == before["system"]
    assert [len(message["content"]) for message in request["messages"]] == [1, 1, 1, 1, 2, 1, 1]
    assert "Servers is now:\ngithub" in request["messages"][4]["content"][1]["text"]


def test_a_fork_and_a_handoff_leave_the_parent_as_it_was():
    conversation = started(ROLE)
    before = conversation.request()
    fork = conversation.fork("Summarise.")
    assert fork["messages"][0]["content"].pop() == {"type": "text", "text": "Summarise."}
    other = conversation.handoff("A brief.", model="claude-haiku-4-5").request()
    assert (other["model"], other["messages"][0]["content"][0]["text"]) == ("claude-haiku-4-5", "A brief.")
    assert fork == before == conversation.request()
    assert conversation.room_left(21_000) == 0 < conversation.room_left(23_000) < 2000


def test_findings_use_the_builders_names_and_quote_the_reason(provider):
    with pytest.raises(ValueError, match="needs a reason"):
        bp.dangerously_uncached("Load", "text", reason=" ")
    conversation = started(ROLE, bp.dangerously_uncached("Load", counting(), reason="operators want it live"))
    client = breakwatch.wrap(claude(provider))
    for _ in range(2):
        conversation.add(client.messages.create(max_tokens=9, **conversation.request()), "More.")
    first, second = verdicts = recorded()
    assert (statuses(verdicts), blame(second)) == (["cold", "break"], [("system_changed", "counter", "system > Load")])
    assert (second["findings"][0]["zone"], second["static_hash"]) == ("dynamic", first["static_hash"])
    assert "operators want it live" in second["findings"][0]["fix"]
