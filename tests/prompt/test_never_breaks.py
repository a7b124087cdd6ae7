"""Whatever is done between two calls of `clear`, no request loses cache avoidably."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from breakwatch import prompt as bp
from tests.support.chat import CLAUDE, Chat, prose
from tests.support.log import Log, blame

TARGETS = [
    ("anthropic", "anthropic", CLAUDE),
    ("bedrock", "converse", f"us.anthropic.{CLAUDE}"),
    ("openai-chat", "chat", "gpt-4.1"),
    ("openai-chat", "chat", "gpt-5.6"),
    ("openai-responses", "responses", "gpt-4.1"),
    ("openai-responses", "responses", "gpt-6.2"),
]
STEPS = "turn turn resend burst remind update mode model_mode tool fork handoff".split()


def markers(request):
    text = json.dumps(request)
    return sum(text.count(f'"{key}"') for key in ("cache_control", "cachePoint", "prompt_cache_breakpoint"))


@pytest.mark.parametrize("has_usage", [False, True])
@pytest.mark.parametrize(("api", "dialect", "model"), TARGETS)
@given(steps=st.lists(st.sampled_from(STEPS), min_size=6, max_size=14))
def test_no_sequence_of_operations_breaks_the_cache(api, dialect, model, has_usage, steps):
    numbers = itertools.count()

    def changing():
        return f"It is now {next(numbers)}."

    prompt = bp.Prompt(
        bp.static("Role", prose("role", 1400)),
        bp.dynamic("Rules", changing, scope="project"),
        bp.dynamic("Date", changing),
        bp.context("Files", changing),
        tools=bp.ToolSet(bp.Tool("read", "Reads."), modes=[bp.Mode("plan", "Look.")], late=True),
    )
    conversation = bp.Conversation(prompt, model=model, api=api, betas=lambda: [changing()])
    log = Log(dialect, usage=has_usage)

    def send(request):
        assert markers(request) <= 4
        headers, _ = request.pop("extra_headers", {}), request.pop("modelId", None)
        return log.send(Chat(model=model), body=request, request_headers=headers).messages[-1]

    def said(text):
        return {"role": "assistant", "content": [{"text": text}] if api == "bedrock" else text}

    def turn():
        conversation.add(prose(next(numbers), 100))
        conversation.add(said(send(conversation.request())))

    def resend():
        conversation.add(changing())
        send(conversation.request())
        conversation.remind(changing())
        conversation.add(said(send(conversation.request())))

    actions = {
        "turn": turn,
        "resend": resend,
        "burst": lambda: [conversation.add(changing(), said(changing())) for _ in range(13)],
        "remind": lambda: conversation.remind(changing()),
        "update": lambda: conversation.update("Rules", changing()),
        "mode": lambda: conversation.set_mode(None if conversation.mode else "plan"),
        "model_mode": lambda: conversation.route("enter_plan_mode", {}),
        "tool": lambda: conversation.add_tools(bp.Tool(f"late_{next(numbers)}", "Late.")),
        "fork": lambda: send(conversation.fork("Summarise.")),
        "handoff": lambda: conversation.handoff("A brief.", model="another").request(),
    }
    for step in ("turn", *steps, "turn"):
        actions[step]()
    assert [(each["status"], blame(each)) for each in log.verdicts()[1:]] == [("hit", [])] * (len(log.lines) - 1)
