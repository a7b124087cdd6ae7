"""The one path from an exchange to a stored verdict. Live capture, `import` and `check` all take it."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from breakwatch import storage
from breakwatch.core.exchange import Exchange, Provenance, Unreadable
from breakwatch.core.settings import Settings
from breakwatch.core.verdict import Verdict
from breakwatch.detector import Judgement, Parsed, Parser, Texts, Turn, judge, price_of, shows_more
from breakwatch.providers import tables
from breakwatch.storage import (
    LOCK_WAIT_SECONDS,
    Batch,
    Corrections,
    Database,
    Gap,
    HistoryBefore,
    StoredHistory,
    Writer,
)

MAX_BATCH = 50  # turns in a transaction, during which other writers wait
MAX_BATCH_BYTES = 16 * 2**20


class Pipeline:
    def __init__(self, settings: Settings, *, create: bool = True, patience: float = LOCK_WAIT_SECONDS) -> None:
        self.settings = settings
        self.tables = tables.load(settings.rules)
        self.database = Database(settings.location, create=create, patience=patience)
        self._parser = Parser(self.tables.rules, keeps_text=settings.keeps_text)
        self._history = StoredHistory(self.database, self.tables.rules, self._parser.remembered)
        self._texts = Texts(self._history)
        self._writer = Writer(self._history)
        self._unsaved_cap = settings.max_store_mb

    def open(self) -> None:
        if not self.database.is_open:
            with self.database.transaction():
                pass

    @property
    def bytes_written(self) -> int:
        return self._writer.bytes_written

    def parse(self, exchange: Exchange) -> Parsed | None:
        """Needs no store. None if the request asks for no text. Raises `Unreadable`."""
        return self._parser.parse(exchange)

    def record(
        self,
        requests: Sequence[Parsed],
        gaps: Iterable[Gap] = (),
        *,
        unless_stored: Sequence[int] | None = None,
        also: Callable[[], None] = lambda: None,
    ) -> list[Verdict | None]:
        """Judges and stores them in order, in one transaction. Raises `StoreError`, and may then be called again.

        `unless_stored` has a fingerprint for each. One that the store has already is skipped, and gets no verdict.
        `also` runs inside the transaction.
        """
        fingerprints = unless_stored or [storage.fingerprint_of(parsed.turn) for parsed in requests]
        verdicts: list[Verdict | None] = []
        fuller: list[tuple[Turn, Parsed]] = []
        now = time.time()
        with self._writer.transaction() as batch:
            self._writer.add_gaps(gaps)
            also()
            if self._unsaved_cap is not None:
                storage.set_cap(self.database, self._unsaved_cap)
            stored = self._writer.already_stored(unless_stored) if unless_stored else set()
            for parsed, fingerprint in zip(requests, fingerprints, strict=True):
                if fingerprint in stored or parsed.exchange.is_retrieval:
                    verdicts.append(None)
                    continue
                turn = batch.next_in_line(parsed.turn)
                if other := batch.other_record_of(turn):
                    if shows_more(turn, other):
                        fuller.append((_in_place_of(other, turn), parsed))
                    batch.file_in_session(other, like=turn)
                    verdicts.append(None)
                    continue
                judgement = self._judge(turn, batch, now, parsed)
                stored.update([fingerprint] if turn.view else [])
                batch.add(parsed, judgement, fingerprint)
                verdicts.append(judgement.verdict)
            self._writer.add(batch, now)
            written = batch.emptied()
            corrections = Corrections(batch, self._writer.contents)
            for index, parsed in enumerate(requests):
                if parsed.exchange.is_retrieval and (completed := self._completed_by(parsed.turn)):
                    corrections.complete(judgement := self._judge(completed, written, now))
                    verdicts[index] = judgement.verdict
            for turn, parsed in fuller:
                corrections.complete(self._judge(turn, written, now, parsed), parsed)
            corrections.make(lambda turn: self._judge(turn, written, now))
        self._unsaved_cap = None
        return verdicts

    def already_stored(self, fingerprints: Sequence[int]) -> set[int]:
        with self.database.transaction():
            return self._writer.already_stored(fingerprints)

    def _completed_by(self, retrieval: Turn) -> Turn | None:
        """The stored turn that was waiting for this reply, with the reply."""
        reply = retrieval.reply
        turn = self._history.with_response(reply.id) if reply.id else None
        if turn is None or turn.usage.input is not None:
            return None
        return turn.but(reply=reply, rules=turn.rules.as_shown_by(reply.usage))

    def preview(self, exchange: Exchange) -> Verdict:
        if (parsed := self.parse(exchange)) is None:
            raise Unreadable("the request asks for no text")
        with self.database.transaction():
            batch = Batch(self._history, self._history.refresh())
            turn = batch.next_in_line(parsed.turn)
            judgement = self._judge(turn, batch, time.time(), parsed)
            if parent := judgement.parent:  # its usage shows how far off our estimates are for this text
                scaled = turn.but(scale=parent.turn.size / (parent.turn.layout.estimate or 1))
                judgement = self._judge(scaled, batch, time.time(), parsed)
        has_name = turn.provenance.conversation or judgement.turn.thread != turn.id
        return replace(judgement.verdict, turn=None, conversation=judgement.verdict.conversation if has_name else None)

    def _judge(self, turn: Turn, batch: Batch, now: float, parsed: Parsed | None = None) -> Judgement:
        texts = Texts(batch, parsed, like=self._texts)
        judgement = judge(turn, HistoryBefore(batch, turn), texts, price_of(turn, self.tables.prices, now))
        if self.settings.keeps_text or not judgement.verdict.findings:
            return judgement
        without_text = tuple(replace(each, before=None, after=None) for each in judgement.verdict.findings)
        return replace(judgement, verdict=replace(judgement.verdict, findings=without_text))


def _in_place_of(old: Turn, new: Turn) -> Turn:
    """It takes the old record's place in time, and the labels that only that one has."""
    labels = Provenance._make(own or theirs for own, theirs in zip(new.provenance, old.provenance, strict=True))
    return new.but(id=old.id, time=old.time, filed_at=old.filed_at, provenance=labels)
