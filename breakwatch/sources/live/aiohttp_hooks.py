"""Watches `_request` on an aiohttp session, which each of its verbs calls."""

import functools
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from breakwatch.core.guard import guarded
from breakwatch.sources.live.call import Call, Take, bytes_of, generation_endpoint
from breakwatch.sources.live.patch import ContentTap, Patch, Wrapped
from breakwatch.sources.live.sending import Sending, is_seen_above

MODULE = "aiohttp.client"

own_sessions: weakref.WeakSet[Any] = weakref.WeakSet()  # the proxy's, which records for itself
_wrapped = Wrapped("_request")


def is_session(client: Any) -> bool:
    return MODULE in sys.modules and isinstance(client, sys.modules[MODULE].ClientSession)


def wrap(session: Any, take: Take) -> None:
    _wrapped.add(session, functools.partial(hook, take))


unwrap = _wrapped.remove


def install(module: ModuleType, take: Take) -> list[Patch]:
    return [_wrapped.patch_class(module.ClientSession, functools.partial(hook, take))]


def hook(take: Take, send: Callable[..., Any], watches: Callable[[Any], bool]) -> Callable[..., Any]:
    def begin(session: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Call | None:
        with guarded:
            if watches(session) and not is_seen_above() and session not in own_sessions:
                call = _call_of(session, dict(zip(("method", "str_or_url"), args, strict=False)) | options)
                return call if call and take(call) else None
        return None

    async def watch(session: Any, *args: Any, **options: Any) -> Any:
        if (call := begin(session, args, options)) is None:
            return await send(session, *args, **options)
        with Sending(call):
            try:
                response = await send(session, *args, **options)
            except sys.modules[MODULE].ClientResponseError as error:  # from `raise_for_status`
                call.answer(error.status, list((error.headers or {}).items()))
                raise
        with guarded:
            is_decoded = options.get("auto_decompress")
            is_decoded = session.auto_decompress if is_decoded is None else is_decoded
            call.answer(response.status, list(response.headers.items()), is_decoded=is_decoded)
            if response._body is None:
                response.content = ContentTap(response.content, call)
                return response
            call.feed(response._body)  # a middleware has read it already
        call.finish()
        return response

    return watch


def _call_of(session: Any, given: dict[str, Any]) -> Call | None:
    try:
        endpoint = generation_endpoint(given["method"].upper(), str(session._build_url(given["str_or_url"])))
        if endpoint is None:
            return None
        body = given.get("data")
        if given.get("json") is not None:
            body = (getattr(session, "_json_serialize_bytes", None) or session.json_serialize)(given["json"])
        headers = session._prepare_headers(given.get("headers")) if _can_reread(given.get("headers")) else {}
    except (AssertionError, TypeError, ValueError):  # the host's own mistake, of which aiohttp is about to tell it
        return None
    return Call(endpoint, list(headers.items()), bytes_of(getattr(body, "_value", body)))  # a payload has `_value`


def _can_reread(headers: Any) -> bool:
    return not hasattr(headers, "__next__")
