"""Finds the user's line and the library's behind a request. It runs on the host's thread, so it only walks frames."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any

_MAX_FRAMES = 200
_MAX_WAITERS = 8
_FOLDERS = (
    Path(__file__).parents[1],
    Path(os.__file__).parent,
    Path(sys.prefix, "Scripts" if os.name == "nt" else "bin"),
)
_NOT_THE_USERS = tuple(f"{folder}{os.sep}" for folder in _FOLDERS)
_EVENT_LOOP = f"asyncio{os.sep}events.py"
_INSTALLED = re.compile(r"/(?:site|dist)-packages/")
# Code that sends, retries or traces a prompt that was written elsewhere is known by its name.
_SENDING_PACKAGE = re.compile(
    r"openai|anthropic|google|(?:aio)?boto\w*|groq|mistralai|cohere|ollama|litellm|instructor|langchain_(?!classic|community)\w+"
    r"|http\w+|aiohttp|requests|urllib3|websockets|anyio|trio|gevent|uvloop|nest_asyncio|tenacity|backoff|stamina|wrapt"
    r"|pydantic|tqdm|opentelemetry|openinference|sentry_sdk|ddtrace|langsmith|langfuse|\w*instrumentation\w*"
    r"|_?pytest\w*|pluggy|click|typer|celery|billiard|starlette|fastapi|uvicorn|gunicorn|flask|werkzeug|django"
)
_SENDING_MODULE = re.compile(
    r"_?(?:\w+_)?(?:llms?|lm|models?|clients?|providers?|adapters?|callbacks?|instrumentation|tracing|telemetry"
    r"|retry|cache|utils?|utilities|decorators?)"
)
_SENDING_FUNCTION = re.compile(
    r"<\w+>|\w*(?:wrap|retry|llm)\w*|_*(?:a|a_|async_)?"
    r"(?:call|inner|invoke|generate|generate_(?:text|multiple|with_schema\w*)|predict|complete|chat|send|request)_*"
)


@lru_cache(maxsize=4096)
def _path_if_users(filename: str) -> str | None:
    is_installed = "site-packages" in filename or "dist-packages" in filename
    if is_installed or filename.startswith(("<", *_NOT_THE_USERS)):
        return None
    try:
        return os.path.relpath(filename).replace(os.sep, "/")
    except (OSError, ValueError):  # the working folder is gone, or is on another drive
        return filename


@lru_cache(maxsize=8192)
def _path_if_librarys(filename: str, function: str) -> str | None:
    """None for code that every job of a framework passes through."""
    _, *installed = _INSTALLED.split(filename.replace(os.sep, "/"))
    if not installed or filename.startswith(_NOT_THE_USERS[0]) or _SENDING_FUNCTION.fullmatch(function):
        return None
    package, *inner = installed[-1].removesuffix(".py").split("/")
    is_plumbing = _SENDING_PACKAGE.fullmatch(package) or any(map(_SENDING_MODULE.fullmatch, inner))
    return None if is_plumbing else installed[-1]


def _described(path: str, frame: FrameType) -> str:
    return f"{path}:{frame.f_lineno} in {frame.f_code.co_name}"


def callers() -> tuple[str | None, str | None]:
    """The innermost frame that is the user's, and the innermost below it in which a library does a job of its own."""
    library = None
    for frame in _frames_outwards(sys._getframe(1)):
        code = frame.f_code
        if path := _path_if_users(code.co_filename):
            return _described(path, frame), library
        if library is None and (path := _path_if_librarys(code.co_filename, code.co_name)):
            library = _described(path, frame)
    return None, library


def _frames_outwards(frame: FrameType | None) -> Iterator[FrameType]:
    for _ in range(_MAX_FRAMES):
        if frame is None:
            break
        yield frame
        # A framework sends from a task of its own. The user's code is then in the task that waits for that one.
        if frame.f_code.co_filename.endswith(_EVENT_LOOP):
            yield from _in_waiting_tasks()
        frame = frame.f_back


def _in_waiting_tasks() -> Iterator[FrameType]:
    asyncio = sys.modules["asyncio"]
    future = asyncio.current_task() if asyncio._get_running_loop() else None
    for _ in range(_MAX_WAITERS):
        if (future := next((each for each in _held_by_callbacks(future) if asyncio.isfuture(each)), None)) is None:
            break
        frames, waiting = [], future.get_coro() if isinstance(future, asyncio.Task) else None
        while frame := getattr(waiting, "cr_frame", None):
            frames.append(frame)
            waiting = getattr(waiting, "cr_await", None)
        yield from reversed(frames)


def _held_by_callbacks(future: Any) -> Iterator[Any]:
    """Before 3.14, asyncio tells who waits for a future only through the callbacks that will wake them."""
    for callback, _ in getattr(future, "_callbacks", None) or ():
        held = [getattr(callback, "__self__", None), *getattr(callback, "args", ())]
        with suppress(ValueError):  # a variable that is not yet set
            held.extend(cell.cell_contents for cell in getattr(callback, "__closure__", None) or ())
        for each in held:
            if each is not future:
                host = getattr(getattr(each, "cancel_scope", None), "_host_task", None)  # of anyio's task group
                yield host or getattr(each, "_parent_task", each)
