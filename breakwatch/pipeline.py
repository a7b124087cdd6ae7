"""The one path from an exchange to a stored verdict. Live capture, `import` and `check` all take it."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec

from breakwatch import prices, rulefile
from breakwatch.detector import findings
from breakwatch.detector.blocks import Item, key_of
from breakwatch.detector.cache import Entry
from breakwatch.detector.dialects.base import label
from breakwatch.detector.judge import judge
from breakwatch.detector.reader import Reader, Reading
from breakwatch.detector.sections import Section
from breakwatch.detector.turn import History, Turn
from breakwatch.exchange import Exchange, Unreadable
from breakwatch.settings import Settings
from breakwatch.storage import retention
from breakwatch.storage.database import LOCK_WAIT_SECONDS, Database
from breakwatch.storage.queries import Queries
from breakwatch.storage.rows import Gap
from breakwatch.storage.writer import Judged, Writer
from breakwatch.verdict import Verdict, conversation_name, moment_of, trace_id_of

MAX_BATCH = 50  # turns in a transaction, during which other writers wait
MAX_BATCH_BYTES = 16 * 2**20


@dataclass(slots=True)
class Entrant:
    """An exchange that has been read, and waits to be judged."""

    exchange: Exchange
    reading: Reading
    fingerprint: int  # the same for the same exchange, however it was written down
    verdict: Verdict | None = None  # stays None if the store had the exchange already


class Pipeline:
    def __init__(self, settings: Settings, *, create: bool = True, patience: float = LOCK_WAIT_SECONDS) -> None:
        self.settings = settings
        self.tables = rulefile.load(settings.rules)
        self.database = Database(settings.location, create=create, patience=patience)
        self._keeps_text = settings.keeps_text
        self._reader = Reader(self.tables.rules, keeps_text=self._keeps_text)
        self._writer = Writer(self.database, self.tables.rules, self._reader.known, keeps_text=self._keeps_text)
        self._unsaved_cap = settings.max_store_mb

    def open(self) -> None:
        if not self.database.is_open:
            with self.database.transaction():
                pass

    @property
    def bytes_written(self) -> int:
        return self._writer.bytes_written

    def read(self, exchange: Exchange) -> Entrant | None:
        """Needs no store. None if the request asks for no text. Raises `Unreadable`."""
        reading = self._reader.read(exchange)
        return Entrant(exchange, reading, _fingerprint(reading.turn)) if reading else None

    def record(
        self,
        entrants: Sequence[Entrant],
        gaps: Iterable[Gap] = (),
        *,
        skip_known: bool = False,
        also: Callable[[], None] = lambda: None,
    ) -> None:
        """Judges and stores them in order, in one transaction. Raises `StoreError`, and may then be called again."""
        writer, now = self._writer, time.time()
        verdicts: list[tuple[Entrant, Verdict]] = []
        with writer.batch():
            writer.add_gaps(gaps)
            also()
            if self._unsaved_cap is not None:
                retention.set_cap(self.database, self._unsaved_cap)
            known = writer.already_stored([each.fingerprint for each in entrants]) if skip_known else set()
            filed: list[int] = []
            for entrant in entrants:
                if entrant.fingerprint not in known:
                    judged = self._judge_new(entrant, writer.next_id(), now)
                    writer.add(entrant.exchange, entrant.reading, judged, entrant.fingerprint, now)
                    filed += judged.judgement.anchors
                    verdicts.append((entrant, judged.verdict))
            writer.reading = None
            for orphan in writer.adopt_orphans(filed) if filed else ():
                self._judge_again(orphan, now)
        self._unsaved_cap = None
        for entrant, verdict in verdicts:
            entrant.verdict = verdict

    def preview(self, exchange: Exchange) -> Verdict:
        if (entrant := self.read(exchange)) is None:
            raise Unreadable("the request asks for no text")
        with self.database.transaction():
            self._writer.refresh()
            try:
                judged = self._judge_new(entrant, 0, time.time())
                if parent := judged.judgement.parent:  # its usage shows how far off our estimates are for this text
                    entrant.reading.turn.scale = parent.turn.size / (parent.turn.layout.weight or 1)
                    judged = self._judge_new(entrant, 0, time.time())
            finally:
                self._writer.reading = None
        is_named = judged.turn.label or judged.turn.thread
        return replace(judged.verdict, turn=None, conversation=judged.verdict.conversation if is_named else None)

    def _judge_new(self, entrant: Entrant, turn_id: int, now: float) -> Judged:
        self._writer.reading, exchange = entrant.reading, entrant.exchange
        turn = entrant.reading.turn.as_sent(turn_id)
        trace_id = trace_id_of(entrant.reading.traceparent)
        return self._judge(turn, self._writer, now, label(exchange.service), label(exchange.release), trace_id)

    def _judge_again(self, turn_id: int, now: float) -> None:
        """Its parent has arrived from another process."""
        stored, row = self._writer.load(turn_id), Queries(self.database).turn(turn_id)
        if stored is not None and row is not None:
            history, old = _Before(self._writer, stored), row.verdict
            judged = self._judge(stored.as_sent(turn_id), history, now, old.service, old.release, old.trace_id)
            if judged.verdict.parent not in (None, old.parent):
                self._writer.correct(judged, stored.thread)

    def _judge(
        self, turn: Turn, history: History, now: float, service: str | None, release: str | None, trace_id: str | None
    ) -> Judged:
        judgement = judge(turn, history)
        found, tokens = judgement.findings, judgement.tokens
        if not self._keeps_text:
            found = tuple(replace(finding, before=None, after=None) for finding in found)
        input_usd = lost_usd = None
        if tokens.reusable is not None and tokens.lost is not None and (price := self.tables.prices.of(turn, now)):
            input_usd, lost_usd = (round(usd, 9) for usd in prices.costs(turn, price, tokens.reusable, tokens.lost))
        verdict = Verdict(
            turn=turn.id,
            parent=judgement.parent.turn.id if judgement.parent else None,
            conversation=conversation_name(turn.label, turn.thread),
            time=moment_of(turn.time),
            provider=turn.rules.provider,
            model=turn.model,
            response_id=turn.reply.id,
            trace_id=trace_id,
            service=service,
            release=release,
            static_hash=turn.layout.static_hash,
            status=judgement.status,
            evidence=judgement.evidence,
            tokens=tokens,
            lost_usd=lost_usd,
            findings=found,
            provider_reason=turn.reply.miss_reason,
            provider_agrees=findings.provider_agrees(turn.reply.miss_reason, found),
        )
        return Judged(turn, judgement, verdict, input_usd)


def _fingerprint(turn: Turn) -> int:
    context = msgspec.structs.replace(turn.context, shown={})
    facts = context, turn.reply, turn.time and round(turn.time, 3), turn.label, sorted(turn.layout.markers.items())
    return key_of(turn.layout.digests, key_of(msgspec.msgpack.encode(facts)))


class _Before:
    """A history without the cache entries that a stored turn and its successors wrote."""

    def __init__(self, history: History, turn: Turn) -> None:
        self._history, self._time = history, turn.time
        self.anchors, self.turn, self.dropped_between = history.anchors, history.turn, history.dropped_between
        self._own = {turn.layout.prefix.key(turn.layout.reach)} if turn.time is None else set()

    def sections(self, item: Item) -> Sequence[Sequence[Section]]:
        return self._history.sections(item)

    def entries(self, keys: Sequence[int]) -> Mapping[int, Entry]:
        return {
            key: entry
            for key, entry in self._history.entries(keys).items()
            if key not in self._own and (self._time is None or entry.written is None or entry.written < self._time)
        }
