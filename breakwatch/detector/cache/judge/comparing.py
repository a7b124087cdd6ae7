"""Chooses what to hold a turn against."""

from breakwatch.detector.cache.judge.attribution import attribute
from breakwatch.detector.cache.judge.facts import Facts, Outcome
from breakwatch.detector.cache.judge.offers.answer import of_answer
from breakwatch.detector.cache.judge.offers.figures import after_summary, beside_named_cache, of_figures
from breakwatch.detector.cache.judge.offers.parent import of_parent
from breakwatch.detector.cache.judge.offers.sibling import of_sibling, unjudged_repeats
from breakwatch.detector.prompts.lineage.keys import response_identity
from breakwatch.detector.prompts.lineage.parents import Parent
from breakwatch.detector.prompts.placement import AmongOpenings, Placed
from breakwatch.detector.prompts.workloads.templates import templates_of


def explain(facts: Facts, placed: Placed) -> tuple[Outcome, int | None]:
    """Also the id of the sibling that it was compared with, if it was."""
    turn, parent, among = facts.turn, placed.parent, placed.among
    if parent is None:
        if among and not (placed.lacks_held_history or turn.context.named_cache):
            return _against_workload(facts, among)
        # An agent's session starts cold. Any other call may repeat what cannot be seen.
        is_cold = turn.lacks_messages and bool(turn.context.client)
        return facts.nothing_lost(unjudged=0 if is_cold else turn.size - facts.read), None
    outcome = _against_parent(facts, parent)
    if among and parent.only_opens_like(turn) and not outcome.is_avoidable:
        in_workload, sibling = _against_workload(facts, among)
        if in_workload.findings:
            return in_workload, sibling
    return outcome, None


def _against_parent(facts: Facts, parent: Parent) -> Outcome:
    turn = facts.turn
    unjudged = facts.nothing_lost(unjudged=turn.size - facts.read)
    if not parent.is_comparable_with(turn):
        return attribute(facts, offer) if (offer := of_figures(facts, parent.turn)) else unjudged
    if turn.context.named_cache:
        outcome = attribute(facts, beside_named_cache(facts, parent))
        return outcome if outcome.findings else unjudged
    if parent.is_summarised:
        return attribute(facts, after_summary(facts, parent))
    has_same_id = turn.reply.id == parent.turn.reply.id
    if has_same_id and (key := response_identity(turn)) and key == response_identity(parent.turn):
        return facts.nothing_lost()  # one request that was recorded twice
    outcome = attribute(facts, of_parent(facts, parent))
    if not outcome.findings and (offer := of_answer(facts, parent)):
        return attribute(facts, offer)
    # A new conversation that happens to open like an old one had no reason to come in time, or by the same route.
    is_chance = parent.repeats_opening and any(each.cause in ("expired", "route_changed") for each in outcome.findings)
    return facts.nothing_lost() if is_chance else outcome


def _against_workload(facts: Facts, among: AmongOpenings) -> tuple[Outcome, int | None]:
    """Each kind of evidence of a template is tried, and the largest alarm stands."""
    closest = among.membership.closest
    found = [(facts.nothing_lost(), closest.turn.id if closest else None)]
    for template in templates_of(*among):
        if offer := of_sibling(facts, among, template):
            found.append((attribute(facts, offer), template.earlier[0].turn.id))
    best, sibling = max(found, key=lambda pair: _rank(pair[0]))
    if not best.findings:
        best, sibling = best._replace(unjudged=unjudged_repeats(facts, among, best.read)), found[0][1]
    return best, sibling


def _rank(outcome: Outcome) -> tuple[bool, int, int, int]:
    return outcome.is_avoidable, outcome.reusable - outcome.read, outcome.read, len(outcome.findings)
