"""The one record that every source of traffic makes: a request and what came back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

BOUNDARY = "__SYSTEM_PROMPT_DYNAMIC_BOUNDARY__"
MAX_BODY_BYTES = 64 * 2**20
TOO_LARGE = f"the request is larger than {MAX_BODY_BYTES >> 20} MB"

# The only headers that are ever read, so credentials cannot reach the store by any later mistake.
REQUEST_HEADERS = frozenset(
    {
        "anthropic-beta",
        "content-encoding",
        "session-id",
        "thread-id",
        "traceparent",
        "x-claude-code-agent-id",
        "x-claude-code-session-id",
    }
)
RESPONSE_HEADERS = frozenset({"anthropic-workspace-id", "content-encoding"})


class Label(NamedTuple):
    """What `breakwatch.prompt` knows about a block of system text, and does not send."""

    name: str
    dynamic: bool
    reason: str  # why the section is recomputed on every turn, if it is


@dataclass(slots=True, kw_only=True)
class Exchange:
    """Bodies are decompressed wire bytes. Header names are in lower case. Times are seconds."""

    url: str
    dialect: str
    request: bytes
    request_headers: Mapping[str, str] = field(default_factory=dict)
    status: int = 200
    response: bytes = b""
    response_headers: Mapping[str, str] = field(default_factory=dict)
    error: str | None = None  # the kind of a failed connection; never its message, which may quote a URL
    time: float | None = None
    first_byte: float | None = None
    duration: float | None = None
    conversation: str | None = None
    service: str | None = None
    release: str | None = None
    run_id: int | None = None
    traceparent: str | None = None
    labels: Mapping[str, Label] = field(default_factory=dict)  # by the block's digest, in hex
    reply: bytes | None = None  # an exported summary that stands in for `response`


class Unreadable(ValueError):
    """A generation request whose body cannot be judged. The message never quotes the body."""
