"""What the host's threads hand to the worker: finished calls, bounded in bytes, and requests to flush.

`finish` may be run by the garbage collector in the middle of any other function, so it uses only what is safe to
re-enter.
"""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from breakwatch.core import threads
from breakwatch.core.exchange import Provenance
from breakwatch.core.settings import Settings
from breakwatch.sources.live import Call

MAX_QUEUED_BYTES = 128 * 2**20
RESPONSES_BYTES = 32 * 2**20  # further room, for calls of which only the response is kept
_MAX_NOTED_DROPS = 100_000


@dataclass
class Flush:
    deadline: float
    closes_stores: bool = False
    done: threads.Event = field(default_factory=threads.Event)
    succeeded: bool = False


class Drop(NamedTuple):
    """What is left of a call that did not fit."""

    settings: Settings
    time: float
    provenance: Provenance


Message = Call | Flush | Settings  # settings announce that a call bound for their store has begun, or was dropped


class Inbox:
    def __init__(self) -> None:
        self._messages: threads.SimpleQueue[Message] = threads.SimpleQueue()
        self._flush_signals: threads.SimpleQueue[None] = threads.SimpleQueue()
        self._in_flight: dict[Call, None] = {}
        self._drops: deque[Drop] = deque(maxlen=_MAX_NOTED_DROPS)
        self._lock = threads.new_reentrant_lock()
        self._lost_since_flush = False
        self.queued_bytes = 0  # of the calls that have finished and are not stored yet

    def begin(self, call: Call) -> None:
        is_first = not self._in_flight and not self.queued_bytes
        call.on_finish.append(self.finish)
        self._in_flight[call] = None
        if is_first:
            self._messages.put(call.settings)

    def finish(self, call: Call) -> None:
        with self._lock:
            if self.queued_bytes + call.size > MAX_QUEUED_BYTES:
                call.let_go_of_body()
            fits = self.queued_bytes + call.size <= MAX_QUEUED_BYTES + RESPONSES_BYTES
            if fits:
                self.queued_bytes += call.size
        if fits:
            self._messages.put(call)
        else:
            self._drops.append(Drop(call.settings, call.time, call.provenance))
            if self._messages.empty():
                self._messages.put(call.settings)
        del self._in_flight[call]

    def in_flight(self) -> list[Call]:
        return list(self._in_flight)

    def request_flush(self, timeout: float, *, closes_stores: bool = False) -> Flush:
        flush = Flush(time.monotonic() + timeout, closes_stores)
        self._messages.put(flush)
        self._flush_signals.put(None)
        return flush

    def receive(self, timeout: float | None) -> list[Message]:
        """Waits for one message, and gives every one that is waiting."""
        try:
            messages = [self._messages.get(timeout=timeout)]
        except threads.Empty:
            return []
        while not self._messages.empty():
            messages.append(self._messages.get())
        return messages

    def pause(self, seconds: float) -> None:
        """Ends early for a flush."""
        while not self._flush_signals.empty() and self._messages.empty():
            self._flush_signals.get()  # of a flush that has been received already
        try:
            self._flush_signals.get(timeout=seconds)
        except threads.Empty:
            return

    def take_drops(self) -> list[Drop]:
        drops = [self._drops.popleft() for _ in range(len(self._drops))]
        self.release(0, lost=bool(drops))
        return drops

    def release(self, size: int, *, lost: bool = False) -> None:
        """A call has left the queue: stored, or given up."""
        with self._lock:
            self.queued_bytes -= size
            self._lost_since_flush |= lost

    def take_loss(self) -> bool:
        """Whether any call was dropped since this was last asked."""
        with self._lock:
            was_lost, self._lost_since_flush = self._lost_since_flush, False
        return was_lost
