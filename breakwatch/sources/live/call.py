"""One request while it is in flight. The host only stores references here, and its sidecar calls `exchange`."""

import json
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from breakwatch.core.exchange import (
    MAX_BODY_BYTES,
    PARTS,
    TOO_LARGE,
    WIRE,
    Exchange,
    Provenance,
    SectionLabel,
    SourceView,
    Unreadable,
)
from breakwatch.core.guard import guarded
from breakwatch.core.settings import Settings
from breakwatch.providers import (
    DIALECTS,
    REQUEST_HEADERS,
    RESPONSE_HEADERS,
    Endpoint,
    endpoint_of,
    retrieval_of,
    unread_api,
)
from breakwatch.sources.bodies import Headers, allowed, decoded

QUEUE_FULL = "the queue was full"

_HOUR = 3600
_WROTE = {ttl: re.compile(rb'"ephemeral_%s_input_tokens": ?[1-9]' % ttl.encode()) for ttl in ("5m", "1h")}
_CALL_OVERHEAD_BYTES = 4096
_CHUNK_OVERHEAD_BYTES = 48
_BURST_SECONDS = 0.002  # chunks this close together count as one arrival
_MAX_ARRIVALS = 128  # a gateway may send a comment twice a second while the model reads the prompt
_MAX_OPENING_BYTES = 2**19  # ahead of the first token. The Responses API repeats the tools and instructions there


class Call:
    """Whoever starts one must `finish` it. Only the first `finish` counts."""

    def __init__(self, endpoint: Endpoint, headers: Headers, body: bytes | None) -> None:
        self.endpoint, self.request_headers = endpoint, headers
        self.refusal = None if body is not None else "the request body was streamed"
        if body is not None and len(body) > MAX_BODY_BYTES:
            body, self.refusal = None, TOO_LARGE
        if not endpoint.dialect:
            body, self.refusal = None, endpoint.url
        self.body = body or b""
        self.size = len(self.body) + _CALL_OVERHEAD_BYTES
        self.time, self.started = time.time(), time.monotonic()
        self.status = 0
        self.response_headers: Headers = ()
        self.chunks: list[bytes] = []
        self.error: str | None = None
        self.first_byte: float | None = None
        self.first_token: float | None = None  # set by a source that does not feed every chunk
        self.arrivals: list[tuple[int, float]] = []  # the index of each burst's first chunk, and its time
        self.duration: float | None = None
        self._room = MAX_BODY_BYTES
        self.is_decoded = False
        # Set by whoever takes the call:
        self.settings = _NO_SETTINGS
        self.provenance = _NO_PROVENANCE
        self.labels: Mapping[str, SectionLabel] = {}
        self.on_finish: list[Callable[[Call], None]] = []

    def answer(self, status: int, headers: Headers, *, is_decoded: bool = False) -> None:
        self.status, self.response_headers, self.is_decoded = status, headers, is_decoded
        self.first_byte = time.monotonic() - self.started

    def feed(self, chunk: bytes) -> None:
        if chunk and self._room > 0 and self.duration is None:
            self._room -= len(chunk) + _CHUNK_OVERHEAD_BYTES
            if len(arrivals := self.arrivals) < _MAX_ARRIVALS:
                now = time.monotonic()
                if not arrivals or now - arrivals[-1][1] > _BURST_SECONDS:
                    arrivals.append((len(self.chunks), now))
            self.chunks.append(chunk)

    def finish(self, error: BaseException | None = None) -> None:
        """An error after the response began only cuts the response short."""
        try:
            on_finish = self.on_finish.pop()  # atomic, and the garbage collector may race with the host
        except IndexError:
            return
        self.duration = time.monotonic() - self.started
        if error is not None and not self.status:
            self.error = type(error).__name__
        with guarded:
            on_finish(self)

    def let_go_of_body(self) -> None:
        """For a queue that is full. The response is kept, since it has the usage."""
        self.size -= len(self.body)
        self.body, self.refusal = b"", QUEUE_FULL

    def exchange(self) -> Exchange:
        """Raises `Unreadable`."""
        if self.refusal:
            raise Unreadable(self.refusal)
        return self._exchange()

    def usage_only(self) -> Exchange:
        """For a call whose request cannot be judged, and which is still part of the bill."""
        whole, endpoint = self._exchange(), self.endpoint
        lifetime = _HOUR if _WROTE["1h"].search(whole.response) and not _WROTE["5m"].search(whole.response) else 0
        view = SourceView(source=WIRE, call=os.urandom(8).hex(), unseen=PARTS, host=endpoint.host, lifetime=lifetime)
        request = json.dumps({"model": endpoint.model, "messages": []}).encode()
        spoken = DIALECTS[whole.dialect].carries(whole.url, whole.request) or whole.dialect
        return replace(whole, url="", dialect="genai", response_dialect=spoken, request=request, view=view)

    def _exchange(self) -> Exchange:
        sent, received = (
            allowed(self.request_headers, REQUEST_HEADERS),
            allowed(self.response_headers, RESPONSE_HEADERS),
        )
        encoding = received.pop("content-encoding", None)
        encoding = None if self.is_decoded else encoding
        first_token = self.first_token or self._time_to_output(encoding)
        return Exchange(
            url=self.endpoint.url,
            dialect=self.endpoint.dialect,
            request=decoded(self.body, sent.pop("content-encoding", None)),
            request_headers=sent,
            status=self.status,
            response=decoded(b"".join(self.chunks), encoding),
            response_headers=received,
            error=self.error,
            time=round(self.time, 6),
            first_byte=self.first_byte and round(self.first_byte, 6),
            first_token=first_token and round(first_token, 6),
            duration=self.duration and round(self.duration, 6),
            provenance=self.provenance,
            labels=self.labels,
            is_retrieval=self.endpoint.is_retrieval,
        )

    def _time_to_output(self, encoding: str | None) -> float | None:
        """A body that was read in one piece does not show when any part of it came."""
        if len(self.chunks) < 2 or self.endpoint.is_retrieval:
            return None
        from breakwatch.providers import wire  # not at the top: `import breakwatch` loads the standard library only

        ends = [index for index, _ in self.arrivals[1:]] + [len(self.chunks)] * (len(self.arrivals) < _MAX_ARRIVALS)
        for end, (_, arrived) in zip(ends, self.arrivals, strict=False):
            start = decoded(b"".join(self.chunks[:end]), encoding)
            if wire.has_output(start[:_MAX_OPENING_BYTES]):
                return arrived - self.started
            if len(start) > _MAX_OPENING_BYTES:
                break
        return None


_NO_SETTINGS, _NO_PROVENANCE = Settings(), Provenance()
Take = Callable[[Call], bool]  # sets `on_finish`, or declines the call


@lru_cache(maxsize=256)
def _endpoint_of(url: str) -> Endpoint | None:
    """For an API that is not read, it has no dialect, and the reason in place of its URL."""
    reason = unread_api(url)
    return Endpoint("", reason, "", None) if reason else endpoint_of(url)


def generation_endpoint(method: str, url: str) -> Endpoint | None:
    if method == "GET" and "/resp_" in url:  # a cheap test first, since this runs for all of the host's requests
        return retrieval_of(url)
    return _endpoint_of(url.partition("?")[0]) if method == "POST" else None


def url_of(scheme: str, host: str, port: int | None, target: str) -> str:
    """`target` is a path, or the whole URL when it is sent to a proxy."""
    if not target.startswith("/"):
        return target
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host
    return f"{scheme}://{host}{'' if port in (None, 443 if scheme == 'https' else 80) else f':{port}'}{target}"


def bytes_of(body: Any) -> bytes | None:
    """None for a body that is streamed, which only its library may read."""
    if isinstance(body, str):
        return body.encode(errors="replace")
    return bytes(body or b"") if isinstance(body, bytes | bytearray | memoryview | None) else None
