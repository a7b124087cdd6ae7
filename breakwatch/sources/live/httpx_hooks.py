"""Watches `send` on httpx and httpx2 clients, which every SDK's request passes through once per attempt.

`send` sits above transports, mounts, proxies and event hooks, so all of those are left as they are. The two
libraries have the same shape, and neither is imported here: each is reached through the object at hand.
"""

import functools
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from breakwatch.core.guard import guarded
from breakwatch.sources.live.call import Call, generation_endpoint
from breakwatch.sources.live.patch import Method, Seam, seam, watched
from breakwatch.sources.live.sending import Sending, is_same_as_above
from breakwatch.sources.live.taps import AsyncChunks, Tap

LIBRARIES = ("httpx2", "httpx")


def library_of(client: Any) -> ModuleType | None:
    for library in filter(None, map(sys.modules.get, LIBRARIES)):
        if isinstance(client, _classes_of(library)):
            return library
    return None


def _classes_of(library: ModuleType) -> tuple[type, type]:
    """From the module that defines them, since tests replace the public names with mocks."""
    return library._client.Client, library._client.AsyncClient


def seams(library: ModuleType) -> list[Seam]:
    kinds = zip(_classes_of(library), (False, True), strict=True)
    return [seam(kind, "send", functools.partial(_hook, library, is_async)) for kind, is_async in kinds]


def _hook(library: ModuleType, is_async: bool, send: Method) -> Method:
    def begin(client: Any, request: Any) -> Call | None:
        with guarded:
            if client in watched and (endpoint := generation_endpoint(request.method, str(request.url))):
                body = None
                with suppress(library.RequestNotRead):
                    body = request.content
                call = Call(endpoint, request.headers.raw, body)
                return call if not is_same_as_above(call) and watched.take(call) else None
        return None

    def watch_sync(client: Any, request: Any, *args: Any, **options: Any) -> Any:
        if (call := begin(client, request)) is None:
            return send(client, request, *args, **options)
        with Sending(call):
            response = send(client, request, *args, **options)
        _follow(library, call, response, is_async=False)
        return response

    async def watch_async(client: Any, request: Any, *args: Any, **options: Any) -> Any:
        if (call := begin(client, request)) is None:
            return await send(client, request, *args, **options)
        with Sending(call):
            response = await send(client, request, *args, **options)
        _follow(library, call, response, is_async=True)
        return response

    return watch_async if is_async else watch_sync


def _follow(library: ModuleType, call: Call, response: Any, *, is_async: bool) -> None:
    with guarded:
        call.answer(response.status_code, response.headers.raw, is_decoded=response.is_closed)
        if not response.is_closed:
            response.stream = _tap_class(library, is_async)(response.stream, call)
            return
        with suppress(library.ResponseNotRead):
            call.feed(response.content)
    call.finish()


class _SyncTap(Tap):
    def __iter__(self) -> Iterator[bytes]:
        return self._relay(self._stream)

    def close(self) -> None:
        self._call.finish()
        self._stream.close()


class _AsyncTap(Tap):
    def __aiter__(self) -> AsyncIterator[bytes]:
        return AsyncChunks(aiter(self._stream), self._call)

    async def aclose(self) -> None:
        self._call.finish()
        await self._stream.aclose()


@functools.cache
def _tap_class(library: ModuleType, is_async: bool) -> type:
    """A response checks that its stream is of its own library's class."""
    bases = (_AsyncTap, library.AsyncByteStream) if is_async else (_SyncTap, library.SyncByteStream)
    return type("TappedStream", bases, {})
