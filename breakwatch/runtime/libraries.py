"""Loads all that recording needs on a thread of the host's, so that no thread of ours ever imports.

A module is in `sys.modules` before its code has run. A library that looks there, as openai 2 does on every call, would
find one of ours half made, and a forked child would inherit its lock. Loading at `wrap` also means that a host which
forks for each job pays once.
"""

import importlib
import os
import sys
import time

from breakwatch import telemetry
from breakwatch.core import settings, threads
from breakwatch.core.guard import guarded

# The standard library imports these when they are first used.
_LAZY_MODULES = (
    "encodings.idna encodings.utf_16 encodings.utf_32_le encodings.utf_8_sig importlib.readers netrc".split()
)
# One of these may itself be importing the HTTP library that `load_early` was called for.
_DEPENDENCIES = ("genai_prices", "pydantic", "sqlalchemy", "alembic", "psycopg", "opentelemetry.sdk.trace")
_MAX_FORK_WAIT_SECONDS = 10
_POLL_SECONDS = 0.005

_ready_for: set[str | None] = set()  # stores, by `Settings.db`
_loading: set[int] = set()  # threads


def load(chosen: settings.Settings) -> None:
    """Takes about a second the first time. It holds no lock of its own, which could deadlock with an import's."""
    if chosen.db not in _ready_for:
        if chosen.run_id is not None:
            telemetry.use_environment()
        _loading.add(threads.current_ident())
        try:
            for name in _LAZY_MODULES:
                importlib.import_module(name)
            from breakwatch.runtime import rehearsal

            rehearsal.prepare_for(chosen.location)
            settings.data_folder()  # where a server's pending file goes
            _ready_for.add(chosen.db)
        finally:
            _loading.discard(threads.current_ident())


def load_early() -> None:
    """Before any request, if that is safe. Otherwise the first request loads them."""
    specs = [getattr(sys.modules.get(name), "__spec__", None) for name in _DEPENDENCIES]
    if threads.current_ident() in _loading or any(getattr(spec, "_initializing", False) for spec in specs):
        return
    try:
        chosen = settings.current()
    except ValueError:  # the first request warns of it
        return
    if not chosen.disabled:
        with guarded:
            load(chosen)


def are_loaded() -> bool:
    return bool(_ready_for)


def _wait_for_other_threads() -> None:
    """A child could never finish an import that another thread was in the middle of."""
    deadline = time.monotonic() + _MAX_FORK_WAIT_SECONDS
    while _loading - {threads.current_ident()} and time.monotonic() < deadline:
        threads.sleep(_POLL_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_other_threads, after_in_child=_loading.clear)
