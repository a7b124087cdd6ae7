"""Where every hooked call comes in, on the host's own thread. It is told whose it is, and sent on to the destination.

The destination is this process's `Recorder`, unless `redirected` has put another in its place.
"""

import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import MappingProxyType
from typing import Protocol

from breakwatch.core import settings
from breakwatch.core.exchange import Exchange, Provenance, SectionLabel
from breakwatch.core.guard import warn_once
from breakwatch.core.verdict import Verdict
from breakwatch.runtime import libraries, span_names
from breakwatch.runtime.origin import callers
from breakwatch.runtime.recorder import Recorder
from breakwatch.sources.live import Call

_MAX_SECTION_LABELS = 10_000

conversation_name: ContextVar[str | None] = ContextVar("breakwatch_conversation", default=None)
current_tags: ContextVar[Mapping[str, str]] = ContextVar("breakwatch_tags", default=MappingProxyType({}))


class Destination(Protocol):
    def take(self, call: Call) -> bool:
        """Arranges to hear when the call finishes, or declines it."""

    def preview(self, exchange: Exchange) -> Verdict: ...


class Intake:
    """There is one, `intake`, because the hooks that call it are themselves on every client in the process."""

    def __init__(self) -> None:
        self.recorder = self._new_recorder()
        self.destination: Destination = self.recorder
        self._section_labels: OrderedDict[str, SectionLabel] = OrderedDict()
        self._inherited: list[Recorder] = []  # kept alive: collecting one could close what the parent is using

    def _new_recorder(self) -> Recorder:
        return Recorder(at_exit=self.stop)

    def take(self, call: Call) -> bool:
        try:
            call.settings = settings.current()
        except ValueError as error:
            warn_once(str(error), "breakwatch is not recording: %s.", error)
            return False
        call.span, call.labels = span_names.current_span(), self._section_labels
        call.provenance = _provenance(call.settings, span_names.hosts_name_for(call.span))
        return self.destination.take(call)

    def preview(self, exchange: Exchange) -> Verdict:
        exchange.provenance, exchange.labels = _provenance(settings.current()), self._section_labels
        return self.destination.preview(exchange)

    @contextmanager
    def redirected(self, destination: Destination) -> Iterator[None]:
        previous, self.destination = self.destination, destination
        try:
            yield
        finally:
            self.destination = self.recorder if isinstance(previous, Recorder) else previous

    def label_section(self, key: str, label: SectionLabel) -> None:
        """Keeps what `breakwatch.prompt` knows about a text beside the wire, so that nothing extra is sent.

        It takes no lock, which a forked child could inherit held. Each step is atomic, and a race only forgets a name.
        """
        labels = self._section_labels
        labels[key] = label
        with suppress(KeyError):
            labels.move_to_end(key)
            if len(labels) > _MAX_SECTION_LABELS:
                labels.popitem(last=False)

    def get_ready(self) -> None:
        """Loads the libraries now, so that the first call does not wait for them."""
        libraries.load_early()

    def stop(self) -> None:
        self.recorder.stop()

    def start_afresh_in_child(self) -> None:
        self._inherited.append(parents := self.recorder)
        self.recorder = self._new_recorder()
        if self.destination is parents:
            self.destination = self.recorder


def _provenance(chosen: settings.Settings, span: str | None = None) -> Provenance:
    labels = conversation_name.get(), chosen.service, chosen.release
    origin, library_frame = callers()
    return Provenance(
        *labels,
        run_id=chosen.run_id,
        origin=origin,
        span=span,
        tags=current_tags.get(),
        library_frame=library_frame,
        folder=chosen.project,
    )


intake = Intake()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=intake.start_afresh_in_child)
