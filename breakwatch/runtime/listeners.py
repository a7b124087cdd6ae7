"""Tells the host about verdicts: a warning, its callback and its telemetry. None of them can hold up the store."""

import functools
import shlex
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from breakwatch import telemetry
from breakwatch.core import threads
from breakwatch.core.guard import guarded, warn_once
from breakwatch.core.settings import Settings
from breakwatch.core.verdict import PublicSection, Verdict, alarms, place_of, share_of
from breakwatch.core.words import visible

if TYPE_CHECKING:
    from breakwatch.detector import Parsed

_MAX_BACKLOG = 10_000
_FLUSH_WAIT_SECONDS = 1  # a listener that hangs must not make every flush wait out its timeout


class _Listener:
    """Runs jobs in order on a thread of its own."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: threads.SimpleQueue[Callable[[], object]] = threads.SimpleQueue()
        self._is_started = False
        self._ident: int | None = None

    def put(self, job: Callable[[], object]) -> None:
        if self._jobs.qsize() >= _MAX_BACKLOG:
            warn_once(self._name, "breakwatch: %s is too slow, so it is missing some verdicts.", self._name)
            return
        if not self._is_started:
            try:
                threads.start(self._run)
            except RuntimeError:  # no thread starts once the interpreter is shutting down
                with guarded:
                    job()
                return
            self._is_started = True
        self._jobs.put(job)

    def _run(self) -> None:
        self._ident = threads.current_ident()
        while True:
            with guarded:
                self._jobs.get()()

    def wait(self, deadline: float) -> None:
        if self._is_started and self._ident != threads.current_ident() and self._jobs.qsize() < _MAX_BACKLOG:
            self._jobs.put((done := threads.Event()).set)
            done.wait(deadline - time.monotonic())


class Listeners:
    def __init__(self) -> None:
        self._callbacks, self._telemetry = _Listener("on_break"), _Listener("telemetry")

    def tell(self, verdict: Verdict, parsed: "Parsed", settings: Settings, public_section: PublicSection) -> None:
        with guarded:
            if signals := telemetry.destination():
                event = signals.event_of(verdict, parsed, settings, public_section)
                self._telemetry.put(functools.partial(signals.emit, event))
        with guarded:
            if found := alarms(verdict, settings.ignore):
                if settings.on_break is not None:
                    self._callbacks.put(functools.partial(_call, settings.on_break, verdict))
                for finding in found:
                    what = ", ".join(filter(None, [finding.cause, finding.pattern, public_section(verdict, finding)]))
                    warn_once(
                        (settings.db, verdict.workload, finding.cause, place_of(finding)),
                        "breakwatch: %s cached tokens lost (%s) in conversation %s. See `breakwatch show %s%s`.",
                        f"{share_of(verdict, [finding]).tokens:,}",
                        visible(what),
                        visible(verdict.conversation or ""),
                        verdict.turn,
                        _db_option(settings.db),
                    )

    def tell_gap(self, kind: str, requests: int) -> None:
        with guarded:
            if signals := telemetry.destination():
                self._telemetry.put(functools.partial(signals.emit_gap, kind, requests))

    def wait(self, deadline: float) -> None:
        deadline = min(deadline, time.monotonic() + _FLUSH_WAIT_SECONDS)
        self._callbacks.wait(deadline)
        self._telemetry.wait(deadline)


def _db_option(db: str | None) -> str:
    """A URL is not quoted, because it may hold a password."""
    return "" if db is None else f" --db {'URL' if '://' in db else visible(shlex.quote(db))}"


def _call(callback: Callable[[Verdict], object], verdict: Verdict) -> None:
    try:
        callback(verdict)
    except BaseException as error:  # SystemExit too: it would end this thread and silence later callbacks
        # Its message and traceback are left out, because they could quote the verdict's prompt text.
        kind = type(error).__name__
        warn_once(("on_break", kind), "breakwatch: on_break raised %s.", kind)
