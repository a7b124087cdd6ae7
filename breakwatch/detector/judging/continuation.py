"""Judges a turn against its parent.

1. The *target* is what the parent left in the cache that this turn could use.
2. If the turn read about that much, nothing was lost, whatever else changed.
3. Otherwise every check runs: changed content, scope, markers and time. If none finds a cause and usage shows a loss,
   the causes that cannot be seen in the request are tried in turn, and the last of them is the provider.
4. Apart from that, text that both turns sent and neither could cache is a loss too.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from breakwatch.core.advice import MARK_UNCHANGED
from breakwatch.core.causes import CAUSES
from breakwatch.core.verdict import Finding
from breakwatch.core.words import span
from breakwatch.detector import cache
from breakwatch.detector.cache import Entry
from breakwatch.detector.diff.changes import Change
from breakwatch.detector.diff.messages import shared_blocks
from breakwatch.detector.diff.turns import changes_between
from breakwatch.detector.judging import findings, thresholds
from breakwatch.detector.judging.events import with_side_effects
from breakwatch.detector.judging.misses import explain_miss
from breakwatch.detector.judging.outcome import Facts, Outcome
from breakwatch.detector.judging.scope import ScopeChange, scope_changes
from breakwatch.detector.lineage.parents import Parent
from breakwatch.providers import Kind, Role

# A setting is listed just after the changes to the first level that it loses.
_SETTING_ORDER = {
    "tools": CAUSES["tools_changed"].order + 1,
    "system": CAUSES["system_changed"].order + 1,
    "messages": CAUSES["setting_changed"].order,
}
_OTHER_REQUESTS = ("another agent", "side request")


class Target(NamedTuple):
    end: int  # a position in the parent
    tokens: int
    is_measured: bool


class Continuation:
    def __init__(self, facts: Facts, parent: Parent) -> None:
        self._facts, self._parent_end = facts, parent.end
        self._turn, self._parent, self._rules = facts.turn, parent.turn, facts.turn.rules
        self._old, self._new = parent.turn.layout, facts.turn.layout
        self._has_usage = facts.turn.measured_read is not None
        self._shared = shared_blocks(self._old, self._new)
        target = self._find_target()
        self._target = target._replace(tokens=min(target.tokens, facts.turn.size))

    def judge(self) -> Outcome:
        outcome = self._explain_shortfall() if self._target.tokens else self._explain_empty_cache()
        if never_cached := self._uncached_instructions() or self._unmarked_history() or self._ignored_marker():
            finding, tokens = never_cached
            reusable = min(self._parent.cached + tokens, self._turn.size)
            if reusable - outcome.read >= thresholds.MIN_UNMARKED_LOSS_TOKENS:
                others = [each for each in outcome.findings if CAUSES[each.cause].status != "uncached"]
                others = [each for each in others if each.cause != finding.cause]
                return Outcome(reusable, outcome.read, [*others, finding])
        return outcome

    def _find_target(self) -> Target:
        """All that the parent cached, unless the turn is a fork: it branches off, or marks an earlier message."""
        old, new, parent = self._old, self._new, self._parent
        end = old.cached_end
        if not new.reply_count(new.setup_end + self._shared):
            end = min(end, old.setup_end + self._shared)
        if new.setup_end < new.cached_end < new.setup_end + self._shared:
            end = min(end, old.setup_end + new.cached_end - new.setup_end)
        if end == old.cached_end:
            return Target(end, parent.cached, parent.cached_is_measured)
        end, tokens = (end, parent.tokens_at(end)) if self._rules.caching == "prefix" else self._last_entry_up_to(end)
        return Target(end, tokens if tokens >= self._rules.minimum else 0, False)

    def _last_entry_up_to(self, end: int) -> cache.Hit:
        positions = {*range(max(1, end - thresholds.FORK_SEARCH_BLOCKS), end + 1)}
        positions.update(mark.position for mark in self._old.breakpoints if mark.position <= end)
        keys = {position: self._old.prefix.key(position) for position in sorted(positions, reverse=True)}
        return cache.read(self._rules, keys.items(), self._facts.history.entries(list(keys.values())), None)

    def _explain_empty_cache(self) -> Outcome:
        """The parent cached nothing of use. That is a finding if this turn did not either."""
        turn, parent, old, new = self._turn, self._parent, self._old, self._new
        if self._facts.read or turn.cached or parent.cached:
            return self._facts.nothing_lost()
        size = min(parent.tokens_at(old.cached_end) if old.cached_end else parent.size, turn.size)
        size_is_estimated = old.cached_end < old.end and new.cached_end
        if size < self._rules.minimum * (1 + thresholds.PLACE_ERROR if size_is_estimated else 1):
            return Outcome(size, 0, [findings.of_cause("below_minimum")])
        if not new.cached_end:
            finding = findings.of_cause("no_marker")
            fix = f"{finding.fix} The marker is {self._rules.marker_name(turn.context.dialect)}."
            return Outcome(size, 0, [replace(finding, fix=fix)])
        if old.cached_end and self._has_usage:
            return Outcome(size, 0, [findings.of_cause("provider_miss", case="markers ignored")])
        return self._facts.nothing_lost()

    def _uncached_instructions(self) -> tuple[Finding, int] | None:
        """Some models reportedly never cache `instructions`. That is reported only when usage confirms it."""
        old, new, parent = self._old, self._new, self._parent
        if not new.uncached or [placed.block for placed in old.uncached] != [placed.block for placed in new.uncached]:
            return None
        tokens = parent.tokens(sum(placed.block.estimate for placed in old.uncached))
        if not (parent.cached_is_measured and self._has_usage) or tokens < thresholds.MIN_UNMARKED_TOKENS:
            return None
        field = new.uncached[0].field.name
        return findings.of_cause("no_marker", section=field, path=field), parent.size - parent.cached

    def _unmarked_history(self) -> tuple[Finding, int] | None:
        old, new, parent = self._old, self._new, self._parent
        if not (0 < old.cached_end <= old.setup_end and 0 < new.cached_end <= new.setup_end) or new.inferred:
            return None
        shared = parent.tokens_at(old.setup_end + self._shared)
        if shared - parent.tokens_at(old.setup_end) <= thresholds.MIN_UNMARKED_TOKENS or shared < self._rules.minimum:
            return None
        return findings.at_position("no_marker", self._turn, new.end, case="history"), shared - parent.cached

    def _ignored_marker(self) -> tuple[Finding, int] | None:
        """Both requests end with a marker, and the figures show that neither was cached up to it."""
        for turn in (self._parent, self._turn):
            is_marked = turn.rules.caching == "markers" and turn.layout.end in turn.layout.markers
            if not (
                is_marked and turn.cached_is_measured and 0 < turn.cached <= turn.size - thresholds.MIN_UNMARKED_TOKENS
            ):
                return None
        case = "marker on an image" if self._new.kinds.endswith(Kind.RESULT_WITH_IMAGE) else "last marker ignored"
        finding = findings.at_position("provider_miss", self._turn, self._new.end, case=case)
        return finding, self._parent.tokens_at(self._old.setup_end + self._shared) - self._parent.cached

    def _explain_shortfall(self) -> Outcome:
        facts, turn, target = self._facts, self._turn, self._target
        if target.tokens - facts.read <= self._noise():
            return facts.nothing_lost()
        if self._follows_gap():
            return facts.nothing_lost()._replace(unjudged=target.tokens - facts.read)
        changes = changes_between(self._parent, turn, target.end, self._parent_end, facts.texts.sections)
        all_scopes = list(scope_changes(self._parent, turn, target.end))
        scopes = [each for each in all_scopes if each.is_confirmed]
        entry = self._parents_entry()
        predicted_read = self._predicted_read(changes, scopes, entry)
        read = self._read_to_judge_by(predicted_read)
        shortfall = target.tokens - read

        changes = [change for change in changes if not self._is_unread_billing_line(change, read)]
        if not self._rules.exact and "tools" not in turn.unseen:  # if they are, no place can be told in tokens
            changes = self._changes_that_fit(changes, predicted_read, read)
        found = [*self._in_cache_order(changes, scopes, read), *self._marker_faults(), *self._timing_faults(entry)]
        found = self._expiry_first(
            with_side_effects(found, is_other_request=self._case_of(changes) in _OTHER_REQUESTS), entry
        )
        is_beyond_chance = self._rules.exact or not read or shortfall >= thresholds.least_miss(self._rules)
        if not found and self._has_usage and is_beyond_chance:
            found = self._unseen_causes([each.finding for each in all_scopes if self._may_explain(each, read)])
        if found and shortfall > self._noise():
            return Outcome(target.tokens, read, found)
        if not found and not self._has_usage:  # nothing says that it read less than it could
            return facts.nothing_lost(max(read, target.tokens))
        return facts.nothing_lost(read)._replace(unjudged=max(0, shortfall))

    def _is_unread_billing_line(self, change: Change, read: int) -> bool:
        """A gateway may pass the request on to where this line is no part of the prompt. The read then shows it."""
        is_billing_line = self._old.kinds[change.position :].startswith(Kind.BILLING)
        return is_billing_line and read >= self._parent.tokens_at(self._old.setup_end) * (1 - thresholds.PLACE_ERROR)

    def _may_explain(self, scope: ScopeChange, read: int) -> bool:
        """Where the read lags by itself, a new route has lost nothing unless the read fell."""
        has_held = not self._rules.exact and 0 < (self._parent.measured_read or 0) <= read
        return not scope.is_confirmed and not has_held

    def _expiry_first(self, found: list[Finding], entry: Entry) -> list[Finding]:
        """If the entry was gone anyway, mending anything else would have saved nothing."""
        idle, parent = entry.idle(self._turn.time), self._parent
        is_certain = self._rules.exact or idle > self._rules.max_lifetime
        if "markers" in parent.unseen and not parent.context.lifetime:  # they may have asked for the long one
            is_certain = is_certain and idle > self._rules.long_lifetime
        if not is_certain or not found or found[-1].cause != "expired":
            return found
        return [found[-1], *(replace(each, avoidable=False) for each in found[:-1])]

    def _noise(self) -> int:
        """A shortfall this small may be the provider's rounding, or an error in our estimate of the target."""
        is_mixed = not self._target.is_measured and (self._has_usage or self._parent.reply.usage.summed)
        return self._rules.rounding + (round(self._target.tokens * thresholds.MARKER_ERROR) if is_mixed else 0)

    def _read_to_judge_by(self, predicted_read: int) -> int:
        if self._turn.reply.usage.summed:  # the first of the server's passes cannot have read more than all of them
            return min(predicted_read, self._turn.usage.read or 0)
        return self._facts.read if self._has_usage else predicted_read

    def _follows_gap(self) -> bool:
        """A turn that was not recorded may have made the change, and paid for it."""
        start, end = self._parent.time, self._turn.time
        skips_turns = self._new.reply_count(self._parent_end) > 1
        return skips_turns and start is not None and end is not None and self._facts.history.dropped_between(start, end)

    def _parents_entry(self) -> Entry:
        """The entry at the target. If the model of the cache lacks it, the one that the parent must have written."""
        parent, key = self._parent, self._old.prefix.key(self._target.end)
        entry = self._facts.history.entries([key]).get(key)
        if entry is not None and entry.exists(self._turn.time):
            return entry
        return Entry(self._target.tokens, parent.time, parent.time, parent.time, self._old.breakpoints[-1].lifetime)

    def _predicted_read(self, changes: list[Change], scopes: list[ScopeChange], entry: Entry) -> int:
        """A cache without breakpoints reads right up to the first change, and not only up to an entry."""
        expected, rules, old = min(self._facts.expected.tokens, self._turn.size), self._rules, self._old
        if rules.caching != "prefix" or not cache.is_live(entry, rules, self._turn.time):
            return expected
        in_scope_to = min((old.start_of(each.level) for each in scopes), default=self._target.end)
        intact = self._parent.tokens(min([old.estimates[in_scope_to], *(each.estimate_before for each in changes)]))
        return max(expected, intact) if intact >= rules.minimum else expected

    def _changes_that_fit(self, changes: list[Change], predicted_read: int, read: int) -> list[Change]:
        """A best-effort cache loses tokens by itself, so a change is not blamed if the provider read well past it."""
        if self._target.tokens - predicted_read <= self._rules.rounding:
            return []
        margin = 1 + thresholds.PLACE_ERROR
        if read <= predicted_read * margin + thresholds.PLACE_ERROR_TOKENS:
            return changes
        return [change for change in changes if self._parent.tokens(change.estimate_before) * margin >= read]

    def _in_cache_order(self, changes: list[Change], scopes: list[ScopeChange], read: int) -> list[Finding]:
        ordered = [
            (_SETTING_ORDER[level] if finding.cause == "setting_changed" else CAUSES[finding.cause].order, finding)
            for finding, level, _ in scopes
        ]
        of_text = findings.of_changes(changes, self._case_of(changes))
        if of_text and not scopes and (advice := self._marker_before(changes[0], read)):
            of_text[0] = replace(of_text[0], fix=f"{of_text[0].fix} {advice}")
        ordered += [(CAUSES[each.cause].order, each) for each in of_text]
        return [finding for _, finding in sorted(ordered, key=lambda pair: pair[0])]

    def _marker_before(self, change: Change, read: int) -> str | None:
        """Advice for system blocks that did not change, and were lost only because no marker ends them."""
        new, at = self._new, change.position
        if (
            change.cause != "system_changed"
            or self._rules.caching == "prefix"
            or not new.tools_end < at < new.setup_end
        ):
            return None
        tokens = self._turn.tokens_at(at)
        if at in new.markers or tokens < self._rules.minimum or tokens - read < thresholds.MIN_UNMARKED_LOSS_TOKENS:
            return None
        marker = self._rules.marker_name(self._turn.context.dialect)
        return MARK_UNCHANGED.format(tokens=tokens, marker=marker, path=new.placed(at - 1).path)

    def _case_of(self, changes: list[Change]) -> str | None:
        """When the whole setup was swapped, the advice for one changed section would mislead."""
        old = self._old
        system = sum(placed.block.estimate for placed in old.setup if placed.block.role == Role.SYSTEM)
        replaced = sum(
            c.estimate for c in changes if c.cause == "system_changed" and c.pattern in ("edited", "removed")
        )
        if replaced > system * thresholds.REPLACED_SHARE:
            return "another agent"
        if old.tools_end > 0 and self._new.tools_end == 0:
            return "side request"
        deferred = [each.kinds.count(Kind.DEFERRED_TOOL) for each in (old, self._new)]
        return "deferred" if deferred[1] - deferred[0] == self._new.tools_end - old.tools_end != 0 else None

    def _marker_faults(self) -> Iterator[Finding]:
        old, new, end = self._old, self._new, self._target.end
        if self._rules.caching == "prefix" or new.inferred or old.inferred:
            return
        is_intact = old.digests_of(0, end) == new.digests_of(0, end)
        left_the_messages = end > old.setup_end and new.cached_end <= new.setup_end < new.end
        if not new.cached_end or left_the_messages or (is_intact and new.cached_end < end):
            yield findings.at_position("marker_dropped", self._parent, end)
        elif is_intact and end not in new.prefix.probes():
            yield self._lookback_exceeded()

    def _lookback_exceeded(self) -> Finding:
        end = self._target.end
        nearest = min(mark.position for mark in self._new.breakpoints if mark.position >= end)
        case = "explicit" if self._turn.context.explicit_only else None
        after = f"{nearest - end} blocks since the last entry"
        return findings.at_position("lookback_exceeded", self._turn, nearest, after=after, case=case)

    def _timing_faults(self, entry: Entry) -> Iterator[Finding]:
        now, idle = self._turn.time, entry.idle(self._turn.time)
        # An entry may outlive its lifetime, so without usage only the longest that is known can predict a loss.
        if idle > (entry.lifetime if self._has_usage else max(entry.lifetime, self._rules.max_lifetime)):
            yield findings.of_cause("expired", before=f"lifetime {span(entry.lifetime)}", after=f"idle {span(idle)}")
        elif entry.pending(now) and self._facts.is_race_with(self._parent):
            yield findings.of_cause("race")

    def _unseen_causes(self, unconfirmed_settings: list[Finding]) -> list[Finding]:
        """What may explain a measured loss that nothing certain does, the likeliest first."""
        old, new, end = self._old, self._new, self._target.end
        if edit := self._turn.reply.server_edit:
            return [findings.of_cause("server_edit", section=edit)]
        growth = self._parent.tokens(new.estimate - old.estimate)
        has_shrunk = self._turn.size < self._parent.size + growth / 2
        if has_shrunk and (summary := new.kinds.find(Kind.COMPACTION, self._parent_end)) >= 0:
            return [findings.at_position("history_changed", self._turn, summary + 1, pattern="compacted")]
        if unconfirmed_settings and not self._facts.read:  # dropped thinking would have left the start to be read
            return unconfirmed_settings
        user_spoke_again = new.last_user_text >= self._parent_end
        thinking = old.kinds.find(Kind.THINKING, old.last_user_text, end)
        if user_spoke_again and thinking >= 0 and (self._turn.strips_thinking or self._read_stops_before(thinking)):
            return [findings.at_position("server_edit", self._parent, thinking + 1, section="thinking")]
        if unconfirmed_settings:
            return unconfirmed_settings
        was, now = self._parent.size, self._turn.size
        if growth > 0 and self._parent.measured_read is not None and now < was * (1 - thresholds.MARKER_ERROR):
            return [findings.of_cause("server_edit", case="shrunk", before=f"{was:,} tokens", after=f"then {now:,}")]
        if self._may_exceed_lookback():
            return [self._lookback_exceeded()]
        return [explain_miss(self._turn, self._parent, self._facts.history)]

    def _read_stops_before(self, position: int) -> bool:
        """On a server whose chat template we do not know, that suggests where it rewrote the prompt."""
        limit = self._parent.tokens_at(position) * (1 + thresholds.PLACE_ERROR)
        return self._rules.provider == "self-hosted" and 0 < self._facts.read <= limit

    def _may_exceed_lookback(self) -> bool:
        """The model of the cache counts a run of tool blocks as one, and thinking as none. The provider may not."""
        new, rules, end = self._new, self._rules, self._target.end
        blocks = min((mark.position - end for mark in new.breakpoints if mark.position >= end), default=0)
        is_count_unsure = not rules.merges_tool_runs or Kind.THINKING in new.kinds[end : end + blocks]
        return rules.caching == "markers" and not new.inferred and blocks >= rules.lookback and is_count_unsure
