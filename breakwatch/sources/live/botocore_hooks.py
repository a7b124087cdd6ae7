"""Watches the one method through which botocore and aiobotocore send each attempt, already signed."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from breakwatch.core.guard import guarded
from breakwatch.sources.live.call import Call, Take, generation_endpoint
from breakwatch.sources.live.patch import ContentTap, Patch, Tap, Wrapped
from breakwatch.sources.live.sending import Sending

MODULE, ASYNC_MODULE = "botocore.endpoint", "aiobotocore.endpoint"

_wrapped = Wrapped("_send")


def endpoint_of(client: Any) -> Any:
    """The part of a bedrock-runtime client that sends. None for anything else."""
    return client._endpoint if type(client).__name__ == "BedrockRuntime" and not _uses_httpx(client._endpoint) else None


def _uses_httpx(endpoint: Any) -> bool:
    """aiobotocore can, and then `install` sees the request there."""
    return "httpx" in type(endpoint.http_session).__name__.lower()


def wrap(endpoint: Any, take: Take) -> None:
    _wrapped.add(endpoint, functools.partial(_hook, take, inspect.iscoroutinefunction(endpoint._send)))


unwrap = _wrapped.remove


def install(module: ModuleType, take: Take) -> list[Patch]:
    is_async = module.__name__ == ASYNC_MODULE
    kind = module.AioEndpoint if is_async else module.Endpoint
    return [_wrapped.patch_class(kind, functools.partial(_hook, take, is_async))]


def _hook(take: Take, is_async: bool, send: Callable[..., Any], watches: Callable[[Any], bool]) -> Callable[..., Any]:
    def begin(endpoint: Any, request: Any) -> Call | None:
        with guarded:
            found = (
                generation_endpoint(request.method, request.url)
                if watches(endpoint) and not _uses_httpx(endpoint)
                else None
            )
            if found and found.dialect == "bedrock":
                body = request.body.encode() if isinstance(request.body, str) else request.body
                call = Call(found, list(request.headers.items()), body if isinstance(body, bytes) else None)
                return call if take(call) else None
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

    return watch_async if is_async else watch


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
