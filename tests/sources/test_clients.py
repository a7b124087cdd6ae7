"""`install`, and `wrap` on boto3, google-genai and the SDKs' cloud clients."""

import asyncio
import inspect
import json

import anthropic
import boto3
import httpx
import httpx2
import openai
import pytest
from google import genai

import breakwatch
from tests.support.chat import MODELS, Chat
from tests.support.hosts import billed, claude, converse, figures, recorded
from tests.support.log import CLOCK, blame, python, statuses, tick

AWS = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}


def bedrock(provider):
    return boto3.client("bedrock-runtime", endpoint_url=provider.url, **AWS)


def gemini(provider, **options):
    return genai.Client(api_key="dummy", http_options={"base_url": provider.url, **options})


def bedrock_converse(client, chat):
    return client.converse(modelId=MODELS["converse"], **chat.body("converse"))["output"]["message"]["content"][0][
        "text"
    ]


def bedrock_converse_stream(client, chat):
    events = client.converse_stream(modelId=MODELS["converse"], **chat.body("converse"))["stream"]
    return "".join(each["contentBlockDelta"]["delta"]["text"] for each in events if "contentBlockDelta" in each)


def bedrock_invoke(client, chat):
    body = client.invoke_model(modelId=MODELS["invoke"], body=json.dumps(chat.body("invoke")))["body"]
    return json.load(body)["content"][0]["text"]


def bedrock_invoke_stream(client, chat):
    reply = client.invoke_model_with_response_stream(modelId=MODELS["invoke"], body=json.dumps(chat.body("invoke")))
    events = [json.loads(each["chunk"]["bytes"]) for each in reply["body"]]
    return "".join(each["delta"]["text"] for each in events if each["type"] == "content_block_delta")


def asking_gemini(chat):
    config = {"system_instruction": chat.system}
    return {"model": MODELS["gemini"], "contents": chat.body("gemini")["contents"], "config": config}


async def gemini_async(client, chat):
    return (await client.aio.models.generate_content(**asking_gemini(chat))).text


async def gemini_async_stream(client, chat):
    chunks = await client.aio.models.generate_content_stream(**asking_gemini(chat))
    return "".join([each.text or "" async for each in chunks])


def messages(client, chat):
    return client.messages.create(**chat.body()).content[0].text


PROGRAMS = {
    "converse": (bedrock, bedrock_converse),
    "converse_stream": (bedrock, bedrock_converse_stream),
    "invoke_model": (bedrock, bedrock_invoke),
    "invoke_model_with_response_stream": (bedrock, bedrock_invoke_stream),
    "genai": (gemini, lambda client, chat: client.models.generate_content(**asking_gemini(chat)).text),
    "genai_stream": (
        gemini,
        lambda client, chat: "".join(
            each.text or "" for each in client.models.generate_content_stream(**asking_gemini(chat))
        ),
    ),
    "genai_aiohttp": (gemini, gemini_async),
    "genai_aiohttp_stream": (gemini, gemini_async_stream),
    "AnthropicBedrock": (
        lambda provider: anthropic.AnthropicBedrock(
            base_url=provider.url, aws_access_key="dummy", aws_secret_key="dummy", aws_region="us-east-1"
        ),
        messages,
    ),
    "AnthropicVertex": (
        lambda provider: anthropic.AnthropicVertex(
            base_url=provider.url, access_token="dummy", region="us-east5", project_id="p"
        ),
        messages,
    ),
    "AzureOpenAI": (
        lambda provider: openai.AzureOpenAI(azure_endpoint=provider.url, api_key="dummy", api_version="2024-10-21"),
        lambda client, chat: client.chat.completions.create(**chat.body("azure")).choices[0].message.content,
    ),
}


@pytest.mark.parametrize("how", ["wrap", "install", "both"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_client_is_quiet_when_healthy_and_finds_a_clock(provider, name, how):
    make, ask = PROGRAMS[name]
    client, chat = make(provider), Chat()
    if how != "wrap":
        breakwatch.install()
    if how != "install":
        assert breakwatch.wrap(client) is client

    async def talk():
        for turn in range(3):
            tick(chat, turn // 2)
            answer = ask(client, chat.ask())
            chat.messages.append(await answer if asyncio.iscoroutine(answer) else answer)
        if "aiohttp" in name:
            await client.aio.aclose()

    asyncio.run(talk())
    verdicts = recorded()
    assert chat.messages[1::2] == [f"This is answer number {number}." for number in (1, 2, 3)]
    assert (statuses(verdicts), blame(verdicts[-1])) == (["cold", "hit", "break"], [CLOCK])
    assert figures(verdicts) == billed(provider)


@pytest.mark.parametrize("library", [httpx, httpx2])
def test_install_sees_clients_made_before_and_after(provider, library):
    before = library.Client()
    breakwatch.install()
    for post in (before.post, library.Client().post, library.post):
        post(f"{provider.url}/v1/messages", json=Chat().ask().body())
    assert len(recorded()) == 3


def test_install_sees_a_library_that_is_imported_later(provider):
    code = """
import sys, breakwatch
breakwatch.install()
assert not {"httpx", "httpx2", "botocore", "sqlalchemy", "msgspec"} & sys.modules.keys()
import httpx
from tests.support.chat import Chat
httpx.post(sys.argv[1] + "/v1/messages", json=Chat().ask().body())
assert breakwatch.flush(60)
"""
    python(code, provider.url)
    assert len(recorded()) == 1


def test_uninstall_leaves_wrapped_clients_recording(provider):
    wrapped = breakwatch.wrap(claude(provider))
    breakwatch.install()
    breakwatch.uninstall()
    converse(claude(provider), 2)
    converse(wrapped, 1)
    assert len(recorded()) == 1


def test_other_traffic_is_neither_read_nor_buffered(provider, db):
    breakwatch.install()
    release = provider.hold_next_stream()
    with httpx2.stream("POST", f"{provider.url}/other", content=iter([b'{"model": "m", "stream": true}'])) as response:
        chunks = response.iter_raw()
        first = next(chunks)
        assert "breakwatch" not in type(response.stream).__module__
        release.set()
        assert first + b"".join(chunks) == provider.sent[0]
    assert breakwatch.flush()
    assert not db.exists()


@pytest.mark.parametrize("kind", [httpx2.Client, httpx2.AsyncClient])
def test_a_wrapped_method_is_still_of_its_kind(kind):
    assert inspect.iscoroutinefunction(breakwatch.wrap(kind()).send) == (kind is httpx2.AsyncClient)
