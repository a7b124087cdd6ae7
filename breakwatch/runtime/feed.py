"""For the commands that import: stores what it is given, exports the verdicts, and keeps to the size cap."""

from collections.abc import Callable, Iterable, Iterator

from breakwatch import telemetry
from breakwatch.core.settings import Settings
from breakwatch.runtime import importer
from breakwatch.runtime.cap import CapKeeper
from breakwatch.runtime.pipeline import Pipeline
from breakwatch.sources.files import Logged, Problem


class Feed:
    def __init__(self, settings: Settings, patience: float) -> None:
        self.pipeline = Pipeline(settings, patience=patience)
        self._cap = CapKeeper()
        self._signals = telemetry.exported_signals()

    def add(
        self, entries: Iterable[Logged | Problem], on_problem: Callable[[Problem], None], *, is_in_order: bool = False
    ) -> Iterator[importer.Imported]:
        """Raises `StoreError`."""
        pipeline, signals = self.pipeline, self._signals
        before, turns = pipeline.bytes_written, 0
        for each in importer.ingest(pipeline, entries, on_problem, is_in_order=is_in_order):
            if each.verdict and each.request:
                turns += 1
                if signals and not each.request.turn.reply.is_pending:
                    signals.emit(
                        telemetry.event_of(each.verdict, each.request, pipeline.settings, pipeline.public_section)
                    )
            yield each
        self._cap.note_written(turns, pipeline.bytes_written - before)

    def keep_under_cap(self) -> None:
        self._cap.step(self.pipeline.database)
        while self._cap.is_pruning:
            self._cap.step(self.pipeline.database)
