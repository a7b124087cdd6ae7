"""A conversation that is rebuilt for each request sends what one that stayed in memory would."""

import json
from itertools import count

import pytest

from breakwatch import prompt
from breakwatch.prompt import Conversation

APIS = {
    "anthropic": "claude-sonnet-4-6",
    "bedrock": "us.anthropic.claude-sonnet-4-6",
    "openai-chat": "gpt-4.1",
    "openai-responses": "gpt-4.1",
}


def new_prompt(*more):
    """Each of its values differs whenever it is computed."""
    ticks = count()
    return prompt.Prompt(
        prompt.static("Role", "You help."),
        prompt.dynamic("Clock", lambda: f"tick {next(ticks)}"),
        prompt.context("Notes", lambda: f"note {next(ticks)}"),
        *more,
        tools=prompt.ToolSet(prompt.Tool("read", "Reads."), modes=[prompt.Mode("plan", "Only plan.")], late=True),
    )


def through_a_database(chat, shared, **options):
    return Conversation.restore(shared, json.loads(json.dumps(chat.save(), sort_keys=True)), **options)


STEPS = [
    lambda chat: chat.add("First."),
    Conversation.request,
    lambda chat: chat.add(
        {"role": "assistant", "content": "Yes."}, {"role": "user", "content": [{"z": b"\xff", "a": 1}]}
    ),
    lambda chat: chat.set_mode("plan"),
    lambda chat: chat.add_tools(
        prompt.Tool("late", "Came late.", {"type": "object", "properties": {"z": {}, "a": {}}})
    ),
    lambda chat: chat.update("Clock", "noon"),
    Conversation.request,
    lambda chat: chat.fork("Summarise."),
    lambda chat: chat.route("search_tools", {"query": "late"}),
    lambda chat: chat.update("Clock", "noon"),
    lambda chat: chat.add({"role": "assistant", "content": "Done."}, "Next."),
    Conversation.request,
    Conversation.clear,
    lambda chat: chat.add("Again."),
    Conversation.request,
]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "options", [{}, {"agent": "You review.", "append": "Be brief.", "betas": {"b", "a"}, "long_lived": "shared"}]
)
def test_restoring_after_every_step_changes_no_request(api, options):
    kept, rebuilt = (Conversation(shared := new_prompt(), model=APIS[api], api=api, **options) for _ in range(2))
    for step in STEPS:
        rebuilt = through_a_database(rebuilt, shared)
        assert repr(step(rebuilt)) == repr(step(kept))


def test_a_later_release_may_add_a_section_and_functions_get_the_new_state():
    chat = Conversation(new_prompt(), model="claude-sonnet-4-6", append=lambda: "Be brief.")
    chat.add("Hello.")
    before = [block["text"] for block in chat.request()["system"]]
    later = new_prompt(prompt.dynamic("User", lambda user: f"You talk to {user}."))
    after = [block["text"] for block in through_a_database(chat, later, state="a guest").request()["system"]]
    assert after == [*before[:-1], "You talk to a guest.", "Be brief."]


def test_what_cannot_be_restored_is_refused_with_its_cause():
    chat = Conversation(shared := new_prompt(), model="claude-sonnet-4-6", agent=(agent := new_prompt()))
    chat.add("Hello.")
    request = chat.request()
    with pytest.raises(ValueError, match="`agent`"):
        through_a_database(chat, shared)
    assert through_a_database(chat, shared, agent=agent).request() == request
    with pytest.raises(ValueError, match="later release"):
        Conversation.restore(shared, {**chat.save(), "version": 2})
