"""The host's side of recording: queueing its calls, and the life of the thread that stores them.

Nothing on the path of a call waits for I/O.
"""

import os
from collections.abc import Callable

from breakwatch import telemetry
from breakwatch.core import settings, threads
from breakwatch.core.exchange import Exchange
from breakwatch.core.guard import guarded, warn_once
from breakwatch.core.verdict import Verdict
from breakwatch.runtime import exits, libraries
from breakwatch.runtime.closing import Closer
from breakwatch.runtime.inbox import Inbox
from breakwatch.runtime.worker import Worker
from breakwatch.sources.live import Call

_PREVIEW_WAIT_SECONDS = 5


class Recorder:
    def __init__(self, at_exit: Callable[[], None]) -> None:
        self._at_exit = at_exit
        self._inbox = Inbox()
        self._worker: Worker | None = None
        self._lock = threads.new_reentrant_lock()
        self._process = os.getpid()
        self._closer: Closer | None = None

    def take(self, call: Call) -> bool:
        if call.settings.disabled or call.endpoint.host == call.settings.run_proxy:
            return False
        libraries.load(call.settings)
        with guarded:
            telemetry.prepare()  # the host may have set its own up since the last call
        if self._worker is None and not self._start():
            return False
        exits.run_before_exit(self._at_exit)
        self._inbox.begin(call)
        return True

    def preview(self, exchange: Exchange) -> Verdict:
        from breakwatch.runtime.preview import preview_in_store

        self.settle(_PREVIEW_WAIT_SECONDS)  # the parent may still be in the queue
        return preview_in_store(exchange, settings.current())

    def _start(self) -> bool:
        with self._lock:
            if self._worker is None:
                worker = Worker(self._inbox)
                closer = Closer(self._inbox, worker)
                try:
                    threads.start(closer.run)
                    threads.start(worker.run)
                except RuntimeError:  # the interpreter is shutting down, or has no threads left
                    warn_once("thread", "breakwatch is not recording: it could not start its thread.")
                    return False
                self._closer, self._worker = closer, worker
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
        # A C library can fork without running Python's fork hooks, and its child has no threads of ours.
        if self._closer and self._worker and self._process == os.getpid() and not self._worker.is_current_thread():
            self._closer.close()
