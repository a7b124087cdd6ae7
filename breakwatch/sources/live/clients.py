"""Finds the part of an SDK's client that sends, and hooks it; or hooks every client in the process."""

import functools
import sys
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
from breakwatch.sources.live.patch import Patch, Seam, is_mock, overrides_of, watched


def wrap(client: object, take: Take) -> None:
    senders, seams = _parts_of(client)
    watched.take = take
    for sender in senders:
        for seam in seams + overrides_of(sender, seams):
            seam.keep_on()
        for seam in seams:
            seam.cover(sender)
        watched.add(sender)


def unwrap(client: object) -> None:
    for sender in _parts_of(client)[0]:
        watched.discard(sender)


def _parts_of(client: Any) -> tuple[list[Any], list[Seam]]:
    """The objects that send the client's requests, and the methods that they send with."""
    if is_mock(client):  # a test has replaced the SDK, in a program that wraps it
        return [], []
    for hooks in (requests_hooks, aiohttp_hooks):
        if hooks.is_session(client):
            return [client], hooks.seams(sys.modules[hooks.MODULE])
    if endpoint := botocore_hooks.endpoint_of(client):
        return [endpoint], botocore_hooks.seams(botocore_hooks.module_of(endpoint))
    if api_client := genai_hooks.api_client_of(client):
        senders, seams = [api_client], genai_hooks.seams(sys.modules[genai_hooks.MODULE])
        for inner in (api_client._httpx_client, api_client._async_httpx_client):
            if library := httpx_hooks.library_of(inner):
                senders.append(inner)
                seams += httpx_hooks.seams(library)
        return senders, seams
    for candidate in (client, getattr(client, "_client", None)):
        if library := httpx_hooks.library_of(candidate):
            return [candidate], httpx_hooks.seams(library) + websocket_hooks.seams_of(client)
    given = f"the class {client.__name__}" if isinstance(client, type) else f"a {type(client).__qualname__}"
    raise TypeError(
        f"breakwatch cannot wrap {given}. It takes an anthropic, openai, google-genai, ollama or httpx client, "
        "a requests or aiohttp session, or the bedrock-runtime client of boto3 or aiobotocore. "
        "For a framework that builds its own, call breakwatch.install()."
    )


class Installation:
    """Hooks on the libraries' classes, so clients made before and after are both seen."""

    def __init__(self, take: Take, on_hooked: Callable[[], None]) -> None:
        """`on_hooked` is called for each hooked library that the host has imported, or imports later."""
        watched.take, watched.is_everything = take, True
        self._on_hooked = on_hooked
        self._seams: list[Seam] = []
        self._patches: list[Patch] = []
        hooks_of = {
            **dict.fromkeys(httpx_hooks.LIBRARIES, httpx_hooks),
            **dict.fromkeys((botocore_hooks.MODULE, botocore_hooks.ASYNC_MODULE), botocore_hooks),
            **{hooks.MODULE: hooks for hooks in (websocket_hooks, requests_hooks, urllib3_hooks, aiohttp_hooks)},
        }
        self._watch = ImportWatch(
            dict.fromkeys(unseen.METHODS, functools.partial(self._patch, unseen))
            | {unseen.LITELLM: self._patch_litellm}
            | {name: functools.partial(self._patch_and_tell, hooks) for name, hooks in hooks_of.items()}
        )

    def _patch(self, hooks: ModuleType, module: ModuleType) -> None:
        for seam in hooks.seams(module):
            seam.put_on()
            self._seams.append(seam)

    def _patch_and_tell(self, hooks: ModuleType, module: ModuleType) -> None:
        self._patch(hooks, module)
        self._on_hooked()

    def _patch_litellm(self, module: ModuleType) -> None:
        self._patches += unseen.patch_litellm(module)

    def undo(self) -> None:
        watched.is_everything = False
        self._watch.stop()
        for seam in self._seams:
            seam.take_off()
        for patch in self._patches:
            patch.undo()
