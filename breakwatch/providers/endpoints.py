"""Which URLs generate text, and which headers bear on the cache. The hooks run this on the caller's thread."""

import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from breakwatch.providers.dialects import DIALECTS

ROUTING_HEADERS = frozenset({"session-id", "session_id", "x-grok-conv-id", "x-session-affinity", "x-session-id"})
# The only headers that are ever read, so credentials cannot reach the store by any later mistake.
REQUEST_HEADERS = frozenset(
    {
        *ROUTING_HEADERS,
        "anthropic-beta",
        "content-encoding",
        "thread-id",
        "traceparent",
        "x-claude-code-agent-id",
        "x-claude-code-session-id",
    }
)
ROUTE_HEADERS = {"anthropic-workspace-id": "workspace"}  # of a response, with the part of the route that each names
RESPONSE_HEADERS = frozenset({*ROUTE_HEADERS, "content-encoding"})
_UNREAD_APIS = {
    "Cohere's own API": r"^https?://api\.cohere\.(?:com|ai)/v\d/(?:chat|generate)$",
    "The legacy Completions API": r"/v1/completions$",
    "OpenAI's Decisions API": r"/v1/decisions$",
}


class Endpoint(NamedTuple):
    dialect: str
    url: str  # the host and the part of the path that we know: user names, queries and prefixes can hold keys
    host: str
    model: str | None
    is_retrieval: bool = False


@cache
def _paths() -> list[tuple[str, re.Pattern[str]]]:
    return [(name, re.compile(f"{path}/?$")) for name, dialect in DIALECTS.items() for path in dialect.paths]


def host_of(url: str) -> str:
    """As turns store it: with any unusual port, and without a user name or password."""
    return urlsplit(url).netloc.rpartition("@")[2].lower().removesuffix(":443")


@lru_cache(maxsize=256)
def endpoint_of(url: str) -> Endpoint | None:
    """The endpoint that `url` names, or None if it generates nothing."""
    parts = urlsplit(url)
    path = parts.path if "/model/" in parts.path else unquote(parts.path)  # a Bedrock model's name can hold a slash
    for dialect, pattern in _paths():
        if match := pattern.search(path):
            host = host_of(url)
            model = match.groupdict().get("model")
            return Endpoint(dialect, f"{parts.scheme}://{host}{match[0]}", host, model and unquote(model))
    return None


def retrieval_of(url: str) -> Endpoint | None:
    """For a GET: the endpoint at which the response that it fetches was asked for."""
    parent, _, last = url.partition("?")[0].rpartition("/")
    if (endpoint := endpoint_of(parent)) is None or (pattern := DIALECTS[endpoint.dialect].retrieval_path) is None:
        return None
    return endpoint._replace(is_retrieval=True) if re.fullmatch(pattern, f"/{last}") else None


def unread_api(url: str) -> str | None:
    """Why a request that generates text gets no verdict, for the APIs that are known and have no dialect."""
    name = next((name for name, pattern in _UNREAD_APIS.items() if re.search(pattern, url)), None)
    return name and f"{name} is not one that breakwatch reads"


def session_of(headers: Mapping[str, str]) -> tuple[str | None, str | None]:
    """The ids that Claude Code and Codex send for their session, and for a sub-agent within it."""
    session, thread = headers.get("session-id"), headers.get("thread-id")
    codex_agent = None if thread == session else thread  # its main thread has the session's id
    return headers.get("x-claude-code-session-id") or session, headers.get("x-claude-code-agent-id") or codex_agent


def client_of(headers: Mapping[str, str]) -> str:
    """The coding agent that sends these headers, if any does."""
    if "x-claude-code-session-id" in headers:
        return "claude-code"
    return "codex" if {"session-id", "thread-id"} <= headers.keys() else ""
