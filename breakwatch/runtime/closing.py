"""Stores what is left when the process ends, within a deadline that nothing can outlast.

Storing, warning and exporting can each block for ever: on a socket, a lock or the host's log handler. So all of that is
done on a thread of ours, and the host's thread only watches a clock. The thread starts early, since none can start
once the interpreter is shutting down.
"""

import time

from breakwatch import telemetry
from breakwatch.core import guard, threads
from breakwatch.core.guard import guarded, warn_once
from breakwatch.runtime.inbox import Inbox
from breakwatch.runtime.worker import Worker

_DEADLINE_SECONDS = 20  # Kubernetes and gunicorn allow 30 by default
_STALL_SECONDS = 2.0  # how long to wait for a store or a collector that takes nothing
_WARNING_SECONDS = 0.5
_POLL_SECONDS = 0.05


class Closer:
    def __init__(self, inbox: Inbox, worker: Worker) -> None:
        self._inbox, self._worker = inbox, worker
        self._requests: threads.SimpleQueue[threads.Event] = threads.SimpleQueue()
        self._began: float | None = None  # an exit can ask twice, as `atexit` and `os._exit` do, and has one deadline
        self._gives_up_at = 0.0

    def close(self) -> None:
        """On the host's thread. Other greenlets do not run meanwhile, as they would not in the builtins."""
        if self._began is None:
            self._began = time.monotonic()
            self._gives_up_at = self._began + _STALL_SECONDS
        self._requests.put(done := threads.Event())
        while not done.block(_POLL_SECONDS):
            if time.monotonic() > self._gives_up_at + _WARNING_SECONDS:
                break
        guard.free_log_handlers()

    def run(self) -> None:
        while True:
            done = self._requests.get()
            with guarded:
                self._store_and_export(self._began or time.monotonic())
            done.set()

    def _store_and_export(self, began: float) -> None:
        for call in self._inbox.in_flight():
            if call.status:  # a stream that the host left open
                call.finish()
        flush = self._inbox.request_flush(_DEADLINE_SECONDS, closes_stores=True)
        while not flush.done.wait(_POLL_SECONDS) and time.monotonic() < self._extended(began):
            pass
        if self._inbox.queued_bytes and not self._worker.has_warned:
            warn_once("exit", "breakwatch: the last requests were not stored in time. Call flush() before exiting.")
        self._worker.wait_for_listeners(self._extended(began))
        if telemetry.export(self._gives_up_at) and flush.succeeded:
            self._began = None  # the process may live on, if it has blocked the signal

    def _extended(self, began: float) -> float:
        """The wait goes on for as long as turns are being stored, up to the deadline."""
        stalled_at = max(began, self._worker.progressed_at) + _STALL_SECONDS
        self._gives_up_at = min(stalled_at, began + _DEADLINE_SECONDS - _WARNING_SECONDS)
        return self._gives_up_at
