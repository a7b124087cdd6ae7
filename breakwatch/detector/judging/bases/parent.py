"""What a turn could have read of its parent's prompt."""

from dataclasses import replace
from functools import cache, partial

from breakwatch.detector.cache import Hit, read
from breakwatch.detector.judging import thresholds
from breakwatch.detector.judging.bases.basis import Basis
from breakwatch.detector.judging.facts import Facts
from breakwatch.detector.prompts.diff.changes import Change
from breakwatch.detector.prompts.diff.messages import shared_blocks
from breakwatch.detector.prompts.diff.scope import scope_changes
from breakwatch.detector.prompts.diff.turns import changes_between
from breakwatch.detector.prompts.history import ancestors
from breakwatch.detector.prompts.lineage.parents import Parent
from breakwatch.detector.prompts.parse.turn import Turn


def of_parent(facts: Facts, parent: Parent) -> Basis:
    turn, earlier, old = facts.turn, parent.turn, parent.turn.layout
    shared = shared_blocks(old, turn.layout)
    entry, is_measured = _usable_entry(facts, earlier, shared)
    cached = min(entry.tokens, turn.size)
    uncached = _repeated_and_uncached(facts, earlier, shared)
    changed_to = max(entry.position, old.setup_end if uncached else 0)
    is_estimate = not is_measured and (facts.has_usage or earlier.reply.usage.summed)
    return Basis(
        earlier=earlier,
        reusable=max(cached, min(uncached, turn.size)),
        cached=cached,
        end=entry.position,
        repeats_to=turn.layout.setup_end + shared,
        reply_start=parent.end,
        noise=turn.rules.rounding + (round(cached * thresholds.MARKER_ERROR) if is_estimate else 0),
        least_miss=thresholds.least_miss(turn.rules, facts.read),
        changes=cache(partial(changes_between, earlier, turn, changed_to, parent.end, facts.texts.sections)),
        scopes=partial(scope_changes, earlier, turn, entry.position),
        line=partial(ancestors, earlier, facts.history),
    )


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
    old = earlier.layout
    positions = {*range(max(1, end - thresholds.FORK_SEARCH_BLOCKS), end + 1)}
    positions.update(mark.position for mark in old.breakpoints if mark.position <= end)
    keys = {position: old.prefix.key(position) for position in sorted(positions, reverse=True)}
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


def after_summary(facts: Facts, parent: Parent) -> Basis:
    """The history was bound to go, so only the text that both turns sent can have been paid for again."""
    turn, old, new = facts.turn, parent.turn.layout, facts.turn.layout
    earlier = {old.placed(position).block.digest for position in range(old.end)}
    blocks = [new.placed(position).block for position in range(new.end)]
    kept = turn.tokens(sum(block.estimate for block in blocks if block.digest in earlier)) if facts.has_usage else 0
    summary = Change("history_changed", "compacted", "messages", "history", 0, 0, 0, new.placed(new.setup_end).path)
    return Basis(
        earlier=parent.turn,
        reusable=kept,
        cached=kept,
        end=0,
        noise=turn.rules.rounding + round(kept * thresholds.MARKER_ERROR),
        changes=lambda: [summary],
        scopes=lambda: [each for each in scope_changes(parent.turn, turn, old.end) if each.name == "model"],
        has_places=False,
        case="summary",
    )


def beside_named_cache(facts: Facts, parent: Parent) -> Basis:
    """The named cache's text is in the count and not in the request, so only a prompt that just grew can be judged."""
    turn, earlier = facts.turn, parent.turn
    held = earlier.measured_read or 0
    is_intact = turn.layout.run.digests.startswith(earlier.layout.run.digests) and earlier.context.named_cache
    is_pinned = held > 0 and abs(facts.read - held) <= turn.rules.rounding
    is_large = earlier.size - held > max(thresholds.MIN_UNMARKED_TOKENS, turn.rules.minimum)
    basis = Basis(earlier=earlier, reusable=facts.read, cached=facts.read, end=0, repeats_to=earlier.layout.end)
    return replace(basis, reusable=min(earlier.size, turn.size)) if is_intact and is_pinned and is_large else basis
