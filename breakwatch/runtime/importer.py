"""Takes a recording through the pipeline, in the order in which its requests started."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from cachetools import FIFOCache

from breakwatch import storage
from breakwatch.core.agents import AGENTS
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
    request: Parsed | None  # None if it was known to be stored without being parsed
    verdict: Verdict | None  # None if the store had it already

    @property
    def is_retrieval(self) -> bool:
        return self.request is not None and self.request.exchange.is_retrieval


def ingest(
    pipeline: Pipeline,
    entries: Iterable[Logged | Problem],
    on_problem: Callable[[Problem], None],
    *,
    is_in_order: bool = False,
) -> Iterator[Imported]:
    """Each generation request, once it is stored. With `is_in_order`, few are held back to be sorted."""
    repeats, responses = Counter[int](), FIFOCache[int | None, bool](_WINDOW_LINES)
    added: set[int | None] = set()
    for batch in _batches(_in_start_order(entries, on_problem, MAX_BATCH if is_in_order else _WINDOW_LINES)):
        named = [storage.view_fingerprint(each.exchange.view) for each in batch if each.exchange.view]
        stored = pipeline.already_stored(named) if named else set()
        exported = [entry.exchange.exported_row for entry in batch if entry.exchange.exported_row]
        # A turn that this import has added may resemble a later line, but is not its original.
        earlier = [row for row in exported if row[0] not in added]
        originals = storage.still_stored(pipeline.database, earlier) if earlier else set()
        lines, requests, fingerprints = [], [], []
        for line, exchange in batch:
            is_known_view = exchange.view is not None and storage.view_fingerprint(exchange.view) in stored
            if is_known_view or exchange.exported_row in originals:
                yield Imported(line, None, None)
                continue
            parsed = _parsed(pipeline, Logged(line, exchange), on_problem)
            if parsed is None or (response := response_identity(parsed.turn)) in responses:
                continue
            if response is not None:
                responses[response] = True
            fingerprint = storage.fingerprint_of(parsed.turn)
            if exchange.view is None:
                # Equal lines with no response id are separate requests, and the same ones in a second import.
                repeats[fingerprint] += 1
                if repeats[fingerprint] > 1:
                    fingerprint = storage.repeat_fingerprint(fingerprint, repeats[fingerprint])
            lines.append(line)
            requests.append(parsed)
            fingerprints.append(fingerprint)
        if requests:
            verdicts = pipeline.record(requests, unless_stored=fingerprints)
            added.update(verdict.turn for verdict in verdicts if verdict and exported)
            yield from map(Imported, lines, requests, verdicts)


def _batches(entries: Iterable[Logged]) -> Iterator[list[Logged]]:
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        size += len(entry.exchange.request)
        if len(batch) == MAX_BATCH or size >= MAX_BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _parsed(pipeline: Pipeline, entry: Logged, on_problem: Callable[[Problem], None]) -> Parsed | None:
    (line, exchange), settings = entry, pipeline.settings
    given = exchange.provenance
    is_transcript = exchange.view is not None and exchange.view.source in AGENTS  # it says where its agent ran
    exchange.provenance = given._replace(
        service=given.service or settings.service,
        release=given.release or settings.release,
        folder=given.folder if is_transcript and settings.db is None else settings.project,
    )
    try:
        parsed = pipeline.parse(exchange)
    except Unreadable as error:
        on_problem(Problem(line, str(error)))
        return None
    if parsed and parsed.turn.reply.is_unreadable:
        on_problem(Problem(line, "the response is neither JSON nor a stream of it, so the verdict is a prediction"))
    return parsed


def _in_start_order(
    entries: Iterable[Logged | Problem], on_problem: Callable[[Problem], None], lines: int
) -> Iterator[Logged]:
    window: list[tuple[float, int, Logged]] = []
    size, latest = 0, 0.0
    for index, entry in enumerate(entries):
        if isinstance(entry, Problem):
            on_problem(entry)
            continue
        latest = max(latest, entry.exchange.time or 0)
        heapq.heappush(window, (latest if entry.exchange.time is None else entry.exchange.time, index, entry))
        size += _size(entry)
        while len(window) > lines or size > _WINDOW_BYTES:
            first = heapq.heappop(window)[2]
            size -= _size(first)
            yield first
    while window:
        yield heapq.heappop(window)[2]


def _size(entry: Logged) -> int:
    """Items are shared between a conversation's requests, so only the newest two are this one's own."""
    exchange = entry.exchange
    own = sum(len(item) for items in (exchange.items or {}).values() for item in items[-2:])
    return len(exchange.request) + len(exchange.response) + own
