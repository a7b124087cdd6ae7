"""Takes a recording through the pipeline, in the order in which its requests started."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from breakwatch.capture.logs.entry import Logged, Problem
from breakwatch.detector.blocks import key_of
from breakwatch.exchange import Unreadable
from breakwatch.pipeline import MAX_BATCH, MAX_BATCH_BYTES, Entrant, Pipeline

# Logs are written as responses finish. A line that is further out of place than this finds its children late.
_WINDOW_LINES = 2000
_WINDOW_BYTES = 64 * 2**20


def ingest(
    pipeline: Pipeline, entries: Iterable[Logged | Problem], on_problem: Callable[[Problem], None]
) -> Iterator[tuple[int, Entrant]]:
    """Each generation request with its line, once it is stored. It has no verdict if the store had it already."""
    batch: list[tuple[int, Entrant]] = []
    size, repeats = 0, Counter[int]()
    for line, exchange in _in_start_order(entries, on_problem):
        exchange.service = exchange.service or pipeline.settings.service
        exchange.release = exchange.release or pipeline.settings.release
        try:
            entrant = pipeline.read(exchange)
        except Unreadable as error:
            on_problem(Problem(line, str(error)))
            continue
        if entrant is None:
            continue
        # Equal lines in one file are separate requests, and the same ones when the file is imported again.
        repeats[entrant.fingerprint] += 1
        if (repeat := repeats[entrant.fingerprint]) > 1:
            entrant.fingerprint = key_of(str(repeat).encode(), entrant.fingerprint)
        batch.append((line, entrant))
        size += len(exchange.request)
        if len(batch) == MAX_BATCH or size >= MAX_BATCH_BYTES:
            pipeline.record([entrant for _, entrant in batch], skip_known=True)
            yield from batch
            batch, size = [], 0
    pipeline.record([entrant for _, entrant in batch], skip_known=True)
    yield from batch


def _in_start_order(entries: Iterable[Logged | Problem], on_problem: Callable[[Problem], None]) -> Iterator[Logged]:
    window: list[tuple[float, int, Logged]] = []
    size, latest = 0, 0.0
    for index, entry in enumerate(entries):
        if isinstance(entry, Problem):
            on_problem(entry)
            continue
        latest = max(latest, entry.exchange.time or 0)
        heapq.heappush(window, (latest if entry.exchange.time is None else entry.exchange.time, index, entry))
        size += _size(entry)
        while len(window) > _WINDOW_LINES or size > _WINDOW_BYTES:
            first = heapq.heappop(window)[2]
            size -= _size(first)
            yield first
    while window:
        yield heapq.heappop(window)[2]


def _size(entry: Logged) -> int:
    return len(entry.exchange.request) + len(entry.exchange.response)
