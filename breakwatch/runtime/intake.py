"""Where every hooked call comes in, on the host's own thread. It is told whose it is, and sent on to the destination.

The destination is this process's `Link` to its sidecar, unless `redirected` has put another in its place.
"""

import atexit
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, Protocol

from breakwatch import telemetry
from breakwatch.core import settings
from breakwatch.core.exchange import Exchange, Provenance
from breakwatch.core.guard import guarded, warn_once
from breakwatch.core.verdict import Verdict
from breakwatch.runtime import exits, span_names
from breakwatch.runtime.labels import SectionLabels
from breakwatch.runtime.launch import Launcher, wait_for_workers_sidecars
from breakwatch.runtime.link import Link
from breakwatch.runtime.origin import callers
from breakwatch.sources.live import Call

conversation_name: ContextVar[str | None] = ContextVar("breakwatch_conversation", default=None)
current_tags: ContextVar[Mapping[str, str]] = ContextVar("breakwatch_tags", default=MappingProxyType({}))


class Destination(Protocol):
    def take(self, call: Call) -> bool:
        """Arranges to hear when the call finishes, or declines it."""

    def preview(self, exchange: Exchange) -> Verdict: ...


class Intake:
    """There is one, `intake`, because the hooks that call it are themselves on every client in the process."""

    def __init__(self) -> None:
        self.launcher, self.labels = Launcher(), SectionLabels()
        self._link = Link(self.launcher, self.labels, self.stop)
        self._redirection: Destination | None = None

    @property
    def link(self) -> Link:
        """This process's own. The test is by process id, since uWSGI forks without running Python's fork hooks."""
        if self._link.process != os.getpid():
            self._link.close_in_child()
            self._link = Link(self.launcher, self.labels, self.stop)
        return self._link

    @property
    def destination(self) -> Destination:
        return self._redirection or self.link

    def take(self, call: Call) -> bool:
        try:
            call.settings = settings.current()
        except ValueError as error:
            warn_once(str(error), "breakwatch is not recording: %s.", error)
            return False
        call.provenance = _provenance(call.settings, span_names.current_span())
        call.labels = self.labels.by_key
        return self.destination.take(call)

    def preview(self, exchange: Exchange) -> Verdict:
        exchange.provenance, exchange.labels = _provenance(settings.current()), self.labels.by_key
        return self.destination.preview(exchange)

    @contextmanager
    def redirected(self, destination: Destination) -> Iterator[None]:
        previous, self._redirection = self._redirection, destination
        try:
            yield
        finally:
            self._redirection = previous

    @property
    def is_recording(self) -> bool:
        with suppress(ValueError):  # the first call warns of a wrong setting
            return not settings.current().disabled
        return False

    def get_ready(self) -> None:
        """Starts the sidecar ahead of the first call, so that workers which are forked later share it."""
        with guarded:
            if self._redirection is None and self.is_recording:
                self.link.get_ready()

    def before_fork(self) -> None:
        if self.launcher.has_started:
            self.link.note_fork()
            self.get_ready()  # in place of one that has died, or each child would start its own

    def stop(self) -> None:
        with guarded:
            self.link.stop()

    def at_exit(self) -> None:
        """Runs after most other exit handlers, since it is registered as breakwatch is imported."""
        self.stop()
        multiprocessing: Any = sys.modules.get("multiprocessing")
        if multiprocessing and multiprocessing.parent_process() is None and exits.ends_with_container():
            with guarded:
                wait_for_workers_sidecars()


def _provenance(chosen: settings.Settings, span: Any = None) -> Provenance:
    origin, library_frame = callers()
    return Provenance(
        conversation=conversation_name.get(),
        service=chosen.service,
        release=chosen.release,
        traceparent=telemetry.traceparent_of(span),
        run_id=chosen.run_id,
        origin=origin,
        span=span_names.hosts_name_for(span),
        tags=current_tags.get(),
        library_frame=library_frame,
        folder=chosen.project,
    )


intake = Intake()
atexit.register(intake.at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=intake.before_fork, after_in_child=lambda: intake.link)
