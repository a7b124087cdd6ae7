"""Notices generation requests from clients that are not recorded, so that a report is not taken for the whole.

Under `breakwatch run`, each leaves an empty file, named for the client, in a folder that `run` reads at the end.
Otherwise it is a warning.
"""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from breakwatch.core import settings
from breakwatch.core.guard import guarded, warn_once
from breakwatch.sources.live.call import generation_endpoint, url_of
from breakwatch.sources.live.patch import Method, Patch, Seam, seam, watched
from breakwatch.sources.live.sending import is_seen_above

CLIENTS = {"urllib": "urllib or http.client", "dspy": "DSPy's own transport", "litellm": "LiteLLM's Rust client"}


def _run_proxy() -> str | None:
    return os.environ.get(settings.VARIABLES["run_proxy"])


def _is_missed(method: str, url: str) -> bool:
    endpoint = generation_endpoint(method, url)
    return endpoint is not None and endpoint.host != _run_proxy()


def _by_http_client(connection: Any, method: str = "", url: str = "", *_: Any, **__: Any) -> bool:
    if any(kind.__module__.startswith("urllib3.") for kind in type(connection).__mro__):
        return False
    scheme = "https" if connection.default_port == 443 else "http"
    return _is_missed(method, url_of(scheme, connection.host, connection.port, url))


def _by_dspy(_: Any, request: Any) -> bool:
    return _is_missed(request.method, request.url)


def _by_litellm(_: Any, route: Any) -> bool:
    """Only Rust knows the address, so a call is taken to have passed the proxy if there is one."""
    return route in ("messages", "chat_completions", "responses") and _run_proxy() is None


LITELLM = "litellm.rust_bridge.runtime"
# By module: the client, its class and method, and a test that takes the method's arguments.
METHODS: dict[str, tuple[str, str, str, Callable[..., bool]]] = {
    "http.client": ("urllib", "HTTPConnection", "putrequest", _by_http_client),
    "dspy._vendor.lm15.transports._sync": ("dspy", "StdlibTransport", "stream", _by_dspy),
    "dspy._vendor.lm15.transports._async": ("dspy", "StdlibAsyncTransport", "stream", _by_dspy),
}


def seams(module: ModuleType) -> list[Seam]:
    client, class_name, name, is_missed = METHODS[module.__name__]
    if not hasattr(getattr(module, class_name, None), name):
        return []
    return [seam(getattr(module, class_name), name, functools.partial(_hook, client, is_missed))]


def patch_litellm(module: ModuleType) -> list[Patch]:
    if (mark := getattr(module, "mark_rust_response", None)) is None:
        return []
    return [Patch(module, "mark_rust_response", functools.wraps(mark)(_hook("litellm", _by_litellm, mark)))]


def _hook(client: str, is_missed: Callable[..., bool], send: Method) -> Method:
    def notice(*args: Any, **options: Any) -> Any:
        with guarded:
            if watched.is_everything and not is_seen_above() and is_missed(*args, **options):
                _tell_of(client)
        return send(*args, **options)

    return notice


def _tell_of(client: str) -> None:
    if folder := os.environ.get(settings.RUN_FOLDER_VARIABLE):
        with suppress(OSError):  # the program may outlive `run`
            Path(folder, client).touch()
    else:
        message = "breakwatch: calls through %s are not recorded, unless they go to `breakwatch proxy`."
        warn_once((message, client), message, CLIENTS[client])


def unseen_clients(folder: Path) -> list[str]:
    return [name for client, name in CLIENTS.items() if (folder / client).exists()]
