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
from breakwatch.detector.prompts.diff.messages import shared_blocks
from breakwatch.detector.prompts.diff.scope import scope_changes
from breakwatch.detector.prompts.history import ancestors
from breakwatch.detector.prompts.lineage.parents import Parent
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.detector.prompts.prompt import Prompt
from breakwatch.providers import Kind


def of_parent(facts: Facts, parent: Parent) -> Offer:
    turn, earlier, old = facts.turn, parent.turn, parent.turn.layout
    shared = shared_blocks(old, turn.layout)
    entry, is_measured = _usable_entry(facts, earlier, shared)
    cached = min(entry.tokens, turn.size)
    uncached = _repeated_and_uncached(facts, earlier, shared)
    reusable, line = max(cached, min(uncached, turn.size)), partial(ancestors, earlier, facts.history)
    is_estimate = not is_measured and (facts.has_usage or earlier.reply.usage.summed)
    stored = partial(trial.entry_of, facts, earlier, entry.position)

    def faults() -> list[Fault]:
        make, end = Faults(facts), entry.position
        found = [*_of_content(make, parent, max(end, old.setup_end if uncached else 0), end)]
        found += [_uncovered(make, turn.layout.setup_end + shared)] if reusable > cached else []
        if cached:
            found[:0] = make.of_scopes(earlier, scope_changes(earlier, turn, end))
            found += _of_lost_entry(make, earlier, end)
            found += make.of_expiry(earlier, written := stored()) or make.of_race(earlier, written)
        return make.as_seen(earlier, found)

    return Offer(
        earlier=earlier,
        reusable=reusable,
        faults=faults,
        traffic=lambda faults: trial.by_content(facts, earlier, stored(), line(), faults),
        end=entry.position,
        reply_start=parent.end,
        noise=turn.rules.rounding + (round(cached * thresholds.MARKER_ERROR) if is_estimate else 0),
        least_miss=thresholds.least_miss(turn.rules, facts.read),
        line=line,
        is_short=not (cached or turn.cached or facts.read) and _is_short(turn, earlier, reusable),
    )


def _is_short(turn: Turn, earlier: Turn, reusable: int) -> bool:
    old, least = earlier.layout, turn.rules.minimum
    if old.cached_end and turn.layout.cached_end and reusable <= least + thresholds.MIN_UNMARKED_TOKENS:
        error = thresholds.PLACE_ERROR if old.cached_end < old.end else 0
        return earlier.tokens_at(old.cached_end) < least * (1 + error)
    return reusable < least


def _of_content(make: Faults, parent: Parent, up_to: int, cached_end: int) -> Iterator[Fault]:
    facts, turn, earlier = make.facts, make.facts.turn, parent.turn
    changes = turns.changes_between(earlier, turn, up_to, parent.end, facts.texts.sections)
    swap = turns.kind_of_swap(earlier, turn, changes)
    is_new_release = len({earlier.provenance.release, turn.provenance.release} - {None}) > 1
    for change in turns.distinct(changes):
        is_released = is_new_release and not PATTERNS[change.pattern].varying
        fault = make.of_change(change, swap or ("release" if is_released else None))
        if change is changes[0] and (path := _worth_a_marker(facts, earlier, change)):
            fault = fault._replace(finding=with_terms(fault.finding, marker=turn.marker_name, unchanged=path))
        yield fault._replace(
            order=fault.order + (LISTED_LAST if change.position >= cached_end else 0),
            passed_at=_passed_at(facts, earlier, change),
            is_seen=not turns.was_cut_by_source(earlier, turn, parent.end, change),
        )


def _passed_at(facts: Facts, earlier: Turn, change: Change) -> float:
    if "tools" in facts.turn.unseen:  # no place can be told in tokens
        return math.inf
    setup = earlier.tokens_at(earlier.layout.setup_end)
    if earlier.layout.kinds[change.position :].startswith(Kind.BILLING):  # a gateway may leave it out of the prompt
        return setup * (1 - thresholds.PLACE_ERROR)
    # Another conversation, or an older turn of this one, may have cached this turn's own setup, or more.
    place = max(earlier.tokens(change.estimate_before), facts.expected.tokens, setup if facts.turn.rules.exact else 0)
    return place * (1 + thresholds.PLACE_ERROR) + thresholds.PLACE_ERROR_TOKENS


def _worth_a_marker(facts: Facts, earlier: Turn, change: Change) -> str | None:
    """The path of the block before the change, if the turn reads much more once both requests have a marker there."""
    old, at, prompts = earlier.layout, change.position, [Prompt.of(earlier), Prompt.of(facts.turn)]
    is_in_system = change.cause == "system_changed" and old.tools_end < at < old.setup_end
    is_at_marker = change.cause == "history_changed" and old.reply_count(at) == 0 and 0 < at < old.cached_end
    if not (is_in_system or is_at_marker) or at in old.markers or at > prompts[1].body.end:
        return None
    sent = (marked(prompt, {**dict(prompt.breakpoints), at: prompt.rules.lifetime}) for prompt in prompts)
    gain = simulate(dict(enumerate(sent)))[1].read - facts.read if all(map(takes_markers, prompts)) else 0
    return old.placed(at - 1).path if gain >= thresholds.MIN_UNMARKED_LOSS_TOKENS else None


def _of_lost_entry(make: Faults, earlier: Turn, end: int) -> Iterator[Fault]:
    """No marker leads back to the parent's entry."""
    turn, old, new = make.facts.turn, earlier.layout, make.facts.turn.layout
    if not turn.marker_name or new.inferred or old.inferred:
        return
    is_intact = old.digests_of(0, end) == new.digests_of(0, end)
    left_the_messages = end > old.setup_end and new.cached_end <= new.setup_end < new.end
    if not new.cached_end or left_the_messages or (is_intact and new.cached_end < end):
        yield make.of("marker_dropped", **place_in(earlier, end))
    elif is_intact and end not in dict(probes(Prompt.of(turn))):
        yield make.of_lookback(end)


def _uncovered(make: Faults, repeats_to: int) -> Fault:
    """Text repeats that no marker covered."""
    layout = make.facts.turn.layout
    marks = layout.markers
    ignored = "marker on an image" if layout.kinds.endswith(Kind.RESULT_WITH_IMAGE) else "last marker ignored"
    is_behind = max(marks, default=0) >= repeats_to and layout.cached_end > layout.setup_end
    # Each is a test, a cause, a case of its advice, and the position to point at. The first that holds is given.
    rows = (
        (not marks, "no_marker", None, 0),
        (layout.end in marks, "provider_miss", ignored, layout.end),
        (is_behind, "marker_misplaced", "behind", layout.cached_end),
        (len(marks) >= MOST_MARKERS, "marker_misplaced", "none left", layout.cached_end),
        (repeats_to >= layout.end, "no_marker", "duplicate", layout.end),
        (True, "no_marker", "history", layout.end),
    )
    cause, case, position = next(row[1:] for row in rows if row[0])
    return next(iter(make.of_uncached_field()), None) or make.at(position, cause, case=case)


def _usable_entry(facts: Facts, earlier: Turn, shared: int) -> tuple[Hit, bool]:
    """All that the parent cached, unless the turn is a fork: it branches off, or moves its last marker back.

    Also whether the size is the provider's own figure.
    """
    old, new, rules = earlier.layout, facts.turn.layout, facts.turn.rules
    ends = [old.cached_end]
    if not new.reply_count(new.setup_end + shared):
        ends.append(old.setup_end + shared)
    if new.setup_end < new.cached_end < new.setup_end + shared:
        ends.append(old.setup_end + new.cached_end - new.setup_end)
    if (end := min(ends)) == old.cached_end:
        return Hit(end, earlier.cached), earlier.cached_is_measured
    entry = Hit(end, earlier.tokens_at(end)) if rules.caching == "prefix" else _last_entry_up_to(facts, earlier, end)
    return entry if entry.tokens >= rules.minimum else Hit(entry.position), False


def _last_entry_up_to(facts: Facts, earlier: Turn, end: int) -> Hit:
    old, prompt = earlier.layout, Prompt.of(earlier)
    positions = {*range(max(1, end - thresholds.FORK_SEARCH_BLOCKS), end + 1)}
    positions.update(mark.position for mark in old.breakpoints if mark.position <= end)
    keys = {position: prompt.key(position) for position in sorted(positions, reverse=True)}
    return read(facts.turn.rules, keys.items(), facts.history.entries(list(keys.values())), None)


def _repeated_and_uncached(facts: Facts, earlier: Turn, shared: int) -> int:
    """The tokens that both turns sent, if neither cached a good part of them. Otherwise 0."""
    turn, old = facts.turn, earlier.layout
    repeated = earlier.tokens_at(old.setup_end + shared) + _repeated_outside_the_cache(facts, earlier)
    if not (earlier.cached or turn.cached or facts.read):
        is_marked_now = turn.layout.cached_end and not (old.cached_end and turn.usage.input)
        return 0 if is_marked_now and repeated >= turn.rules.minimum else repeated
    is_habit = _leaves_its_end_uncached(earlier) and _leaves_its_end_uncached(turn)
    is_large = repeated - earlier.cached > thresholds.MIN_UNMARKED_TOKENS and repeated >= turn.rules.minimum
    return repeated if is_habit and is_large and repeated - facts.read >= thresholds.MIN_UNMARKED_LOSS_TOKENS else 0


def _repeated_outside_the_cache(facts: Facts, earlier: Turn) -> int:
    """Some models reportedly never cache `instructions`. That counts only where usage confirms it."""
    if not earlier.layout.uncached:
        return 0
    before, now = ([placed.block for placed in each.layout.uncached] for each in (earlier, facts.turn))
    is_confirmed = before == now and earlier.cached_is_measured and facts.has_usage
    return earlier.tokens(sum(block.estimate for block in before)) if is_confirmed else 0


def _leaves_its_end_uncached(turn: Turn) -> bool:
    """By its markers, or by its figures although its last block is marked."""
    layout = turn.layout
    if layout.inferred or not layout.cached_end:
        return False
    is_short = turn.cached_is_measured and turn.cached <= turn.size - thresholds.MIN_UNMARKED_TOKENS
    return layout.cached_end < layout.end or bool(layout.uncached) or (is_short and turn.rules.caching == "markers")
