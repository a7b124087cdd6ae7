"""What the user chose: `configure` over `BREAKWATCH_*` variables over defaults."""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from breakwatch.core import addresses
from breakwatch.core.addresses import MEMORY as MEMORY
from breakwatch.core.exchange import CONTENT_MODES, ContentMode
from breakwatch.core.projects import current_project
from breakwatch.core.verdict import Verdict


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    db: str | None = None
    content: ContentMode | None = None
    on_break: Callable[[Verdict], object] | None = None
    ignore: frozenset[str] = frozenset()
    service: str | None = None
    release: str | None = None
    max_store_mb: float | None = None  # None leaves the store's own cap as it is
    rules: str | None = None
    otel_genai: bool = False
    otel_text: bool = False
    disabled: bool = False
    # Private, from `breakwatch run` to its children: which run this is, and the proxy that records for itself.
    run_id: int | None = None
    run_proxy: str | None = None
    # Private, set by `run` and `proxy`: the sidecar exports as the `OTEL_*` variables say.
    run_export: bool = False

    @property
    def location(self) -> str:
        if self.db is not None:
            return self.db
        return str(data_folder() / "breakwatch.db")

    @property
    def project(self) -> str | None:
        """Only the default store is divided by project. Who shares any other store is the user's own choice."""
        return current_project() if self.db is None else None

    @property
    def content_mode(self) -> ContentMode:
        return self.content or ("hashes" if addresses.is_server(self.db or "") else "text")


def data_folder() -> Path:
    from platformdirs import user_data_path  # not at the top: `import breakwatch` loads the standard library only

    return user_data_path("breakwatch", appauthor=False)


def _path(value: Any) -> str:
    """Made absolute now, because the host may change its directory before the sidecar opens the file."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("must be a path")
    return str(Path(value).expanduser().absolute())


def _location(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        addresses.check(os.fsdecode(value))
    return value if isinstance(value, str) and ("://" in value or value == MEMORY) else _path(value)


def _content(value: Any) -> str:
    if value not in CONTENT_MODES:
        raise ValueError('must be "text", "hashes" or "opaque"')
    return str(value)


def _callback(value: Any) -> Any:
    if not callable(value) or inspect.iscoroutinefunction(value):
        raise ValueError("must be a function, not async, that takes a Verdict")
    return value


def _names(value: Any) -> frozenset[str]:
    names = (
        {value, *value.split(",")}
        if isinstance(value, str)
        else list(value)
        if isinstance(value, Iterable)
        else [value]
    )
    if not all(isinstance(name, str) for name in names):
        raise ValueError("must be a list of causes and sections")
    return frozenset(name.strip() for name in names) - {""}


def _megabytes(value: Any) -> float:
    try:
        size = float(value)
    except (TypeError, ValueError):
        size = math.nan
    if not size > 0:
        raise ValueError('must be a number above 0, or "inf" for no cap')
    return size


def _switch(value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("must be 1 or 0")
    return text in ("1", "true", "yes", "on")


_READERS: dict[str, Callable[[Any], Any]] = {
    "db": _location,
    "content": _content,
    "on_break": _callback,
    "ignore": _names,
    "service": str,
    "release": str,
    "max_store_mb": _megabytes,
    "rules": _path,
    "otel_genai": _switch,
    "otel_text": _switch,
    "disabled": _switch,
    "run_id": int,
    "run_proxy": str,
    "run_export": _switch,
}
VARIABLES = {name: f"BREAKWATCH_{name.upper()}" for name in _READERS if name != "on_break"}
RUN_FOLDER_VARIABLE = "BREAKWATCH_RUN_FOLDER"  # where the programs under `breakwatch run` leave it notes

_configured: dict[str, Any] = {}
_cached: tuple[object, Settings] | None = None


def checked(name: str, value: Any, called: str | None = None) -> Any:
    """The error leaves the value out: a database URL may hold a password."""
    try:
        return _READERS[name](value)
    except ValueError as error:
        raise ValueError(f"{called or name} {error}") from None


def update(changes: Mapping[str, Any]) -> None:
    """None takes a setting back to its variable or default. Nothing changes if any value is wrong."""
    global _configured
    merged = {
        **_configured,
        **{name: value if value is None else checked(name, value) for name, value in changes.items()},
    }
    _configured = {name: value for name, value in merged.items() if value is not None}


def current() -> Settings:
    """Raises ValueError, naming the variable, if one is wrong."""
    global _cached
    configured, values, cached = _configured, tuple(map(os.environ.get, VARIABLES.values())), _cached
    if cached is None or cached[0] != (configured, values):
        from_variables = {
            name: checked(name, value, variable)
            for (name, variable), value in zip(VARIABLES.items(), values, strict=True)
            if value and name not in configured
        }
        cached = _cached = (configured, values), Settings(**from_variables, **configured)
    return cached[1]
