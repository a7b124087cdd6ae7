"""The thread that takes finished calls, puts them in the order in which they started, and has them stored."""

import math
import os
import time
from collections.abc import Callable
from itertools import groupby
from typing import TYPE_CHECKING

from breakwatch.core import threads
from breakwatch.core.guard import guarded
from breakwatch.core.pending import PendingFile
from breakwatch.core.settings import Settings
from breakwatch.runtime.sidecar.hosts import Host, HostCall
from breakwatch.runtime.sidecar.inbox import Flush, Inbox, Work

if TYPE_CHECKING:
    from breakwatch.runtime.sidecar.store_queue import StoreQueue

MAX_HOLD_SECONDS = 5  # how long a call waits for earlier ones that are still in flight
_RELEVANT_SECONDS = 60  # a call that started longer before another than this does not hold it up
_LINGER_SECONDS = 1.0  # so that many turns share one transaction
_POLL_SECONDS = 0.05
_MAX_QUEUES = 4


class Worker:
    def __init__(self, inbox: Inbox, load_libraries: Callable[[], None]) -> None:
        self._inbox, self._load_libraries = inbox, load_libraries
        self._loading = threads.new_lock()
        self.has_loaded = False
        self._held: list[HostCall] = []
        self._flushes: list[Flush] = []
        self._queues: dict[tuple[object, ...], StoreQueue] = {}
        self._id = int.from_bytes(os.urandom(7))
        self._pending_files: dict[str, PendingFile] = {}

    def load(self) -> None:
        """Loads the libraries when they are first needed, so that a host which calls no model costs little."""
        with self._loading:
            if not self.has_loaded:
                self._load_libraries()
                self.has_loaded = True

    @property
    def progressed_at(self) -> float:
        """When it last got further, as opposed to waiting for a store."""
        if not self._queues:
            return time.monotonic()
        return max(queue.progressed_at for queue in list(self._queues.values()))

    def has_warned(self, host: Host) -> bool:
        """True if the host has been told that a store cannot be written."""
        return any(host in queue.warned for queue in list(self._queues.values()))

    def run(self) -> None:
        while True:
            with guarded:
                work = self._inbox.receive(self._idle_seconds())
                if any(isinstance(piece, HostCall) for piece in work) and not any(map(_is_flush, work)):
                    self._prepare_for(work)
                    self._inbox.pause(_LINGER_SECONDS)
                    work += self._inbox.receive(0)
                self._flushes += [piece for piece in work if isinstance(piece, Flush)]
                try:
                    self._accept(work)
                    self._work()
                except Exception:
                    self._answer(self._flushes, succeeded=False)
                    raise

    def _idle_seconds(self) -> float | None:
        if self._held or self._flushes:
            return _POLL_SECONDS
        due = min((queue.due for queue in self._queues.values()), default=math.inf)
        return None if due == math.inf else max(0, due - time.monotonic())

    def _prepare_for(self, work: list[Work]) -> None:
        bound_for = [piece.settings if isinstance(piece, HostCall) else piece for piece in work]
        for settings in {id(piece): piece for piece in bound_for if isinstance(piece, Settings)}.values():
            self._pending_file(settings).create()
            self._queue_for(settings)

    def _accept(self, work: list[Work]) -> None:
        self._held += [piece for piece in work if isinstance(piece, HostCall)]
        self._prepare_for(work)
        work.clear()
        for drop in self._inbox.take_drops():
            self._queue_for(drop.settings).note(drop)
        self._held.sort(key=lambda call: call.started)
        ready = len(self._held) if self._flushes or self._inbox.is_filling else self._count_ready()
        for settings, calls in groupby(self._held[:ready], lambda call: call.settings):
            self._queue_for(settings).waiting.extend(calls)
        del self._held[:ready]

    def _count_ready(self) -> int:
        """A call whose wait is over takes with it all that started before it."""
        now, starts = time.monotonic(), [call.started for call in self._inbox.in_flight()]
        for count in range(len(self._held), 0, -1):
            call = self._held[count - 1]
            is_overdue = now - call.started - (call.duration or 0) >= MAX_HOLD_SECONDS
            if is_overdue or not any(0 < call.started - start < _RELEVANT_SECONDS for start in starts):
                return count
        return 0

    def _work(self) -> None:
        queues = list(self._queues.values())
        for queue in queues:
            if queue.due <= time.monotonic() or (self._flushes and queue.has_work):
                while queue.step():
                    pass
        if not self._inbox.in_flight() and not self._inbox.queued_bytes and not any(queue.has_work for queue in queues):
            for pending in self._pending_files.values():
                pending.remove()
        behind = [queue for queue in queues if queue.has_work]
        now, may_recover = time.monotonic(), any(queue.may_recover_soon for queue in behind)
        if finished := [flush for flush in self._flushes if not may_recover or flush.deadline < now]:
            for queue in queues:
                queue.make_durable()
                if any(flush.closes_stores for flush in finished):
                    queue.wind_up_pruning()
                    queue.close()
            self._answer(finished, succeeded=not any(queue.waiting for queue in behind))

    def _answer(self, flushes: list[Flush], *, succeeded: bool) -> None:
        for flush in list(flushes):
            flush.succeeded = succeeded
            self._flushes.remove(flush)
            flush.done.set()

    def _pending_file(self, settings: Settings) -> PendingFile:
        location = settings.location
        if location not in self._pending_files:
            self._pending_files[location] = PendingFile(location, self._id)
        return self._pending_files[location]

    def _queue_for(self, settings: Settings) -> "StoreQueue":
        key = settings.location, settings.content_mode, settings.rules, settings.max_store_mb
        if key not in self._queues:
            for old in [old for old, queue in self._queues.items() if not queue.has_work][: 1 - _MAX_QUEUES]:
                self._queues.pop(old).close()
            self.load()
            from breakwatch.runtime.sidecar.store_queue import StoreQueue

            self._queues[key] = StoreQueue(settings, self._inbox, self._id)
        return self._queues[key]


def _is_flush(piece: Work) -> bool:
    return isinstance(piece, Flush)
