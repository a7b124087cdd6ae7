"""Which URLs generate text, and in which wire format. The hooks run this on the caller's thread."""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

DIALECTS = ("anthropic", "openai-chat", "openai-responses", "bedrock", "gemini")

_PROJECT = r"(?:/projects/[^/]+/locations/[^/]+)?"
_PATHS = tuple(
    (dialect, re.compile(pattern + r"/?$"))
    for dialect, pattern in (
        ("anthropic", r"/v1/messages"),
        (
            "anthropic",
            _PROJECT + r"/publishers/anthropic/models/(?!count-tokens)(?P<model>[^/:]+):(?:r|streamR)awPredict",
        ),
        ("openai-chat", r"(?:/deployments/(?P<model>[^/]+)|/v1)?/chat/completions"),
        ("openai-responses", r"(?:/v1)?/responses(?:/compact)?"),
        ("bedrock", r"/model/(?P<model>.+)/(?:converse|converse-stream|invoke|invoke-with-response-stream)"),
        ("gemini", _PROJECT + r"(?:/publishers/google)?/models/(?P<model>[^/:]+):(?:g|streamG)enerateContent"),
    )
)


class Endpoint(NamedTuple):
    dialect: str
    url: str  # the host and the part of the path that we know: user names, queries and prefixes can hold keys
    host: str
    model: str | None


def endpoint_of(url: str) -> Endpoint | None:
    """The endpoint that `url` names, or None if it generates nothing."""
    parts = urlsplit(url)
    path = parts.path if "/model/" in parts.path else unquote(parts.path)
    for dialect, pattern in _PATHS:
        if match := pattern.search(path):
            host = parts.netloc.rpartition("@")[2].lower().removesuffix(":443")
            model = match.groupdict().get("model")
            return Endpoint(dialect, f"{parts.scheme}://{host}{match[0]}", host, model and unquote(model))
    return None
