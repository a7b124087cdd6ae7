"""What a turn could have read of its parent's prompt."""

import math
from collections.abc import Iterator
from functools import partial

from breakwatch.core.causes import PATTERNS
from breakwatch.core.verdict import with_terms
from breakwatch.detector.cache.edits.markers import MOST_MARKERS, marked, takes_markers
from breakwatch.detector.cache.judge import thresholds, trial
from breakwatch.detector.cache.judge.facts import Facts
from breakwatch.detector.cache.judge.faults import LISTED_LAST, Fault, Faults, Offer, place_in
from breakwatch.detector.cache.simulate import Hit, probes, read, simulate
from breakwatch.detector.prompts.diff import turns
from breakwatch.detector.prompts.diff.changes import Change
from breakwatch.detector.prompts.diff.scope import scope_changes
from breakwatch.detector.prompts.history import ancestors
from breakwatch.detector.prompts.lineage.parents import Parent
from breakwatch.detector.prompts.prompt import Prompt, Traffic
from breakwatch.providers import Kind


def of_parent(facts: Facts, parent: Parent) -> Offer:
    turn, earlier, old = facts.turn, parent.turn, facts.prompt_of(parent.turn)
    shared = turns.shared_messages(earlier, turn)
    entry, is_measured = _usable_entry(facts, old, shared)
    cached = min(entry.tokens, turn.size)
    uncached = _repeated_and_uncached(facts, old, shared)
    reusable = max(cached, min(uncached, turn.size))
    is_estimate = not is_measured and (facts.has_usage or earlier.reply.usage.summed)
    stored = partial(trial.entry_of, facts, earlier, entry.position)

    def traffic(faults: list[Fault]) -> Traffic:
        line = () if turn.is_skimmed else ancestors(earlier, facts.history)  # only its parent is folded alike
        return trial.by_content(facts, earlier, stored(), line, faults)

    def faults() -> list[Fault]:
        make, end = Faults(facts), entry.position
        found = [*_of_content(make, parent, max(end, old.body.setup_end if uncached else 0), end)]
        is_marked = facts.prompt.body.end in facts.prompt.sent_markers and not facts.prompt.uncached
        found += [_uncovered(make, facts.prompt.body.setup_end + shared)] if reusable > cached and not is_marked else []
        if cached:
            found[:0] = make.of_scopes(earlier, scope_changes(earlier, turn, end))
            found += _of_lost_entry(make, old, end)
            found += make.of_expiry(earlier, written := stored()) or make.of_race(earlier, written)
        return make.as_seen(earlier, found)

    return Offer(
        earlier=earlier,
        reusable=reusable,
        faults=faults,
        traffic=traffic,
        end=entry.position,
        reply_start=parent.end,
        noise=turn.traits.rounding + (round(cached * thresholds.MARKER_ERROR) if is_estimate else 0),
        least_miss=thresholds.least_miss(turn.traits, facts.read),
        is_short=not (cached or turn.cached or facts.read) and _is_short(old, facts.prompt, reusable),
    )


def _is_short(old: Prompt, new: Prompt, reusable: int) -> bool:
    least = new.traits.minimum
    if old.cached_end and new.cached_end and reusable <= least + thresholds.MIN_UNMARKED_TOKENS:
        error = thresholds.PLACE_ERROR if old.cached_end < old.body.end else 0
        return old.share_up_to(old.cached_end) < least * (1 + error)
    return reusable < least


def _of_content(make: Faults, parent: Parent, up_to: int, cached_end: int) -> Iterator[Fault]:
    facts, turn, earlier = make.facts, make.facts.turn, parent.turn
    old = facts.prompt_of(earlier)
    changes = turns.changes_between(earlier, turn, up_to, parent.end, facts.texts.sections)
    swap = turns.kind_of_swap(earlier, turn, changes)
    is_new_release = len({earlier.provenance.release, turn.provenance.release} - {None}) > 1
    for change in turns.distinct(changes):
        is_released = is_new_release and not PATTERNS[change.pattern].varying
        fault = make.of_change(change, swap or ("release" if is_released else None))
        if change is changes[0] and (path := _worth_a_marker(facts, old, change)):
            fault = fault._replace(finding=with_terms(fault.finding, marker=turn.marker_name, unchanged=path))
        yield fault._replace(
            order=fault.order + (LISTED_LAST if change.position >= cached_end else 0),
            passed_at=_passed_at(facts, old, change),
            is_seen=not turns.was_cut_by_source(earlier, turn, parent.end, change),
        )


def _passed_at(facts: Facts, old: Prompt, change: Change) -> float:
    if "tools" in facts.turn.unseen:  # no place can be told in tokens
        return math.inf
    setup = old.share_up_to(old.body.setup_end)
    if old.body.run.kinds[change.position :].startswith(Kind.BILLING):  # a gateway may leave it out of the prompt
        return setup * (1 - thresholds.PLACE_ERROR)
    if facts.turn.is_skimmed:  # the change may undo an earlier one, and the turns that cached that text are not kept
        return math.inf
    # Another conversation, or an older turn of this one, may have cached this turn's own setup, or more.
    place = max(old.turn.tokens(change.estimate_before), facts.expected.tokens, setup * facts.turn.traits.exact)
    return place * (1 + thresholds.PLACE_ERROR) + thresholds.PLACE_ERROR_TOKENS


def _worth_a_marker(facts: Facts, old: Prompt, change: Change) -> str | None:
    """The path of the block before the change, if the turn reads much more once both requests have a marker there."""
    body, at, prompts = old.body, change.position, (old, facts.prompt)
    is_in_system = change.cause == "system_changed" and body.tools_end < at < body.setup_end
    is_at_marker = change.cause == "history_changed" and body.run.reply_count(at) == 0 and 0 < at < old.cached_end
    if not (is_in_system or is_at_marker) or at in old.sent_markers or at > facts.prompt.body.end:
        return None
    sent = (marked(prompt, {**dict(prompt.breakpoints), at: prompt.traits.lifetime}) for prompt in prompts)
    gain = simulate(dict(enumerate(sent)))[1].read - facts.read if all(map(takes_markers, prompts)) else 0
    return old.recorded_place(at - 1)[0] if gain >= thresholds.MIN_UNMARKED_LOSS_TOKENS else None


def _of_lost_entry(make: Faults, old: Prompt, end: int) -> Iterator[Fault]:
    """No marker leads back to the parent's entry."""
    new = make.facts.prompt
    if not new.turn.marker_name or new.is_inferred or old.is_inferred:
        return
    is_intact = old.body.run.between(0, end).digests == new.body.run.between(0, end).digests
    left_the_messages = end > old.body.setup_end and new.cached_end <= new.body.setup_end < new.body.end
    if not new.cached_end or left_the_messages or (is_intact and new.cached_end < end):
        yield make.of("marker_dropped", **place_in(old, end))
    elif is_intact and end not in dict(probes(new)):
        yield make.of_lookback(end)
    elif is_intact and new.traits.caching == "markers" and "markers" not in new.turn.unseen:
        # The model of the cache counts a run of tool blocks as one, and thinking as none. The provider may not.
        blocks = min(mark.position - end for mark in new.breakpoints if mark.position >= end)
        is_unsure = not new.traits.merges_tool_runs or Kind.THINKING in new.body.run.kinds[end : end + blocks]
        if is_unsure and blocks >= new.traits.lookback:
            yield make.of_lookback(end)._replace(is_certain=False)


def _uncovered(make: Faults, repeats_to: int) -> Fault:
    """Text repeats that no marker covered."""
    prompt = make.facts.prompt
    body, marks = prompt.body, prompt.sent_markers
    is_behind = max(marks, default=0) >= repeats_to and prompt.cached_end > body.setup_end
    # Each is a test, a cause, a case of its advice, and the position to point at. The first that holds is given.
    rows = (
        (not marks, "no_marker", None, 0),
        (is_behind, "marker_misplaced", "behind", prompt.cached_end),
        (len(marks) >= MOST_MARKERS, "marker_misplaced", "none left", prompt.cached_end),
        (repeats_to >= body.end, "no_marker", "duplicate", body.end),
        (True, "no_marker", "history", body.end),
    )
    cause, case, position = next(row[1:] for row in rows if row[0])
    return next(iter(make.of_uncached_field()), None) or make.at(position, cause, case=case)


def _usable_entry(facts: Facts, old: Prompt, shared: int) -> tuple[Hit, bool]:
    """All that the parent cached, unless the turn is a fork: it branches off, or moves its last marker back.

    Also whether the size is the provider's own figure.
    """
    new, traits = facts.prompt, facts.turn.traits
    old_start, new_start, ends = old.body.setup_end, new.body.setup_end, [old.cached_end]
    if not new.body.run.reply_count(new_start + shared):
        ends.append(old_start + shared)
    if new_start < new.cached_end < new_start + shared:
        ends.append(old_start + new.cached_end - new_start)
    if (end := min(ends)) == old.cached_end:
        return Hit(end, old.turn.cached), old.turn.cached_is_measured
    entry = Hit(end, old.share_up_to(end)) if traits.caching == "prefix" else _last_entry_up_to(facts, old, end)
    return entry if entry.tokens >= traits.minimum else Hit(entry.position), False


def _last_entry_up_to(facts: Facts, old: Prompt, end: int) -> Hit:
    if old.turn.is_skimmed:  # its hits have left no entries, but each of them ended where a reply begins
        starts = [start for start, _ in old.body.run.between(0, end + 1).latest_replies(1)]
        at = max((at for at in (*starts, *dict(old.breakpoints)) if at <= end), default=0)
        return Hit(at, old.share_up_to(at))
    positions = {*range(max(1, end - thresholds.FORK_SEARCH_BLOCKS), end + 1)}
    positions.update(mark.position for mark in old.breakpoints if mark.position <= end)
    keys = {position: old.key(position) for position in sorted(positions, reverse=True)}
    return read(facts.turn.traits, keys.items(), facts.history.entries(list(keys.values())), None)


def _repeated_and_uncached(facts: Facts, old: Prompt, shared: int) -> int:
    """The tokens that both turns sent, if neither cached a good part of them. Otherwise 0."""
    turn, earlier = facts.turn, old.turn
    repeated = old.share_up_to(old.body.setup_end + shared) + _repeated_outside_the_cache(facts, old)
    if not (earlier.cached or turn.cached or facts.read):
        is_marked_now = facts.prompt.cached_end and not (old.cached_end and turn.usage.input)
        return 0 if is_marked_now and repeated >= turn.traits.minimum else repeated
    is_habit = _leaves_its_end_uncached(old) and _leaves_its_end_uncached(facts.prompt)
    is_large = repeated - earlier.cached > thresholds.MIN_UNMARKED_TOKENS and repeated >= turn.traits.minimum
    return repeated if is_habit and is_large and repeated - facts.read >= thresholds.MIN_UNMARKED_LOSS_TOKENS else 0


def _repeated_outside_the_cache(facts: Facts, old: Prompt) -> int:
    """Some models reportedly never cache `instructions`. That counts only where usage confirms it."""
    if not old.uncached:
        return 0
    before, now = ([segment.content for segment in prompt.uncached] for prompt in (old, facts.prompt))
    is_confirmed = before == now and old.turn.cached_is_measured and facts.has_usage
    return old.turn.tokens(sum(segment.estimate for segment in old.uncached)) if is_confirmed else 0


def _leaves_its_end_uncached(prompt: Prompt) -> bool:
    """By its markers, or by its figures although its last block is marked."""
    turn = prompt.turn
    if prompt.is_inferred or not prompt.cached_end:
        return False
    is_short = turn.cached_is_measured and turn.cached <= turn.size - thresholds.MIN_UNMARKED_TOKENS
    return (
        prompt.cached_end < prompt.body.end or bool(prompt.uncached) or (is_short and turn.traits.caching == "markers")
    )
