"""Watches `_request` on an aiohttp session, which each of its verbs calls.

Its arguments are the host's objects, and may be readable only once. So the URL, headers and body are taken from the
`ClientRequest` that aiohttp builds from them.
"""

import sys
import weakref
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from breakwatch.core.guard import guarded
from breakwatch.sources.live.call import Call, bytes_of, generation_endpoint
from breakwatch.sources.live.patch import Method, Seam, seam, watched
from breakwatch.sources.live.sending import is_seen_above
from breakwatch.sources.live.taps import ContentTap

MODULE = "aiohttp.client"


@dataclass
class _Pending:
    """A `_request` in progress. It is emptied at the end, since a task that began during it keeps the context."""

    session: Any
    call: Call | None = None


own_sessions: weakref.WeakSet[Any] = weakref.WeakSet()  # the proxy's, which records for itself
_pending: ContextVar[_Pending | None] = ContextVar("breakwatch_aiohttp", default=None)


def is_session(client: Any) -> bool:
    return MODULE in sys.modules and isinstance(client, sys.modules[MODULE].ClientSession)


def seams(module: ModuleType) -> list[Seam]:
    return [
        seam(module.ClientSession, "_request", _hook_session),
        seam(module.ClientRequest, "__init__", _hook_request),
    ]


def _is_watched(session: Any) -> bool:
    with guarded:
        return session in watched and not is_seen_above() and not any(session is own for own in own_sessions)
    return False


def _hook_session(send: Method) -> Method:
    async def watch(session: Any, *args: Any, **options: Any) -> Any:
        if not _is_watched(session):
            return await send(session, *args, **options)
        outer, pending = _pending.get(), _Pending(session)
        _pending.set(pending)
        try:
            response = await send(session, *args, **options)
        except BaseException as error:
            if pending.call:
                _fail(pending.call, error)
            raise
        else:
            if pending.call:
                _follow(pending.call, response, session, options.get("auto_decompress"))
            return response
        finally:
            pending.session = pending.call = None
            _pending.set(outer)  # not `reset`, which raises when a dropped coroutine is closed in another context

    return watch


def _hook_request(build: Method) -> Method:
    def watch(request: Any, *args: Any, **options: Any) -> None:
        build(request, *args, **options)
        with guarded:
            pending = _pending.get()
            if pending and not pending.call and pending.session is options.get("session", False):
                call = _call_of(request)
                pending.call = call if call and watched.take(call) else None

    return watch


def _call_of(request: Any) -> Call | None:
    if (endpoint := generation_endpoint(request.method, str(request.url))) is None:
        return None
    headers = request.headers.copy()
    if getattr(request, "compress", None):  # aiohttp has set the header, and compresses only as it writes
        headers.popall("content-encoding", None)
    return Call(endpoint, list(headers.items()), bytes_of(getattr(request.body, "_value", request.body)))


def _fail(call: Call, error: BaseException) -> None:
    with guarded:
        if isinstance(error, sys.modules[MODULE].ClientResponseError):  # from `raise_for_status`
            call.answer(error.status, list((error.headers or {}).items()))
    call.finish(error)


def _follow(call: Call, response: Any, session: Any, auto_decompress: bool | None) -> None:
    with guarded:
        is_decoded = session.auto_decompress if auto_decompress is None else auto_decompress
        call.answer(response.status, list(response.headers.items()), is_decoded=is_decoded)
        if response._body is None:
            response.content = ContentTap(response.content, call)
            return
        call.feed(response._body)  # a middleware has read it already
    call.finish()
