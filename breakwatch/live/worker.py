"""The thread that takes finished calls, puts them in the order in which they started, and has them stored."""

import math
import time
from queue import Empty
from typing import TYPE_CHECKING

from breakwatch import prices, telemetry
from breakwatch.capture.call import Call
from breakwatch.guard import guarded
from breakwatch.live.lane import Lane
from breakwatch.live.outlets import Outlets
from breakwatch.settings import Settings

if TYPE_CHECKING:
    from breakwatch.live.recorder import Flush, Recorder

MAX_HOLD_SECONDS = 5  # how long a call waits for earlier ones that are still in flight
_RELEVANT_SECONDS = 60  # a call that started longer before another than this does not hold it up
_MAX_HELD_BYTES = 48 * 2**20
_LINGER_SECONDS = 0.05  # lets the host finish with its response first, and a burst share one transaction
_POLL_SECONDS = 0.05
_MAX_LANES = 4


class Worker:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self.outlets = Outlets()
        self._held: list[Call] = []
        self._flushes: list[Flush] = []
        self._lanes: dict[tuple[object, ...], Lane] = {}

    def run(self) -> None:
        with self._recorder.busy:
            prices.warm_up()
            with guarded:
                telemetry.destination()
        while True:
            with guarded:
                arrivals = self._wait()
                with self._recorder.busy:
                    self._accept(arrivals)
                self._work()

    def _wait(self) -> list["Call | Flush | Settings"]:
        recorder, arrivals = self._recorder, []
        due = min((lane.due for lane in self._lanes.values()), default=math.inf) - time.monotonic()
        if self._held or self._flushes:
            due = min(due, _POLL_SECONDS)
        try:
            arrivals.append(recorder.inbox.get(timeout=None if due == math.inf else max(0, due)))
            if isinstance(arrivals[0], Call):
                recorder.hurry.wait(_LINGER_SECONDS)
            recorder.hurry.clear()
            while True:
                arrivals.append(recorder.inbox.get_nowait())
        except Empty:
            return arrivals

    def _accept(self, arrivals: list["Call | Flush | Settings"]) -> None:
        recorder = self._recorder
        for arrival in arrivals:
            if isinstance(arrival, Call):
                self._held.append(arrival)
            elif not isinstance(arrival, Settings):
                self._flushes.append(arrival)
        arrivals.clear()
        while recorder.drops:
            settings, when = recorder.drops.popleft()
            self._lane(settings).note_drop("the queue was full", when)
            recorder.release(0, lost=True)
        self._held.sort(key=lambda call: call.started)
        ready = len(self._held) if self._flushes or recorder.queued_bytes > _MAX_HELD_BYTES else self._count_ready()
        for call in self._held[:ready]:
            self._lane(call.settings).waiting.append(call)
        del self._held[:ready]

    def _count_ready(self) -> int:
        """A call whose wait is over takes with it all that started before it."""
        now, starts = time.monotonic(), [call.started for call in list(self._recorder.in_flight)]
        for count in range(len(self._held), 0, -1):
            call = self._held[count - 1]
            is_overdue = now - call.started - (call.duration or 0) >= MAX_HOLD_SECONDS
            if is_overdue or not any(0 < call.started - start < _RELEVANT_SECONDS for start in starts):
                return count
        return 0

    def _work(self) -> None:
        lanes = list(self._lanes.values())
        for lane in lanes:
            is_due = lane.due <= time.monotonic() or bool(self._flushes and lane.has_work)
            while is_due:
                with self._recorder.busy:  # let go between batches, for a fork that is waiting
                    is_due = lane.step()
        behind = [lane for lane in lanes if lane.has_work]
        # Only a lock is likely to clear while a flush waits.
        is_settled = not any(lane.is_locked_out for lane in behind)
        for flush in [each for each in self._flushes if is_settled or each.deadline < time.monotonic()]:
            flush.succeeded = not any(lane.waiting for lane in behind)
            flush.done.set()
            self._flushes.remove(flush)

    def _lane(self, settings: Settings) -> Lane:
        key = settings.location, settings.keeps_text, settings.rules, settings.max_store_mb
        if key not in self._lanes:
            for old in [old for old, lane in self._lanes.items() if not lane.has_work][: 1 - _MAX_LANES]:
                self._lanes.pop(old).close()
            self._lanes[key] = Lane(settings, self.outlets, self._recorder.release)
        return self._lanes[key]

    @property
    def has_warned(self) -> bool:
        """That a store cannot be written."""
        return any(lane.has_warned for lane in list(self._lanes.values()))

    def close_stores(self) -> None:
        """They open again when next needed."""
        for lane in self._lanes.values():
            lane.close()
