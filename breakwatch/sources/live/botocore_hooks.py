"""Watches the one method through which botocore and aiobotocore send each attempt, already signed."""

import functools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from breakwatch.core.guard import guarded
from breakwatch.sources.live.call import Call, generation_endpoint
from breakwatch.sources.live.patch import Method, Seam, seam, watched
from breakwatch.sources.live.sending import Sending, is_seen_above
from breakwatch.sources.live.taps import ContentTap, Tap

MODULE, ASYNC_MODULE = "botocore.endpoint", "aiobotocore.endpoint"


def endpoint_of(client: Any) -> Any:
    """The part of a bedrock-runtime client that sends. None for anything else."""
    return client._endpoint if type(client).__name__ == "BedrockRuntime" and not _uses_httpx(client._endpoint) else None


def _uses_httpx(endpoint: Any) -> bool:
    """aiobotocore can, and then `install` sees the request there."""
    return "httpx" in type(endpoint.http_session).__name__.lower()


def module_of(endpoint: Any) -> ModuleType:
    is_async = isinstance(endpoint, getattr(sys.modules.get(ASYNC_MODULE), "AioEndpoint", ()))
    return sys.modules[ASYNC_MODULE if is_async else MODULE]


def seams(module: ModuleType) -> list[Seam]:
    kind = module.AioEndpoint if module.__name__ == ASYNC_MODULE else module.Endpoint
    return [seam(kind, "_send", functools.partial(_hook, module))]


def _hook(module: ModuleType, send: Method) -> Method:
    def begin(endpoint: Any, request: Any) -> Call | None:
        with guarded:
            # aiobotocore's class inherits from botocore's, and has a hook of its own.
            is_ours = endpoint in watched and module_of(endpoint) is module and not _uses_httpx(endpoint)
            found = generation_endpoint(request.method, request.url) if is_ours and not is_seen_above() else None
            if found and found.dialect == "bedrock":
                body = request.body.encode() if isinstance(request.body, str) else request.body
                call = Call(found, list(request.headers.items()), body if isinstance(body, bytes) else None)
                return call if watched.take(call) else None
        return None

    def watch(endpoint: Any, request: Any) -> Any:
        if (call := begin(endpoint, request)) is None:
            return send(endpoint, request)
        with Sending(call):
            response = send(endpoint, request)
        with guarded:
            call.answer(response.status_code, list(response.headers.items()))
            if request.stream_output:
                response.raw = _RawTap(response.raw, call)
                return response
            call.feed(response.content)  # botocore has read it already
        call.finish()
        return response

    async def watch_async(endpoint: Any, request: Any) -> Any:
        if (call := begin(endpoint, request)) is None:
            return await send(endpoint, request)
        with Sending(call):
            response = await send(endpoint, request)
        with guarded:
            call.answer(response.status_code, list(response.headers.items()))
            if request.stream_output:
                response.raw.content = ContentTap(response.raw.content, call)
                return response
            call.feed(response._content)  # aiobotocore has read it already
        call.finish()
        return response

    return watch_async if module.__name__ == ASYNC_MODULE else watch


class _RawTap(Tap):
    """Stands for urllib3's response, which botocore reads as events or hands to the host as a file."""

    def stream(self, *args: Any, **options: Any) -> Iterator[bytes]:
        return self._relay(self._stream.stream(*args, **options))

    def __iter__(self) -> Iterator[bytes]:
        return self._relay(self._stream)

    def read(self, *args: Any, **options: Any) -> bytes:
        chunk: bytes = self._stream.read(*args, **options)
        self._saw(chunk)
        return chunk

    def readinto(self, buffer: Any) -> int:
        count: int = self._stream.readinto(buffer)
        self._saw(bytes(memoryview(buffer).cast("B")[:count]))
        return count

    def readlines(self) -> list[bytes]:
        return list(self._relay(self._stream.readlines()))

    def _saw(self, chunk: bytes) -> None:
        self._call.feed(chunk)
        if self._stream.closed:
            self._call.finish()

    def close(self) -> None:
        self._call.finish()
        self._stream.close()
