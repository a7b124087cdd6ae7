"""Keeps a request from being recorded twice when one hooked library sends it through another."""

from contextvars import ContextVar

from breakwatch.sources.live.call import Call

# Emptied when the send ends, since a task that began during it keeps a copy of the context.
_current: ContextVar[list[Call] | None] = ContextVar("breakwatch_sending", default=None)


def is_seen_above() -> bool:
    return bool(_current.get())


def is_same_as_above(call: Call) -> bool:
    """True if a client was handed the very request that another is sending."""
    return any(outer.body is call.body and outer.endpoint == call.endpoint for outer in _current.get() or ())


class Sending:
    """Goes around the host's own send. An error finishes the call, and passes on."""

    def __init__(self, call: Call) -> None:
        self._calls = [call]

    def __enter__(self) -> None:
        self._outer = _current.get()
        _current.set(self._calls)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        call = self._calls.pop()
        _current.set(self._outer)  # not `reset`, which raises when a dropped coroutine is closed in another context
        if error is not None:
            call.finish(error)
