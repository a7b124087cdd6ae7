"""Rewords the findings of a coding agent's turn for its user."""

from breakwatch.core.agents import left_to_vendor, with_habit
from breakwatch.detector.cache.judge.facts import Facts, Outcome
from breakwatch.detector.prompts.lineage.parents import Parent

_NEW_SESSION = ("expired", "unexplained", "provider_miss", "model_changed", "below_minimum", "no_cache")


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
        return outcome._replace(findings=[left_to_vendor(each, name) for each in outcome.findings])
    was_upgraded = turn.view is not None and turn.provenance.release != parent.turn.provenance.release
    reworded = [
        with_habit(each, name, was_upgraded=was_upgraded, is_sub_agent=bool(turn.context.agent))
        or (left_to_vendor(each, name) if turn.view else each)
        for each in outcome.findings
    ]
    return outcome._replace(findings=reworded)
