"""Reads each host's messages on a thread of its own, and answers its questions."""

import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from breakwatch import telemetry
from breakwatch.core import pending, threads
from breakwatch.core.exchange import SectionLabel
from breakwatch.core.guard import guarded
from breakwatch.runtime import protocol
from breakwatch.runtime.sidecar.hosts import Host, HostCall
from breakwatch.runtime.sidecar.inbox import Drop, Flush, Inbox
from breakwatch.runtime.sidecar.worker import Worker
from breakwatch.runtime.sockets import Descriptor, Message, MessageReceiver, Socket

_STALL_SECONDS = 2.0  # how long an ending host waits for a store or a collector that takes nothing
_LAST_TRY_SECONDS = 60  # how long the sidecar then waits, alone
_PARENT_SECONDS = 5  # how long a preview waits for earlier calls, one of which may be its parent
_NAP_SECONDS = 0.05  # after calls that come close together, which spares both sides a wake-up for each
_HEARTBEAT_SECONDS = 0.25
_POLL_SECONDS = 0.005


class Sidecar:
    def __init__(self, load_libraries: Callable[[], None] | None = None) -> None:
        """Without `load_libraries` it runs inside the host, which has loaded them, and whose variables it shares."""
        self._is_apart = load_libraries is not None
        self._inbox = Inbox()
        self._worker = Worker(self._inbox, partial(self._load, load_libraries))
        self._hosts: set[Host] = set()
        self._has_unexported = False
        self._passed_variables = set(protocol.environment(exports=True))
        threads.start(self._worker.run)

    def hosts(self) -> list[Host]:
        return list(self._hosts)

    def serve(self, socket: Socket, spill: Descriptor | None) -> None:
        self._hosts.add(host := Host(socket))
        if self._worker.has_loaded:
            host.sender.send("working")
        threads.start(partial(self._read, host, spill))

    def finish(self) -> None:
        """Waits until every host has gone, and stores what is left."""
        while self._hosts:
            threads.sleep(_POLL_SECONDS if all(host.is_read for host in self.hosts()) else _HEARTBEAT_SECONDS)
        if self._worker.has_loaded:
            self._flush(_LAST_TRY_SECONDS, closes_stores=True).done.wait(_LAST_TRY_SECONDS)
            self._export(time.monotonic() + _STALL_SECONDS)

    def _export(self, deadline: float) -> None:
        """Tries once, so that a collector which never answers is not waited for again."""
        if self._has_unexported:
            self._has_unexported = self._inbox.queued_bytes > 0
            telemetry.export(deadline)

    def _load(self, load_libraries: Callable[[], None] | None) -> None:
        if load_libraries:
            load_libraries()
        for host in self.hosts():
            host.sender.send("working")

    def _read(self, host: Host, spill: Descriptor | None) -> None:
        receiver, last_call_at = MessageReceiver(host.socket, spill), -math.inf
        with guarded:
            while not receiver.has_ended:
                for message in (messages := receiver.receive()):
                    with guarded:
                        self._handle(host, message)
                if messages and messages[-1].kind != "begin":
                    is_call, now = messages[-1].kind == "end", time.monotonic()
                    if is_call and receiver.has_caught_up and now - last_call_at < 2 * _NAP_SECONDS:
                        threads.has_hung_up(host.socket.fileno(), within=_NAP_SECONDS)
                    last_call_at = now if is_call else -math.inf
        with guarded:
            self._see_off(host, receiver.was_cut_short)
        host.sender.shut()
        host.socket.close()
        if spill:
            spill.close()
        self._hosts.remove(host)

    def _handle(self, host: Host, message: Message) -> None:
        match message:
            case ("begin", [number, settings, has_telemetry, opening], request):
                host.has_telemetry = has_telemetry
                call = host.in_flight[number] = HostCall(host, number, settings, opening, request)
                self._inbox.begin(call)
            case ("end", [number, ending], response):
                protocol.restore_ending(call := host.in_flight.pop(number), ending, response)
                self._inbox.finish(call)
                host.count(call.settings)
                self._has_unexported = True
            case ("dropped", [number, settings, at, folder, reason], _):
                chosen = protocol.settings_of(settings)[0]
                self._inbox.drop(Drop(host, chosen, "dropped", reason, at, folder))
                host.count(chosen)
                host.sender.send("released", [[number], False])
            case ("labels", [labels], _):
                for key, label in labels.items():
                    host.labels.add(key, SectionLabel(*label))
            case ("environment", [variables], _):
                self._use_variables(variables)
            case (question, [number, *arguments], body):
                answer = partial(self._answer, host, number, Message(question, arguments, body))
                try:
                    threads.start(answer)
                except RuntimeError:  # inside a host whose interpreter is shutting down
                    answer()

    def _use_variables(self, variables: dict[str, str]) -> None:
        if self._is_apart:
            for name in self._passed_variables - variables.keys():
                os.environ.pop(name, None)
            os.environ.update(variables)
            self._passed_variables = set(variables)

    def _answer(self, host: Host, number: int, question: Message) -> None:
        result: object = None
        with guarded:
            result = self._result_of(host, question)
        host.send_object("answer", [number], result)

    def _result_of(self, host: Host, question: Message) -> object:
        match question:
            case ("flush", [timeout], _):
                calls, flush = host.calls, self._flush(timeout)
                if flush.done.wait(timeout) and flush.succeeded:
                    host.stored_calls = calls
                return flush.succeeded
            case ("close", [timeout], _):  # True if the host need not warn that it has left turns unstored
                return self._wind_up(host, timeout) or self._worker.has_warned(host)
        self._worker.load()
        from breakwatch.providers import tables
        from breakwatch.runtime.sidecar.preview import preview_in_store

        try:
            match question:
                case ("rules", [path], _):
                    tables.load(path)
                case ("preview", [settings, values], request):
                    self._flush(_PARENT_SECONDS).done.wait(_PARENT_SECONDS)
                    exchange = protocol.unsent_exchange(values, request)
                    exchange.labels = host.labels.by_key
                    return preview_in_store(exchange, protocol.settings_of(settings)[0])
        except (ValueError, OSError) as error:  # as a built-in class, which the host need not import
            return (OSError if isinstance(error, OSError) else ValueError)(str(error))
        return None

    def _flush(self, timeout: float, *, closes_stores: bool = False) -> Flush:
        """Covers the last calls of workers that have ended too, since their parent may be about to read the store."""
        deadline = time.monotonic() + timeout
        while any(host.has_ended_unread for host in self.hosts()) and time.monotonic() < deadline:
            threads.sleep(_POLL_SECONDS)
        return self._inbox.request_flush(deadline, closes_stores=closes_stores)

    def _wind_up(self, host: Host, timeout: float) -> bool:
        """Stores and exports an ending host's calls, for as long as that makes progress. True if all were stored."""
        began, calls = time.monotonic(), host.calls
        is_last = all(other is host or other.is_read for other in self.hosts())
        flush = self._flush(timeout, closes_stores=is_last)
        while not flush.done.wait(_HEARTBEAT_SECONDS):
            if time.monotonic() > min(flush.deadline, max(began, self._worker.progressed_at) + _STALL_SECONDS):
                break
            host.sender.send("working")
        self._export(max(began, self._worker.progressed_at) + _STALL_SECONDS)
        if flush.succeeded:
            host.stored_calls = calls
        return flush.succeeded

    def _see_off(self, host: Host, was_cut_short: bool) -> None:
        """Stores what a host has left behind at once. A report that starts meanwhile waits for it."""
        abandoned = list(host.in_flight.values())
        # One interruption for each store, at the time of its first call that will never end.
        interrupted = {settings.db: (settings, time.time()) for settings in host.settings if was_cut_short}
        interrupted |= {call.settings.db: (call.settings, call.time) for call in reversed(abandoned)}
        for settings, _ in interrupted.values():
            host.count(settings)
        locations = {settings.location for settings in host.settings} if host.calls > host.stored_calls else ()
        with ExitStack() as stack:
            for location in locations:
                stack.enter_context(pending.closing_file(location))
            for settings, at in interrupted.values():
                self._inbox.drop(Drop(host, settings, "interrupted", pending.INTERRUPTED, at, None))
            self._inbox.forget(abandoned)
            host.is_read = True
            if locations:
                self._wind_up(host, _LAST_TRY_SECONDS)
