"""Operating-system threads, locks and sleeps, whether or not gevent or eventlet has patched the standard ones.

As greenlets, our threads would run on the host's own, and every wait of theirs would stall its requests.
"""

import importlib.util
import os
import signal
import time
from _queue import Empty as Empty
from _queue import SimpleQueue as SimpleQueue  # the C class, which neither library replaces
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import BuiltinImporter, PathFinder
from types import BuiltinFunctionType
from typing import Any

_POLL_SECONDS = 0.002
_POLL_IN, _POLL_OUT = 1, 4  # the same on every system that has `poll`, and eventlet removes the names
# A fault is delivered to the thread that caused it, and `faulthandler` must still hear of it.
_FAULTS = {getattr(signal, name, None) for name in ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")}


def _fresh_copy(name: str) -> Any:
    """Patches change a built-in module in place, so a second copy of it has the original functions."""
    spec = next(filter(None, (finder.find_spec(name) for finder in (BuiltinImporter, PathFinder))))
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _unpatched(name: str, function: str) -> Any:
    module = importlib.import_module(name)
    if isinstance(getattr(module, function), BuiltinFunctionType):
        return module
    return _fresh_copy(name)


_native = _unpatched("_thread", "start_new_thread")
_start_new_thread = _native.start_new_thread
new_lock: Callable[[], Any] = _native.allocate_lock
new_reentrant_lock: Callable[[], Any] = _native.RLock
current_ident: Callable[[], int] = _native.get_ident
sleep: Callable[[float], None] = _unpatched("time", "sleep").sleep
_select = _unpatched("select", "select")
select: Callable[..., Any] = _select.select
_new_poll = getattr(_select, "poll", None)  # `select` fails on descriptors above 1023, and Windows has no `poll`

_own_idents: set[int] = set()  # of the threads that `start` has started in this process


def start(target: Callable[[], object]) -> None:
    """Runs `target` on a thread that does not hold up exit. Raises RuntimeError if no thread can be started."""

    def run() -> None:
        _own_idents.add(current_ident())
        target()

    with signals_blocked():
        _start_new_thread(run, ())


@contextmanager
def signals_blocked() -> Iterator[None]:
    """A thread that starts inside it takes no signal, so one that the host has blocked waits for the host."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def wait_for(descriptor: int, timeout: float | None, *, to_write: bool = False) -> None:
    """Waits until a socket can be read, or written. It returns at once for one that has been closed."""
    with suppress(OSError, ValueError):
        if _new_poll is None:
            select([] if to_write else [descriptor], [descriptor] if to_write else [], [], timeout)
        else:
            (poll := _new_poll()).register(descriptor, _POLL_OUT if to_write else _POLL_IN)
            poll.poll(None if timeout is None else timeout * 1000)


def has_hung_up(descriptor: int, within: float = 0) -> bool:
    """True once the other end of a socket has been closed, even with bytes still to be read."""
    if _new_poll is None or descriptor < 0:
        return False
    (poll := _new_poll()).register(descriptor, 0)
    return bool(poll.poll(within * 1000))


def is_own() -> bool:
    """Whether this is one of our threads."""
    return current_ident() in _own_idents


def acquire(lock: Any, timeout: float) -> bool:
    """On a greenlet of the host's, the others go on running while this waits."""
    if isinstance(time.sleep, BuiltinFunctionType) or is_own():
        return bool(lock.acquire(True, min(max(0, timeout), _native.TIMEOUT_MAX)))
    deadline = time.monotonic() + timeout
    while not lock.acquire(False):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


class Event:
    """Is set once, by one thread, and waited for by one other."""

    def __init__(self) -> None:
        self._unset = new_lock()
        self._unset.acquire()

    def set(self) -> None:
        self._unset.release()

    def wait(self, timeout: float) -> bool:
        return self._released(acquire(self._unset, timeout))

    def block(self, timeout: float) -> bool:
        """As `wait`, but no greenlet runs meanwhile."""
        return self._released(self._unset.acquire(True, max(0, timeout)))

    def _released(self, is_acquired: bool) -> bool:
        if is_acquired:
            self._unset.release()
        return is_acquired


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_own_idents.clear)
