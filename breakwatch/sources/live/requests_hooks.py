"""Watches `send` on a requests session, which sits above its adapters."""

import sys
from types import ModuleType
from typing import Any

from breakwatch.core.guard import guarded
from breakwatch.sources.live import urllib3_hooks
from breakwatch.sources.live.call import Call, bytes_of, generation_endpoint
from breakwatch.sources.live.patch import Method, Seam, seam, watched
from breakwatch.sources.live.sending import Sending, is_seen_above

MODULE = "requests.sessions"


def is_session(client: Any) -> bool:
    return MODULE in sys.modules and isinstance(client, sys.modules[MODULE].Session)


def seams(module: ModuleType) -> list[Seam]:
    return [seam(module.Session, "send", _hook)]


def _hook(send: Method) -> Method:
    def begin(session: Any, request: Any) -> Call | None:
        with guarded:
            is_ours = session in watched and not is_seen_above() and hasattr(request, "body")  # only if it is prepared
            if is_ours and (endpoint := generation_endpoint(request.method, request.url)):
                call = Call(endpoint, urllib3_hooks.pairs_in(request.headers), bytes_of(request.body))
                return call if watched.take(call) else None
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
