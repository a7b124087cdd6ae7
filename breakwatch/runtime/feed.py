"""For the commands that import: stores what it is given, exports the verdicts, and keeps to the size cap."""

from collections.abc import Callable, Iterable, Iterator

from breakwatch import telemetry
from breakwatch.core.settings import Settings
from breakwatch.runtime import importer
from breakwatch.runtime.cap import CapKeeper
from breakwatch.runtime.pipeline import Pipeline
from breakwatch.sources.files import Logged, ReadProblem


class Feed:
    def __init__(self, settings: Settings, patience: float) -> None:
        self.pipeline = Pipeline(settings, patience=patience)
        self._cap = CapKeeper()
        self._signals = telemetry.exported_signals()

    def add(
        self, entries: Iterable[Logged | ReadProblem], on_problem: Callable[[ReadProblem], None]
    ) -> Iterator[importer.Imported]:
        """Raises `StoreError`."""
        return self._exported(importer.ingest(self.pipeline, entries, on_problem))

    def skim(self, transcripts: Iterable[importer.Input], *, needs_verdicts: bool) -> Iterator[importer.Imported]:
        """Raises `StoreError`. Only `needs_verdicts` makes it give every steady call."""
        shares = not (needs_verdicts or self._signals)
        return self._exported(importer.skim(self.pipeline, transcripts, shares_judgements=shares))

    def _exported(self, requests: Iterator[importer.Imported]) -> Iterator[importer.Imported]:
        pipeline, signals = self.pipeline, self._signals
        before, turns = pipeline.bytes_written, pipeline.turns_added
        for imported in requests:
            verdict, request = imported.verdict, imported.request
            if signals and verdict and request and not request.turn.reply.is_pending:
                signals.emit(telemetry.event_of(verdict, request, pipeline.settings, pipeline.public_section))
            yield imported
        self._cap.note_written(pipeline.turns_added - turns, pipeline.bytes_written - before)

    def keep_under_cap(self) -> None:
        self._cap.step(self.pipeline.database)
        while self._cap.is_pruning:
            self._cap.step(self.pipeline.database)
