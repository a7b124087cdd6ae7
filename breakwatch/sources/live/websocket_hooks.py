"""Watches the WebSocket that the openai SDK opens for Responses. It passes none of the SDK's HTTP client."""

import functools
import importlib
import inspect
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from breakwatch.core.guard import guarded
from breakwatch.sources.live.call import Take, generation_endpoint
from breakwatch.sources.live.frames import Frames
from breakwatch.sources.live.patch import Patch

MODULE = "openai.resources.responses.responses"
_MANAGERS = "ResponsesConnectionManager", "AsyncResponsesConnectionManager"

_wrapped: "weakref.WeakKeyDictionary[Any, Take]" = weakref.WeakKeyDictionary()  # by the SDK's HTTP client


def is_openai(client: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "openai" for kind in type(client).__mro__)


def wrap(http_client: Any, take: Take) -> None:
    _wrapped[http_client] = take
    with guarded:
        _watch_wrapped_clients()


def unwrap(http_client: Any) -> None:
    _wrapped.pop(http_client, None)


@functools.cache
def _watch_wrapped_clients() -> list[Patch]:
    """Left in place, because it does nothing for any other client."""
    return _patch(importlib.import_module(MODULE), _wrapped.get)


def install(module: ModuleType, take: Take) -> list[Patch]:
    patches = _patch(module, lambda client: take if patches[0].is_on and client not in _wrapped else None)
    return patches


def _patch(module: ModuleType, take_for: Callable[[Any], Take | None]) -> list[Patch]:
    managers = [kind for name in _MANAGERS if hasattr(kind := getattr(module, name, None), "_connect_ws")]
    return [Patch(kind, "_connect_ws", _hook(kind, take_for)) for kind in managers]


def _hook(kind: Any, take_for: Callable[[Any], Take | None]) -> Callable[..., Any]:
    connect = kind._connect_ws

    def watched(manager: Any, socket: Any) -> Any:
        with guarded:
            take = take_for(getattr(manager, f"_{kind.__name__}__client")._client)
            if take and (endpoint := generation_endpoint("POST", str(manager._prepare_url()))):
                tap = _tap_async if inspect.iscoroutinefunction(socket.recv) else _tap
                tap(socket, Frames(endpoint, list(socket.request.headers.raw_items()), take))
        return socket

    def watch(manager: Any, *args: Any, **options: Any) -> Any:
        return watched(manager, connect(manager, *args, **options))

    async def watch_async(manager: Any, *args: Any, **options: Any) -> Any:
        return watched(manager, await connect(manager, *args, **options))

    return watch_async if inspect.iscoroutinefunction(connect) else watch


def _tap(socket: Any, frames: Frames) -> None:
    send, recv, close = socket.send, socket.recv, socket.close

    def send_and_note(message: Any, *args: Any, **options: Any) -> Any:
        frames.sent(message)
        return send(message, *args, **options)

    def recv_and_note(*args: Any, **options: Any) -> Any:
        frames.received(message := recv(*args, **options))
        return message

    def close_and_note(*args: Any, **options: Any) -> Any:
        frames.closed()
        return close(*args, **options)

    socket.send, socket.recv, socket.close = send_and_note, recv_and_note, close_and_note


def _tap_async(socket: Any, frames: Frames) -> None:
    send, recv, close = socket.send, socket.recv, socket.close

    async def send_and_note(message: Any, *args: Any, **options: Any) -> Any:
        frames.sent(message)
        return await send(message, *args, **options)

    async def recv_and_note(*args: Any, **options: Any) -> Any:
        frames.received(message := await recv(*args, **options))
        return message

    async def close_and_note(*args: Any, **options: Any) -> Any:
        frames.closed()
        return await close(*args, **options)

    socket.send, socket.recv, socket.close = send_and_note, recv_and_note, close_and_note
