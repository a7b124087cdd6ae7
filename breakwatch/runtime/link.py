"""The host's side of recording: it hands each call's bytes to the sidecar, and hears what became of them.

A request goes as its call begins, so little is left to send when the response ends. Nothing on a call's path waits.
"""

import atexit
import itertools
import math
import os
import pickle
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from breakwatch import telemetry
from breakwatch.core import guard, settings, threads
from breakwatch.core.exchange import Exchange
from breakwatch.core.guard import guarded
from breakwatch.core.settings import Settings
from breakwatch.core.verdict import Verdict
from breakwatch.runtime import exits, protocol
from breakwatch.runtime.labels import SectionLabels
from breakwatch.runtime.launch import Launcher, NoSidecar, current_user
from breakwatch.runtime.listeners import Listeners
from breakwatch.runtime.sockets import Descriptor, Message, Receiver, Sender, Socket
from breakwatch.sources.live import QUEUE_FULL, Call

# While the sidecar reads nothing, the host holds this much for it. Then it leaves requests out, and then whole calls.
MAX_HELD_BYTES = 64 * 2**20
RESPONSES_BYTES = 32 * 2**20
_MAX_NOTED_DROPS = 100_000
_SIDECAR_ENDED = "the sidecar ended"

_QUESTION_SECONDS = 60
_EXIT_SECONDS = 19  # the listeners get one more. Kubernetes and gunicorn allow 30 by default
_SILENCE_SECONDS = 3  # at exit, after which the sidecar is taken to be frozen
_START_SECONDS = 10  # the same for one that has not spoken yet
_POLL_SECONDS = 0.05


class _Ended(NamedTuple):
    """What the host keeps of a call until the sidecar has stored it."""

    settings: Settings
    time: float
    folder: str | None
    if_lost: str = _SIDECAR_ENDED  # the reason that its gap would give


@dataclass
class _Answer:
    given: threads.Event = field(default_factory=threads.Event)
    value: Any = None  # None if the sidecar ended first


class _Connection:
    def __init__(self, socket: Socket, spill: Descriptor | None) -> None:
        self._socket, self._spill = socket, spill
        self.sender, self.receiver = Sender(socket, spill), Receiver(socket)
        self.unstored: dict[int, _Ended] = {}
        self.questions: dict[int, _Answer] = {}
        self.settings: tuple[Settings | None, str] = None, ""  # the last that were sent, and their text
        self.heard_at = -math.inf
        self.has_thread = False
        self.user = current_user()

    def text_of(self, chosen: Settings) -> str:
        """A program that changes its settings may have loaded other variables too, so those are sent again."""
        last = self.settings
        if chosen is not last[0]:
            self.sender.send("environment", [protocol.environment_for(chosen)])
            last = self.settings = chosen, protocol.settings_text(chosen)
        return last[1]

    def close(self) -> None:
        self._socket.close()
        if self._spill:
            self._spill.close()


class Link:
    """Belongs to one process. `_finish` may be run by the garbage collector in the middle of any other method."""

    def __init__(self, launcher: Launcher, labels: SectionLabels, at_exit: Callable[[], None]) -> None:
        self.process = os.getpid()
        self.has_forked = False
        self._launcher, self._labels, self._at_exit = launcher, labels, at_exit
        self._lock = threads.new_reentrant_lock()
        self._numbers = itertools.count()
        self._connection: _Connection | None = None
        self._in_flight: dict[Call, tuple[_Connection | None, int]] = {}
        self._drops: deque[_Ended] = deque(maxlen=_MAX_NOTED_DROPS)  # which no sidecar has been told of
        self._was_lost = False
        self._listeners = Listeners()
        self._has_taken = False
        self._stopping_since: float | None = None

    def get_ready(self, chosen: Settings) -> None:
        with self._lock, suppress(NoSidecar):  # the first call warns of it
            self._launcher.start(chosen)

    def take(self, call: Call) -> bool:
        if call.settings.disabled or call.endpoint.host == call.settings.run_proxy:
            return False
        with guarded:  # the host may have set its providers up since the last call
            self._listeners.signals = telemetry.hosts_signals(unless_exported=call.settings.otel_export)
        with self._lock:
            self._in_flight[call] = self._begin(call)
        call.on_finish.append(self._finish)
        if not self._has_taken:
            self._has_taken = True
            atexit.register(self._at_exit)  # again, so that it runs before the host's providers shut down
        awaits_verdicts = call.settings.on_break or self._listeners.signals
        if awaits_verdicts or self._launcher.uses_thread or exits.ends_with_container():
            exits.run_before_hard_exit(self._at_exit)
        return True

    def _begin(self, call: Call) -> tuple[_Connection | None, int]:
        connection, number = self._connected(call.settings), next(self._numbers)
        if connection is None or connection.sender.held_bytes > MAX_HELD_BYTES + RESPONSES_BYTES:
            return None, number
        self._bring_up_to_date(connection)
        body, refusal = (
            (b"", QUEUE_FULL) if connection.sender.held_bytes > MAX_HELD_BYTES else (call.body, call.refusal)
        )
        chosen, has_telemetry = connection.text_of(call.settings), self._listeners.signals is not None
        connection.sender.send("begin", [number, chosen, has_telemetry, protocol.opening_of(call, refusal)], body)
        return connection, number

    def _finish(self, call: Call) -> None:
        if self.process != os.getpid():  # the call is the parent's to record
            return
        ended = _Ended(call.settings, call.time, call.provenance.folder)
        with self._lock:
            connection, number = self._in_flight.pop(call)
            if connection is None or not connection.sender.is_open:
                connection, number = self._begin(call)
            if connection is None:
                self._drop(ended._replace(if_lost=QUEUE_FULL) if self._connection else ended)
                return
            connection.unstored[number] = ended
            connection.sender.send("end", [number, protocol.ending_of(call)], b"".join(call.chunks))

    def _drop(self, ended: _Ended) -> None:
        self._drops.append(ended)
        self._was_lost = True

    def _bring_up_to_date(self, connection: _Connection) -> None:
        """Sends the labels and the dropped calls that the sidecar does not know of."""
        if labels := self._labels.take_new():
            connection.sender.send("labels", [labels])
        while self._drops:
            number = next(self._numbers)
            chosen, *drop = connection.unstored[number] = self._drops.popleft()
            connection.sender.send("dropped", [number, connection.text_of(chosen), *drop])

    def _connected(self, chosen: Settings) -> _Connection | None:
        if self._connection and self._connection.user != current_user():
            self._connection.sender.shut()
        if self._connection and self._connection.sender.is_open:
            return self._connection
        self._connection = None
        self._listeners.start()
        try:
            connection = self._connection = _Connection(*self._launcher.connect(chosen))
        except (NoSidecar, ImportError, OSError, RuntimeError) as error:
            self._listeners.warn_once(f"breakwatch is not recording: {error}.")
            return None
        connection.sender.send("labels", [self._labels.take_all()])
        with suppress(RuntimeError):  # the interpreter is shutting down, and `stop` listens for itself
            threads.start(lambda: self._listen(connection))
            connection.has_thread = True
        return connection

    def _listen(self, connection: _Connection) -> None:
        while not connection.receiver.has_ended:
            self._hear(connection)

    def _hear(self, connection: _Connection, timeout: float | None = None) -> None:
        for message in connection.receiver.receive(timeout):
            connection.heard_at = time.monotonic()
            with guarded:
                self._handle(connection, message)
        if connection.receiver.has_ended:
            with guarded:
                self._recover_from(connection)

    def _handle(self, connection: _Connection, message: Message) -> None:
        match message:
            case ("released", [numbers, is_lost], _):
                self._was_lost |= is_lost
                for number in numbers:
                    del connection.unstored[number]
            case ("break", [number], verdict):
                self._listeners.call_back(connection.unstored[number].settings.on_break, pickle.loads(verdict))
            case ("event", _, event):
                self._listeners.emit(pickle.loads(event))
            case ("gap", [kind], _):
                self._listeners.emit_gap(kind)
            case ("warning", [text], _):
                self._listeners.warn(text)
            case ("answer", [number], value):
                answer = connection.questions.pop(number)
                answer.value = pickle.loads(value)
                answer.given.set()

    def _recover_from(self, connection: _Connection) -> None:
        """Counts the calls that the sidecar took with it, and starts another to record that gap."""
        with self._lock:
            connection.sender.shut()
            connection.close()
            self._launcher.note_end(had_loaded=connection.heard_at > -math.inf)
            for ended in connection.unstored.values():
                self._drop(ended)
            if connection.unstored:
                self._listeners.warn_once("breakwatch: its sidecar ended, so some requests were not stored.")
            connection.unstored.clear()
            if self._drops and (heir := self._connected(self._drops[0].settings)):
                self._bring_up_to_date(heir)
            while connection.questions:
                connection.questions.popitem()[1].given.set()

    def _ask(self, chosen: Settings, question: str, *arguments: object, body: bytes = b"") -> _Answer:
        answer, number = _Answer(), next(self._numbers)
        with self._lock:
            if connection := self._connected(chosen):
                self._bring_up_to_date(connection)
                connection.questions[number] = answer
                connection.sender.send(question, [number, connection.text_of(chosen), *arguments], body)
            else:
                answer.given.set()
        return answer

    def _result_of(self, answer: _Answer) -> Any:
        answer.given.wait(_QUESTION_SECONDS)
        if isinstance(answer.value, Exception):
            raise answer.value
        return answer.value

    def preview(self, exchange: Exchange) -> Verdict:
        about = exchange.url, exchange.dialect, exchange.request_headers, exchange.time
        whose = protocol.provenance_values(exchange.provenance)
        verdict: Verdict | None = self._result_of(
            self._ask(settings.current(), "preview", *about, whose, body=exchange.request)
        )
        if verdict is None:
            raise OSError("breakwatch's sidecar did not answer")
        return verdict

    def check_rules(self, path: str) -> None:
        """Raises ValueError if the sidecar cannot read the file of rules."""
        self._result_of(self._ask(Settings(rules=path), "rules"))

    def _settings_in_use(self) -> Settings:
        return (self._connection and self._connection.settings[0]) or Settings()

    def flush(self, timeout: float) -> bool:
        deadline, is_stored = time.monotonic() + timeout, True
        if self._connection or self._drops:
            answer = self._ask(self._settings_in_use(), "flush", timeout)
            is_stored = answer.given.wait(timeout) and answer.value is True
            self._listeners.wait(deadline)
        was_lost, self._was_lost = self._was_lost, False
        return is_stored and not was_lost

    def stop(self) -> None:
        """Waits, as the process ends, for as long as turns are being stored. Other greenlets do not run meanwhile.

        A container's end is the sidecar's too, and verdicts are still to come back. A parent waits for its workers'.
        """
        has_work = self._connection or self._drops or (self.has_forked and self._launcher.has_started)
        if self.process != os.getpid() or not has_work:
            return
        # An exit can ask twice, as `atexit` and `os._exit` do, and has one deadline.
        began = self._stopping_since = self._stopping_since or time.monotonic()
        for call in list(self._in_flight):
            if call.status:  # a stream that the host left open
                call.finish()
        answer = self._ask(self._settings_in_use(), "close", began + _EXIT_SECONDS - time.monotonic())
        if connection := self._connection:
            self._wait_while_working(connection, answer, began)
            if connection.unstored and not answer.value:
                self._listeners.warn_once("breakwatch: the last requests were not stored in time. Call flush() first.")
            elif not connection.unstored:
                self._stopping_since = None  # the process may live on, if it has blocked the signal
        self._listeners.wait(math.inf, blocks=True)
        guard.free_log_handlers()

    def _wait_while_working(self, connection: _Connection, answer: _Answer, began: float) -> None:
        while not answer.given.block(_POLL_SECONDS if connection.has_thread else 0):
            connection.sender.advance()
            if not connection.has_thread:
                self._hear(connection, _POLL_SECONDS)
            patience = _SILENCE_SECONDS if connection.heard_at > -math.inf else _START_SECONDS
            if time.monotonic() > min(began + _EXIT_SECONDS, max(began, connection.heard_at) + patience):
                return

    def close_in_child(self) -> None:
        """Lets the sidecar see the parent's end when it comes."""
        if self._connection:
            self._connection.close()
