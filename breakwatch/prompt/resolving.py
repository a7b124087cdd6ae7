"""Calls section functions. The order of work is written once, as a generator that both kinds of caller drive."""

import asyncio
import inspect
from collections.abc import Generator, Sequence
from typing import Any, TypeVar

_Result = TypeVar("_Result")
# Yields the contents that it needs, and is sent their values.
Steps = Generator[Sequence[Any], list[Any], _Result]


def _call(content: Any, state: object) -> Any:
    if not callable(content):
        return content
    try:
        inspect.signature(content).bind()
    except TypeError:
        return content(state)
    except ValueError:  # a built-in function with no signature
        pass
    return content()


async def _gather(contents: Sequence[Any], state: object) -> list[Any]:
    async def value_of(content: Any) -> Any:
        value = _call(content, state)
        return await value if inspect.isawaitable(value) else value

    return await asyncio.gather(*map(value_of, contents))


def _values(contents: Sequence[Any], state: object) -> list[Any]:
    values = [_call(content, state) for content in contents]
    if not any(map(inspect.isawaitable, values)):
        return values
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(_gather(values, state))
    for value in filter(inspect.iscoroutine, values):
        value.close()
    raise RuntimeError("a section is async and an event loop is running: use `await conversation.request_async()`")


def run(steps: Steps[_Result], state: object) -> _Result:
    values: Any = None
    while True:
        try:
            contents = steps.send(values)
        except StopIteration as end:
            result: _Result = end.value
            return result
        values = _values(contents, state)


async def run_async(steps: Steps[_Result], state: object) -> _Result:
    values: Any = None
    while True:
        try:
            contents = steps.send(values)
        except StopIteration as end:
            result: _Result = end.value
            return result
        values = await _gather(contents, state)
