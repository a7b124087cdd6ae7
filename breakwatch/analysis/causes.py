"""The causes of loss: what each cost, whether it is still at work, and the text and the line of source that show it.

Only requests that read the cache can show that a cause is gone. A fault is still there, and has no finding, where the
prompt is under a model's minimum, or the endpoint caches nothing or reports nothing.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from breakwatch.analysis.source.search import Line, Project, Surroundings
from breakwatch.analysis.store import Store
from breakwatch.analysis.workloads import Workload, template_of
from breakwatch.core import causes
from breakwatch.core.agents import AGENTS
from breakwatch.core.causes import Blame
from breakwatch.core.exchange import Provenance
from breakwatch.core.verdict import Finding
from breakwatch.detector import DAY, NO_PLAN, OwnText, Plan, common_ends, is_costly, worded
from breakwatch.storage import CauseKey, CauseRow, Scope, StoredTurn, ThreadRow, Totals

_CHANCES_MISSED = 3  # a cause is gone when, at its old rate, a later release would have shown it this often
_CHANCES_MISSED_UNLABELLED = 6  # with no release to mark the moment of a fix
MAX_CAUSES = 1000
_MAX_COUNTED = 1000
_EXAMPLES = 20
_MAX_TIMED = 30  # causes, each of which takes two queries

_Release = tuple[str, ...]  # a service, and its release
_OF_A_TEMPLATE = ("out_of_order", "system_changed", "marker_misplaced", "no_marker")
_WITHOUT_SURROUNDINGS = (None, "removed", "truncated", "compacted", "cleared")


class Loss(NamedTuple):
    lost: int = 0
    unpriced: int = 0  # of those tokens
    lost_usd: float = 0
    seconds: float = 0  # that the unpriced tokens took, where the server's rate is known

    @classmethod
    def of(cls, parts: Iterable["Loss"]) -> "Loss":
        return cls(*map(sum, zip(*parts, strict=True)))

    @classmethod
    def in_row(cls, row: CauseRow | ThreadRow | Totals, plan: Plan = NO_PLAN, share: float = 1) -> "Loss":
        seconds = row.unpriced * share * (plan.effects.seconds_per_token or 0)
        return cls(round(row.lost * share), round(row.unpriced * share), row.lost_usd * share, seconds)

    @property
    def usd(self) -> float | None:
        """None if no lost token has a price. If only some have one, it is a lower bound."""
        return None if self.unpriced == self.lost > 0 else self.lost_usd


class Evidence(NamedTuple):
    finding: Finding
    old: str | None  # the whole text, or failing that the finding's excerpt
    new: str | None
    written_at: Line | None = None


class Example(NamedTuple):
    """One of the latest turns that a cause struck."""

    turn: StoredTurn
    evidence: Evidence

    @property
    def caller(self) -> Provenance:
        return Provenance(origin=self.turn.verdict.origin, span=self.turn.span, library_frame=self.turn.library_frame)

    def as_quoted(self, own: OwnText) -> "Example":
        """As it may leave the machine."""
        verdict, shown = self.turn.verdict, own.finding(self.evidence.finding, self.turn.verdict.time)
        verdict = replace(verdict, findings=tuple(own.finding(finding, verdict.time) for finding in verdict.findings))
        evidence = Evidence(shown, shown.before, shown.after, self.evidence.written_at)
        return Example(self.turn._replace(verdict=verdict), evidence)


class Cause(NamedTuple):
    row: CauseRow
    new_in: str | None
    is_live: bool
    gone_since: str | None  # a release, if one ended it
    daily_usd: float | None
    is_costly: bool
    # A report fills in the rest, once it has the plans.
    blame: Blame = "avoidable"
    loss: Loss = Loss()
    is_timed: bool = False  # the waits bear out what was predicted
    example: Example | None = None
    conversations: int | None = None  # None if they were not counted


def ranked_causes(store: Store) -> list[Cause]:
    """The costliest first, whether it is gone or not."""
    return store.remembered("causes", lambda: _ranked_causes(store))


def _ranked_causes(store: Store) -> list[Cause]:
    queries = store.queries
    rows, struck = queries.causes(MAX_CAUSES), queries.causes_by_release()
    of_workload: dict[str, dict[_Release, Totals]] = {}
    for key, totals in store.totals_by("workload", "service", "release").items() if rows else ():
        of_workload.setdefault(key[0], {})[key[1:]] = totals
    everything = store.totals_by("service", "release")
    found = []
    for rank, row in enumerate(rows):
        releases = of_workload[row.key.workload]
        # What a coding agent loses depends on its user's habits, so its version is neither blamed nor praised.
        has_releases = not any(service in AGENTS for service, _ in struck[row.key])
        new_in = _new_in(struck[row.key], everything, row.first_at) if has_releases else None
        # A habit, or a loss that no change of code prevents, may pause. Nobody has mended it.
        can_end = has_releases and causes.is_avoidable(row.key.cause, row.key.pattern or None)
        whole = Totals.of(releases.values())
        gone_since = _gone_since(store, row, struck[row.key], releases) if can_end else None
        is_live = gone_since is None and not (can_end and rank < _MAX_TIMED and _has_stopped(store, row, whole))
        days = (whole.last_at - row.first_at) / DAY
        daily = row.lost_usd / days if is_live and days >= 1 and row.lost_usd else None
        found.append(Cause(row, new_in, is_live, gone_since, daily, is_costly(row.lost, whole.input, whole.read)))
    return found


def _in_order(releases: Mapping[_Release, Totals], service: str) -> list[_Release]:
    return sorted((each for each in releases if each[0] == service), key=lambda each: releases[each].first_at)


def _new_in(struck: Mapping[_Release, int], releases: Mapping[_Release, Totals], first_at: float) -> str | None:
    """The release that first showed the cause, if the service's earlier ones had their chance and did not."""
    first = min(struck, key=lambda each: releases[each].first_at)
    in_order = _in_order(releases, first[0])
    if any(releases[each].first_at <= first_at for each in in_order[in_order.index(first) + 1 :] if each in struck):
        return None  # it began when a later release came beside this one, as in a rolling deploy
    return first[1] or None if any(releases[each].reusable for each in in_order[: in_order.index(first)]) else None


def _gone_since(
    store: Store, row: CauseRow, struck: Mapping[_Release, int], releases: Mapping[_Release, Totals]
) -> str | None:
    """The first release after the last one that showed it, if every service that it struck has had one."""
    rate, ended_by = sum(struck.values()) / sum(releases[each].turns for each in struck), []
    needed = math.ceil(_CHANCES_MISSED / rate)
    for service in {each[0] for each in struck}:
        in_order = _in_order(releases, service)
        last = max(in_order.index(each) for each in struck if each[0] == service)
        since = in_order[last + 1 :]
        later = Totals.of(releases[release] for release in since)
        # After a rollback, the release that has the fault is the one that was heard from last.
        is_current = later.last_at >= max(releases[each].last_at for each in in_order[: last + 1])
        if not (is_current and later.served):
            return None
        if store.queries.served_turns(row.key.workload, row.first_at, later.last_at, needed, since) < needed:
            return None
        ended_by.append(since[0])
    return max(ended_by, key=lambda each: releases[each].first_at)[1] or None


def _has_stopped(store: Store, row: CauseRow, workload: Totals) -> bool:
    """One or two strikes give no rate, so such a cause is never said to have stopped."""
    if row.turns < _CHANCES_MISSED or workload.last_at <= row.last_at:
        return False
    # A count that was cut short gives too high a rate. So the rate over all the workload's turns stands in for it.
    during = 1 + store.queries.reusing_turns(row.key.workload, row.first_at, row.last_at, _MAX_COUNTED)
    rate = row.turns / (during if row.turns <= during <= _MAX_COUNTED else workload.turns)
    needed = math.ceil(_CHANCES_MISSED_UNLABELLED / rate)
    return store.queries.served_turns(row.key.workload, row.last_at, workload.last_at, needed) == needed


def example_of(store: Store, key: CauseKey, project: Project | None) -> Example | None:
    """The latest turn that the cause struck. In a narrowed report, one that has both halves of its diff is better."""
    latest = store.queries.turns_with(key, each_way=_EXAMPLES if any(store.queries.scope) else 1)[::-1]
    if not latest:
        return None
    whole = (turn for turn in latest if store.queries.holds(turn.verdict.parent or turn.sibling or turn.id))
    found = evidence_of(store, turn := next(whole, latest[0]), project)
    return Example(turn, next(evidence for evidence in found if CauseKey.of(evidence.finding, turn.verdict) == key))


def evidence_of(store: Store, stored: StoredTurn, project: Project | None = None) -> list[Evidence]:
    changes = store.changes_of(stored)
    texts = {(c.cause, c.pattern, c.section): (c.old, c.new) for c in reversed(changes) if c.old is not None}
    found = []
    for each in stored.verdict.findings:
        whole = texts.get((each.cause, each.pattern or "", each.section or ""))
        evidence = Evidence(worded(each), *(whole or (each.before, each.after)))
        if project and each.avoidable and (around := _surroundings(store, stored, evidence, is_whole=bool(whole))):
            evidence = evidence._replace(
                written_at=project.line_that_wrote(around, stored.verdict.origin, stored.library_frame)
            )
        found.append(evidence)
    return found


def template_written_at(workload: Workload, project: Project) -> Line | None:
    """Where the template's first fixed text starts."""
    parts = workload.template.parts if workload.template else []
    text = next((part.text for part in parts if part.is_fixed and part.text and part.place != "tools"), "")
    return project.line_that_wrote(
        Surroundings("", text), workload.provenance.origin, workload.provenance.library_frame
    )


def _surroundings(store: Store, stored: StoredTurn, evidence: Evidence, *, is_whole: bool) -> Surroundings | None:
    finding, old, new, _ = evidence
    shared = _shared_ends(old, new) if old and new and finding.pattern not in _WITHOUT_SURROUNDINGS else None
    is_in_template = stored.sibling and not is_whole and finding.cause in _OF_A_TEMPLATE
    if is_in_template and (outer := _in_template(store, stored)):
        inner = shared or Surroundings("", "")
        return Surroundings(outer.before + inner.before, f"{inner.after}\n{outer.after}")
    return shared


def _shared_ends(old: str, new: str) -> Surroundings:
    """Without the words that the change cuts through."""
    start, shared_end = common_ends(old, new)
    end = len(new) - shared_end
    while start and new[start - 1].isalnum():
        start -= 1
    while end < len(new) and new[end].isalnum():
        end += 1
    return Surroundings(new[:start], new[end:])


def _in_template(store: Store, stored: StoredTurn) -> Surroundings | None:
    """The fixed text on each side of the first that varies."""
    template = template_of(store.within(Scope()), stored.verdict.workload or "", stored.id)
    if template is None or template.opening.turn.id != stored.id:
        return None
    parts = [part for part in template.parts if part.place != "tools"]
    if (first := next((at for at, part in enumerate(parts) if not part.is_fixed), None)) is None:
        return None
    sides = parts[first - 1] if first else None, next((part for part in parts[first:] if part.is_fixed), None)
    before, after = (template.text_of(part.start, part.end) or "" if part else "" for part in sides)
    is_in_same_block = sides[0] is not None and sides[0].place == parts[first].place
    return Surroundings(before if is_in_same_block else f"{before}\n\n", after)
