"""Takes a recording through the pipeline, in the order in which its requests started."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from cachetools import FIFOCache

from breakwatch import storage
from breakwatch.core.exchange import Unreadable
from breakwatch.core.verdict import Verdict
from breakwatch.detector import Parsed, response_identity
from breakwatch.runtime.pipeline import MAX_BATCH, MAX_BATCH_BYTES, Pipeline
from breakwatch.sources.files import Logged, Problem

# Logs are written as responses finish. A line that is further out of place than this finds its children late.
_WINDOW_LINES = 2000
_WINDOW_BYTES = 64 * 2**20


class Imported(NamedTuple):
    line: int
    request: Parsed
    verdict: Verdict | None  # None if the store had it already


def ingest(
    pipeline: Pipeline, entries: Iterable[Logged | Problem], on_problem: Callable[[Problem], None]
) -> Iterator[Imported]:
    """Each generation request, once it is stored."""
    lines: list[int] = []
    requests: list[Parsed] = []
    fingerprints: list[int] = []
    size, repeats = 0, Counter[int]()
    for line, parsed in _parsed(pipeline, entries, on_problem):
        # Equal lines with no response id are separate requests, and the same ones when the file is imported again.
        repeats[fingerprint := storage.fingerprint_of(parsed.turn)] += 1
        repeat = repeats[fingerprint]
        fingerprints.append(fingerprint if repeat == 1 else storage.repeat_fingerprint(fingerprint, repeat))
        lines.append(line)
        requests.append(parsed)
        size += len(parsed.exchange.request)
        if len(requests) == MAX_BATCH or size >= MAX_BATCH_BYTES:
            yield from map(Imported, lines, requests, pipeline.record(requests, unless_stored=fingerprints))
            lines, requests, fingerprints, size = [], [], [], 0
    yield from map(Imported, lines, requests, pipeline.record(requests, unless_stored=fingerprints))


def _parsed(
    pipeline: Pipeline, entries: Iterable[Logged | Problem], on_problem: Callable[[Problem], None]
) -> Iterator[tuple[int, Parsed]]:
    settings, responses = pipeline.settings, FIFOCache[int | None, bool](_WINDOW_LINES)
    for line, exchange in _in_start_order(entries, on_problem):
        given = exchange.provenance
        exchange.provenance = given._replace(
            service=given.service or settings.service, release=given.release or settings.release
        )
        try:
            parsed = pipeline.parse(exchange)
        except Unreadable as error:
            on_problem(Problem(line, str(error)))
            continue
        if parsed is None or (response := response_identity(parsed.turn)) in responses:
            continue
        if response is not None:
            responses[response] = True
        if parsed.turn.reply.is_unreadable:
            on_problem(Problem(line, "the response is neither JSON nor a stream of it, so the verdict is a prediction"))
        yield line, parsed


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
