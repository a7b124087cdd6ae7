"""Watches the WebSocket that the openai SDK opens for Responses. It passes none of the SDK's HTTP client."""

import importlib
import weakref
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from breakwatch.core.guard import guarded
from breakwatch.sources.live.call import generation_endpoint
from breakwatch.sources.live.frames import Frames
from breakwatch.sources.live.patch import Method, Seam, seam, watched

MODULE = "openai.resources.responses.responses"
_MANAGERS = {"ResponsesConnectionManager": False, "AsyncResponsesConnectionManager": True}  # whether each is async

_frames: "weakref.WeakKeyDictionary[Any, Frames]" = weakref.WeakKeyDictionary()  # by socket


def seams_of(client: Any) -> list[Seam]:
    """Empty unless the client is the openai SDK's."""
    with guarded:
        if any(kind.__module__.partition(".")[0] == "openai" for kind in type(client).__mro__):
            return seams(importlib.import_module(MODULE))
    return []


def seams(module: ModuleType) -> list[Seam]:
    return [
        seam(getattr(module, name), "_connect_ws", partial(_then, partial(_follow, name, is_async), is_async))
        for name, is_async in _MANAGERS.items()
        if hasattr(getattr(module, name, None), "_connect_ws")
    ]


def _follow(manager_name: str, is_async: bool, manager: Any, socket: Any) -> None:
    kind = next((kind for kind in type(socket).__mro__ if _is_connection(kind)), None)
    if kind is None or getattr(manager, f"_{manager_name}__client")._client not in watched:
        return
    if endpoint := generation_endpoint("POST", str(manager._prepare_url())):
        _frames[socket] = Frames(endpoint, list(socket.request.headers.raw_items()), watched.take)
        seam(kind, "send", partial(_first, _note_sent, is_async)).keep_on()
        seam(kind, "recv", partial(_then, _note_received, is_async)).keep_on()
        seam(kind, "close", partial(_first, _note_closed, is_async)).keep_on()


def _is_connection(kind: type) -> bool:
    """True for the class in websockets that defines `send`, `recv` and `close`."""
    return kind.__name__ == "Connection" and kind.__module__.startswith("websockets.")


def _note_sent(socket: Any, message: object = None, *_: Any, **__: Any) -> None:
    if frames := _frames.get(socket):
        frames.sent(message)


def _note_received(socket: Any, message: object) -> None:
    if frames := _frames.get(socket):
        frames.received(message)


def _note_closed(socket: Any, *_: Any, **__: Any) -> None:
    if frames := _frames.get(socket):
        frames.closed()


def _first(note: Callable[..., None], is_async: bool, method: Method) -> Method:
    """Gives `note` the method's arguments, before the method runs."""

    def watch(*args: Any, **options: Any) -> Any:
        with guarded:
            note(*args, **options)
        return method(*args, **options)

    async def watch_async(*args: Any, **options: Any) -> Any:
        return await watch(*args, **options)

    return watch_async if is_async else watch


def _then(note: Callable[[Any, Any], None], is_async: bool, method: Method) -> Method:
    """Gives `note` the object and the method's result."""

    def noted(target: Any, result: Any) -> Any:
        with guarded:
            note(target, result)
        return result

    def watch(target: Any, *args: Any, **options: Any) -> Any:
        return noted(target, method(target, *args, **options))

    async def watch_async(target: Any, *args: Any, **options: Any) -> Any:
        return noted(target, await method(target, *args, **options))

    return watch_async if is_async else watch
