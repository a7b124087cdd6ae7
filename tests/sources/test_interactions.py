"""Gemini's Interactions API, through google-genai."""

import asyncio
import json

import pytest
from google import genai

import breakwatch
from tests.support.cache import Cache
from tests.support.chat import Chat, prose
from tests.support.hosts import recorded
from tests.support.log import CLOCK, blame, statuses, tick
from tests.support.provider import Handler, Loopback

pytestmark = pytest.mark.filterwarnings("ignore:Interactions usage is experimental")


class Interacting(Handler):
    def do_POST(self):
        body, server = json.loads(self.receive()), self.server
        steps = body["input"] if isinstance(body["input"], list) else [{"content": body["input"]}]
        steps = server.held.get(body.get("previous_interaction_id"), []) + steps
        usage = server.cache.use(body["model"], {"system": body["system_instruction"], "input": steps})
        text, name = prose(len(server.held), 40), f"interaction-{len(server.held)}"
        output = {"type": "model_output", "content": [{"type": "text", "text": text}]}
        server.held[name] = [*steps, output]
        counts = {"total_input_tokens": usage.input, "total_cached_tokens": usage.read, "total_output_tokens": 60}
        whole = {"id": name, "model": body["model"], "status": "completed", "usage": counts}
        if not body.get("stream"):
            return self.answer(200, json.dumps({**whole, "steps": [output]}).encode())
        events = [
            {"event_type": "step.start", "index": 0, "step": {"type": "model_output"}},
            {"event_type": "step.delta", "index": 0, "delta": {"type": "text", "text": text}},
            {"event_type": "interaction.completed", "interaction": whole},
        ]
        stream = "".join(f"event: {each['event_type']}\ndata: {json.dumps(each)}\n\n" for each in events)
        return self.answer(200, stream.encode(), {"content-type": "text/event-stream"})


def plain(client, **request):
    reply = client.interactions.create(**request)
    return reply.id, reply.steps[0].content[0].text


def streamed(client, **request):
    _, delta, end = client.interactions.create(**request, stream=True)
    return end.interaction.id, delta.delta.text


def in_a_loop(client, **request):
    async def ask():
        async with client.aio as aio:
            return await aio.interactions.create(**request)

    reply = asyncio.run(ask())
    return reply.id, reply.steps[0].content[0].text


@pytest.mark.parametrize("is_held", [True, False], ids=["held by the server", "sent whole"])
@pytest.mark.parametrize("ask", [plain, streamed, in_a_loop])
def test_quiet_while_healthy_and_right_about_a_clock(ask, is_held):
    chat, steps, previous = Chat(), [], {}
    with Loopback(Interacting) as server:
        server.cache, server.held = Cache(), {}
        for turn, clock in enumerate((0, 0, 1)):
            tick(chat, clock)
            steps.append({"type": "user_input", "content": [{"type": "text", "text": prose(("question", turn))}]})
            request = {
                "model": "gemini-2.5-flash",
                "system_instruction": chat.system,
                "input": steps[-1:] if is_held else steps,
            }
            with breakwatch.wrap(genai.Client(api_key="dummy", http_options={"base_url": server.url})) as client:
                name, text = ask(client, **request, **previous)
            previous = {"previous_interaction_id": name} if is_held else {}
            steps.append({"type": "model_output", "content": [{"type": "text", "text": text}]})
    verdicts = recorded()
    assert (statuses(verdicts), blame(verdicts[2]), verdicts[2]["parent"]) == (["cold", "hit", "break"], [CLOCK], 2)
