"""For a coding agent's turn: divides its findings between its user and its maker, and lists what came just before."""

from collections.abc import Iterable
from dataclasses import replace

from breakwatch.core.agents import advice_for_user
from breakwatch.core.exchange import SourceView
from breakwatch.core.leads import LONG_WAIT_SECONDS, UNPROVED, Lead
from breakwatch.core.verdict import Finding, with_terms
from breakwatch.detector.cache.judge.facts import Facts, Outcome
from breakwatch.detector.prompts.lineage.parents import Parent
from breakwatch.detector.prompts.parse.turn import Turn

_NEW_SESSION = ("expired", "unexplained", "provider_miss", "model_changed", "below_minimum", "no_cache")
_FACTS = ("server_edit", "below_minimum", "no_cache", "prompt_suggestion")  # their advice asks for no change of code
_LARGE_GROWTH_TOKENS = 10_000
_IN_ORDER = tuple(each.value for each in Lead)


def for_agents_user(outcome: Outcome, facts: Facts, parent: Parent | None) -> Outcome:
    """On the wire, a program built on an agent's SDK looks like the agent. So nothing there is left to the vendor."""
    turn, name = facts.turn, facts.turn.context.client
    if not name or not outcome.findings:
        return outcome
    if parent is None or parent.repeats_opening:
        if turn.view is None:
            return outcome
        has_own_cache = "prompt_cache_key" in turn.context.settings
        if has_own_cache or outcome.findings[0].cause in _NEW_SESSION:  # it had no reason to find a warm one
            return facts.nothing_lost()
        return outcome._replace(findings=[_left_to_vendor(finding, name) for finding in outcome.findings])
    was_upgraded = turn.view is not None and turn.provenance.release != parent.turn.provenance.release

    def for_user(finding: Finding) -> Finding:
        finding = with_terms(finding, agent=name, upgraded=was_upgraded, sub_agent=bool(turn.context.agent))
        is_users = finding.cause in _FACTS or "trait" in finding.terms or advice_for_user(finding) or turn.view is None
        return finding if is_users else _left_to_vendor(finding, name)

    return outcome._replace(findings=list(map(for_user, outcome.findings)))


def _left_to_vendor(finding: Finding, name: str) -> Finding:
    return replace(finding, avoidable=False, vendor=True, edit=None, terms={"agent": name})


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
    """Gives the most telling event to a loss that has no proof."""
    if not (events and outcome.findings):
        return outcome
    found = [replace(each, lead=events[0]) if each.cause in UNPROVED else each for each in outcome.findings]
    return outcome._replace(findings=found)
