"""Watches google-genai's async requests, which go through aiohttp instead of httpx whenever aiohttp is installed.

A wrapped client makes its own sessions, so its requests are followed into whichever session sends them.
"""

import sys
from types import ModuleType
from typing import Any

from breakwatch.sources.live import aiohttp_hooks
from breakwatch.sources.live.patch import Seam, delegating_seam

MODULE = "google.genai._api_client"


def api_client_of(client: Any) -> Any:
    module, inner = sys.modules.get(MODULE), getattr(client, "_api_client", None)
    return inner if module is not None and isinstance(inner, module.BaseApiClient) else None


def seams(module: ModuleType) -> list[Seam]:
    if (aiohttp := sys.modules.get(aiohttp_hooks.MODULE)) is None:
        return []
    return [delegating_seam(module.BaseApiClient, "_async_request_once"), *aiohttp_hooks.seams(aiohttp)]
