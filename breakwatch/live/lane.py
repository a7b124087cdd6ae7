"""The calls bound for one store: writing them in batches, waiting out a fault, and keeping the store under its cap."""

import math
import time
from collections import deque
from collections.abc import Iterator
from typing import Protocol

from breakwatch import telemetry
from breakwatch.capture.call import Call
from breakwatch.exchange import Unreadable
from breakwatch.guard import log, swallow
from breakwatch.live.outlets import Outlets
from breakwatch.pipeline import MAX_BATCH, MAX_BATCH_BYTES, Entrant, Pipeline
from breakwatch.rulefile import RuleFileError
from breakwatch.settings import Settings
from breakwatch.storage.engines import StoreBusy, StoreError
from breakwatch.storage.retention import Pruning
from breakwatch.storage.rows import Gap

PATIENCE_SECONDS = 60  # how long calls wait in the queue for a store that is failing
_MAX_BACKOFF_SECONDS = 2
_QUIET_LOCK_SECONDS = 10  # a shorter wait for other writers is not worth a warning
_PAUSE_SECONDS = 0.0001  # hands the interpreter to the host, which would otherwise wait 5 ms for it
_PRUNE_PAUSE_SECONDS = 0.02
_PRUNE_TO = 0.8
_CHECKS_PER_CAP = 50
_TURN_BYTES = 1500  # what a turn adds beyond its content
_MAX_GAPS = 1000
_OUR_FAULT = "an internal error of breakwatch"


class Release(Protocol):
    def __call__(self, size: int, *, lost: bool = False) -> None: ...


class Lane:
    def __init__(self, settings: Settings, outlets: Outlets, release: Release) -> None:
        self.waiting: deque[Call] = deque()
        self.is_locked_out = False
        self._settings, self._outlets, self._release = settings, outlets, release
        self._pipeline: Pipeline | None = None
        self._gaps: dict[tuple[str, str, int], Gap] = {}
        self._failing_since: float | None = None
        self.has_warned = False
        self._retry_at = 0.0
        self._one_by_one = 0
        self._pruning: Iterator[None] | None = None
        self._cap = settings.max_store_mb * 2**20
        self._unchecked_bytes = math.inf

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self._gaps)

    @property
    def due(self) -> float:
        return self._retry_at if self.has_work or self._pruning else math.inf

    def step(self) -> bool:
        """One transaction's worth. True if the next should follow at once."""
        try:
            pipeline = self._pipeline = self._pipeline or Pipeline(self._settings)
            if self._failing_since is not None:
                pipeline.record([])  # cheaper than reading a batch that cannot be stored
            if self.has_work:
                self._write(pipeline)
            self._failing_since, self.has_warned, self.is_locked_out, self._retry_at = None, False, False, 0
            self._keep_under_cap(pipeline)
        except (StoreError, RuleFileError) as error:
            self._fail(error)
            return False
        except Exception as error:
            swallow(error)
            self.has_warned = True
            self._fail(error)
            return False
        return self.has_work

    def _write(self, pipeline: Pipeline) -> None:
        batch = self._next_batch(pipeline)
        before = pipeline.bytes_written
        try:
            # After a failure, a commit may have gone through with only its answer lost.
            pipeline.record(
                [entrant for _, entrant in batch], self._gaps.values(), skip_known=self._failing_since is not None
            )
        except StoreError:
            self.waiting.extendleft(call for call, _ in reversed(batch))
            raise
        except Exception as error:
            if not batch:
                raise
            if len(batch) == 1:
                swallow(error)
                self._discard(batch[0][0], "unreadable", _OUR_FAULT)
            else:  # so that one request that we cannot judge does not take the others with it
                self._one_by_one = len(batch)
                self.waiting.extendleft(call for call, _ in reversed(batch))
            return
        for gap in self._gaps.values():
            self._outlets.tell_gap(gap)
        self._gaps = {}
        self._unchecked_bytes += pipeline.bytes_written - before + len(batch) * _TURN_BYTES
        for call, entrant in batch:
            self._release(call.size)
            if entrant.verdict is not None:
                self._outlets.tell(entrant.verdict, entrant, call.settings)

    def _next_batch(self, pipeline: Pipeline) -> list[tuple[Call, Entrant]]:
        batch: list[tuple[Call, Entrant]] = []
        size, most = 0, 1 if self._one_by_one else MAX_BATCH
        self._one_by_one = max(0, self._one_by_one - 1)
        while self.waiting and len(batch) < most and size < MAX_BATCH_BYTES:
            call = self.waiting.popleft()
            try:
                exchange = call.exchange()
                exchange.traceparent = telemetry.traceparent_of(call.span)
                if entrant := pipeline.read(exchange):
                    batch.append((call, entrant))
                    size += call.size
                else:
                    self._release(call.size)
            except Unreadable as error:
                self._discard(call, "unreadable", str(error))
            except Exception as error:
                swallow(error)
                self._discard(call, "unreadable", _OUR_FAULT)
            time.sleep(_PAUSE_SECONDS)
        return batch

    def _discard(self, call: Call, kind: str, reason: str) -> None:
        self._note(kind, reason, call.time)
        self._release(call.size, lost=kind == "dropped")

    def note_drop(self, reason: str, when: float) -> None:
        self._note("dropped", reason, when)

    def _note(self, kind: str, reason: str, when: float) -> None:
        key = kind, reason, int(when // 60)
        if key not in self._gaps and len(self._gaps) >= _MAX_GAPS:  # a store that never comes back
            key = next((other for other in reversed(self._gaps) if other[:2] == key[:2]), key)
        old = self._gaps.get(key) or Gap(kind, reason, 0, when, when)
        self._gaps[key] = Gap(kind, reason, old.requests + 1, min(old.first_at, when), max(old.last_at, when))

    def _fail(self, error: Exception) -> None:
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        self._pruning, self.is_locked_out = None, isinstance(error, StoreBusy)
        self._retry_at = now + min(_MAX_BACKOFF_SECONDS, 0.05 + (now - self._failing_since) / 4)
        if not self.has_warned and (not self.is_locked_out or now - self._failing_since > _QUIET_LOCK_SECONDS):
            self.has_warned = True
            log.warning("breakwatch cannot record: %s. Your requests are not affected.", error)
        while self.waiting and now - self.waiting[0].started - (self.waiting[0].duration or 0) > PATIENCE_SECONDS:
            self._discard(self.waiting.popleft(), "dropped", "the store could not be written")

    def _keep_under_cap(self, pipeline: Pipeline) -> None:
        if self._pruning is None and self._unchecked_bytes > self._cap / _CHECKS_PER_CAP:
            self._unchecked_bytes = 0
            if pipeline.database.size() > self._cap:
                self._pruning = Pruning(pipeline.database, max_bytes=self._cap * _PRUNE_TO).steps()
        if self._pruning is not None:
            if next(self._pruning, False) is False:
                self._pruning = None
            self._retry_at = time.monotonic() + _PRUNE_PAUSE_SECONDS

    def close(self) -> None:
        if self._pipeline is not None:
            self._pipeline.database.close()
