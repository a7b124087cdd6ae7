"""Judges a turn against its parent: what could have been read, what was, and what explains the gap."""

from collections.abc import Iterator

from breakwatch.detector import cache, findings, fixes
from breakwatch.detector.blocks import Kind, Role
from breakwatch.detector.cache import Entry
from breakwatch.detector.compare import Change, setup_changes
from breakwatch.detector.layout import LEVELS
from breakwatch.detector.lineage import Parent
from breakwatch.detector.outcome import MIN_UNMARKED_TOKENS, Case, Outcome
from breakwatch.detector.rewrite import Rewrite, shared_history
from breakwatch.detector.turn import History, Turn
from breakwatch.verdict import Finding

_MISS_TOKENS = 2048  # a best-effort cache often reads this much less than it could, with nothing wrong
_ESTIMATE_ERROR = 0.1
_PLACE_ERROR = 0.25  # in where a change lies, counted in tokens
_FORK_SEARCH = 64
_REPLACED_SHARE = 0.8
_FROM_RESPONSE = ("workspace", "upstream", "service_tier")


def changes_between(parent: Parent, turn: Turn, history: History, reach: int) -> list[Change]:
    """Every change to what the parent had cached up to `reach`, in cache order."""
    old, new = parent.turn.layout, turn.layout
    changes = [change for change in setup_changes(old, new, history.sections) if change.position < reach]
    if any(field.held for field in parent.turn.fields) and not any(field.held for field in turn.fields):
        return changes  # the parent's history was never sent, so there is nothing to compare with
    strips = turn.rules.strips_thinking and not turn.context.keeps_thinking
    return changes + Rewrite(old, new, reach, parent.horizon, history.sections).changes(strips_thinking=strips)


class Continuation:
    def __init__(self, case: Case, parent: Parent) -> None:
        self._case, self._link = case, parent
        self._turn, self._parent = case.turn, parent.turn
        self._old, self._new, self._rules = parent.turn.layout, case.turn.layout, case.turn.rules
        self._measured = case.turn.measured_read is not None
        self._shared = shared_history(self._old, self._new)
        # How far the parent's cache is of use to this turn, and how many tokens that is.
        self._reach, self._goal = self._old.reach, parent.turn.cached
        self._is_precise = parent.turn.cached_is_measured
        self._allow_for_fork()
        self._goal = min(self._goal, case.turn.size)

    def judge(self) -> Outcome:
        outcome = self._lost() if self._goal else self._nothing_cached()
        if standing := self._never_cached():
            finding, extra = standing
            reusable = min(self._parent.cached + extra, self._turn.size)
            if reusable - outcome.read >= MIN_UNMARKED_TOKENS / 2:
                others = [each for each in outcome.findings if each.cause not in ("no_marker", "below_minimum")]
                return Outcome(reusable, outcome.read, [*others, finding])
        return outcome

    def _allow_for_fork(self) -> None:
        """A request that branches off after its last assistant turn, or marks an earlier message, owes less."""
        old, new = self._old, self._new
        limit = self._reach
        if not new.assistant_turns(new.setup_end + self._shared):
            limit = min(limit, old.setup_end + self._shared)
        if new.setup_end < new.reach < new.setup_end + self._shared:
            limit = min(limit, old.setup_end + new.reach - new.setup_end)
        if limit == self._reach:
            return
        self._reach, self._goal, self._is_precise = limit, self._parent.tokens_at(limit), False
        if self._rules.caching != "prefix":
            behind = {*range(max(1, limit - _FORK_SEARCH), limit + 1)}
            behind.update(mark.position for mark in old.breakpoints if mark.position <= limit)
            probes = {position: old.prefix.key(position) for position in sorted(behind, reverse=True)}
            entries = self._case.history.entries(list(probes.values()))
            self._reach, self._goal = cache.read(self._rules, probes.items(), entries, None)
        if self._goal < self._rules.minimum:
            self._goal = 0

    def _nothing_cached(self) -> Outcome:
        turn, parent, new = self._turn, self._parent, self._new
        if self._case.read or turn.cached or parent.cached:
            return self._case.fine()
        size = min(parent.tokens_at(self._old.reach) if self._old.reach else parent.size, turn.size)
        if size < self._rules.minimum * (1 + _PLACE_ERROR * bool(self._old.reach < self._old.end and new.reach)):
            return Outcome(size, 0, [findings.of_cause("below_minimum")])
        if not new.reach:
            return Outcome(size, 0, [findings.of_cause("no_marker")])
        if self._old.reach and self._measured:
            return Outcome(size, 0, [findings.of_cause("provider_miss", fix=fixes.MARKERS_IGNORED)])
        return self._case.fine()

    def _never_cached(self) -> tuple[Finding, int] | None:
        """Text that repeats but lies outside the cache, and its size."""
        old, new, parent = self._old, self._new, self._parent
        if new.uncached and [slot.block for slot in old.uncached] == [slot.block for slot in new.uncached]:
            tokens = parent.tokens(sum(slot.block.weight for slot in old.uncached))
            # The rule is second-hand, so only the provider's figures may show it.
            if parent.cached_is_measured and self._measured and tokens >= MIN_UNMARKED_TOKENS:
                finding = findings.of_cause(
                    "no_marker", section="instructions", path="instructions", fix=fixes.INSTRUCTIONS
                )
                return finding, parent.size - parent.cached
        if 0 < old.reach <= old.setup_end and 0 < new.reach <= new.setup_end and not new.inferred:
            shared = parent.tokens_at(old.setup_end + self._shared)
            if shared - parent.tokens_at(old.setup_end) > MIN_UNMARKED_TOKENS and shared >= self._rules.minimum:
                return findings.of_cause(
                    "no_marker", self._turn, new.end, fix=fixes.UNMARKED_HISTORY
                ), shared - parent.cached
        return None

    def _lost(self) -> Outcome:
        case, rules, goal = self._case, self._rules, self._goal
        slack = rules.rounding
        if not self._is_precise and (self._measured or self._parent.reply.usage.summed):
            slack += round(goal * _ESTIMATE_ERROR)
        if goal - case.read <= slack or self._follows_gap():
            return case.fine()

        changes = changes_between(self._link, self._turn, case.history, self._reach)
        scope, scope_lost_from = self._scope_changes(confirmed=True)
        entry = self._parents_entry()
        expected = self._expected(changes, scope_lost_from, entry)
        read = case.read if self._measured else max(expected, 0)
        if self._turn.reply.usage.summed and (self._turn.usage.read or 0) < read:
            read = self._turn.usage.read or 0
        if not rules.exact:
            changes = self._that_explain(changes, expected, read)
        edits = findings.of_changes(changes, setup_fix=self._fix_for_another_agent(changes))
        found = [*sorted([*scope, *edits], key=self._order), *self._marker_faults(), *self._timing(entry)]
        if not found and self._measured and (rules.exact or not read or goal - read >= _MISS_TOKENS):
            found = self._unseen_causes()
        if not found or goal - read <= slack:
            return case.fine(read if self._measured else max(read, goal * (not found)))
        return Outcome(goal, read, found)

    def _fix_for_another_agent(self, changes: list[Change]) -> str | None:
        """When the whole setup was swapped, the advice for one changed section would mislead."""
        old = self._old
        if old.tools_end > 0 and self._new.tools_end == 0:
            return fixes.SIDE_REQUEST
        system = sum(slot.block.weight for slot in old.setup if slot.block.role == Role.SYSTEM)
        replaced = sum(c.weight for c in changes if c.cause == "system_changed" and c.pattern in ("edited", "removed"))
        return fixes.ANOTHER_AGENT if replaced > system * _REPLACED_SHARE else None

    def _follows_gap(self) -> bool:
        """A turn that was not recorded may have made the change, and paid for it."""
        start, end = self._parent.time, self._turn.time
        skips_turns = self._new.assistant_turns(self._link.horizon) > 1
        return skips_turns and start is not None and end is not None and self._case.history.dropped_between(start, end)

    def _parents_entry(self) -> Entry:
        parent, key = self._parent, self._old.prefix.key(self._reach)
        entry = self._case.history.entries([key]).get(key)
        if entry is not None and entry.exists(self._turn.time):
            return entry
        return Entry(self._goal, parent.time, parent.time, parent.time, self._old.breakpoints[-1].lifetime)

    def _expected(self, changes: list[Change], scope_lost_from: int | None, entry: Entry) -> int:
        """What the model expects to be read. A cache without breakpoints reads right up to the first change."""
        expected, rules = min(self._case.hit.tokens, self._turn.size), self._rules
        if rules.caching != "prefix" or not cache.is_live(entry, rules, self._turn.time):
            return expected
        weights = [change.weight_before for change in changes]
        weights.append(self._old.totals[self._reach if scope_lost_from is None else scope_lost_from])
        tokens = self._parent.tokens(min(weights))
        return max(expected, tokens if tokens >= rules.minimum else 0)

    def _that_explain(self, changes: list[Change], expected: int, read: int) -> list[Change]:
        """A best-effort cache loses tokens by itself, so a change is blamed only if it fits the loss."""
        if self._goal - expected <= self._rules.rounding:
            return []
        if read <= expected * (1 + _PLACE_ERROR) + 256:
            return changes
        return [change for change in changes if self._parent.tokens(change.weight_before) * (1 + _PLACE_ERROR) >= read]

    def _scope_changes(self, *, confirmed: bool) -> tuple[list[Finding], int | None]:
        """Changes of model, route and settings, and the earliest position that they lose."""
        parent, turn = self._parent, self._turn
        found, starts = [], []
        if confirmed and _model_differs(parent, turn):
            names = [each.model for each in (parent, turn)]
            before, after = names if names[0] != names[1] else (parent.reply.model, turn.reply.model)
            found.append(findings.of_cause("model_changed", section="model", path="model", before=before, after=after))
        if confirmed and parent.context.host != turn.context.host:
            found.append(findings.of_setting("host", parent, turn))
        starts += [0] * len(found)
        for name, level in {**self._rules.may_break, **self._rules.breaks}.items():
            before_hash, after_hash = self._old.settings.get(name), self._new.settings.get(name)
            if before_hash == after_hash or level not in LEVELS or self._old.start_of(level) >= self._reach:
                continue
            if name in _FROM_RESPONSE and None in (before_hash, after_hash):
                continue
            if confirmed == self._is_confirmed(name, None in (before_hash, after_hash)):
                found.append(findings.of_setting(name, parent, turn))
                starts.append(self._old.start_of(level))
        return found, min(starts, default=None)

    def _is_confirmed(self, name: str, one_is_default: bool) -> bool:
        if self._rules.breaks.get(name, "none") == "none":
            return False
        if name != "effort":
            return True
        # The stated effort may be the default, and an effort set by a message is said to keep the cache.
        return not (one_is_default and self._rules.default_effort is None) and Kind.SETTING not in self._new.kinds

    def _order(self, finding: Finding) -> float:
        if finding.cause == "setting_changed":
            return LEVELS.index(self._rules.breaks[finding.section or ""]) + 0.5
        return {"model_changed": -2, "route_changed": -1, "tools_changed": 0, "system_changed": 1}.get(finding.cause, 3)

    def _marker_faults(self) -> Iterator[Finding]:
        old, new = self._old, self._new
        if self._rules.caching == "prefix" or new.inferred or old.inferred:
            return
        levels = [
            (position > layout.tools_end) + (position > layout.setup_end)
            for layout, position in ((old, self._reach), (new, new.reach))
        ]
        is_intact = old.digests_of(0, self._reach) == new.digests_of(0, self._reach)
        if (
            not new.reach
            or (is_intact and new.reach < self._reach)
            or (levels[0] == 2 > levels[1] and new.end > new.setup_end)
        ):
            yield findings.of_cause("marker_dropped", self._parent, self._reach)
        elif is_intact and self._reach not in new.prefix.probes():
            yield self._lookback()

    def _lookback(self) -> Finding:
        nearest = min(mark.position for mark in self._new.breakpoints if mark.position >= self._reach)
        after = f"{nearest - self._reach} blocks since the last entry"
        return findings.of_cause("lookback_exceeded", self._turn, nearest, after=after)

    def _timing(self, entry: Entry) -> Iterator[Finding]:
        now, idle = self._turn.time, entry.idle(self._turn.time)
        if idle > (entry.lifetime if self._measured else max(entry.lifetime, self._rules.max_lifetime)):
            yield findings.of_cause("expired", before=f"lifetime {_span(entry.lifetime)}", after=f"idle {_span(idle)}")
        elif entry.pending(now) and races(self._parent, self._case):
            yield findings.of_cause("race")

    def _unseen_causes(self) -> list[Finding]:
        """What may explain a measured loss that nothing certain does."""
        old, new, turn = self._old, self._new, self._turn
        if edit := turn.reply.server_edit:
            return [findings.of_cause("server_edit", section=edit)]
        if (summary := new.kinds.find(Kind.COMPACTION, self._link.horizon)) >= 0:
            path = new.slot(summary).path
            return findings.of_changes([Change("history_changed", "compacted", "messages", "history", 0, 0, 0, path)])
        drops_thinking = self._rules.strips_thinking and not turn.context.keeps_thinking
        if (
            drops_thinking
            and new.last_ask >= self._link.horizon
            and Kind.THINKING in old.kinds[old.last_ask : self._reach]
        ):
            thinking = old.kinds.index(Kind.THINKING, old.last_ask) + 1
            return [
                findings.of_cause(
                    "server_edit", self._parent, thinking, section="thinking", fix=fixes.THINKING_STRIPPED
                )
            ]
        if suspects := self._scope_changes(confirmed=False)[0]:
            return suspects
        ahead = [mark.position - self._reach for mark in new.breakpoints if mark.position >= self._reach]
        gap = min(ahead, default=0)
        steps_are_unsure = not self._rules.merges_tool_runs or Kind.THINKING in new.kinds[self._reach :][:gap]
        if self._rules.caching == "markers" and not new.inferred and gap >= self._rules.lookback and steps_are_unsure:
            return [self._lookback()]
        return [findings.of_cause("provider_miss")]


def races(writer: Turn, case: Case) -> bool:
    """Whether an entry that was not yet readable may be blamed. Only a stream shows when its response began."""
    measured = case.turn.measured_read
    if measured is None:
        return case.turn.rules.exact and writer.reply.streamed
    return case.turn.rules.exact or measured == 0


def _model_differs(parent: Turn, turn: Turn) -> bool:
    """An alias and its snapshot are one model, and a fallback on the server is another."""
    if parent.reply.model and turn.reply.model and turn.measured_read is not None:
        return parent.reply.model != turn.reply.model or (parent.model != turn.model and not turn.measured_read)
    return parent.context.model != turn.context.model


def _span(seconds: float) -> str:
    return (
        f"{seconds:.0f}s" if seconds < 120 else f"{seconds / 60:.0f}m" if seconds < 7200 else f"{seconds / 3600:.0f}h"
    )
