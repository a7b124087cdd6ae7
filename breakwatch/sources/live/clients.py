"""Finds the part of an SDK's client that sends, and hooks it; or hooks every client in the process."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from breakwatch.sources.live import (
    aiohttp_hooks,
    botocore_hooks,
    genai_hooks,
    httpx_hooks,
    requests_hooks,
    unseen,
    urllib3_hooks,
    websocket_hooks,
)
from breakwatch.sources.live.call import Take
from breakwatch.sources.live.imports import ImportWatch
from breakwatch.sources.live.patch import Patch


def wrap(client: object, take: Take) -> None:
    for hooks, sender in _senders(client):
        hooks.wrap(sender, take)


def unwrap(client: object) -> None:
    for hooks, sender in _senders(client):
        hooks.unwrap(sender)


def _senders(client: Any) -> list[tuple[ModuleType, Any]]:
    for hooks in (requests_hooks, aiohttp_hooks):
        if hooks.is_session(client):
            return [(hooks, client)]
    if endpoint := botocore_hooks.endpoint_of(client):
        return [(botocore_hooks, endpoint)]
    if api_client := genai_hooks.api_client_of(client):
        inner = api_client._httpx_client, api_client._async_httpx_client
        return [(genai_hooks, api_client), *((httpx_hooks, each) for each in inner if httpx_hooks.library_of(each))]
    for candidate in (client, getattr(client, "_client", None)):
        if httpx_hooks.library_of(candidate):
            return [
                (httpx_hooks, candidate),
                *([(websocket_hooks, candidate)] if websocket_hooks.is_openai(client) else []),
            ]
    given = f"the class {client.__name__}" if isinstance(client, type) else f"a {type(client).__qualname__}"
    raise TypeError(
        f"breakwatch cannot wrap {given}. It takes an anthropic, openai, google-genai or httpx client, a requests or "
        "aiohttp session, or the bedrock-runtime client of boto3 or aiobotocore. "
        "For a framework that builds its own, call breakwatch.install()."
    )


class Installation:
    """Hooks on the libraries' classes, so clients made before and after are both seen."""

    def __init__(self, take: Take, on_hooked: Callable[[], None]) -> None:
        """`on_hooked` is called for each library of the SDKs that the host has imported, or imports later."""
        self._take, self._on_hooked = take, on_hooked
        self._patches: list[Patch] = []
        hooks_of = {
            **dict.fromkeys(httpx_hooks.LIBRARIES, httpx_hooks),
            **dict.fromkeys((botocore_hooks.MODULE, botocore_hooks.ASYNC_MODULE), botocore_hooks),
            websocket_hooks.MODULE: websocket_hooks,
        }
        # Most programs that import these call no model, and what `on_hooked` loads may import them in turn.
        general = requests_hooks, urllib3_hooks, aiohttp_hooks
        self._watch = ImportWatch(
            {hooks.MODULE: functools.partial(self._patch, hooks) for hooks in general}
            | dict.fromkeys(unseen.SENDERS, self._notice)
            | {name: functools.partial(self._patch_and_tell, hooks) for name, hooks in hooks_of.items()}
        )

    def _patch(self, hooks: ModuleType, module: ModuleType) -> None:
        self._patches += hooks.install(module, self._take)

    def _patch_and_tell(self, hooks: ModuleType, module: ModuleType) -> None:
        self._patch(hooks, module)
        self._on_hooked()

    def _notice(self, module: ModuleType) -> None:
        self._patches += unseen.install(module)

    def undo(self) -> None:
        self._watch.stop()
        for patch in self._patches:
            patch.undo()
