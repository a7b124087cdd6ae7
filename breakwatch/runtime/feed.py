"""For the commands that import: stores what it is given, exports the verdicts, and keeps to the size cap."""

from collections.abc import Callable, Iterable, Iterator

from breakwatch import telemetry
from breakwatch.core.settings import Settings
from breakwatch.runtime import importer
from breakwatch.runtime.cap import CapKeeper
from breakwatch.runtime.pipeline import Pipeline
from breakwatch.runtime.skimming import Skimmer
from breakwatch.sources.files import Logged, Problem


class Feed:
    def __init__(self, settings: Settings, patience: float) -> None:
        self.pipeline = Pipeline(settings, patience=patience)
        self._cap = CapKeeper()
        self._signals = telemetry.exported_signals()

    def add(
        self,
        entries: Iterable[Logged | Problem],
        on_problem: Callable[[Problem], None],
        *,
        is_in_order: bool = False,
        skims: bool = False,
        needs_verdicts: bool = True,
    ) -> Iterator[importer.Imported]:
        """Raises `StoreError`. If it `skims` transcripts, only `needs_verdicts` makes it give every steady call."""
        pipeline, signals = self.pipeline, self._signals
        skimmer = Skimmer(pipeline, shares_judgements=not (needs_verdicts or signals)) if skims else None
        before, turns = pipeline.bytes_written, pipeline.turns_added
        for imported in importer.ingest(pipeline, entries, on_problem, is_in_order=is_in_order, skimmer=skimmer):
            verdict, request = imported.verdict, imported.request
            if signals and verdict and request and not request.turn.reply.is_pending:
                signals.emit(telemetry.event_of(verdict, request, pipeline.settings, pipeline.public_section))
            yield imported
        self._cap.note_written(pipeline.turns_added - turns, pipeline.bytes_written - before)

    def keep_under_cap(self) -> None:
        self._cap.step(self.pipeline.database)
        while self._cap.is_pruning:
            self._cap.step(self.pipeline.database)
