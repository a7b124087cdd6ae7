"""Watches `urlopen` on urllib3's pools, and follows a response as the host reads it."""

import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from breakwatch.core.guard import guarded
from breakwatch.sources.live.call import Call, bytes_of, generation_endpoint, url_of
from breakwatch.sources.live.patch import Method, Seam, seam, watched
from breakwatch.sources.live.sending import Sending, is_seen_above
from breakwatch.sources.live.taps import Tap

MODULE = "urllib3.connectionpool"


def seams(module: ModuleType) -> list[Seam]:
    return [seam(module.HTTPConnectionPool, "urlopen", _hook)]


def _hook(send: Method) -> Method:
    def begin(pool: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Call | None:
        with guarded:
            if pool in watched and not is_seen_above():
                given = dict(zip(("method", "url", "body", "headers"), args, strict=False)) | options
                url = url_of(pool.scheme, pool.host, pool.port, str(given.get("url")))
                if endpoint := generation_endpoint(str(given.get("method")).upper(), url):
                    headers = pool.headers if given.get("headers") is None else given["headers"]
                    call = Call(endpoint, pairs_in(headers), bytes_of(given.get("body")))
                    return call if watched.take(call) else None
        return None

    def watch(pool: Any, *args: Any, **options: Any) -> Any:
        if (call := begin(pool, args, options)) is None:
            return send(pool, *args, **options)
        with Sending(call):
            response = send(pool, *args, **options)
        with guarded:
            call.answer(response.status, list(response.headers.items()), is_decoded=response.decode_content)
            if not options.get("preload_content", True):
                follow(response, call)
                return response
            call.feed(response._body or b"")
        call.finish()
        return response

    return watch


def pairs_in(headers: Any) -> list[tuple[Any, Any]]:
    """A mapping of the host's own class is left unread, because reading it would run the host's code."""
    if isinstance(headers, dict):
        return list(dict.items(headers))
    return list(headers.items()) if type(headers).__module__.startswith(("urllib3.", "requests.", "botocore.")) else []


def follow(response: Any, call: Call) -> None:
    """The response stays the same object, because hosts test its class and hand it to `io`'s wrappers."""
    if not hasattr(response, "read_chunked"):  # a plain file, from an adapter of the host's own
        call.finish()
        return
    response._breakwatch = Tap(None, call)  # finishes the call when the response is dropped
    response.__class__ = _tapped(response.__class__)


@functools.cache
def _tapped(base: Any) -> type:
    """Every other way to read a response goes through one of these."""

    def reading(name: str) -> Callable[..., Any]:
        def read(self: Any, amt: int | None = None, decode_content: bool | None = None, *args: Any, **more: Any) -> Any:
            call = self._breakwatch._call
            try:
                chunk = getattr(base, name)(self, amt, decode_content, *args, **more)
            except BaseException:
                call.finish()
                raise
            with guarded:
                call.is_decoded = self.decode_content if decode_content is None else decode_content
                call.feed(chunk or b"")
                may_hold_more = chunk and amt is not None and "content-encoding" in self.headers  # in its decoder
                if self.isclosed() and not may_hold_more:
                    call.finish()
            return chunk

        return read

    def read_chunked(self: Any, amt: int | None = None, decode_content: bool | None = None) -> Iterator[bytes]:
        self._breakwatch._call.is_decoded = bool(decode_content)
        yield from self._breakwatch._relay(base.read_chunked(self, amt, decode_content))

    def stream(self: Any, *args: Any, **options: Any) -> Iterator[bytes]:
        yield from base.stream(self, *args, **options)
        self._breakwatch._call.finish()

    def close(self: Any) -> None:
        self._breakwatch._call.finish()
        base.close(self)

    methods = {name: reading(name) for name in ("read", "read1") if hasattr(base, name)}
    methods |= {"read_chunked": read_chunked, "stream": stream, "close": close}
    return type(base.__name__, (base,), {**methods, "__module__": base.__module__})
