"""Watches google-genai's async requests, which go through aiohttp instead of httpx whenever aiohttp is installed.

Only that SDK's requests are followed into aiohttp. Other libraries use aiohttp underneath httpx, where the request
has been seen already.
"""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from breakwatch.core.guard import guarded
from breakwatch.sources.live.call import Call, Take, generation_endpoint
from breakwatch.sources.live.patch import ContentTap, Patch, Wrapped

MODULE = "google.genai._api_client"

_wrapped = Wrapped("_async_request_once")
_taker: ContextVar[Take | None] = ContextVar("breakwatch_genai", default=None)


def api_client_of(client: Any) -> Any:
    module, inner = sys.modules.get(MODULE), getattr(client, "_api_client", None)
    return inner if module is not None and isinstance(inner, module.BaseApiClient) else None


def wrap(api_client: Any, take: Take) -> None:
    _wrapped.add(api_client, functools.partial(_hook, take))


unwrap = _wrapped.remove


def install(module: ModuleType, take: Take) -> list[Patch]:
    return [_wrapped.patch_class(module.BaseApiClient, functools.partial(_hook, take))]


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

    @functools.wraps(send)
    async def watch(session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        if (call := _begin(method, str_or_url, options)) is None:
            return await send(session, method, str_or_url, **options)
        try:
            response = await send(session, method, str_or_url, **options)
        except BaseException as error:
            call.finish(error)
            raise
        with guarded:
            call.answer(response.status, response.raw_headers, is_decoded=True)
            response.content = ContentTap(response.content, call)
        return response

    session_class._request = watch


def _begin(method: str, url: Any, options: dict[str, Any]) -> Call | None:
    with guarded:
        if (take := _taker.get()) and (endpoint := generation_endpoint(method.upper(), str(url))):
            data = options.get("data")
            body = data.encode() if isinstance(data, str) else data
            call = Call(
                endpoint, list((options.get("headers") or {}).items()), body if isinstance(body, bytes) else None
            )
            return call if take(call) else None
    return None
