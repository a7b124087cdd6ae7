"""The thread that takes finished calls, puts them in the order in which they started, and has them stored.

Importing this module loads the standard library only. The thread itself imports the rest.
"""

import math
import os
import time
from typing import TYPE_CHECKING

from breakwatch import telemetry, threads
from breakwatch.capture.call import Call
from breakwatch.guard import guarded
from breakwatch.live.inbox import Flush, Inbox, Message
from breakwatch.live.outlets import Outlets
from breakwatch.pending import PendingFile
from breakwatch.settings import Settings

if TYPE_CHECKING:
    from breakwatch.live.lane import Lane

MAX_HOLD_SECONDS = 5  # how long a call waits for earlier ones that are still in flight
_RELEVANT_SECONDS = 60  # a call that started longer before another than this does not hold it up
_MAX_HELD_BYTES = 48 * 2**20
_LINGER_SECONDS = 0.05  # lets the host finish with its response first, and a burst share one transaction
_POLL_SECONDS = 0.05
_MAX_LANES = 4


class Worker:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._outlets = Outlets()
        self._held: list[Call] = []
        self._flushes: list[Flush] = []
        self._lanes: dict[tuple[object, ...], Lane] = {}
        self._id = int.from_bytes(os.urandom(7))
        self._pending_files: dict[str, PendingFile] = {}
        self._ident: int | None = None
        self._is_importing = True

    @property
    def progressed_at(self) -> float:
        """When it last got further, as opposed to waiting for a store."""
        if self._is_importing:
            return time.monotonic()
        return max((lane.progressed_at for lane in list(self._lanes.values())), default=0)

    @property
    def has_warned(self) -> bool:
        """That a store cannot be written."""
        return any(lane.has_warned for lane in list(self._lanes.values()))

    def is_current_thread(self) -> bool:
        return self._ident == threads.current_ident()

    def wait_for_listeners(self, deadline: float) -> None:
        self._outlets.wait(deadline)

    def run(self) -> None:
        self._ident = threads.current_ident()
        while True:
            with guarded:
                messages = self._inbox.receive(self._idle_seconds())
                if any(isinstance(each, Call) for each in messages) and not any(map(_is_flush, messages)):
                    self._inbox.pause(_LINGER_SECONDS)
                    messages += self._inbox.receive(0)
                self._flushes += [each for each in messages if isinstance(each, Flush)]
                try:
                    self._accept(messages)
                    self._work()
                except Exception:
                    self._answer(self._flushes, succeeded=False)
                    raise

    def _idle_seconds(self) -> float | None:
        if self._held or self._flushes:
            return _POLL_SECONDS
        due = min((lane.due for lane in self._lanes.values()), default=math.inf)
        return None if due == math.inf else max(0, due - time.monotonic())

    def _accept(self, messages: list[Message]) -> None:
        bound_for = [each.settings if isinstance(each, Call) else each for each in messages if not _is_flush(each)]
        self._held += [each for each in messages if isinstance(each, Call)]
        messages.clear()
        for settings in {id(each): each for each in bound_for if isinstance(each, Settings)}.values():
            self._pending_file(settings).create()  # before the lane, whose imports take a second
            self._lane(settings)
        for settings, when in self._inbox.take_drops():
            self._lane(settings).note_drop("the queue was full", when)
        self._held.sort(key=lambda call: call.started)
        is_hurried = self._flushes or self._inbox.queued_bytes > _MAX_HELD_BYTES
        ready = len(self._held) if is_hurried else self._count_ready()
        for call in self._held[:ready]:
            self._lane(call.settings).waiting.append(call)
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
        lanes = list(self._lanes.values())
        for lane in lanes:
            if lane.due <= time.monotonic() or (self._flushes and lane.has_work):
                while lane.step():
                    pass
        if not self._inbox.in_flight() and not self._inbox.queued_bytes:
            while self._pending_files:
                self._pending_files.popitem()[1].remove()
        behind = [lane for lane in lanes if lane.has_work]
        now, may_recover = time.monotonic(), any(lane.may_recover_soon for lane in behind)
        if finished := [flush for flush in self._flushes if not may_recover or flush.deadline < now]:
            for lane in lanes:
                lane.make_durable()
                if any(flush.closes_stores for flush in finished):
                    lane.close()
            self._answer(finished, succeeded=not any(lane.waiting for lane in behind))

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

    def _lane(self, settings: Settings) -> "Lane":
        key = settings.location, settings.keeps_text, settings.rules, settings.max_store_mb
        if key not in self._lanes:
            for old in [old for old, lane in self._lanes.items() if not lane.has_work][: 1 - _MAX_LANES]:
                self._lanes.pop(old).close()
            self._is_importing = True
            try:
                from breakwatch import prices
                from breakwatch.live.lane import Lane

                prices.warm_up()
                with guarded:
                    telemetry.destination()
                self._lanes[key] = Lane(settings, self._inbox, self._outlets, self._id)
            finally:
                self._is_importing = False
        return self._lanes[key]


def _is_flush(message: Message) -> bool:
    return isinstance(message, Flush)
