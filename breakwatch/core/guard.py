"""Keeps our errors away from the host."""

import logging
from collections.abc import Hashable
from types import TracebackType

log = logging.getLogger("breakwatch")

_MAX_REMEMBERED = 10_000
_warned: dict[Hashable, None] = {}


def warn_once(key: Hashable, message: str, *args: object) -> None:
    if key in _warned:
        return
    if len(_warned) >= _MAX_REMEMBERED:
        del _warned[next(iter(_warned))]
    _warned[key] = None
    log.warning(message, *args)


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
