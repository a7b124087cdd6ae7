"""The host's side of live capture: a queue bounded in bytes, and the life of the thread that empties it.

Nothing here waits for I/O or, except under `run`, imports more than the standard library. `_finish` may be run by the
garbage collector in the middle of any other function, so it uses only what is safe to re-enter.
"""

import atexit
import math
import os
import sys
import threading
import time
from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Protocol

from breakwatch import settings, telemetry
from breakwatch.capture.call import Call
from breakwatch.exchange import Exchange
from breakwatch.guard import guarded, warn_once
from breakwatch.settings import Settings
from breakwatch.verdict import Verdict

MAX_QUEUED_BYTES = 128 * 2**20
EXIT_SECONDS = 2.0
_RUN_EXIT_SECONDS = 15  # under `breakwatch run`, the report is what the user is waiting for
_FORK_WAIT_SECONDS = 5
_MAX_NOTED_DROPS = 100_000

label: ContextVar[str | None] = ContextVar("breakwatch_conversation", default=None)


class Diversion(Protocol):
    def take(self, call: Call) -> bool: ...

    def preview(self, exchange: Exchange) -> Verdict: ...


diversions: list[Diversion] = []  # while there is one, the newest takes every call and nothing is stored


@dataclass
class Flush:
    deadline: float
    done: threading.Event = field(default_factory=threading.Event)
    succeeded: bool = False


class Recorder:
    def __init__(self) -> None:
        self.inbox: SimpleQueue[Call | Flush | Settings] = SimpleQueue()  # settings only wake the worker
        self.in_flight: dict[Call, None] = {}
        self.drops: deque[tuple[Settings, float]] = deque(maxlen=_MAX_NOTED_DROPS)
        self.hurry = threading.Event()
        self.busy = threading.RLock()  # held by the worker except while it waits
        self.queued_bytes = 0
        self.worker: Any = None
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._exit_deadline = math.inf
        self._is_under_run = False
        self._lost_since_flush = False
        self._holds_for_fork = False

    def take(self, call: Call) -> bool:
        try:
            call.settings = settings.current()
        except ValueError as error:
            warn_once(str(error), "breakwatch is not recording: %s.", error)
            return False
        call.conversation = label.get()
        if diversions:
            return diversions[-1].take(call)
        if call.settings.disabled or call.endpoint.host == call.settings.run_proxy:
            return False
        self._is_under_run = call.settings.run_id is not None
        if self._thread is None and not self._start():
            return False
        if trace := sys.modules.get("opentelemetry.trace"):
            call.span = getattr(trace, "get_current_span", lambda: None)()  # absent while it is being imported
        call.on_finish.append(self._finish)
        self.in_flight[call] = None
        return True

    def _finish(self, call: Call) -> None:
        with self._lock:
            fits = self.queued_bytes + call.size <= MAX_QUEUED_BYTES
            self.queued_bytes += call.size * fits
        if fits:
            self.inbox.put(call)
        else:
            self.drops.append((call.settings, call.time))
            if self.inbox.empty():
                self.inbox.put(call.settings)
        del self.in_flight[call]

    def release(self, size: int, *, lost: bool = False) -> None:
        with self._lock:
            self.queued_bytes -= size
            self._lost_since_flush |= lost

    def _start(self) -> bool:
        """At the first request, so that the worker's imports overlap the wait for the provider."""
        with self._lock:
            if self._thread is None:
                if self._is_under_run:
                    with guarded:  # here, because exporters cannot be made once a short program has begun to exit
                        telemetry.use_environment()
                        telemetry.destination()
                thread = threading.Thread(target=self._work, name="breakwatch", daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # the interpreter is shutting down, or has no threads left
                    warn_once("thread", "breakwatch is not recording: it could not start its thread.")
                    return False
                self._thread = thread
                atexit.register(self.stop)
                if util := sys.modules.get("multiprocessing.util"):
                    util.Finalize(None, self.stop, exitpriority=0)  # its children skip `atexit`
        return True

    def _work(self) -> None:
        with guarded:
            with self.busy:
                from breakwatch.live.worker import Worker

                self.worker = Worker(self)
            self.worker.run()

    def settle(self, timeout: float) -> bool:
        """Waits until what is queued has been stored."""
        if self._thread is None:
            return True
        if not self._thread.is_alive() or self._thread is threading.current_thread():
            return False
        flush = Flush(time.monotonic() + timeout)
        self.inbox.put(flush)
        self.hurry.set()
        is_stored = flush.done.wait(timeout) and flush.succeeded
        if self.worker is not None:
            self.worker.outlets.wait(flush.deadline)
        return is_stored

    def flush(self, timeout: float) -> bool:
        is_stored = self.settle(timeout)
        with self._lock:
            was_lost, self._lost_since_flush = self._lost_since_flush, False
        return is_stored and not was_lost

    def stop(self) -> None:
        if self is not _recorder:
            return  # a forked child inherits its parent's exit handlers
        with guarded:
            patience = _RUN_EXIT_SECONDS if self._is_under_run else EXIT_SECONDS
            self._exit_deadline = deadline = min(self._exit_deadline, time.monotonic() + patience)
            for call in list(self.in_flight):
                if call.status:  # a stream that the host left open
                    call.finish()
            self.flush(max(0, deadline - time.monotonic()))
            if self.queued_bytes and not (self.worker is not None and self.worker.has_warned):
                warn_once("exit", "breakwatch: the last requests were not stored in time. Call flush() before exiting.")
            if self.worker is not None and self.busy.acquire(timeout=max(0, deadline - time.monotonic())):
                try:
                    self.worker.close_stores()
                finally:
                    self.busy.release()
            telemetry.export(min(deadline, time.monotonic() + EXIT_SECONDS))

    def before_fork(self) -> None:
        """A child must inherit no open SQLite connection, and no import that is half done."""
        self._holds_for_fork = self._thread is not None and self.busy.acquire(timeout=_FORK_WAIT_SECONDS)
        if self._holds_for_fork and self.worker is not None:
            with guarded:
                self.worker.close_stores()

    def after_fork(self) -> None:
        if self._holds_for_fork:
            self.busy.release()


_recorder = Recorder()
_inherited: list[Recorder] = []  # kept alive: collecting one in a child could close what the parent is using


def take(call: Call) -> bool:
    return _recorder.take(call)


def settle(timeout: float) -> bool:
    return _recorder.settle(timeout)


def flush(timeout: float) -> bool:
    return _recorder.flush(timeout)


def stop() -> None:
    _recorder.stop()


def _start_afresh() -> None:
    global _recorder
    _inherited.append(_recorder)
    _recorder = Recorder()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _recorder.before_fork(),
        after_in_parent=lambda: _recorder.after_fork(),
        after_in_child=_start_afresh,
    )
