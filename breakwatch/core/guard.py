"""Keeps our errors away from the host."""

import logging
import sys
from collections.abc import Hashable
from types import TracebackType

from breakwatch.core import threads

_log = logging.getLogger("breakwatch")

_MAX_REMEMBERED = 10_000
_warned: dict[Hashable, None] = {}
_in_handlers: set[int] = set()  # the threads that are logging a warning of ours


def warn(message: str, *args: object) -> None:
    """Says nothing while standard error is full: a thread that blocked on it would keep the process from ending."""
    if _is_stderr_full():
        return
    _in_handlers.add(threads.current_ident())
    try:
        _log.warning(message, *args)
    finally:
        _in_handlers.discard(threads.current_ident())


def _is_stderr_full() -> bool:
    try:
        return not threads.select([], [sys.stderr.fileno()], [], 0)[1]
    except (AttributeError, OSError, ValueError):  # it is not a file, or this is Windows
        return False


def free_log_handlers() -> None:
    """At exit `logging` takes each handler's lock, and would wait for a warning of ours that is stuck in one."""
    logger: logging.Logger | None = _log
    while logger is not None and _in_handlers - {threads.current_ident()}:
        for handler in logger.handlers:
            handler.createLock()
        logger = logger.parent


def warn_once(key: Hashable, message: str, *args: object) -> None:
    if is_first(key, _warned):
        warn(message, *args)


def is_first(key: Hashable, seen: dict[Hashable, None]) -> bool:
    """True if `seen` lacks the key. It is then added, in place of the oldest if there are too many."""
    if key in seen:
        return False
    if len(seen) >= _MAX_REMEMBERED:
        del seen[next(iter(seen))]
    seen[key] = None
    return True


def swallow(error: Exception) -> None:
    """Takes an error of our own that must not reach the host."""
    _report(error)  # looked up now, so that tests see every error however `swallow` was imported


def _report(error: Exception) -> None:
    """By type and place. Its message could quote a prompt, so it is left out."""
    place = error.__traceback__
    while place is not None and place.tb_next is not None:
        place = place.tb_next
    where = f"{place.tb_frame.f_globals.get('__name__')}:{place.tb_lineno}" if place else "an unknown place"
    kind = type(error).__name__
    warn_once((kind, where), "breakwatch: internal error (%s in %s). Your request was not affected.", kind, where)


class _Guard:
    """`with guarded:` swallows `Exception`. The host's own call never goes inside it."""

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        swallow(error)
        return True


guarded = _Guard()
