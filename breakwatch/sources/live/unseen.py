"""Notices generation requests from clients that are not recorded, so that `breakwatch run` can name them.

Each leaves an empty file, named for the client, in a folder that `run` reads at the end.
"""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from breakwatch.core import settings
from breakwatch.core.guard import guarded
from breakwatch.sources.live.call import generation_endpoint, url_of
from breakwatch.sources.live.patch import Patch
from breakwatch.sources.live.sending import is_seen_above

UNSEEN_VARIABLE = "BREAKWATCH_RUN_UNSEEN"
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


class _Sender(NamedTuple):
    client: str
    kind: str | None  # the class, or None for a function of the module
    function: str
    is_missed: Callable[..., bool]  # takes the function's arguments


SENDERS = {
    "http.client": _Sender("urllib", "HTTPConnection", "putrequest", _by_http_client),
    "dspy._vendor.lm15.transports._sync": _Sender("dspy", "StdlibTransport", "stream", _by_dspy),
    "dspy._vendor.lm15.transports._async": _Sender("dspy", "StdlibAsyncTransport", "stream", _by_dspy),
    "litellm.rust_bridge.runtime": _Sender("litellm", None, "mark_rust_response", _by_litellm),
}


def install(module: ModuleType) -> list[Patch]:
    sender, folder = SENDERS[module.__name__], os.environ.get(UNSEEN_VARIABLE)
    owner = getattr(module, sender.kind, None) if sender.kind else module
    if not folder or (original := getattr(owner, sender.function, None)) is None:
        return []

    @functools.wraps(original)
    def notice(*args: Any, **options: Any) -> Any:
        with guarded:
            if patch.is_on and not is_seen_above() and sender.is_missed(*args, **options):
                with suppress(OSError):  # the program may outlive `run`
                    Path(folder, sender.client).touch()
        return original(*args, **options)

    patch = Patch(owner, sender.function, notice)
    return [patch]


def unseen_clients(folder: Path) -> list[str]:
    return [name for client, name in CLIENTS.items() if (folder / client).exists()]
