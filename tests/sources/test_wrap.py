"""The real anthropic and openai SDKs against a loopback server. CI also runs this file on their previous majors."""

import asyncio
import gc
import importlib
import inspect
import logging

import anthropic
import openai
import pytest

import breakwatch
from tests.support.chat import Chat
from tests.support.hosts import billed, claude, converse, figures, recorded
from tests.support.log import CLOCK, blame, rows, statuses, tick

http = importlib.import_module(anthropic.DefaultHttpxClient.__mro__[1].__module__.partition(".")[0])
USAGE = {"stream_options": {"include_usage": True}}


def text_of(event):
    if getattr(event, "type", "") == "content_block_delta":
        return event.delta.text
    if getattr(event, "type", "") in ("response.output_text.delta", "content.delta"):
        return event.delta
    return "".join(choice.delta.content or "" for choice in getattr(event, "choices", []))


def strict(body):
    for tool in body["tools"]:
        tool.get("function", tool)["strict"] = True
    return body


CALLS = {
    "anthropic create": lambda client, body: client.messages.create(**body),
    "anthropic streamed": lambda client, body: client.messages.create(**body, stream=True),
    "anthropic helper": lambda client, body: client.messages.stream(**body),
    "anthropic beta": lambda client, body: client.beta.messages.create(**body),
    "anthropic copy": lambda client, body: client.with_options(timeout=20).messages.create(**body),
    "chat create": lambda client, body: client.chat.completions.create(**body),
    "chat streamed": lambda client, body: client.chat.completions.create(**body, **USAGE, stream=True),
    "chat helper": lambda client, body: client.chat.completions.stream(**strict(body), **USAGE),
    "responses create": lambda client, body: client.responses.create(**body),
    "responses streamed": lambda client, body: client.responses.create(**body, stream=True),
    "responses helper": lambda client, body: client.responses.stream(**body),
}


async def answer_of(result):
    result = await result if inspect.isawaitable(result) else result
    if hasattr(result, "__aenter__"):
        async with result as stream:
            return "".join([text_of(event) async for event in stream])
    if hasattr(result, "__enter__"):
        with result as stream:
            return "".join(map(text_of, stream))
    if hasattr(result, "choices"):
        return result.choices[0].message.content
    return getattr(result, "output_text", None) or result.content[0].text


@pytest.mark.parametrize("flavour", ["", "Async"])
@pytest.mark.parametrize("call", CALLS)
def test_a_clock_is_named_and_the_usage_is_the_providers(provider, call, flavour):
    dialect = call.split()[0]
    if dialect == "anthropic":
        client = claude(provider, getattr(anthropic, f"{flavour}Anthropic"))
    else:
        client = getattr(openai, f"{flavour}OpenAI")(base_url=f"{provider.url}/v1", api_key="dummy")
    assert breakwatch.wrap(client) is client

    async def agent():
        chat = Chat()
        for turn in (0, 0, 1):
            tick(chat, turn)
            body = chat.ask().body(dialect)
            chat.messages.append(await answer_of(CALLS[call](client, body)))
        return chat.messages[-1]

    assert asyncio.run(agent()) == "This is answer number 3."
    verdicts = recorded()
    assert statuses(verdicts) == ["cold", "hit", "break"]
    assert blame(verdicts[2]) == [CLOCK]
    assert figures(verdicts) == billed(provider)


@pytest.mark.parametrize("stream", [False, True])
def test_the_bytes_each_way_are_those_of_a_bare_client(provider, stream):
    body, answers = Chat().ask().body(), []
    for client in (claude(provider), breakwatch.wrap(claude(provider))):
        with client.messages.with_streaming_response.create(**body, stream=stream) as response:
            answers.append(response.read())
    assert provider.received[0] == provider.received[1]
    assert answers == provider.sent
    assert len(recorded()) == 1


def test_gzip_replies_are_read(provider):
    provider.gzip = True
    converse(breakwatch.wrap(claude(provider)), 2)
    assert figures(recorded()) == billed(provider)


def test_a_retry_is_a_failed_turn_and_no_alarm(provider):
    client = breakwatch.wrap(claude(provider, max_retries=2))
    chat = converse(client, 1)
    provider.failures.extend([(529, {}), (429, {})])
    converse(client, 1, chat=chat)
    verdicts = recorded()
    assert statuses(verdicts) == ["cold", "failed", "failed", "hit"]
    assert verdicts[3]["parent"] == verdicts[0]["turn"]


def test_a_refused_connection_reaches_the_host_as_it_would_have():
    client = breakwatch.wrap(anthropic.Anthropic(api_key="dummy", max_retries=0))
    with pytest.raises(anthropic.APIConnectionError):
        converse(client, 1)
    assert statuses(recorded()) == ["failed"]


@pytest.mark.parametrize("ending", ["closed", "forgotten"])
def test_an_abandoned_stream_is_judged_and_can_be_a_parent(provider, ending):
    client, chat = breakwatch.wrap(claude(provider)), Chat().ask()
    release = provider.hold_next_stream()
    stream = client.messages.create(**chat.body(), stream=True)
    assert next(iter(stream)).type == "message_start"
    if ending == "closed":
        stream.close()
    del stream
    gc.collect()
    release.set()
    chat.messages.append("This is")
    converse(client, 1, chat=chat)
    assert statuses(recorded()) == ["cold", "hit"]


def test_a_cancelled_stream_is_recorded_and_the_cancellation_goes_through(provider):
    client = breakwatch.wrap(claude(provider, anthropic.AsyncAnthropic))
    provider.hold_next_stream()

    async def cancel():
        async with asyncio.timeout(None) as limit, client.messages.stream(**Chat().ask().body()) as stream:
            async for _ in stream:
                limit.reschedule(0)

    with pytest.raises(TimeoutError):
        asyncio.run(cancel())
    assert figures(recorded()) == billed(provider)


def test_responses_that_finish_out_of_order_are_judged_in_the_order_they_started(provider):
    client, chat = breakwatch.wrap(claude(provider)), Chat().ask()
    release = provider.hold_next_stream()
    slow = client.messages.create(**chat.body(), stream=True)
    chat.messages.append("This is answer number 1.")
    converse(client, 1, chat=chat)
    release.set()
    list(slow)
    first, second = recorded()
    assert (first["response_id"], second["parent"], second["status"]) == ("msg_1", first["turn"], "hit")


def test_wrapping_twice_records_once_and_unwrap_stops_it(provider):
    client = breakwatch.wrap(breakwatch.wrap(claude(provider)))
    converse(client, 1)
    converse(breakwatch.unwrap(client), 1)
    assert len(recorded()) == 1


def test_hooks_and_mounts_survive(provider):
    seen = []
    mounts = {"http://127.0.0.1": http.HTTPTransport()}
    inner = http.Client(mounts=mounts, event_hooks={"response": [seen.append]})
    converse(breakwatch.wrap(claude(provider, http_client=inner)), 1)
    assert len(seen) == len(recorded()) == 1


def test_other_traffic_is_not_recorded(provider):
    client, body = breakwatch.wrap(claude(provider)), Chat().ask().body()
    client.models.list()
    client.messages.count_tokens(model=body["model"], messages=body["messages"])
    converse(client, 1)
    assert len(recorded()) == 1


@pytest.mark.parametrize("thing", ["a key", anthropic.Anthropic, None])
def test_what_cannot_be_wrapped_is_a_type_error(thing):
    with pytest.raises(TypeError, match="cannot wrap"):
        breakwatch.wrap(thing)


def test_a_body_that_is_not_json_goes_through_and_is_counted(provider):
    response = breakwatch.wrap(http.Client()).post(f"{provider.url}/v1/messages", content=b"{nonsense")
    assert (response.status_code, provider.received[0].body) == (400, b"{nonsense")
    assert recorded() == []
    assert rows("info")[0]["unreadable"] == 1


def test_a_conversation_name_follows_tasks(provider):
    client = breakwatch.wrap(claude(provider, anthropic.AsyncAnthropic))

    async def ticket(name):
        with breakwatch.conversation(name):
            await asyncio.create_task(client.messages.create(**Chat().ask(name).body()))

    async def both():
        await asyncio.gather(ticket("ticket-1"), ticket("ticket-2"))

    asyncio.run(both())
    assert {each["conversation"] for each in recorded()} == {"ticket-1", "ticket-2"}


def test_a_repeated_break_warns_once_and_without_prompt_text(provider, caplog):
    with caplog.at_level(logging.WARNING, "breakwatch"):
        converse(breakwatch.wrap(claude(provider)), 4, tick)
        recorded()
    [warning] = caplog.messages
    assert "timestamp, system > Environment" in warning
    assert "09:00" not in warning


def test_disabled_records_nothing(provider, monkeypatch, db):
    monkeypatch.setenv("BREAKWATCH_DISABLED", "1")
    converse(breakwatch.wrap(claude(provider)), 1)
    assert breakwatch.flush()
    assert not db.exists()
