"""Judges a turn that has no parent against its workload: was text that repeats paid for again, and why?

Three figures decide it. *Fixed* is all the text that repeats. *Intact* is the part of it that comes before the first
difference from the previous request. *Reachable* is the part of that which the cache could serve: all of it where any
prefix is matched, and otherwise up to the last marker in it.

    fixed > intact          text that varies comes first     `out_of_order`, or `*_changed` in the setup
    intact > reachable      the fixed text has no marker     `no_marker`, `marker_misplaced`
    reachable > read        the prompt was in order          scope, time, a race, or else the provider
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from breakwatch.core.causes import PATTERNS
from breakwatch.core.verdict import Finding
from breakwatch.core.words import span
from breakwatch.detector.diff.changes import Change
from breakwatch.detector.judging import findings, thresholds
from breakwatch.detector.judging.misses import provider_miss
from breakwatch.detector.judging.outcome import Facts, Outcome
from breakwatch.detector.judging.scope import scope_changes
from breakwatch.detector.parse.turn import Turn
from breakwatch.detector.workloads.membership import Finder, Membership, cached_key
from breakwatch.detector.workloads.opening import Opening
from breakwatch.detector.workloads.templates import Template, templates_of
from breakwatch.detector.workloads.variation import variations
from breakwatch.providers import Kind


def judge_opening(
    facts: Facts, opening: Opening, membership: Membership, finder: Finder
) -> tuple[Outcome, Turn | None]:
    """Also the turn that it was compared with. Each kind of evidence is tried, and the largest alarm stands."""
    best, sibling = facts.nothing_lost(), membership.closest.turn if membership.closest else None
    for template in templates_of(opening, membership, finder):
        outcome = _Comparison(facts, opening, template, membership, finder).judge()
        if _rank(outcome) > _rank(best):
            best = outcome
            sibling = template.earlier[0].turn if outcome.findings else sibling
    if not best.findings and membership.closest and _could_have_shared(membership.closest.turn, facts.turn):
        # It repeats text that was not read, and that no finding accounts for. It may be chance, or too little.
        repeated = facts.turn.tokens(round(opening.size_of(membership.closest.all)))
        if repeated - best.read > repeated * thresholds.SHARED_PART_ERROR:
            best = best._replace(unjudged=repeated - best.read)
    return best, sibling


def _could_have_shared(earlier: Turn, turn: Turn) -> bool:
    idle = 0 if turn.time is None or earlier.time is None else turn.time - earlier.time
    return earlier.model == turn.model and idle <= thresholds.LONGEST_GAP_SECONDS


def _rank(outcome: Outcome) -> tuple[bool, int, int]:
    return any(finding.avoidable for finding in outcome.findings), outcome.reusable - outcome.read, outcome.read


class _Comparison:
    def __init__(
        self, facts: Facts, opening: Opening, template: Template, membership: Membership, finder: Finder
    ) -> None:
        self._facts, self._opening, self._template = facts, opening, template
        self._membership, self._finder = membership, finder
        self._turn, self._rules, self._other = facts.turn, facts.turn.rules, template.earlier[0].turn
        self._is_pair = len(template.earlier) == 1
        self._difference = opening.first_difference(template.earlier[0])
        self._fixed = self._tokens(template.fixed_size(opening))
        self._intact = self._tokens(template.fixed_size(opening, end=self._difference))
        self._entry_end = self._last_shared_breakpoint()
        in_entry = self._tokens(template.fixed_size(opening, end=opening.starts[self._entry_end]))
        reachable = self._intact if self._rules.caching == "prefix" else in_entry
        self._reachable = reachable if reachable >= self._rules.minimum or facts.read else 0

    def _tokens(self, estimate: float) -> int:
        return self._turn.tokens(round(estimate))

    def _last_shared_breakpoint(self) -> int:
        same_to = min(self._opening.block_at(self._difference), self._turn.layout.cached_end)
        return max((mark.position for mark in self._other.layout.breakpoints if mark.position <= same_to), default=0)

    def judge(self) -> Outcome:
        facts, read = self._facts, self._read()
        if never_cached := self._uncached_instructions():
            return never_cached
        if self._is_out_of_reach():
            return facts.nothing_lost()
        if self._fixed < self._rules.minimum * (1 + thresholds.MARKER_ERROR) and not self._shows_caching():
            return self._too_short()
        found = []
        if read <= self._reachable * (1 + thresholds.PLACE_ERROR) + thresholds.PLACE_ERROR_TOKENS or (
            self._fixed - read > max(self._least_loss(), self._fixed * thresholds.SHARED_PART_ERROR)
        ):
            found = self._layout_faults(read)
        if self._has_expired():
            # With the layout mended the entry would still be gone, and a marker would only add to the bill.
            found = [self._expiry(), *(replace(each, avoidable=False) for each in found)]
        elif self._reachable - read > max(self._rules.rounding, self._reachable * thresholds.SHARED_PART_ERROR):
            found = [*self._unread_prefix(read, has_layout_fault=bool(found)), *found]
        is_all_reusable = any(each.cause in _LAYOUT_CAUSES for each in found)
        reusable = self._fixed if is_all_reusable else self._reachable
        if not found or reusable - read <= self._rules.rounding or (self._is_pair and self._has_expired()):
            return facts.nothing_lost(read)
        return Outcome(reusable, read, found)

    def _read(self) -> int:
        """Without usage, a cache that matches any prefix is taken to read up to the first difference."""
        if self._turn.measured_read is not None or self._rules.caching != "prefix" or self._has_expired():
            return self._facts.read
        in_scope = not any(each.is_confirmed for each in scope_changes(self._other, self._turn, self._other.layout.end))
        return max(self._facts.read, self._reachable if in_scope else 0)

    def _shows_caching(self) -> bool:
        """Our count is an estimate, so near the minimum the provider's own behaviour decides."""
        if self._rules.caching == "prefix":
            return self._facts.read >= self._rules.minimum > 0
        return bool(self._entry_end and (self._other.cached or self._facts.read)) and self._fixed >= self._rules.minimum

    def _least_loss(self) -> int:
        return max(self._rules.minimum, thresholds.MIN_OPENING_LOSS_TOKENS)

    # Time

    def _idle(self) -> float:
        return 0 if self._turn.time is None or self._other.time is None else self._turn.time - self._other.time

    def _lifetime(self) -> float:
        marks = self._other.layout.breakpoints
        return max((mark.lifetime for mark in marks), default=self._rules.lifetime)

    def _has_expired(self) -> bool:
        """A later turn of some conversation may have renewed the entry, and then the read shows it."""
        lifetime = self._lifetime()
        if self._turn.measured_read is None:
            lifetime = max(lifetime, self._rules.max_lifetime)
        return self._idle() > lifetime and not self._facts.read

    def _is_out_of_reach(self) -> bool:
        """No lifetime that can be bought would have spanned the gap, so this is simply a cold start."""
        longest = max(self._lifetime(), self._rules.long_lifetime, thresholds.LONGEST_GAP_SECONDS)
        return self._idle() > min(longest, thresholds.COLD_AFTER_SECONDS) and not self._facts.read

    def _expiry(self) -> Finding:
        before, after = f"lifetime {span(self._lifetime())}", f"idle {span(self._idle())}"
        return self._finding("expired", before=before, after=after)

    # The prompt's layout

    def _layout_faults(self, read: int) -> list[Finding]:
        """In the order in which to mend them."""
        if self._is_new_release() or self._has_other_scope():
            return []
        behind, unmarked = self._fixed - self._intact, self._intact - self._reachable
        lost = self._fixed - max(read, self._reachable)
        layout = self._turn.layout
        is_in_setup = self._opening.block_at(self._difference) < layout.setup_end
        in_any_setup_prefix = is_in_setup and self._rules.caching == "prefix"
        least = thresholds.MIN_OPENING_LOSS_TOKENS if in_any_setup_prefix else self._least_loss()
        if self._rules.caching != "prefix" and self._reachable:
            least = max(least, thresholds.MIN_UNMARKED_TOKENS)
        if lost < (least if self._reachable or read else min(least, self._fixed)) or not lost:
            return []
        changes = variations(self._opening, self._template.earlier[0], self._difference, self._facts.texts.sections)
        if self._is_one_edit(changes) or (not self._is_pair and self._template.has_just_moved_up(self._opening)):
            return []
        found = []
        if self._is_order_at_fault(changes, behind):
            case = "file" if self._is_renamed_file() else None
            found = findings.of_changes(changes, case, self._advice_values(behind))
        if self._rules.caching != "prefix" and not (layout.inferred or self._other.layout.inferred):
            found += self._marker_faults(changes, unmarked, is_explained=bool(found))
        return found

    def _is_renamed_file(self) -> bool:
        opening, position = self._opening, self._opening.block_at(self._difference)
        content = opening.hashes[opening.starts[position + 1] - 1]
        return opening.blocks[position].block.kind == Kind.FILE and content in self._template.earlier[0].all

    def _is_order_at_fault(self, changes: list[Change], behind: int) -> bool:
        if not changes:
            return False
        if behind >= thresholds.MIN_OPENING_LOSS_TOKENS or (behind and self._rules.caching == "prefix"):
            return True
        # Little lies behind it, but a clock or an edit in the setup spoils the marker that follows it.
        first, layout = changes[0], self._turn.layout
        is_marked_after = any(at > first.position for at in layout.markers)
        is_slip = first.estimate > 0 or first.pattern != "edited"
        return first.zone != "history" and is_marked_after and is_slip

    def _marker_faults(self, changes: list[Change], unmarked: int, *, is_explained: bool) -> list[Finding]:
        layout, difference = self._turn.layout, self._opening.block_at(self._difference)
        values = self._advice_values(self._fixed - self._intact)
        if not layout.markers:
            return [replace(self._finding("no_marker"), side_effect=is_explained)]
        if is_explained or not unmarked:  # the advice for the order says to mark the fixed text too
            return []
        later = [at for at in layout.markers if at > difference]
        if not later:
            fixed_end = self._opening.block_at(max(0, self._difference - 1)) + 1
            return [findings.at_position("no_marker", self._turn, fixed_end, between_requests=values)]
        shown = findings.of_change(changes[0]) if changes else None
        fields = {name: getattr(shown, name) for name in ("section", "before", "after")} if shown else {}
        return [findings.at_position("marker_misplaced", self._turn, min(later), between_requests=values, **fields)]

    def _is_new_release(self) -> bool:
        """A release that edits the template starts cold once, and that is no fault."""
        releases = self._other.provenance.release, self._turn.provenance.release
        return None not in releases and releases[0] != releases[1]

    def _is_one_edit(self, changes: list[Change]) -> bool:
        """The latest requests agree well past this place, so the template has just been changed."""
        recent = self._membership.recent
        if (
            len(recent) < 2
            or not changes
            or PATTERNS[changes[0].pattern].varying
            or PATTERNS[changes[0].pattern].is_slip
        ):
            return False
        agreed = min(sum(newer.sizes[: newer.first_difference(older)]) for newer, older in pairwise(recent))
        if changes[0].zone != "history":
            return agreed >= recent[0].size_of(recent[0].setup) - 1
        return agreed > changes[0].estimate_before + thresholds.MIN_OPENING_LOSS_TOKENS

    def _has_other_scope(self) -> bool:
        """A pair that goes to two models, workspaces or cache keys was never going to share. Nor were two APIs."""
        old, new = self._other.layout, self._turn.layout
        if self._other.context.dialect != self._turn.context.dialect:
            return True
        return self._is_pair and old.prefix.scopes[1][1] != new.prefix.scopes[1][1]

    def _uncached_instructions(self) -> Outcome | None:
        """Some models reportedly never cache `instructions`. That is reported only when usage confirms it."""
        opening, read = self._opening, self._turn.measured_read
        tokens = self._tokens(self._template.fixed_size(opening, opening.cacheable_end, len(opening.hashes)))
        if self._is_pair or read is None or tokens < thresholds.MIN_UNMARKED_TOKENS or self._has_expired():
            return None
        if read >= self._fixed + tokens / 2:
            return None
        field = opening.blocks[-1].field.name
        return Outcome(self._fixed + tokens, read, [findings.of_cause("no_marker", section=field, path=field)])

    def _too_short(self) -> Outcome:
        """It is a finding only if the program evidently meant the text to be cached."""
        turn, minimum = self._turn, self._rules.minimum
        if self._facts.read or self._fixed >= minimum * (1 + thresholds.MARKER_ERROR) or not self._fixed:
            return self._facts.nothing_lost()
        cached = self._finder.newest_under(cached_key(self._membership.workload))
        if cached and cached.turn.model != turn.model and cached.turn.rules.minimum <= self._fixed:
            values = {"before": cached.turn.model, "after": turn.model}
            advice = {**self._advice_values(0), **values, "minimum": f"{minimum:,}"}
            swap = findings.of_cause("below_minimum", case="model", section="model", between_requests=advice, **values)
            return Outcome(self._fixed, 0, [swap])
        is_marked = any(at <= self._entry_end for at in self._other.layout.markers)
        if is_marked and not self._other.cached and not turn.cached and not self._has_expired():
            return Outcome(self._fixed, 0, [findings.of_cause("below_minimum")])
        return self._facts.nothing_lost()

    # A prefix that was in order

    def _unread_prefix(self, read: int, *, has_layout_fault: bool) -> Iterator[Finding]:
        facts, turn, other = self._facts, self._turn, self._other
        if scopes := list(scope_changes(other, turn, max(1, self._entry_end))):
            for each in scopes:
                if (each.is_confirmed or turn.measured_read is not None) and self._differs_each_time(each.finding):
                    yield findings.advised(each.finding, self._advice_values(0))
            return
        if self._is_pending() and facts.is_race_with(other):
            yield findings.of_cause("race")
        elif not self._is_pair and not has_layout_fault and turn.measured_read is not None:
            if turn.reply.server_edit:
                yield findings.of_cause("server_edit", section=turn.reply.server_edit)
            elif self._rules.exact or not read or self._reachable - read >= thresholds.least_miss(self._rules):
                yield provider_miss(turn)

    def _differs_each_time(self, finding: Finding) -> bool:
        """The first request under a new key starts cold, once. Models are compared side by side on purpose."""
        earlier = [each.turn for each in self._template.earlier]
        if len(earlier) < (3 if finding.cause == "model_changed" or finding.section == "host" else 2):
            return False
        return all(
            any(each.finding.section == finding.section for each in scope_changes(older, newer, older.layout.end))
            for newer, older in pairwise(earlier)
        )

    def _is_pending(self) -> bool:
        if self._turn.measured_read is not None and self._turn.time is not None and self._idle() == 0:
            return True
        if not self._entry_end:
            return self._idle() < (self._other.first_byte or 0) and self._turn.time is not None
        key = self._other.layout.prefix.key(self._entry_end)
        entry = self._facts.history.entries([key]).get(key)
        return entry is not None and entry.pending(self._turn.time)

    # Wording

    def _finding(self, cause: str, **fields: str) -> Finding:
        return findings.of_cause(cause, between_requests=self._advice_values(self._fixed - self._intact), **fields)

    def _advice_values(self, behind: int) -> dict[str, str | None]:
        rules, dialect = self._rules, self._turn.context.dialect
        marker = None if rules.caching == "prefix" else rules.marker_name(dialect)
        return {"fixed": f"{self._fixed:,}", "behind": f"{behind:,}" if behind else None, "marker": marker}


_LAYOUT_CAUSES = ("tools_changed", "system_changed", "out_of_order", "no_marker", "marker_misplaced")
