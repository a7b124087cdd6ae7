"""The judge. It is a function: it changes none of its arguments, and only reads the history."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from breakwatch.core.verdict import Tokens, Verdict, conversation_name, moment_of, trace_id_of
from breakwatch.detector import cache
from breakwatch.detector.cache import Entry
from breakwatch.detector.history import History
from breakwatch.detector.judging.agents import for_agents_user
from breakwatch.detector.judging.answers import lost_answer
from breakwatch.detector.judging.continuation import Continuation
from breakwatch.detector.judging.costs import Bill, bill_of
from breakwatch.detector.judging.events import after_summary
from breakwatch.detector.judging.misses import ancestors
from breakwatch.detector.judging.opening import judge_opening
from breakwatch.detector.judging.outcome import Facts, Outcome
from breakwatch.detector.judging.partial import as_far_as_seen, can_compare_content, judge_by_figures
from breakwatch.detector.lineage.by_ids import parent_by_ids
from breakwatch.detector.lineage.held import held_key, with_held_history
from breakwatch.detector.lineage.keys import Keys, response_identity
from breakwatch.detector.lineage.parents import Parent, find_parent
from breakwatch.detector.lineage.same_call import figures_key
from breakwatch.detector.parse.pieces import Pieces
from breakwatch.detector.parse.texts import Texts
from breakwatch.detector.parse.turn import Turn
from breakwatch.detector.workloads.membership import (
    RECENT_OPENINGS,
    Finder,
    Membership,
    cached_key,
    founder_key,
    members_key,
    pool_key,
    workload_without_content,
)
from breakwatch.detector.workloads.opening import Opening
from breakwatch.detector.workloads.templates import show_a_pool
from breakwatch.providers.prices import Price

_BUSY_SECONDS = 10


@dataclass(frozen=True, slots=True, kw_only=True)
class Judgement:
    """The verdict, and what must be remembered for judging later turns."""

    verdict: Verdict
    turn: Turn  # in its thread and workload, and with any history that the server holds
    bill: Bill = field(default_factory=Bill)
    parent: Parent | None = None
    keys: Sequence[int] = ()  # to file the turn under
    missing_parent_keys: Sequence[int] = ()  # a turn that is filed under one of these later calls for a new judgement
    entries: Mapping[int, Entry] = field(default_factory=dict)  # what it added to the provider's cache, or renewed
    pieces: Mapping[bytes, list[Pieces]] = field(default_factory=dict)  # of an opening's items, by their keys
    is_settled: bool = False  # an opening of a workload so busy that a neighbour which is stored late adds nothing


def judge(sent: Turn, history: History, texts: Texts, price: Price | None) -> Judgement:
    turn, parent = with_held_history(sent, history)
    keys = Keys(turn)
    lacks_held_history = parent is None and turn.context.continues is not None
    if parent is None and not lacks_held_history:
        parent = _parent_of(turn, keys, history, texts)
    turn = _in_thread(turn, parent)
    if parent and _leaves_out_its_read(turn, parent.turn, history):
        turn = turn.but(rules=msgspec.structs.replace(turn.rules, absent_is_zero=True))
    opening = finder = membership = None
    if turn.lacks_messages and (turn.thread == turn.id or turn.workload is None):
        turn = turn.but(workload=workload_without_content(turn))
    elif turn.thread == turn.id or turn.workload is None:
        finder = Finder(opening := Opening(turn, texts), history, texts)
        membership = finder.membership()
        membership = membership._replace(shows_pool=show_a_pool([opening, *membership.recent]))
        turn = turn.but(workload=membership.workload)
    if turn.reply.failed:
        return Judgement(verdict=_verdict(turn, parent), turn=turn, parent=parent)

    probes = turn.layout.prefix.probes()
    entries = history.entries(list(probes.values()))
    facts = Facts(turn, cache.read(turn.rules, probes.items(), entries, turn.time), history, texts)
    if lacks_held_history or turn.context.named_cache or turn.rules.caching == "none":
        outcome = facts.nothing_lost()._replace(unjudged=max(0, turn.size - facts.read))
    elif parent and not can_compare_content(turn, parent):
        outcome = judge_by_figures(facts, parent.turn)
    elif turn.lacks_messages:  # an agent's session starts cold. Any other call may repeat what cannot be seen
        outcome = facts.nothing_lost()._replace(unjudged=0 if turn.context.client else turn.size - facts.read)
    else:
        outcome = _judge_continuation(facts, parent) if parent else facts.nothing_lost()
        compared_with = parent and parent.turn
        if opening and membership and finder and (parent is None or _only_opens_alike(turn, parent, outcome)):
            in_workload, sibling = judge_opening(facts, opening, membership, finder)
            if parent is None or in_workload.findings:
                outcome, turn = in_workload, turn.but(sibling=sibling and sibling.id)
                compared_with = sibling
        outcome = as_far_as_seen(outcome, facts, parent, compared_with)
    outcome = for_agents_user(outcome, facts, parent)

    verdict = _with_outcome(_verdict(turn, parent), turn, outcome)
    bill = bill_of(turn, price, verdict.tokens, outcome.unjudged)
    if lacks_held_history:
        verdict, bill = (
            replace(verdict, tokens=replace(verdict.tokens, reusable=None, lost=None)),
            bill._replace(lost_usd=None),
        )
    may_lack_its_parent = parent is None or parent.is_by_hint or turn.layout.reply_count(parent.end) > 1
    is_indexed = opening and membership and turn.thread == turn.id
    filed_under = [
        *keys.to_file_under(),
        *(_workload_keys(turn, opening, membership) if opening and membership else ()),
    ]
    if turn.usage.input:
        filed_under.append(figures_key(sent, is_wire=turn.view is None))
    return Judgement(
        verdict=replace(verdict, lost_usd=bill.lost_usd),
        turn=turn,
        bill=bill,
        parent=parent,
        keys=filed_under,
        missing_parent_keys=keys.of_missing_parent() if may_lack_its_parent else (),
        entries=_entries_written(facts, entries),
        pieces=opening.item_pieces if opening and is_indexed else {},
        is_settled=bool(is_indexed and membership and _is_settled(turn, membership, verdict)),
    )


def _is_settled(turn: Turn, membership: Membership, verdict: Verdict) -> bool:
    """Its usage shows what it lost, and that does not depend on when the others came."""
    recent = membership.recent
    if len(recent) < RECENT_OPENINGS or turn.time is None or turn.measured_read is None:
        return False
    is_race = any(each.cause == "race" for each in verdict.findings)
    return turn.time - recent[-1].turn.filed_at <= _BUSY_SECONDS and not is_race


def first_lookups(turn: Turn) -> tuple[list[int], list[int]]:
    """The keys that `judge` will first give to `History.filed_under` and to `History.entries`."""
    context = turn.context
    if context.continues or context.conversation:
        return [held_key(context)], []
    return [lead.key for lead in Keys(turn).leads(only_nearest=True)], list(turn.layout.prefix.probes().values())


def _parent_of(turn: Turn, keys: Keys, history: History, texts: Texts) -> Parent | None:
    by_content = None if turn.lacks_messages else find_parent(turn, keys, history, texts.sections)
    return by_content or parent_by_ids(turn, keys, history)


def _in_thread(turn: Turn, parent: Parent | None) -> Turn:
    turn = turn.but(parent=parent.turn.id if parent else None)
    is_new_agent = parent is not None and turn.context.agent not in (0, parent.turn.context.agent)
    if parent is None or parent.repeats_opening or is_new_agent:
        return turn.but(thread=turn.id, opening_replies=turn.layout.reply_count(), sibling=None)
    owner = parent.turn
    if turn.view and turn.context.client and owner.view:  # a session keeps its name, though its title may change
        turn = turn.but(provenance=turn.provenance._replace(conversation=owner.provenance.conversation))
    return turn.but(thread=owner.thread, opening_replies=owner.opening_replies, workload=owner.workload, sibling=None)


def _leaves_out_its_read(turn: Turn, parent: Turn, history: History) -> bool:
    """Some servers give the figure only on a hit."""
    if turn.usage.read is not None or turn.usage.input is None:
        return False
    route = turn.context.host, turn.model, turn.reply.streamed, turn.reply.route
    earlier = [each for each in ancestors(parent, history) if each.reply.usage.read is not None]
    is_same_route = [
        route == (each.context.host, each.model, each.reply.streamed, each.reply.route) for each in earlier
    ]
    return any(is_same_route) and all(each.reply.usage.read for each in earlier)


def _workload_keys(turn: Turn, opening: Opening, membership: Membership) -> list[int]:
    if turn.thread != turn.id:
        return []
    keys = [members_key(membership.workload), *opening.keys_to_file_under(membership.closest)]
    if membership.shows_pool:
        keys.append(pool_key(membership.workload))
    if membership.is_founder:
        keys.append(founder_key(membership.workload))
    if turn.cached if turn.rules.caching != "prefix" else turn.measured_read:
        keys.append(cached_key(membership.workload))
    return keys


def _only_opens_alike(turn: Turn, parent: Parent, outcome: Outcome) -> bool:
    """One-shot requests that are the same up to their marker look like retries. Their workload may explain more."""
    is_retry = parent.turn.layout.run.digests == turn.layout.run.digests
    return parent.repeats_opening and not is_retry and not any(each.avoidable for each in outcome.findings)


def _judge_continuation(facts: Facts, parent: Parent) -> Outcome:
    if parent.is_summarised:
        return after_summary(facts, parent.turn)
    if (key := response_identity(facts.turn)) and key == response_identity(parent.turn):
        return facts.nothing_lost()  # one request that was recorded twice
    outcome = Continuation(facts, parent).judge()
    if not outcome.findings:
        return lost_answer(facts, parent) or outcome
    # A new conversation that happens to open like an old one had no reason to come in time, or by the same route.
    if parent.repeats_opening and any(finding.cause in ("expired", "route_changed") for finding in outcome.findings):
        return facts.nothing_lost()
    return outcome


def _verdict(turn: Turn, parent: Parent | None) -> Verdict:
    """What is known before the cache is considered. `_with_outcome` completes it, unless the request failed."""
    return Verdict(
        turn=turn.id,
        parent=parent.turn.id if parent else None,
        conversation=conversation_name(turn.provenance.conversation, turn.thread),
        time=moment_of(turn.time),
        provider=turn.rules.provider,
        model=turn.model,
        response_id=turn.reply.id,
        trace_id=trace_id_of(turn.provenance.traceparent),
        service=turn.provenance.service,
        release=turn.provenance.release,
        static_hash=None if "system" in turn.unseen else turn.layout.static_hash,
        status="failed",
        evidence="predicted",
        tokens=Tokens(),
        lost_usd=None,
        findings=(),
        provider_reason=turn.reply.miss_reason,
        provider_agrees=None,
        workload=turn.workload,
        origin=turn.provenance.origin,
        tags=dict(turn.provenance.tags),
        unseen=turn.unseen,
    )


def _with_outcome(verdict: Verdict, turn: Turn, outcome: Outcome) -> Verdict:
    usage, lost = turn.usage, max(0, outcome.reusable - outcome.read)
    # Figures summed over the server's passes far exceed the prompt, but `lost` is still `reusable` less `read`.
    reusable = outcome.reusable if usage.read is None else usage.read + lost
    return replace(
        verdict,
        status=outcome.status,
        evidence="predicted" if usage.read is None else "reported",
        tokens=Tokens(input=usage.input, read=usage.read, write=usage.write, reusable=reusable, lost=lost),
        findings=tuple(outcome.findings),
        provider_agrees=turn.reply.agrees_with({finding.cause for finding in outcome.findings}),
    )


def _entries_written(facts: Facts, probed: Mapping[int, Entry]) -> dict[int, Entry]:
    turn = facts.turn
    if not turn.cached or turn.lacks_messages:
        return {}
    readable = None if turn.time is None else turn.time + (turn.first_byte or 0)

    def tokens_at(position: int) -> int:
        return max(turn.cached, turn.rules.minimum) if position == turn.layout.cached_end else turn.tokens_at(position)

    return cache.write(turn.layout.prefix, probed, facts.expected, tokens_at, turn.time, readable)
