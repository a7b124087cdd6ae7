"""aioboto3 needs an older botocore than boto3 does, so it runs beside the frameworks."""

import asyncio
import json

import pytest

import breakwatch
from tests.support.chat import MODELS, Chat
from tests.support.hosts import billed, figures, recorded
from tests.support.log import CLOCK, blame, tick

aioboto3 = pytest.importorskip("aioboto3")
AWS = {"region_name": "us-east-1", "aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
MODEL = {"modelId": MODELS["converse"]}


async def converse(client, chat):
    return (await client.converse(**MODEL, **chat.body("converse")))["output"]["message"]["content"][0]["text"]


async def converse_stream(client, chat):
    stream = (await client.converse_stream(**MODEL, **chat.body("converse")))["stream"]
    return "".join(
        [event["contentBlockDelta"]["delta"]["text"] async for event in stream if "contentBlockDelta" in event]
    )


async def invoke(client, chat):
    response = await client.invoke_model(**MODEL, body=json.dumps(chat.body("invoke")))
    return json.loads(await response["body"].read())["content"][0]["text"]


@pytest.mark.parametrize("ask", [converse, converse_stream, invoke])
@pytest.mark.parametrize("watch", [breakwatch.wrap, lambda client: breakwatch.install()], ids=["wrap", "install"])
def test_its_calls_are_recorded_and_left_as_they_were(provider, ask, watch):
    async def main():
        async with aioboto3.Session().client("bedrock-runtime", endpoint_url=provider.url, **AWS) as client:
            watch(client)
            for turn in range(3):
                tick(chat.ask(), turn)
                chat.messages.append(await ask(client, chat))

    chat = Chat()
    asyncio.run(main())
    assert chat.messages[1::2] == [f"This is answer number {number}." for number in (1, 2, 3)]
    assert (figures(recorded()), blame(recorded()[-1])) == (billed(provider), [CLOCK])
