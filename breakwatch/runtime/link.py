"""The host's side of recording: it hands each call's bytes to a sidecar, and replaces a sidecar that has died.

A request goes as its call begins, so little is left to send when the response ends. No call waits for a sidecar.
"""

import math
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from breakwatch import telemetry
from breakwatch.core import guard, settings, threads
from breakwatch.core.exchange import Exchange
from breakwatch.core.guard import guarded
from breakwatch.core.verdict import Verdict
from breakwatch.runtime import exits, protocol
from breakwatch.runtime.connection import Answer, Connection, Ended
from breakwatch.runtime.labels import SectionLabels
from breakwatch.runtime.launch import Launcher, NoSidecar, current_user
from breakwatch.runtime.listeners import Listeners
from breakwatch.sources.live import QUEUE_FULL, Call

# While the sidecar reads nothing, the host holds this much for it. Then it leaves requests out, and then whole calls.
MAX_HELD_BYTES = 64 * 2**20
RESPONSES_BYTES = 32 * 2**20
_MAX_NOTED_DROPS = 100_000

_QUESTION_SECONDS = 60
_EXIT_SECONDS = 19  # the listeners get one more. Kubernetes and gunicorn allow 30 by default
_SILENCE_SECONDS = 3  # at exit, after which the sidecar is taken to be frozen
_START_SECONDS = 10  # the same for one that has not spoken yet
_NOT_IN_TIME = "breakwatch: the last requests were not stored in time. The sidecar goes on trying while it can."


class Link:
    """Belongs to one process. `_finish` may be run by the garbage collector in the middle of any other method."""

    def __init__(self, launcher: Launcher, labels: SectionLabels, at_exit: Callable[[], None]) -> None:
        self.process = os.getpid()
        self._has_forked = False
        self._launcher, self._labels, self._at_exit = launcher, labels, at_exit
        self._listeners = Listeners()
        self._lock = threads.new_reentrant_lock()
        self._connection: Connection | None = None
        self._in_flight: dict[Call, tuple[Connection, int] | None] = {}  # with its number there, if it was sent
        self._drops: deque[Ended] = deque(maxlen=_MAX_NOTED_DROPS)  # which no sidecar has been told of
        self._has_lost = False  # since the last flush
        self._has_taken = False
        self._has_stopped = False  # since the last call. Several exit hooks call `stop`, and only one may wait

    def get_ready(self) -> None:
        with self._lock, suppress(NoSidecar, ImportError):  # the first call warns of it
            self._launcher.start()

    def note_fork(self) -> None:
        self._has_forked, self._has_stopped = True, False

    def take(self, call: Call) -> bool:
        if call.settings.disabled or call.endpoint.host == call.settings.run_proxy:
            return False
        with guarded:  # the host may have set its providers up since the last call
            self._listeners.signals = telemetry.hosts_signals(unless_exported=call.settings.run_export)
        with self._lock:
            self._in_flight[call], self._has_stopped = self._begin(call), False
        call.on_finish.append(self._finish)
        if not self._has_taken:
            self._has_taken = True
            # The last exit hook to be added runs first, so this one comes before the host's providers shut down.
            exits.run_before_exit(self._at_exit)
        awaits_verdicts = call.settings.on_break or self._listeners.signals
        if awaits_verdicts or self._launcher.uses_thread or exits.ends_with_container():
            exits.run_before_hard_exit(self._at_exit)
        return True

    def _begin(self, call: Call) -> tuple[Connection, int] | None:
        if (connection := self._connected()) is None or self._is_full(connection):
            return None
        has_room = connection.sender.held_bytes <= MAX_HELD_BYTES
        return connection, connection.begin(call, call.refusal or (None if has_room else QUEUE_FULL))

    @staticmethod
    def _is_full(connection: Connection) -> bool:
        return connection.sender.held_bytes > MAX_HELD_BYTES + RESPONSES_BYTES

    def _finish(self, call: Call) -> None:
        if self.process != os.getpid():  # the call is the parent's to record
            return
        ended = Ended(call.settings, call.time, call.provenance.folder)
        with self._lock:
            sent, self._has_stopped = self._in_flight.pop(call), False
            if sent is None or not sent[0].sender.is_open:
                sent = self._begin(call)
            if sent is None:
                self._drop(ended._replace(if_lost=QUEUE_FULL) if self._connection else ended)
            else:
                connection, number = sent
                connection.end(number, call, ended)

    def _drop(self, ended: Ended) -> None:
        self._drops.append(ended)
        self._note_loss()

    def _note_loss(self) -> None:
        self._has_lost = True

    def _connected(self) -> Connection | None:
        """A connection whose sidecar knows of every label, and of every dropped call if there is room to tell it."""
        connection = self._connection
        if connection and connection.user != current_user():
            connection.sender.shut()
        if connection and connection.sender.is_open:
            labels = self._labels.take_new()
        else:
            connection, labels = self._connect(), self._labels.take_all()
        if connection and labels:
            connection.sender.send("labels", [labels])
        while connection and self._drops and not self._is_full(connection):
            connection.report_drop(self._drops.popleft())
        return connection

    def _connect(self) -> Connection | None:
        self._connection = None
        self._listeners.start()
        try:
            self._connection = Connection(
                *self._launcher.connect(), self._listeners, on_loss=self._note_loss, on_end=self._recover_from
            )
        except (NoSidecar, ImportError, OSError, RuntimeError) as error:
            self._listeners.warn_once(f"breakwatch is not recording: {error}.")
        return self._connection

    def _recover_from(self, connection: Connection) -> None:
        """Counts the calls that a sidecar took with it, and starts another to record that gap."""
        with self._lock:
            connection.sender.shut()
            connection.close()
            self._launcher.note_end(had_loaded=connection.has_heard)
            if connection.unstored:
                self._listeners.warn_once("breakwatch: its sidecar ended, so some requests were not stored.")
                while connection.unstored:
                    self._drop(connection.unstored.popitem()[1])
                self._connected()

    def _answer_to(self, ask: Callable[[Connection], Answer], timeout: float = _QUESTION_SECONDS) -> Any:
        """None if there is no sidecar, or no answer in time. An answer that is an error is raised."""
        deadline = time.monotonic() + timeout
        with self._lock:
            if (connection := self._connected()) is None:
                return None
            answer = ask(connection)
        if isinstance(value := connection.wait_for(answer, lambda: deadline), Exception):
            raise value
        return value

    def preview(self, exchange: Exchange) -> Verdict:
        def ask(connection: Connection) -> Answer:
            chosen = connection.text_of(settings.current())
            return connection.ask("preview", chosen, protocol.unsent_values(exchange), body=exchange.request)

        if not isinstance(verdict := self._answer_to(ask), Verdict):
            raise OSError("breakwatch's sidecar did not answer")
        return verdict

    def check_rules(self, path: str) -> None:
        """Raises ValueError if the sidecar cannot read the file of rules."""
        self._answer_to(lambda connection: connection.ask("rules", path))

    def flush(self, timeout: float) -> bool:
        deadline, is_stored = time.monotonic() + timeout, True
        if self._has_work:
            is_stored = self._answer_to(lambda connection: connection.ask("flush", timeout), timeout) is True
            self._listeners.wait(deadline)
        if self._has_lost:
            self._has_lost = is_stored = False
        return is_stored

    @property
    def _has_work(self) -> bool:
        """A parent that makes no call of its own still waits for those of its workers."""
        return bool(self._connection or self._drops or self._has_forked)

    def stop(self) -> None:
        """Waits, as the process ends, for as long as turns are being stored. Other greenlets do not run meanwhile.

        Verdicts are still to come back, and the end of a container is the sidecar's end too.
        """
        if self._has_stopped or not self._has_work:
            return
        for call in list(self._in_flight):
            if call.status:  # a stream that the host left open
                call.finish()
        began, self._has_stopped = time.monotonic(), True
        # A sidecar that has just died is found out by the first question, so its successor is asked too.
        for _ in range(2):
            with self._lock:
                if (connection := self._connected()) is None:
                    break
                answer = connection.ask("close", began + _EXIT_SECONDS - time.monotonic())
            needs_no_warning = connection.wait_for(answer, partial(_exit_deadline, connection, began), blocks=True)
            if connection.sender.is_open:
                if connection.unstored and not needs_no_warning:
                    self._listeners.warn_once(_NOT_IN_TIME)
                break
        self._listeners.wait(math.inf, blocks=True)
        guard.free_log_handlers()

    def close_in_child(self) -> None:
        """Lets the sidecar see the parent's end when it comes."""
        if self._connection:
            self._connection.close()


def _exit_deadline(connection: Connection, began: float) -> float:
    patience = _SILENCE_SECONDS if connection.has_heard else _START_SECONDS
    return min(began + _EXIT_SECONDS, max(began, connection.heard_at) + patience)
