"""The functions that a host calls."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

from breakwatch.core import plain, settings
from breakwatch.core.exchange import Exchange
from breakwatch.core.verdict import Verdict
from breakwatch.providers import REQUEST_HEADERS, endpoint_of
from breakwatch.runtime import span_names
from breakwatch.runtime.intake import conversation_name, current_tags, intake
from breakwatch.sources import bodies, live

_Client = TypeVar("_Client")
_UNCHANGED: Any = object()

_lock = threading.Lock()
_installation: live.Installation | None = None


def wrap(client: _Client) -> _Client:
    """Records the generation requests of `client`, of its copies, and of all that share its HTTP client.

    Gives back the same object. Raises TypeError if it is not a client that can be watched.
    """
    live.wrap(client, intake.take)
    span_names.watch_sdk()
    intake.get_ready()
    return client


def unwrap(client: _Client) -> _Client:
    """Undoes `wrap`, and gives back the same object."""
    live.unwrap(client)
    return client


def install() -> None:
    """Records the generation requests of every client in the process, whenever it was made."""
    global _installation
    with _lock:
        _installation = _installation or live.Installation(intake.take, on_hooked=intake.get_ready)
    span_names.watch_sdk()


def uninstall() -> None:
    """Undoes `install`. Wrapped clients go on recording."""
    global _installation
    with _lock:
        if _installation is not None:
            _installation.undo()
        _installation = None


def is_installed() -> bool:
    return _installation is not None


def configure(
    *,
    db: str | os.PathLike[str] | None = _UNCHANGED,
    content: Literal["text", "hashes", "opaque"] | None = _UNCHANGED,
    on_break: Callable[[Verdict], object] | None = _UNCHANGED,
    ignore: Iterable[str] | None = _UNCHANGED,
    service: str | None = _UNCHANGED,
    release: str | None = _UNCHANGED,
    max_store_mb: float | None = _UNCHANGED,
    rules: str | os.PathLike[str] | None = _UNCHANGED,
    otel_genai: bool | None = _UNCHANGED,
    otel_text: bool | None = _UNCHANGED,
) -> None:
    """Changes the settings that are passed, for requests that start from now on.

    None takes a setting back to its `BREAKWATCH_*` variable or its default. Raises ValueError for a wrong value.
    """
    changes = {name: value for name, value in locals().items() if value is not _UNCHANGED}
    if changes.get("rules") is not None and intake.is_recording:  # a mistake is easier to find here than later
        intake.link.check_rules(settings.checked("rules", rules))
    settings.update(changes)


@contextmanager
def conversation(name: str) -> Iterator[None]:
    """Names the requests made inside it, by this thread and by the tasks that it starts."""
    previous = conversation_name.get()
    conversation_name.set(str(name))
    try:
        yield
    finally:
        conversation_name.set(previous)  # not `reset`, which raises in a generator that is closed by another task


@contextmanager
def tags(**values: object) -> Iterator[None]:
    """Tags the requests made inside it, by this thread and by the tasks that it starts. Each value is kept as text.

    An inner block adds to the outer one's tags, and None takes one away. `workload` names the workload.
    """
    previous = current_tags.get()
    merged = {**previous, **values}
    current_tags.set({name: str(value) for name, value in merged.items() if value is not None})
    try:
        yield
    finally:
        current_tags.set(previous)


def flush(timeout: float = 5) -> bool:
    """Waits until every finished request is stored. False if time ran out, or if any was dropped since the last."""
    return intake.link.flush(min(max(0, timeout), threading.TIMEOUT_MAX))


def preview(request: Mapping[str, Any], *, url: str, headers: Mapping[str, str] | None = None) -> Verdict:
    """The verdict that `request`, a JSON body, would get if it were sent to `url` now. Records nothing.

    Raises ValueError if the URL generates no text or the body cannot be read, and OSError if the store cannot.
    """
    if (endpoint := endpoint_of(str(url))) is None:
        raise ValueError("url must be the whole address of a generation endpoint, such as …/v1/messages")
    # What the SDKs do with these two arguments.
    request = {**request, **(request.get("extra_body") or {})}
    headers = {**(headers or {}), **(request.get("extra_headers") or {})}
    exchange = Exchange(
        url=endpoint.url,
        dialect=endpoint.dialect,
        request=plain.dumps(request).encode(),
        request_headers=bodies.allowed(headers.items(), REQUEST_HEADERS),
        time=time.time(),
    )
    return intake.preview(exchange)
