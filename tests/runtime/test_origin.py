"""Whose code made a request, and how it was tagged."""

import asyncio
import os
import sys

import anthropic
import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider

import breakwatch
from tests.support.chat import Chat
from tests.support.hosts import claude, recorded
from tests.support.log import rows, run, stored

BODY = Chat().ask().body()


def here(lines_down=0):
    frame = sys._getframe(1)
    return f"{os.path.relpath(__file__)}:{frame.f_lineno + lines_down} in {frame.f_code.co_name}"


def test_a_call_has_its_line_its_span_and_its_tags_also_after_export(provider, store, tmp_path):
    client = breakwatch.wrap(claude(provider))
    with (
        TracerProvider().get_tracer("app").start_as_current_span("POST /tickets"),
        breakwatch.tags(a="1", b="2"),
        breakwatch.tags(b=None, c=3),
    ):
        line = here(1)
        client.messages.create(**BODY)
    client.messages.create(**BODY)
    tagged, plain = recorded()
    assert (tagged["origin"], tagged["tags"], plain["tags"]) == (line, {"a": "1", "c": "3"}, {})
    assert "in the span POST /tickets" in run("show", 1).stdout
    assert [len(stored("--tag", tag)) for tag in ("a=1", "A=1", "a=%", "c=1")] == [1, 0, 0, 0]
    run("export", tmp_path / "out.jsonl")
    exported = rows("check", tmp_path / "out.jsonl")[0]
    assert (exported["origin"], exported["tags"]) == (
        line,
        tagged["tags"],
    )


async def directly(call):
    await call


async def in_a_task(call):
    await asyncio.create_task(call)


async def gathered(call):
    await asyncio.gather(call)


async def with_a_timeout(call):
    await asyncio.wait_for(call, 30)


async def in_a_task_group(call):
    async with asyncio.TaskGroup() as group:
        group.create_task(call)


async def in_anyios_group(call):
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: call)


@pytest.mark.parametrize("wait", [directly, in_a_task, gathered, with_a_timeout, in_a_task_group, in_anyios_group])
def test_an_async_call_has_the_line_that_waits_for_it(provider, wait):
    async def main():
        async with breakwatch.wrap(claude(provider, anthropic.AsyncAnthropic)) as client:
            await wait(client.messages.create(**BODY))

    asyncio.run(main())
    assert recorded()[0]["origin"].endswith(f" in {wait.__name__}")


def test_tags_are_cut_to_their_limits(provider):
    with breakwatch.tags(**{f"t{number:02}": "\ud800" + "x" * 999 for number in range(40)}, workload="last"):
        breakwatch.wrap(claude(provider)).messages.create(**BODY)
    tags = recorded()[0]["tags"]
    assert (len(tags), tags["workload"], tags["t00"].count("x")) == (16, "last", 199)
