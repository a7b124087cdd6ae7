"""Watches google-genai's async requests, which go through aiohttp instead of httpx whenever aiohttp is installed.

A wrapped client makes its own sessions, so its requests are followed into whichever session sends them.
"""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from breakwatch.sources.live import aiohttp_hooks
from breakwatch.sources.live.call import Call, Take
from breakwatch.sources.live.patch import Wrapped

MODULE = "google.genai._api_client"

_wrapped = Wrapped("_async_request_once")
_taker: ContextVar[Take | None] = ContextVar("breakwatch_genai", default=None)


def api_client_of(client: Any) -> Any:
    module, inner = sys.modules.get(MODULE), getattr(client, "_api_client", None)
    return inner if module is not None and isinstance(inner, module.BaseApiClient) else None


def wrap(api_client: Any, take: Take) -> None:
    _wrapped.add(api_client, functools.partial(_hook, take))


unwrap = _wrapped.remove


def _hook(take: Take, send: Callable[..., Any], watches: Callable[[Any], bool]) -> Callable[..., Any]:
    if aiohttp := sys.modules.get("aiohttp"):
        _patch_session(aiohttp.ClientSession)

    async def watch(client: Any, *args: Any, **options: Any) -> Any:
        if not watches(client) or not client._use_aiohttp():
            return await send(client, *args, **options)
        token = _taker.set(take)
        try:
            return await send(client, *args, **options)
        finally:
            _taker.reset(token)

    return watch


@functools.cache
def _patch_session(session_class: Any) -> None:
    """Left in place, because it does nothing outside a watched request."""
    send = session_class._request
    watch = aiohttp_hooks.hook(_take, send, lambda _: _taker.get() is not None)
    session_class._request = functools.wraps(send)(watch)


def _take(call: Call) -> bool:
    take = _taker.get()
    return take is not None and take(call)
