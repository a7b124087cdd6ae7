"""What an opening could have read of the earlier requests that its template made.

*Fixed* is all the text that repeats. *Intact* is the part of it that comes before the first difference from the
previous request. *Reachable* is the part of that which the cache could serve: all of it where any prefix is matched,
and otherwise up to the last marker in it. Fixed text beyond that is reusable only if there is enough of it, and if its
loss is no one-off, as in the first request after the template was edited.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

from breakwatch.core.causes import PATTERNS
from breakwatch.core.exchange import TENANT
from breakwatch.core.verdict import with_terms
from breakwatch.detector.cache.judge import thresholds, trial
from breakwatch.detector.cache.judge.facts import Facts
from breakwatch.detector.cache.judge.faults import Fault, Faults, Offer
from breakwatch.detector.memos import lazy
from breakwatch.detector.prompts.diff.changes import Change
from breakwatch.detector.prompts.diff.scope import ScopeChange, scope_changes
from breakwatch.detector.prompts.diff.turns import distinct
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.detector.prompts.placement import AmongOpenings
from breakwatch.detector.prompts.workloads.membership import cached_key, pool_key
from breakwatch.detector.prompts.workloads.templates import Template
from breakwatch.detector.prompts.workloads.variation import is_one_edit, is_renamed_file, variations

_TEMPLATE = "template"  # the case of a fault that lies in how the template is laid out


def of_sibling(facts: Facts, among: AmongOpenings, template: Template) -> Offer | None:
    return _Sibling(facts, among, template).offer()


def unjudged_repeats(facts: Facts, among: AmongOpenings, read: int) -> int:
    """Repeated text that was not read and that no template accounts for yet.

    Text under the minimum could not have been read, and chunks from a pool are known to recur by chance.
    """
    closest, turn = among.membership.closest, facts.turn
    if not closest or closest.turn.model != turn.model or turn.since(closest.turn) > thresholds.LONGEST_GAP_SECONDS:
        return 0
    repeated = turn.tokens(round(among.opening.size_shared_with(closest)))
    if repeated < turn.traits.minimum or among.finder.has_any_under(pool_key(among.membership.workload)):
        return 0
    return repeated - read if repeated - read > repeated * thresholds.SHARED_PART_ERROR else 0


def _are_of_two_tenants(one: Turn, other: Turn) -> bool:
    return one.provenance.tags.get(TENANT) != other.provenance.tags.get(TENANT)


class _Sibling:
    def __init__(self, facts: Facts, among: AmongOpenings, template: Template) -> None:
        self._facts, self._among, self._opening, self._template = facts, among, among.opening, template
        self._turn, self._traits, self._other = facts.turn, facts.turn.traits, template.earlier[0].turn
        self._old, self._new = facts.prompt_of(self._other), facts.prompt
        self._is_pair = len(template.earlier) == 1 and not template.is_habit
        self._difference = self._opening.first_difference(template.earlier[0])
        self._fixed, self._intact = self._fixed_to(None), self._fixed_to(self._difference)
        same_to = min(self._opening.block_at(self._difference), self._new.cached_end)
        marks = [mark.position for mark in self._old.breakpoints]
        self._entry_end = max(filter(same_to.__ge__, marks), default=0)
        in_entry = self._fixed_to(self._opening.starts[self._entry_end])
        reachable = self._intact if self._traits.caching == "prefix" else in_entry
        self._reachable = reachable if reachable >= self._traits.minimum or facts.read else 0

    def _fixed_to(self, end: int | None, start: int = 0) -> int:
        return self._turn.tokens(round(self._template.fixed_size(self._opening, start, end)))

    def offer(self) -> Offer | None:
        if self._is_cold_start():
            return None
        if outside := self._fixed_outside_the_cache():
            return self._offer(self._fixed + outside, self._make.of_uncached_field)
        if self._fixed < self._traits.minimum * (1 + thresholds.MARKER_ERROR) and not self._shows_caching():
            return self._too_short()
        return (self._has_much_out_of_reach() and self._with_layout_faults()) or self._offer(self._reachable)

    def _offer(self, reusable: int, of_layout: Callable[[], list[Fault]] = list) -> Offer:
        facts, turn, other, traits = self._facts, self._turn, self._other, self._traits
        is_batch = any(request.context.has("processing", "batch") for request in (turn, other))
        may_miss = (not self._is_pair or is_batch) and not self._scopes[1]
        entry = cache(partial(trial.entry_of, facts, other, self._entry_end, other.first_byte or 0))

        def faults() -> list[Fault]:
            make, found = self._make, of_layout()
            expiry = make.of_expiry(other, entry(), is_evident=turn.measured_read == 0)
            found += [fault._replace(passed_at=1) for fault in expiry]
            if self._reachable:
                is_simultaneous = turn.time is not None and turn.time == other.time
                found[:0] = make.of_scopes(other, self._scopes[0])
                found += [] if expiry else make.of_race(other, entry(), is_simultaneous=is_simultaneous)
            return make.as_seen(other, found)

        return Offer(
            earlier=other,
            reusable=reusable,
            faults=cache(faults),
            traffic=lambda faults: trial.by_content(facts, other, entry(), self._among.latest(), faults),
            end=self._entry_end,
            noise=max(traits.rounding, round(self._reachable * thresholds.SHARED_PART_ERROR)),
            least_miss=thresholds.least_miss(traits, facts.read) if may_miss else math.inf,
        )

    @lazy
    def _make(self) -> Faults:
        return Faults(self._facts, {"opening": True, "fixed": f"{self._fixed:,}"})

    def _is_cold_start(self) -> bool:
        """No lifetime that can be bought would have spanned the gap, or one pair shows no habit of coming late."""
        lifetime = max((mark.lifetime for mark in self._old.breakpoints), default=self._traits.lifetime)
        longest = max(lifetime, self._traits.long_lifetime, thresholds.LONGEST_GAP_SECONDS)
        if self._is_pair:
            longest = lifetime if self._facts.has_usage else max(lifetime, self._traits.max_lifetime)
        return self._turn.since(self._other) > min(longest, thresholds.COLD_AFTER_SECONDS) and not self._facts.read

    @lazy
    def _scopes(self) -> tuple[list[ScopeChange], bool]:
        """Those that differ on every request, and whether all that differ are new.

        The first request under a new key starts cold, once. Models are compared side by side on purpose.
        """
        found = list(scope_changes(self._other, self._turn, max(1, self._entry_end)))
        earlier = [each.turn for each in self._template.earlier]

        def is_habit(scope: ScopeChange) -> bool:
            names = (
                {each.name for each in scope_changes(a, b, self._facts.prompt_of(a).body.end)}
                for b, a in pairwise(earlier)
            )
            return len(earlier) >= (3 if scope.name in ("model", "host") else 2) and all(
                scope.name in each for each in names
            )

        habits = [] if _are_of_two_tenants(self._turn, self._other) else list(filter(is_habit, found))
        return habits, bool(found) and not habits

    def _fixed_outside_the_cache(self) -> int:
        """Some models reportedly never cache `instructions`. That counts only where usage confirms it."""
        tokens = self._fixed_to(len(self._opening.hashes), self._opening.cacheable_end)
        is_confirmed = self._facts.has_usage and not self._is_pair and self._facts.read < self._fixed + tokens / 2
        return tokens if is_confirmed and tokens >= thresholds.MIN_UNMARKED_TOKENS else 0

    def _shows_caching(self) -> bool:
        """Our count is an estimate, so near the minimum the provider's own behaviour decides."""
        if self._traits.caching == "prefix":
            return self._facts.read >= self._traits.minimum > 0
        return (
            bool(self._entry_end and (self._other.cached or self._facts.read)) and self._fixed >= self._traits.minimum
        )

    def _too_short(self) -> Offer | None:
        """It is worth saying only if the program evidently meant the text to be cached."""
        if self._facts.read or not self._fixed:
            return None
        short = replace(self._offer(self._fixed), is_short=True)
        cached = self._among.finder.newest_under(cached_key(self._among.membership.workload))
        if cached and cached.turn.model != self._turn.model and cached.turn.traits.minimum <= self._fixed:
            return replace(short, earlier=cached.turn)
        is_marked = any(at <= self._entry_end for at in self._old.sent_markers)
        return short if is_marked and not self._other.cached and not self._turn.cached else None

    def _has_much_out_of_reach(self) -> bool:
        has_markers, reachable, read = self._traits.caching != "prefix", self._reachable, self._facts.read
        usual = max(self._traits.minimum, thresholds.MIN_OPENING_LOSS_TOKENS)
        is_read_anyway = read > reachable * (1 + thresholds.PLACE_ERROR) + thresholds.PLACE_ERROR_TOKENS
        if is_read_anyway and self._fixed - read <= max(usual, self._fixed * thresholds.SHARED_PART_ERROR):
            return False
        if not (reachable or read):
            return True
        is_in_setup = self._opening.block_at(self._difference) < self._new.body.setup_end
        least = thresholds.MIN_OPENING_LOSS_TOKENS if is_in_setup and not has_markers else usual
        if has_markers and reachable:
            least = max(least, thresholds.MIN_UNMARKED_TOKENS)
        return self._fixed - max(read, reachable) >= least

    def _with_layout_faults(self) -> Offer | None:
        """None if the fixed text that is out of reach is nobody's fault."""
        opening, sibling = self._opening, self._template.earlier[0]
        if self._was_never_going_to_share(self._other):
            return None
        changes = variations(opening, sibling, self._difference, self._facts.texts.sections)
        is_mended = not self._is_pair and self._template.has_just_moved_up(opening)
        if is_mended or is_one_edit(self._among.membership.recent, changes) or self._is_tenants_own(changes):
            return None
        takes_markers = self._traits.caching != "prefix" and not (self._new.is_inferred or self._old.is_inferred)
        is_unmarked = takes_markers and (self._intact > self._reachable or not self._new.sent_markers)
        if self._is_order_at_fault(changes):
            faults = partial(self._of_order, changes)
        elif is_unmarked:
            faults = partial(self._of_markers, changes)
        else:
            return None
        return replace(self._offer(self._fixed, faults), noise=self._traits.rounding)

    def _of_order(self, changes: list[Change]) -> list[Fault]:
        faults = list(map(self._of_variation, distinct(changes)))
        if self._turn.marker_name and not self._new.sent_markers:  # the advice on order says to mark the text too
            faults += [
                fault._replace(finding=replace(fault.finding, side_effect=True)) for fault in self._of_markers([])
            ]
        return faults

    def _of_variation(self, change: Change) -> Fault:
        if PATTERNS[change.pattern].is_slip:
            return self._make.of_change(change)
        is_file = is_renamed_file(self._opening, self._template.earlier[0], self._difference)
        # A tool's definition may hold one user's data, so no other user's request can be given it.
        is_own = change.cause == "tools_changed" and change.pattern in ("edited", "identifier", "counter")
        case = "own definition" if is_own else "file" if is_file and change.cause == "out_of_order" else _TEMPLATE
        fault, behind = self._make.of_change(change, case), self._fixed - self._intact
        return fault._replace(finding=with_terms(fault.finding, behind=f"{behind:,}" if behind else None))

    def _of_markers(self, changes: list[Change]) -> list[Fault]:
        make, marks = self._make, sorted(self._new.sent_markers)
        repeats_to = self._opening.block_at(max(0, self._difference - 1)) + 1
        if later := next((at for at in marks if at >= repeats_to), 0):
            # What varies before the marker is what the user will look for.
            shown = [make.of_change(change).finding for change in changes[:1]]
            fields = {name: getattr(finding, name) for finding in shown for name in ("section", "before", "after")}
            return make.of_uncached_field() or [make.at(later, "marker_misplaced", case=_TEMPLATE, **fields)]
        return make.of_uncached_field() or [make.at(repeats_to if marks else 0, "no_marker", case=_TEMPLATE)]

    def _is_tenants_own(self, changes: list[Change]) -> bool:
        """Tools come first in the cache, and one tenant's may not be given to another."""
        is_of_tools = any(
            change.cause == "tools_changed" and not PATTERNS[change.pattern].is_slip for change in changes
        )
        return is_of_tools and _are_of_two_tenants(self._turn, self._other)

    def _was_never_going_to_share(self, other: Turn) -> bool:
        """A release that edits the template starts cold once. Two APIs, or a pair with two scopes, share nothing."""
        turn = self._turn
        releases = {each.provenance.release for each in (other, turn)}
        has_other_scope = self._is_pair and self._old.scopes[1] != self._new.scopes[1]
        return len(releases - {None}) > 1 or other.context.dialect != turn.context.dialect or has_other_scope

    def _is_order_at_fault(self, changes: list[Change]) -> bool:
        behind = self._fixed - self._intact
        least = 1 if self._traits.caching == "prefix" else thresholds.MIN_OPENING_LOSS_TOKENS
        # With little behind it, a clock or an edit in the setup still spoils the marker that follows it.
        return any(behind >= least or self._spoils_a_marker(first) for first in changes[:1])

    def _spoils_a_marker(self, change: Change) -> bool:
        is_slip = change.estimate > 0 or change.pattern != "edited"
        return change.zone != "history" and is_slip and any(at > change.position for at in self._new.sent_markers)
