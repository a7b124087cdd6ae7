"""A gate against cache regressions, for your own tests.

with breakwatch.testing.watch() as watched:
    run_agent()
watched.assert_no_breaks()
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from breakwatch.analysis.evidence import evidence_of
from breakwatch.analysis.gate import Gate
from breakwatch.analysis.source.search import Project
from breakwatch.analysis.store import Store
from breakwatch.core import settings
from breakwatch.core.exchange import Exchange, Unreadable
from breakwatch.core.verdict import Verdict
from breakwatch.core.words import counted, visible
from breakwatch.present.finding import explanation
from breakwatch.present.style import plain
from breakwatch.providers import Usage
from breakwatch.runtime import api
from breakwatch.runtime.intake import Destination, intake
from breakwatch.runtime.pipeline import Pipeline
from breakwatch.sources.live import Call

__all__ = ["Watch", "watch"]

_MAX_EXPLAINED = 3
_NOTHING_SEEN = (
    "breakwatch saw no request to a model, so this check proves nothing. "
    "Mock the HTTP transport or the server, not the SDK's methods."
)


class Watch:
    """What `watch()` gives. It can be read inside the block or after it."""

    def __init__(self, collector: "_Collector") -> None:
        self._collector = collector

    @property
    def verdicts(self) -> list[Verdict]:
        """One for each finished request, in the order they started."""
        return self._collector.judged().verdicts

    def assert_no_breaks(self) -> None:
        """Fails if a request lost cache avoidably, or if none could be judged."""
        __tracebackhide__ = True
        if complaint := self._collector.judged().complaint():
            raise AssertionError(complaint)


@contextmanager
def watch(*, ignore: Iterable[str] = ()) -> Iterator[Watch]:
    """Collects the requests of every client in the process, in memory. Nothing is stored, logged or exported.

    `ignore` adds causes and sections to those that `configure` ignores.
    """
    current = settings.current()
    ignored = current.ignore | settings.checked("ignore", ignore)
    collector = _Collector(replace(current, db=settings.MEMORY, content="text", ignore=ignored), intake.destination)
    was_installed = api.is_installed()
    api.install()
    try:
        with intake.redirected(collector):
            yield Watch(collector)
    finally:
        if not was_installed:
            api.uninstall()


class _Judged:
    def __init__(self, chosen: settings.Settings, calls: list[Call], *, trusts_usage: bool = True) -> None:
        self.calls = calls
        self.pipeline = Pipeline(chosen)
        by_turn: dict[int | None, Verdict] = {}  # a background request is judged again when its response is fetched
        self._unreadable: list[str] = []
        for call in calls:
            try:
                parsed = self.pipeline.parse(call.exchange())
            except Unreadable as error:
                self._unreadable.append(str(error))
                continue
            if parsed is not None:
                if not trusts_usage:
                    parsed = replace(parsed, turn=parsed.turn.but(reply=replace(parsed.turn.reply, usage=Usage())))
                by_turn |= {each.turn: each for each in self.pipeline.record([parsed]) if each}
        self.verdicts = list(by_turn.values())
        self._gate = Gate(chosen.ignore)
        self._broken = [each for each in self.verdicts if self._gate.count(each).avoidable]

    @property
    def may_be_stubbed(self) -> bool:
        """Whether the usage may be a mock's, which would hide every break: nothing was cached, and nothing lost."""
        figures = [each.tokens for each in self.verdicts]
        return (
            any(each.input is not None for each in figures)
            and not any(each.read or each.write for each in figures)
            and not self._broken
        )

    def complaint(self) -> str | None:
        if self._broken:
            return self._explained(self._broken)
        if self._unreadable:
            return f"breakwatch could not read {counted(len(self._unreadable), 'request')}: {self._unreadable[0]}."
        if not self.verdicts:
            return _NOTHING_SEEN
        if self._gate.proves_nothing:
            return "Every request that breakwatch saw had failed, so this check proves nothing."
        if {finding.cause for each in self.verdicts for finding in each.findings} == {"below_minimum"} and not any(
            each.status == "hit" for each in self.verdicts
        ):
            return "The prompts were too short to be cached, so this check proves nothing. Use the real system prompt."
        return None

    def _explained(self, broken: list[Verdict]) -> str:
        store = Store(self.pipeline.database, self.pipeline.tables)
        project = Project()
        parts = [f"{len(broken):,} of {counted(len(self.verdicts), 'request')} lost prompt cache."]
        for stored in store.queries.turns([each.turn or 0 for each in broken[:_MAX_EXPLAINED]]).values():
            finding = plain(explanation(stored.verdict, evidence_of(store, stored, project)))
            parts.append(f"Request {stored.id}, in {visible(stored.verdict.conversation or '')}:\n{finding}")
        if rest := broken[_MAX_EXPLAINED:]:
            parts.append(f"… and {len(rest):,} more.")
        return "\n\n".join(parts)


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

    def judged(self) -> _Judged:
        with self._lock:
            finished = [call for call in list(self._calls) if call.duration is not None]
            if self._judged is None or self._judged.calls != finished:
                self._judged = _Judged(self._settings, finished)
                if self._judged.may_be_stubbed:
                    self._judged = _Judged(self._settings, finished, trusts_usage=False)
            return self._judged

    def preview(self, exchange: Exchange) -> Verdict:
        return self.judged().pipeline.preview(exchange)
