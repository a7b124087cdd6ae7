"""Passes the sidecar's news on to the host's log, callback and telemetry. None of them can hold up another."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from breakwatch.core import guard, threads
from breakwatch.core.guard import guarded, warn_once
from breakwatch.core.verdict import Verdict

if TYPE_CHECKING:
    from breakwatch.telemetry import Event, Signals

_MAX_BACKLOG = 10_000
_WAIT_SECONDS = 1  # a listener that hangs must not make every flush wait out its timeout


class _Listener:
    """Runs jobs in order on a thread of its own."""

    def __init__(self) -> None:
        self._jobs: threads.SimpleQueue[Callable[[], object]] = threads.SimpleQueue()
        self._is_started = False
        self._ident: int | None = None

    def start(self) -> None:
        with suppress(RuntimeError):  # no thread starts once the interpreter is shutting down
            if not self._is_started:
                threads.start(self._run)
                self._is_started = True

    def put(self, job: Callable[[], object]) -> bool:
        """False if the job is left out, because too many are waiting."""
        if self._jobs.qsize() >= _MAX_BACKLOG:
            return False
        self.start()
        if self._is_started:
            self._jobs.put(job)
        else:
            with guarded:
                job()
        return True

    def _run(self) -> None:
        self._ident = threads.current_ident()
        while True:
            with guarded:
                self._jobs.get()()

    def wait(self, deadline: float, *, blocks: bool) -> None:
        done = threads.Event()
        if self._is_started and self._ident != threads.current_ident() and self.put(done.set):
            (done.block if blocks else done.wait)(deadline - time.monotonic())


class Listeners:
    def __init__(self) -> None:
        self.signals: Signals | None = None  # the host's own providers
        self._log, self._callbacks, self._telemetry = _Listener(), _Listener(), _Listener()

    def start(self) -> None:
        """Starts the log's thread early, so that a warning at exit cannot hold up the host's own thread."""
        self._log.start()

    def warn(self, text: str) -> None:
        self._log.put(partial(guard.warn, "%s", text))

    def warn_once(self, text: str) -> None:
        self._log.put(partial(warn_once, text, "%s", text))

    def call_back(self, callback: Callable[[Verdict], object] | None, verdict: Verdict) -> None:
        if callback is not None:
            self._put(self._callbacks, "on_break", partial(_call, callback, verdict))

    def emit(self, event: "Event") -> None:
        if self.signals is not None:
            self._put(self._telemetry, "telemetry", partial(self.signals.emit, event))

    def emit_gap(self, kind: str) -> None:
        if self.signals is not None:
            self._put(self._telemetry, "telemetry", partial(self.signals.emit_gap, kind))

    def _put(self, listener: _Listener, name: str, job: Callable[[], object]) -> None:
        if not listener.put(job):
            self.warn_once(f"breakwatch: {name} is too slow, so it is missing some verdicts.")

    def wait(self, deadline: float, *, blocks: bool = False) -> None:
        """Waits briefly for what they have been given. With `blocks`, no greenlet runs meanwhile."""
        deadline = min(deadline, time.monotonic() + _WAIT_SECONDS)
        for listener in (self._callbacks, self._telemetry, self._log):
            listener.wait(deadline, blocks=blocks)


def _call(callback: Callable[[Verdict], object], verdict: Verdict) -> None:
    try:
        callback(verdict)
    except BaseException as error:  # SystemExit too: it would end this thread and silence later callbacks
        # Its message and traceback are left out, because they could quote the verdict's prompt text.
        kind = type(error).__name__
        warn_once(("on_break", kind), "breakwatch: on_break raised %s.", kind)
