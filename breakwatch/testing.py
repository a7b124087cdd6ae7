"""A gate against cache regressions, for your own tests.

with breakwatch.testing.watch() as watched:
    run_agent()
watched.assert_no_breaks()
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

from breakwatch.analysis.causes import evidence_of
from breakwatch.analysis.gate import Gate
from breakwatch.analysis.planning.planner import plans_of
from breakwatch.analysis.recordings import WaryPipeline
from breakwatch.analysis.source.search import Project
from breakwatch.analysis.steps import with_plans_fix, with_plans_fixes
from breakwatch.analysis.store import Store
from breakwatch.core import settings
from breakwatch.core.exchange import Exchange, Unreadable
from breakwatch.core.verdict import Verdict
from breakwatch.core.words import counted, visible
from breakwatch.present.finding import explanation
from breakwatch.present.style import plain
from breakwatch.runtime import api
from breakwatch.runtime.intake import Destination, intake
from breakwatch.sources.live import Call
from breakwatch.storage import StoredTurn

__all__ = ["Watch", "watch"]

_MAX_EXPLAINED = 3
_NOTHING_SEEN = "breakwatch saw no request to a model. Mock the HTTP transport or the server, not the SDK's methods."


class Watch:
    """What `watch()` gives. It can be read inside the block or after it."""

    def __init__(self, collector: "_Collector") -> None:
        self._collector = collector

    @property
    def verdicts(self) -> list[Verdict]:
        """One for each finished request, in the order they started."""
        return self._collector.judged().verdicts

    def assert_no_breaks(self) -> None:
        """Fails if a request lost cache avoidably, or if the requests cannot show that none did."""
        __tracebackhide__ = True
        if complaint := self._collector.judged().complaint(self._collector.unfinished):
            raise AssertionError(complaint)


@contextmanager
def watch(*, ignore: Iterable[str] = ()) -> Iterator[Watch]:
    """Collects the requests of every client in the process, in memory. Nothing is stored, logged or exported.

    `ignore` adds causes and sections to those that `configure` ignores.
    """
    current = settings.current()
    ignored = current.ignore | settings.checked("ignore", ignore)
    collector = _Collector(replace(current, ignore=ignored), intake.destination)
    was_installed = api.is_installed()
    try:
        with intake.redirected(collector):
            api.install()  # only now, or it would start a sidecar
            yield Watch(collector)
    finally:
        if not was_installed:
            api.uninstall()


class _Judged:
    def __init__(self, chosen: settings.Settings, calls: list[Call]) -> None:
        self.calls = calls
        self.pipeline = WaryPipeline(chosen)
        self._unreadable: list[str] = []
        for call in calls:
            try:
                if parsed := self.pipeline.parse(call.exchange()):
                    self.pipeline.record([parsed])
            except Unreadable as error:
                self._unreadable.append(str(error))
        recording, self._gate = self.pipeline.judged(), Gate(chosen.ignore)
        turns = list(self._gate.read(recording))
        self._plans_of = cache(plans_of)
        plans = partial(self._plans_of, recording.store)
        self.verdicts = [with_plans_fixes(stored.verdict, plans) for stored, _ in turns]
        self._broken = [(recording.store, stored) for stored, findings in turns if findings.avoidable]

    def complaint(self, unfinished: int) -> str | None:
        if self._broken:
            count = f"{len(self._broken):,} of {counted(len(self.verdicts), 'request')} lost prompt cache."
            return "\n\n".join([count, *self._explained(self._broken)])
        if doubt := self._doubt(unfinished):
            return "\n\n".join([f"This check proves nothing: {doubt}", *self._explained(self._gate.hidden)])
        return None

    def _doubt(self, unfinished: int) -> str | None:
        if self._unreadable:
            return f"breakwatch could not read {counted(len(self._unreadable), 'request')}: {self._unreadable[0]}."
        if unfinished:
            return f"{counted(unfinished, 'request')} had not finished. Read or close each response before you assert."
        return self._gate.doubt() if self.verdicts else _NOTHING_SEEN

    def _explained(self, broken: list[tuple[Store, StoredTurn]]) -> Iterator[str]:
        project = Project()
        for store, stored in broken[:_MAX_EXPLAINED]:
            verdict, plans = stored.verdict, self._plans_of(store)
            found = [with_plans_fix(evidence, verdict, plans) for evidence in evidence_of(store, stored, project)]
            finding = plain(explanation(verdict, found))
            yield f"Request {stored.id}, in {visible(verdict.conversation or '')}:\n{finding}"
        if rest := broken[_MAX_EXPLAINED:]:
            yield f"… and {len(rest):,} more."


class _Collector:
    """Judges on demand, so that requests which finish out of order are still judged in the order they started."""

    def __init__(self, chosen: settings.Settings, outer: Destination) -> None:
        self._settings, self._outer = chosen, outer
        self._calls: list[Call] = []
        self._judged: _Judged | None = None
        self._lock = threading.Lock()

    def take(self, call: Call) -> bool:
        self._calls.append(call)
        if isinstance(self._outer, _Collector):  # an outer watch sees what an inner one does
            return self._outer.take(call)
        call.on_finish.append(lambda call: None)
        return True

    @property
    def unfinished(self) -> int:
        return sum(call.duration is None for call in list(self._calls))

    def judged(self) -> _Judged:
        with self._lock:
            finished = [call for call in list(self._calls) if call.duration is not None]
            if self._judged is None or self._judged.calls != finished:
                self._judged = _Judged(self._settings, finished)
            return self._judged

    def preview(self, exchange: Exchange) -> Verdict:
        return self.judged().pipeline.believed.preview(exchange)
