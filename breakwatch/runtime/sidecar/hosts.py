"""A host as its sidecar sees it, and what the host is told about its calls."""

import pickle
import shlex
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from breakwatch import telemetry
from breakwatch.core import threads
from breakwatch.core.guard import is_first
from breakwatch.core.settings import Settings
from breakwatch.core.verdict import PublicSection, Verdict, alarms, place_of, share_of
from breakwatch.core.words import visible
from breakwatch.providers import Endpoint
from breakwatch.runtime import protocol
from breakwatch.runtime.labels import SectionLabels
from breakwatch.runtime.sockets import MessageSender, Socket
from breakwatch.sources.live import Call

if TYPE_CHECKING:
    from breakwatch.detector import Parsed

_PICKLE_PROTOCOL = 5  # the host's Python may be older than this one


class Host:
    def __init__(self, socket: Socket) -> None:
        self.socket, self.sender = socket, MessageSender(socket)
        self.labels = SectionLabels()
        self.in_flight: dict[int, HostCall] = {}
        self.settings: set[Settings] = set()  # they name every store for which it may still have calls waiting
        self.calls = 0  # that have ended
        self.stored_calls = 0  # how many had ended at the last flush that succeeded
        self.has_telemetry = False  # providers of its own, which get the events
        self.is_read = False  # to the end of its stream
        self._warned: dict[Hashable, None] = {}

    @property
    def has_ended_unread(self) -> bool:
        return not self.is_read and threads.has_hung_up(self.socket.fileno())

    def count(self, settings: Settings) -> None:
        """Notes a call that has ended. The settings of earlier calls are forgotten once those are stored."""
        if self.calls == self.stored_calls:
            self.settings.clear()
        self.settings.add(settings)
        self.calls += 1

    def send_object(self, kind: str, values: list[object], value: object) -> None:
        self.sender.send(kind, values, pickle.dumps(value, _PICKLE_PROTOCOL))

    def warn(self, text: str) -> None:
        self.sender.send("warning", [text])

    def tell(self, call: "HostCall", verdict: Verdict, parsed: "Parsed", public_section: PublicSection) -> None:
        """Gives the verdict to telemetry, and a break also to the host's callback and log."""
        settings = call.settings
        if self.has_telemetry:
            self.send_object("event", [], telemetry.event_of(verdict, parsed, settings, public_section))
        elif signals := _exported(settings):
            signals.emit(telemetry.event_of(verdict, parsed, settings, public_section))
        findings = alarms(verdict, settings.ignore)
        if findings and call.has_callback:
            self.send_object("break", [call.number], verdict)
        for finding in findings:
            if is_first((settings.db, verdict.workload, finding.cause, place_of(finding)), self._warned):
                what = ", ".join(filter(None, [finding.cause, finding.pattern, public_section(verdict, finding)]))
                self.warn(
                    f"breakwatch: {share_of(verdict, [finding]).tokens:,} cached tokens lost ({visible(what)}) in "
                    f"conversation {visible(verdict.conversation or '')}. "
                    f"See `breakwatch show {verdict.turn}{_db_option(settings.db)}`."
                )

    def tell_gap(self, kind: str, settings: Settings) -> None:
        if self.has_telemetry:
            self.sender.send("gap", [kind])
        elif signals := _exported(settings):
            signals.emit_gap(kind)


class HostCall(Call):
    """A host's call, made again from its messages."""

    def __init__(self, host: Host, number: int, settings: str, opening: list[Any], body: bytes) -> None:
        endpoint, headers, *others = opening
        super().__init__(Endpoint(*endpoint), headers.items(), body)
        protocol.restore_opening(self, others)
        self.host, self.number, self.labels = host, number, host.labels.by_key
        self.settings, self.has_callback = protocol.settings_of(settings)


def _exported(settings: Settings) -> "telemetry.Signals | None":
    return telemetry.exported_signals() if settings.run_export else None


def _db_option(db: str | None) -> str:
    """A URL is not quoted, because it may hold a password."""
    return "" if db is None else f" --db {'URL' if '://' in db else visible(shlex.quote(db))}"
