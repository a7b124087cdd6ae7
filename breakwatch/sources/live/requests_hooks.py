"""Watches `send` on a requests session, which sits above its adapters."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from breakwatch.core.guard import guarded
from breakwatch.sources.live import urllib3_hooks
from breakwatch.sources.live.call import Call, Take, bytes_of, generation_endpoint
from breakwatch.sources.live.patch import Patch, Wrapped
from breakwatch.sources.live.sending import Sending, is_seen_above

MODULE = "requests.sessions"

_wrapped = Wrapped("send")


def is_session(client: Any) -> bool:
    return MODULE in sys.modules and isinstance(client, sys.modules[MODULE].Session)


def wrap(session: Any, take: Take) -> None:
    _wrapped.add(session, functools.partial(_hook, take))


unwrap = _wrapped.remove


def install(module: ModuleType, take: Take) -> list[Patch]:
    return [_wrapped.patch_class(module.Session, functools.partial(_hook, take))]


def _hook(take: Take, send: Callable[..., Any], watches: Callable[[Any], bool]) -> Callable[..., Any]:
    def begin(session: Any, request: Any) -> Call | None:
        with guarded:
            is_ours = watches(session) and not is_seen_above() and hasattr(request, "body")  # only if it is prepared
            if is_ours and (endpoint := generation_endpoint(request.method, request.url)):
                call = Call(endpoint, list(request.headers.items()), bytes_of(request.body))
                return call if take(call) else None
        return None

    def watch(session: Any, request: Any, *args: Any, **options: Any) -> Any:
        if (call := begin(session, request)) is None:
            return send(session, request, *args, **options)
        with Sending(call):
            response = send(session, request, *args, **options)
        with guarded:
            call.answer(response.status_code, list(response.headers.items()), is_decoded=True)
            if response._content is False:  # not read yet
                urllib3_hooks.follow(response.raw, call)
                return response
            call.feed(response._content or b"")
        call.finish()
        return response

    return watch
