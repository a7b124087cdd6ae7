"""Lists what came just before a coding agent's call, and gives the most telling of it to a loss with no proof."""

from collections.abc import Iterable
from dataclasses import replace

from breakwatch.core.exchange import SourceView
from breakwatch.core.leads import LONG_WAIT_SECONDS, UNPROVED, Lead
from breakwatch.detector.cache.judge.facts import Outcome
from breakwatch.detector.prompts.lineage.parents import Parent
from breakwatch.detector.prompts.parse.turn import Turn

_LARGE_GROWTH_TOKENS = 10_000
_IN_ORDER = tuple(each.value for each in Lead)


def events_before(turn: Turn, parent: Parent | None) -> list[str] | None:
    """The most telling first. None for a call that continues no transcript's session."""
    if parent is None or turn.view is None or not turn.context.client:
        return None
    earlier = parent.turn
    events = {Lead.NEW_VERSION} if turn.provenance.release != earlier.provenance.release else set()
    events |= set() if earlier.shows_cache else {Lead.UNCACHED}
    return events_of(turn.view, turn.size - earlier.size, turn.since(earlier), events)


def events_of(view: SourceView, growth: int, pause: float, others: Iterable[str] = ()) -> list[str]:
    """Lists what the source shows, what the figures show, and the `others`."""
    events = {*view.preceded_by, *others}
    if growth < 0 and view.event is None:
        events.add(Lead.SHRANK_AFTER_REASONING if Lead.AFTER_REASONING in events else Lead.SHRANK)
    if growth > _LARGE_GROWTH_TOKENS:
        events.add(Lead.LARGE_GROWTH)
    if pause > LONG_WAIT_SECONDS:
        events.add(Lead.PAUSE)
    return [event for event in _IN_ORDER if event in events] if events else []


def with_lead(outcome: Outcome, events: list[str] | None) -> Outcome:
    if not (events and outcome.findings):
        return outcome
    found = [replace(each, lead=events[0]) if each.cause in UNPROVED else each for each in outcome.findings]
    return outcome._replace(findings=found)
