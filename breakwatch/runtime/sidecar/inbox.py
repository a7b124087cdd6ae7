"""What the hosts' readers hand to the worker: finished calls, bounded in bytes, and requests to flush."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from breakwatch.core import threads
from breakwatch.core.settings import Settings
from breakwatch.runtime.sidecar.hosts import Host, HostCall
from breakwatch.sources.live import QUEUE_FULL

if TYPE_CHECKING:
    from breakwatch.storage import GapKind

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
    """What is left of a call that gets no verdict."""

    host: Host
    settings: Settings
    kind: "GapKind"
    reason: str
    time: float
    folder: str | None

    @classmethod
    def of(cls, call: HostCall, kind: "GapKind", reason: str) -> "Drop":
        return cls(call.host, call.settings, kind, reason, call.time, call.provenance.folder)


Work = HostCall | Flush | Settings  # settings announce that a call bound for their store has begun, or was dropped


class Inbox:
    def __init__(self) -> None:
        self._work: threads.SimpleQueue[Work] = threads.SimpleQueue()
        self._hurry: threads.SimpleQueue[None] = threads.SimpleQueue()
        self._in_flight: dict[HostCall, None] = {}
        self._drops: deque[Drop] = deque(maxlen=_MAX_NOTED_DROPS)
        self._lock = threads.new_lock()
        self.queued_bytes = 0  # of the calls that have finished and are not stored yet

    @property
    def is_filling(self) -> bool:
        """True once calls should wait neither for earlier ones nor for more to share their transaction."""
        return self.queued_bytes > MAX_QUEUED_BYTES // 4

    def begin(self, call: HostCall) -> None:
        is_first = not self._in_flight and not self.queued_bytes
        self._in_flight[call] = None
        if is_first:
            self._work.put(call.settings)

    def finish(self, call: HostCall) -> None:
        with self._lock:
            if self.queued_bytes + call.size > MAX_QUEUED_BYTES:
                call.let_go_of_body()
            self.queued_bytes += call.size
            fits = self.queued_bytes <= MAX_QUEUED_BYTES + RESPONSES_BYTES
        if not fits:
            self.drop(Drop.of(call, "dropped", QUEUE_FULL))
            self.release([call], is_lost=True)
        else:
            self._work.put(call)
            if self.is_filling:
                self._hurry.put(None)
        del self._in_flight[call]

    def forget(self, calls: Sequence[HostCall]) -> None:
        """For the calls that were under way when their host ended."""
        for call in calls:
            del self._in_flight[call]

    def drop(self, drop: Drop) -> None:
        self._drops.append(drop)
        if self._work.empty():
            self._work.put(drop.settings)

    def in_flight(self) -> list[HostCall]:
        return list(self._in_flight)

    def request_flush(self, deadline: float, *, closes_stores: bool = False) -> Flush:
        flush = Flush(deadline, closes_stores)
        self._work.put(flush)
        self._hurry.put(None)
        return flush

    def receive(self, timeout: float | None) -> list[Work]:
        """Waits for one piece of work, and gives every one that is waiting."""
        try:
            work = [self._work.get(timeout=timeout)]
        except threads.Empty:
            return []
        while not self._work.empty():
            work.append(self._work.get())
        return work

    def pause(self, seconds: float) -> None:
        """Ends early for a flush, or when the queue is filling."""
        while not self._hurry.empty() and self._work.empty():
            self._hurry.get()  # for work that has been received already
        try:
            self._hurry.get(timeout=0 if self.is_filling else seconds)
        except threads.Empty:
            return

    def take_drops(self) -> list[Drop]:
        return [self._drops.popleft() for _ in range(len(self._drops))]

    def release(self, calls: Sequence[HostCall], *, is_lost: bool = False) -> None:
        """Tells their hosts that the calls have left the queue: stored, or given up."""
        with self._lock:
            self.queued_bytes -= sum(call.size for call in calls)
        numbers: defaultdict[Host, list[int]] = defaultdict(list)
        for call in calls:
            numbers[call.host].append(call.number)
        for host, released in numbers.items():
            host.sender.send("released", [released, is_lost])
