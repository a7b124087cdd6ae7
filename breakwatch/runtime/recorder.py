"""The host's side of recording: queueing its calls, and the life of the thread that stores them.

Nothing on the path of a call waits for I/O or, except under `run`, imports more than the standard library.
"""

import os
import time
from collections.abc import Callable

from breakwatch import telemetry
from breakwatch.core import settings, threads
from breakwatch.core.exchange import Exchange
from breakwatch.core.guard import guarded, warn_once
from breakwatch.core.verdict import Verdict
from breakwatch.runtime import exits
from breakwatch.runtime.inbox import Flush, Inbox
from breakwatch.runtime.worker import Worker
from breakwatch.sources.live import Call

_EXIT_SECONDS = 2.0  # how long exit waits for a store or a collector that takes nothing
_MAX_EXIT_SECONDS = 20  # for a store that is taking turns. Kubernetes and gunicorn allow 30 by default
_EXIT_POLL_SECONDS = 0.05
_PREVIEW_WAIT_SECONDS = 5


class Recorder:
    def __init__(self, at_exit: Callable[[], None]) -> None:
        self._at_exit = at_exit
        self._inbox = Inbox()
        self._worker: Worker | None = None
        self._lock = threads.new_reentrant_lock()
        self._process = os.getpid()
        self._exit_began: float | None = None

    def take(self, call: Call) -> bool:
        if call.settings.disabled or call.endpoint.host == call.settings.run_proxy:
            return False
        if self._worker is None and not self._start(is_under_run=call.settings.run_id is not None):
            return False
        self._inbox.begin(call)
        return True

    def preview(self, exchange: Exchange) -> Verdict:
        from breakwatch.runtime.preview import preview_in_store

        self.settle(_PREVIEW_WAIT_SECONDS)  # the parent may still be in the queue
        return preview_in_store(exchange, settings.current())

    def _start(self, *, is_under_run: bool) -> bool:
        """At the first request, so that the worker's imports overlap the wait for the provider."""
        if is_under_run:
            with guarded:  # here, because exporters cannot be made once a short program has begun to exit
                telemetry.use_environment()
                telemetry.destination()
        with self._lock:
            if self._worker is None:
                worker = Worker(self._inbox)
                try:
                    threads.start(worker.run)
                except RuntimeError:  # the interpreter is shutting down, or has no threads left
                    warn_once("thread", "breakwatch is not recording: it could not start its thread.")
                    return False
                self._worker = worker
                exits.run_before_exit(self._at_exit)
        return True

    def settle(self, timeout: float) -> bool:
        """Waits until what is queued has been stored."""
        if self._worker is None:
            return True
        if self._worker.is_current_thread():
            return False
        flush = self._inbox.request_flush(timeout)
        is_stored = flush.done.wait(timeout) and flush.succeeded
        self._worker.wait_for_listeners(flush.deadline)
        return is_stored

    def flush(self, timeout: float) -> bool:
        is_stored = self.settle(timeout)
        return not self._inbox.take_loss() and is_stored

    def stop(self) -> None:
        worker = self._worker
        # A C library can fork without running Python's fork hooks, and its child has no worker.
        if worker is None or self._process != os.getpid() or worker.is_current_thread():
            return
        with guarded:
            began = self._exit_began = self._exit_began or time.monotonic()
            for call in self._inbox.in_flight():
                if call.status:  # a stream that the host left open
                    call.finish()
            _wait_while_progressing(self._inbox.request_flush(_MAX_EXIT_SECONDS, closes_stores=True), worker, began)
            if self._inbox.queued_bytes and not worker.has_warned:
                warn_once("exit", "breakwatch: the last requests were not stored in time. Call flush() before exiting.")
            deadline = max(began, worker.progressed_at) + _EXIT_SECONDS
            worker.wait_for_listeners(deadline)
            telemetry.export(deadline)


def _wait_while_progressing(flush: Flush, worker: Worker, began: float) -> None:
    while not flush.done.wait(_EXIT_POLL_SECONDS):
        now = time.monotonic()
        if now > max(began, worker.progressed_at) + _EXIT_SECONDS or now > flush.deadline:
            return
