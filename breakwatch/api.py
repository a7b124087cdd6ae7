"""The functions that a host calls."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

from breakwatch import settings
from breakwatch.capture import clients
from breakwatch.live import recorder
from breakwatch.verdict import Verdict

_Client = TypeVar("_Client")
_UNCHANGED: Any = object()

_lock = threading.Lock()
_installation: clients.Installation | None = None


def wrap(client: _Client) -> _Client:
    """Records the generation requests of `client`, and of every object that shares its HTTP client.

    Gives back the same object. Raises TypeError if it is not a client that can be watched.
    """
    clients.wrap(client, recorder.take)
    return client


def unwrap(client: _Client) -> _Client:
    """Undoes `wrap`, and gives back the same object."""
    clients.unwrap(client)
    return client


def install() -> None:
    """Records the generation requests of every client in the process, whenever it was made."""
    global _installation
    with _lock:
        _installation = _installation or clients.Installation(recorder.take)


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
    content: Literal["text", "hashes"] | None = _UNCHANGED,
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
    if changes.get("rules") is not None:
        from breakwatch import rulefile

        rulefile.load(settings.checked("rules", rules))  # a mistake is easier to find here than in a later warning
    settings.update(changes)


@contextmanager
def conversation(name: str) -> Iterator[None]:
    """Names the requests made inside it, by this thread and by the tasks that it starts."""
    previous = recorder.label.get()
    recorder.label.set(str(name))
    try:
        yield
    finally:
        recorder.label.set(previous)  # not `reset`, which raises in a generator that is closed by another task


def flush(timeout: float = 5) -> bool:
    """Waits until every finished request is stored. False if time ran out, or if any was dropped since the last."""
    return recorder.flush(min(max(0, timeout), threading.TIMEOUT_MAX))


def preview(request: Mapping[str, Any], *, url: str, headers: Mapping[str, str] | None = None) -> Verdict:
    """The verdict that `request`, a JSON body, would get if it were sent to `url` now. Records nothing.

    Raises ValueError if the URL generates no text or the body cannot be read, and OSError if the store cannot.
    """
    from breakwatch.live import forecast

    return forecast.verdict_for(request, url, headers or {})
