"""The host's side of live capture: taking calls, and the life of the thread that stores them.

Nothing here waits for I/O or, except under `run`, imports more than the standard library.
"""

import os
import sys
import time
from contextvars import ContextVar
from typing import Protocol

from breakwatch import settings, telemetry, threads
from breakwatch.capture.call import Call
from breakwatch.exchange import Exchange
from breakwatch.guard import guarded, warn_once
from breakwatch.live import exits, forks
from breakwatch.live.inbox import Flush, Inbox
from breakwatch.live.worker import Worker
from breakwatch.verdict import Verdict

EXIT_SECONDS = 2.0  # how long exit waits for a store or a collector that takes nothing
_MAX_EXIT_SECONDS = 20  # for a store that is taking turns. Kubernetes and gunicorn allow 30 by default
_EXIT_POLL_SECONDS = 0.05

label: ContextVar[str | None] = ContextVar("breakwatch_conversation", default=None)


class Diversion(Protocol):
    def take(self, call: Call) -> bool: ...

    def preview(self, exchange: Exchange) -> Verdict: ...


diversions: list[Diversion] = []  # while there is one, the newest takes every call and nothing is stored


class Recorder:
    def __init__(self) -> None:
        self._inbox = Inbox()
        self._worker: Worker | None = None
        self._lock = threads.new_reentrant_lock()
        self._process = os.getpid()
        self._exit_began: float | None = None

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
        if self._worker is None and not self._start(is_under_run=call.settings.run_id is not None):
            return False
        if trace := sys.modules.get("opentelemetry.trace"):
            call.span = getattr(trace, "get_current_span", lambda: None)()  # absent while it is being imported
        self._inbox.begin(call)
        return True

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
                exits.run_before_exit(stop)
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
            deadline = max(began, worker.progressed_at) + EXIT_SECONDS
            worker.wait_for_listeners(deadline)
            telemetry.export(deadline)


def _wait_while_progressing(flush: Flush, worker: Worker, began: float) -> None:
    while not flush.done.wait(_EXIT_POLL_SECONDS):
        now = time.monotonic()
        if now > max(began, worker.progressed_at) + EXIT_SECONDS or now > flush.deadline:
            return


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


def _before_fork() -> None:
    with guarded:
        forks.let_compiled_modules_finish()


def _start_afresh() -> None:
    global _recorder
    _inherited.append(_recorder)
    _recorder = Recorder()
    with guarded:
        forks.resume_unfinished_imports()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_start_afresh)
