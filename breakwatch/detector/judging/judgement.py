"""The judge. It is a function: it changes none of its arguments, and only reads the history."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from breakwatch.core.verdict import Tokens, Verdict, conversation_name, moment_of, trace_id_of
from breakwatch.detector import cache
from breakwatch.detector.cache import Entry
from breakwatch.detector.history import History
from breakwatch.detector.judging.continuation import Continuation
from breakwatch.detector.judging.costs import costs_of
from breakwatch.detector.judging.opening import judge_opening
from breakwatch.detector.judging.outcome import Facts, Outcome
from breakwatch.detector.lineage.held import with_held_history
from breakwatch.detector.lineage.keys import Keys
from breakwatch.detector.lineage.parents import Parent, find_parent
from breakwatch.detector.lineage.siblings import find_sibling
from breakwatch.detector.parse.sections import Sections
from breakwatch.detector.parse.turn import Turn
from breakwatch.providers.prices import Price


@dataclass(frozen=True, slots=True, kw_only=True)
class Judgement:
    """The verdict, and what must be remembered for judging later turns."""

    verdict: Verdict
    turn: Turn  # in its thread, and with any history that the server holds
    input_usd: float | None = None
    parent: Parent | None = None
    sibling: Turn | None = None
    keys: Sequence[int] = ()  # to file the turn under
    missing_parent_keys: Sequence[int] = ()  # a turn that is filed under one of these later calls for a new judgement
    entries: Mapping[int, Entry] = field(default_factory=dict)  # what it added to the provider's cache, or renewed


def judge(sent: Turn, history: History, sections: Sections, price: Price | None) -> Judgement:
    turn, parent = with_held_history(sent, history)
    keys = Keys(turn)
    lacks_held_history = parent is None and turn.context.continues is not None
    if parent is None and not lacks_held_history:
        parent = find_parent(turn, keys, history, sections)
    turn = _in_thread(turn, parent)
    if turn.reply.failed:
        return Judgement(verdict=_verdict(turn, parent), turn=turn, parent=parent)

    probes = turn.layout.prefix.probes()
    entries = history.entries(list(probes.values()))
    facts = Facts(turn, cache.read(turn.rules, probes.items(), entries, turn.time), history, sections)
    outcome, sibling = facts.nothing_lost(), None
    if not (lacks_held_history or turn.context.named_cache or turn.rules.caching == "none"):
        if parent is not None:
            outcome = _judge_continuation(facts, parent)
        elif found := find_sibling(turn, keys, history, sections):
            outcome, sibling = judge_opening(facts, found), found.turn

    verdict, input_usd = _with_outcome(_verdict(turn, parent), turn, outcome, price)
    skips_turns = parent is None or turn.layout.reply_count(parent.end) > 1
    return Judgement(
        verdict=verdict,
        turn=turn,
        input_usd=input_usd,
        parent=parent,
        sibling=sibling,
        keys=keys.to_file_under(),
        missing_parent_keys=keys.of_missing_parent() if skips_turns else (),
        entries=_entries_written(facts, entries),
    )


def _in_thread(turn: Turn, parent: Parent | None) -> Turn:
    if parent is None or parent.repeats_opening:
        return turn.but(thread=turn.id, opening_replies=turn.layout.reply_count())
    return turn.but(thread=parent.turn.thread, opening_replies=parent.turn.opening_replies)


def _judge_continuation(facts: Facts, parent: Parent) -> Outcome:
    outcome = Continuation(facts, parent).judge()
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
        static_hash=turn.layout.static_hash,
        status="failed",
        evidence="predicted",
        tokens=Tokens(),
        lost_usd=None,
        findings=(),
        provider_reason=turn.reply.miss_reason,
        provider_agrees=None,
    )


def _with_outcome(verdict: Verdict, turn: Turn, outcome: Outcome, price: Price | None) -> tuple[Verdict, float | None]:
    """Also what the prompt cost."""
    usage, lost = turn.usage, max(0, outcome.reusable - outcome.read)
    # Figures summed over the server's passes far exceed the prompt, but `lost` is still `reusable` less `read`.
    reusable = outcome.reusable if usage.read is None else usage.read + lost
    input_usd, lost_usd = costs_of(turn, price, reusable, lost) if price else (None, None)
    return replace(
        verdict,
        status=outcome.status,
        evidence="predicted" if usage.read is None else "reported",
        tokens=Tokens(input=usage.input, read=usage.read, write=usage.write, reusable=reusable, lost=lost),
        lost_usd=lost_usd,
        findings=tuple(outcome.findings),
        provider_agrees=turn.reply.agrees_with({finding.cause for finding in outcome.findings}),
    ), input_usd


def _entries_written(facts: Facts, probed: Mapping[int, Entry]) -> dict[int, Entry]:
    turn = facts.turn
    if not turn.cached:
        return {}
    readable = None if turn.time is None else turn.time + (turn.first_byte or 0)

    def tokens_at(position: int) -> int:
        return max(turn.cached, turn.rules.minimum) if position == turn.layout.cached_end else turn.tokens_at(position)

    return cache.write(turn.layout.prefix, probed, facts.expected, tokens_at, turn.time, readable)
