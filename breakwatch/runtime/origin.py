"""Finds the user's own line of code behind a request. It runs on the host's thread, so it only walks frames."""

import os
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


@lru_cache(maxsize=4096)
def _path_if_users(filename: str) -> str | None:
    is_installed = "site-packages" in filename or "dist-packages" in filename
    if is_installed or filename.startswith(("<", *_NOT_THE_USERS)):
        return None
    try:
        return os.path.relpath(filename).replace(os.sep, "/")
    except (OSError, ValueError):  # the working folder is gone, or is on another drive
        return filename


def _described(frame: FrameType) -> str | None:
    path = _path_if_users(frame.f_code.co_filename)
    return path and f"{path}:{frame.f_lineno} in {frame.f_code.co_name}"


def origin_of_call() -> str | None:
    """The innermost frame that is not Python's, an installed package's or ours."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_MAX_FRAMES):
        if frame is None:
            break
        filename = frame.f_code.co_filename
        if _path_if_users(filename):
            return _described(frame)
        # A framework sends from a task of its own. The user's code is then in the task that waits for that one.
        if filename.endswith(_EVENT_LOOP) and (found := _in_waiting_task()):
            return found
        frame = frame.f_back
    return None


def _in_waiting_task() -> str | None:
    asyncio = sys.modules["asyncio"]
    future = asyncio.current_task() if asyncio._get_running_loop() else None
    for _ in range(_MAX_WAITERS):
        if (future := next((each for each in _held_by_callbacks(future) if asyncio.isfuture(each)), None)) is None:
            break
        found, waiting = None, future.get_coro() if isinstance(future, asyncio.Task) else None
        while frame := getattr(waiting, "cr_frame", None):
            found, waiting = _described(frame) or found, getattr(waiting, "cr_await", None)
        if found:
            return found
    return None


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
