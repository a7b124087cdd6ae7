"""The calls bound for one store: writing them in batches, waiting out a fault, and keeping the store under its cap."""

import time
from collections import deque
from contextlib import suppress

from breakwatch import storage
from breakwatch.core.exchange import Unreadable
from breakwatch.core.guard import guarded, swallow
from breakwatch.core.settings import Settings
from breakwatch.detector import Parsed
from breakwatch.providers.tables import RuleFileError
from breakwatch.runtime.cap import CapKeeper
from breakwatch.runtime.pipeline import MAX_BATCH, MAX_BATCH_BYTES, Pipeline
from breakwatch.runtime.sidecar.hosts import Host, HostCall
from breakwatch.runtime.sidecar.inbox import Drop, Inbox
from breakwatch.sources.live import QUEUE_FULL
from breakwatch.storage import Gap, GapKind, Presence, RowRefused, StoreBusy, StoreError, StoreUnreachable

PATIENCE_SECONDS = 60  # how long calls wait in the queue for a store that is failing
_MAX_BACKOFF_SECONDS = 2
_BRIEF_FAULT_SECONDS = 10  # other writers' locks and a server's restart are over by then
_SLOW_STEP_SECONDS = 3  # a step that takes longer is stuck, as on a server that has frozen
_PRUNE_PAUSE_SECONDS = 0.02
_MAX_GAPS = 1000
_OUR_FAULT = "an internal error of breakwatch"


class StoreQueue:
    def __init__(self, settings: Settings, inbox: Inbox, writer_id: int) -> None:
        self.waiting: deque[HostCall] = deque()
        self.warned: set[Host] = set()  # of the fault that the store has now
        self._progressed_at = time.monotonic()  # it lies ahead while a step is under way on a store that is sound
        self._settings, self._inbox = settings, inbox
        self._presence = Presence(settings.location, writer_id)
        self._pipeline: Pipeline | None = None
        self._gaps: dict[tuple[GapKind, str, str, int], Gap] = {}
        self._fault: Exception | None = None
        self._failing_since = 0.0
        self._retry_at = 0.0
        self._one_by_one = 0
        self._is_durable = True
        self._cap = CapKeeper()

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self._gaps)

    @property
    def progressed_at(self) -> float:
        """Waiting for a lock counts while other writers are getting through, since this one's turn will come."""
        own = min(self._progressed_at, time.monotonic())
        if self._pipeline is None or not isinstance(self._fault, StoreBusy):
            return own
        return max(own, time.monotonic() - (time.time() - self._pipeline.database.engine.last_written_at()))

    @property
    def may_recover_soon(self) -> bool:
        """Whether a flush has reason to go on waiting."""
        if isinstance(self._fault, StoreUnreachable):
            return time.monotonic() - self._failing_since < _BRIEF_FAULT_SECONDS
        return isinstance(self._fault, StoreBusy)

    @property
    def due(self) -> float:
        if self.has_work or self._cap.is_pruning:
            return self._retry_at
        return max(self._retry_at, self._presence.due(self._oldest_in_flight()))

    def _oldest_in_flight(self) -> float | None:
        location = self._settings.db
        return min((call.started for call in self._inbox.in_flight() if call.settings.db == location), default=None)

    def step(self) -> bool:
        """One transaction's worth. True if the next should follow at once."""
        before = self._progressed_at
        self._expect_progress()
        try:
            return self._step()
        finally:
            self._progressed_at = time.monotonic() if self._fault is None else before

    def _expect_progress(self) -> None:
        if self._fault is None:
            self._progressed_at = time.monotonic() + _SLOW_STEP_SECONDS

    def _step(self) -> bool:
        try:
            pipeline = self._pipeline = self._pipeline or Pipeline(self._settings)
            if self._fault is not None:
                pipeline.record([])  # cheaper than reading a batch that cannot be stored
            if self.has_work or self._presence.due(self._oldest_in_flight()) <= time.monotonic():
                self._write(pipeline)
            self._fault, self.warned, self._retry_at = None, set(), 0
            self._cap.step(pipeline.database)
            if self._cap.is_pruning:
                self._retry_at = time.monotonic() + _PRUNE_PAUSE_SECONDS
        except (StoreError, RuleFileError) as error:
            self._fail(error)
            return False
        except Exception as error:
            swallow(error)
            self.warned |= {call.host for call in self.waiting}
            self._fail(error)
            return False
        return self.has_work

    def _write(self, pipeline: Pipeline) -> None:
        if self._fault is None:
            pipeline.open()  # a fault found here is the store's, and never blamed on a request
        is_retry = self._fault is not None or self._one_by_one > 0
        batch = self._next_batch(pipeline)
        holds_more = self._inbox.queued_bytes > sum(call.size for call, _ in batch) or self._oldest_in_flight()
        before = pipeline.bytes_written
        try:
            with self._presence.updated(pipeline.database, holds_work=bool(holds_more)) as report:
                requests = [parsed for _, parsed in batch]
                # A failure may have come after the commit, or have lost only its answer.
                fingerprints = [storage.fingerprint_of(each.turn) for each in requests] if is_retry else None
                verdicts = pipeline.record(requests, self._gaps.values(), unless_stored=fingerprints, also=report)
        except Exception as error:
            self._set_aside([call for call, _ in batch], error)
            return
        self._is_durable = False
        self._gaps = {}
        self._cap.note_written(len(batch), pipeline.bytes_written - before)
        for (call, parsed), verdict in zip(batch, verdicts, strict=True):
            if call.refusal:
                self.note(Drop.of(call, "usage_only", call.refusal))
            if verdict is not None and not parsed.turn.reply.is_pending:
                with guarded:
                    call.host.tell(call, verdict, parsed, pipeline.public_section)
        self._inbox.release([call for call, _ in batch])

    def _set_aside(self, calls: list[HostCall], error: Exception) -> None:
        """Raises `error` if it is the store's. Otherwise the batch is tried again singly, to find the call at fault."""
        is_stores_fault = isinstance(error, StoreError) and not isinstance(error, RowRefused)
        if is_stores_fault or len(calls) != 1:
            self.waiting.extendleft(reversed(calls))
            if is_stores_fault or not calls:
                raise error
            self._one_by_one = len(calls)
        elif isinstance(error, RowRefused):
            self._discard(calls[0], "dropped", "the store refused this turn")
        else:
            self._give_up(calls[0], error)

    def _next_batch(self, pipeline: Pipeline) -> list[tuple[HostCall, Parsed]]:
        batch: list[tuple[HostCall, Parsed]] = []
        size, most = 0, 1 if self._one_by_one else MAX_BATCH
        self._one_by_one = max(0, self._one_by_one - 1)
        while self.waiting and len(batch) < most and size < MAX_BATCH_BYTES:
            call = self.waiting.popleft()
            try:
                if parsed := self._parsed(pipeline, call):
                    batch.append((call, parsed))
                    size += call.size
                else:
                    self._inbox.release([call])
            except Unreadable as error:
                self._discard(call, "dropped" if call.refusal == QUEUE_FULL else "unreadable", str(error))
            except Exception as error:
                self._give_up(call, error)
            self._expect_progress()
        return batch

    def _parsed(self, pipeline: Pipeline, call: HostCall) -> Parsed | None:
        """Raises `Unreadable`, unless the response tells what the call cost."""
        try:
            return pipeline.parse(call.exchange())
        except Unreadable as error:
            parsed = pipeline.parse(call.usage_only()) if call.endpoint.dialect else None
            if parsed and parsed.turn.usage.input is not None:
                call.refusal = str(error)
                return parsed
            is_named = call.refusal or b'"model"' in call.body or (parsed and parsed.turn.model)
            if is_named or not 200 <= call.status < 300:
                raise
            return None  # another service, whose path is like a provider's, has accepted it

    def _give_up(self, call: HostCall, error: Exception) -> None:
        swallow(error)
        self.note(Drop.of(call, "unreadable", _OUR_FAULT))
        self._inbox.release([call], is_lost=True)

    def _discard(self, call: HostCall, kind: GapKind, reason: str) -> None:
        self.note(Drop.of(call, kind, reason))
        self._inbox.release([call], is_lost=kind == "dropped")

    def note(self, drop: Drop) -> None:
        """Adds to a gap, which is stored with the next batch."""
        kind, reason, when, folder = drop.kind, drop.reason, drop.time, drop.folder or ""
        if kind in ("dropped", "unreadable"):
            with guarded:
                drop.host.tell_gap(kind, drop.settings)
        key = kind, reason, folder, int(when // 60)
        if key not in self._gaps and len(self._gaps) >= _MAX_GAPS:  # a store that never comes back
            key = next((other for other in reversed(self._gaps) if other[:3] == key[:3]), key)
        old = self._gaps.get(key) or Gap(kind, reason, 0, when, when)
        self._gaps[key] = Gap(kind, reason, old.requests + 1, min(old.first_at, when), max(old.last_at, when), folder)

    def _fail(self, error: Exception) -> None:
        now = time.monotonic()
        if self._fault is None:
            self._failing_since = now
        self._fault = error
        self._retry_at = now + min(_MAX_BACKOFF_SECONDS, 0.05 + (now - self._failing_since) / 4)
        is_brief_wait = isinstance(error, StoreBusy) and now - self._failing_since <= _BRIEF_FAULT_SECONDS
        for host in () if is_brief_wait else {call.host for call in self.waiting} - self.warned:
            self.warned.add(host)
            host.warn(f"breakwatch cannot record: {error}. Your requests are not affected.")
        while self.waiting and now - self.waiting[0].started - (self.waiting[0].duration or 0) > PATIENCE_SECONDS:
            self._discard(self.waiting.popleft(), "dropped", "the store could not be written")

    def make_durable(self) -> None:
        """So that what is stored would outlast a power cut."""
        if self._pipeline is not None and not self._is_durable:
            self._pipeline.database.make_durable()
            self._is_durable = True

    def wind_up_pruning(self) -> None:
        if self._pipeline is not None:
            self._expect_progress()
            with suppress(StoreError):  # the next process to prune starts the sweep again
                self._cap.wind_up(self._pipeline.database)
            self._progressed_at = min(self._progressed_at, time.monotonic())

    def close(self) -> None:
        """The store opens again when it is next needed."""
        if self._pipeline is not None:
            self._pipeline.database.close()
