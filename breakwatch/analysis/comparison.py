"""Two releases, spans of time or recordings, by workload.

A bill also moves with the number of requests, so a workload is judged by its input cost for a request. Apart from
that, `outcome` says whether it avoidably lost more for each token that it could have reused.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain, groupby, product
from typing import Literal, NamedTuple

from msgspec import structs

from breakwatch.analysis.bill import HOUR
from breakwatch.analysis.causes import Cause, Example, example_of
from breakwatch.analysis.change import (
    KINDS,
    MAX_UNPRICED,
    BillChange,
    Driver,
    MovedUsd,
    Pair,
    RequestCost,
    change_of,
    moved_input,
    split,
    unpriced_share,
)
from breakwatch.analysis.report import Depth, Report, report_of
from breakwatch.analysis.source.search import Project
from breakwatch.analysis.steps import with_plans_fix
from breakwatch.analysis.store import Progress, Store, no_progress
from breakwatch.analysis.workloads import Template, Workload
from breakwatch.core.causes import Blame, is_avoidable
from breakwatch.detector import OwnText
from breakwatch.storage import CauseKey, CauseRow, Totals

_MAX_SHOWN_CAUSES = 8  # of one workload
_LARGE_SHARE = 0.01  # of the bill
_ROUNDING_USD = 1e-9
_MAX_QUOTED = 400  # characters of a passage
_TELLING_SHARE = 0.05  # of the reusable tokens, or of a request's cost

Outcome = Literal["worse", "better", "same", "new", "gone", "unknown"]
CostOutcome = Literal["dearer", "cheaper", "same", "new", "gone", "unknown"]
_MIN_SHARE = 0.5  # of a template, as within one store
_MIN_GROWN_TOKENS = 128  # a shorter template inside a much longer one may be boilerplate


class CauseChange(NamedTuple):
    before: int  # turns that it struck
    after: int
    example: Example
    blame: Blame

    @property
    def change(self) -> str:
        return "stayed" if self.before and self.after else "came" if self.after else "went"


class Passage(NamedTuple):
    tokens: int
    text: str | None


class TemplateChange(NamedTuple):
    added: list[Passage]  # fixed text
    removed: list[Passage]
    behind: list[int]  # fixed tokens that come after text that varies, before and after
    markers: list[int]


@dataclass(frozen=True, slots=True)
class Side:
    workload: Workload
    causes: dict[CauseKey, Cause]
    cost: RequestCost | None
    duplicates: int
    own_text: OwnText | None  # if the comparison is to leave the machine

    @property
    def totals(self) -> Totals:
        return self.workload.totals

    def own_losses(self) -> list[CauseRow]:
        """Those that a program's own change can bring. Idle time and a provider's misses come with the traffic."""
        return [
            cause.row
            for key, cause in self.causes.items()
            if is_avoidable(key.cause, key.pattern or None) or (key.cause, key.place) == ("below_minimum", "model")
        ]


@dataclass(frozen=True, slots=True)
class Compared:
    """One workload."""

    before: Side | None
    after: Side | None
    causes: list[CauseChange]
    spend: MovedUsd  # its part of the change in the whole bill
    drivers: list[Driver]  # that it accounts for

    @property
    def workload(self) -> Workload:
        return next(side.workload for side in (self.after, self.before) if side)

    @property
    def is_flooded(self) -> bool:
        """True if duplicates moved its bill most. Its average request and its template are then theirs."""
        return abs(self.spend.duplicates) > max(abs(sum(self.spend)) / 2, _ROUNDING_USD)

    @property
    def costs(self) -> tuple[RequestCost, RequestCost] | None:
        """None unless the workload has a bill on both sides."""
        old, new = (side.cost if side else None for side in (self.before, self.after))
        return (old, new) if old and new else None

    @property
    def change_usd(self) -> float | None:
        """For a request."""
        return costs[1].usd - costs[0].usd if (costs := self.costs) else None

    @property
    def change_share(self) -> float | None:
        """Of the earlier cost for a request."""
        return costs[1].usd / costs[0].usd - 1 if (costs := self.costs) else None

    @property
    def moved(self) -> dict[str, float] | None:
        """The change for a request, in the three parts that add up to it."""
        parts = moved_input(*costs) if (costs := self.costs) else None
        return parts and {"caching": parts.caching, "size": parts.size, "model": parts.model}

    @property
    def movers(self) -> list[tuple[str, float]]:
        """The parts of `moved` that are large enough to name, the largest first. They may cancel out."""
        if (costs := self.costs) is None:
            return []
        parts = sorted((self.moved or {}).items(), key=lambda part: -abs(part[1]))
        telling = [part for part in parts if abs(part[1]) >= costs[0].usd * _TELLING_SHARE]
        return telling or ([] if self.cost_outcome == "same" else parts[:1])

    @property
    def moved_by(self) -> str | None:
        """The part that did most to make a request dearer, or cheaper."""
        if (parts := self.moved) is None or self.cost_outcome == "same":
            return None
        pick = max if self.cost_outcome == "dearer" else min
        return pick(parts, key=parts.__getitem__)

    @property
    def cost_outcome(self) -> CostOutcome:
        if self.before is None or self.after is None:
            return "new" if self.after else "gone"
        if (share := self.change_share) is None:
            return "unknown"
        return "same" if abs(share) < _TELLING_SHARE else "dearer" if share > 0 else "cheaper"

    def _extra(self, measure: Literal["lost", "lost_usd"]) -> float:
        old, new = self.before, self.after
        was, now = (sum(getattr(row, measure) for row in side.own_losses()) if side else 0 for side in (old, new))
        rate = was / old.totals.reusable if old and old.totals.reusable else 0
        return now - rate * new.totals.reusable if new else 0

    @property
    def extra_tokens(self) -> float:
        """What the later traffic lost, less what it would have lost at the earlier rate."""
        return self._extra("lost")

    @property
    def extra_usd(self) -> float | None:
        is_unpriced = any(side.totals.unpriced for side in (self.before, self.after) if side)
        return None if is_unpriced else self._extra("lost_usd")

    @property
    def outcome(self) -> Outcome:
        if self.before is None or self.after is None:
            return "new" if self.after else "gone"
        if not self.after.totals.reusable:
            return "unknown" if self.before.totals.reusable else "same"
        share = self.extra_tokens / self.after.totals.reusable
        return "same" if abs(share) < _TELLING_SHARE else "worse" if share > 0 else "better"

    @property
    def template(self) -> TemplateChange | None:
        """None unless both sides had enough requests to show one."""
        old, new = (side.workload.template if side else None for side in (self.before, self.after))
        if old is None or new is None or min(old.requests, new.requests) < 2:
            return None
        markers = [len(each.opening.turn.layout.markers) for each in (old, new)]
        old_own, new_own = (side.own_text if side else None for side in (self.before, self.after))
        added, removed = list(_only_in(new, old, new_own)), list(_only_in(old, new, old_own))
        return TemplateChange(added, removed, [_behind(old), _behind(new)], markers)


class Comparison(NamedTuple):
    reports: tuple[Report, Report]
    change: BillChange
    is_daily: bool  # its figures are for one day, since a side is longer than that
    workloads: list[Compared]  # the largest rise in cost for a request first

    @property
    def is_priced_alike(self) -> bool:
        """If not, the side with more requests that have no price would only look cheaper."""
        was, now = (unpriced_share(report.totals) for report in self.reports)
        return abs(was - now) <= MAX_UNPRICED

    def largest_first(self) -> tuple[list[Compared], list[Compared]]:
        """The workloads that have changed, up or down, and the others."""
        least = _LARGE_SHARE * max(self.change.before.usd, self.change.after.usd)
        changed, quiet = list[Compared](), list[Compared]()
        for compared in sorted(self.workloads, key=lambda compared: -round(max(map(abs, compared.spend)), 9)):
            has_changed = compared.cost_outcome in ("dearer", "cheaper") or compared.outcome in ("worse", "better")
            (changed if has_changed or max(map(abs, compared.spend)) > least else quiet).append(compared)
        return changed, quiet


def compare(before: Store, after: Store, project: Project | None, progress: Progress = no_progress) -> Comparison:
    """The two are one store in two scopes, or two stores."""
    stores, is_one_store = (before, after), before.database is after.database
    reports = [report_of(store, Depth(workloads=None), None, progress) for store in stores]
    with before.snapshot(), nullcontext() if is_one_store else after.snapshot():
        old, new = map(_sides, stores, reports)
        if is_one_store:
            earlier = {workload: workload for workload in new if workload in old}
        else:
            earlier = _earlier_ids((side.workload for side in old.values()), (side.workload for side in new.values()))
        pairs: list[Pair] = [(earlier.get(workload), workload) for workload in new]
        pairs += [(workload, None) for workload in old if workload not in earlier.values()]
        days = _days_of(stores)
        change = change_of([(before, 1 / days[0])], [(after, 1 / days[1])], pairs)
        found = []
        for was, now in pairs:
            sides = None if was is None else old[was], None if now is None else new[now]
            drivers = [driver for driver in change.drivers if driver.workload == (was if now is None else now)]
            found.append(compared := Compared(*sides, [], change.moved[was, now], drivers))
            causes = _cause_changes(stores, sides, project)
            compared.causes.extend(c for c in causes if not (compared.is_flooded and c.example.turn.is_duplicate))
    return Comparison((reports[0], reports[1]), change, days != [1, 1], sorted(found, key=_rank))


def _days_of(stores: Sequence[Store]) -> list[float]:
    """How many days of traffic each side holds, if either is over a day. Otherwise each counts as one.

    A side's first and last day count by the share of a usual day's requests that falls in their hours.
    """
    rows = [store.queries.totals_by("hour", "duplicate", only=["turns"]) for store in stores]
    hours = [sorted({hour for hour, _ in own}) for own in rows]
    if max(own[-1] - own[0] for own in hours) < 25:
        return [1, 1]
    usual = Counter[int]()
    for (hour, is_duplicate), totals in chain.from_iterable(own.items() for own in rows):
        usual[datetime.fromtimestamp(hour * HOUR).hour] += 0 if is_duplicate else totals.turns
    shared = {hours[0][-1]} & {hours[1][0]}  # a release may have come within this hour
    lengths = []
    for own in hours:
        times = [datetime.fromtimestamp(hour * HOUR) for hour in own]
        outside: float = sum(usual[at] * ((at < times[0].hour) + (at > times[-1].hour)) for at in range(24))
        outside += sum(usual[datetime.fromtimestamp(hour * HOUR).hour] / 2 for hour in shared)
        lengths.append(len({time.date() for time in times}) - outside / (usual.total() or 1) or 1)
    return lengths


def _sides(store: Store, report: Report) -> dict[str, Side]:
    sides, parts = {}, split(store.totals_by("workload", *KINDS))
    for workload in (job.workload for job in report.jobs):
        causes = {cause.row.key: cause for cause in report.causes if cause.row.key.workload == workload.id}
        if own := store.own_text(workload.id) if store.quotes != "all" else None:
            steps = [
                structs.replace(step, argument=own.section(step.section)) if step.section else step
                for step in workload.plan.steps
            ]
            workload = replace(workload, plan=structs.replace(workload.plan, steps=steps))
        duplicates = sum(sums.turns for (_, _, is_duplicate), sums in parts[workload.id].items() if is_duplicate)
        sides[workload.id] = Side(workload, causes, RequestCost.of(parts[workload.id]), duplicates, own)
    return sides


def _rank(comparison: Compared) -> tuple[float, float, str]:
    """A new workload rose from nothing, and one that has gone fell to nothing."""
    was, now = (side.cost.usd if side and side.cost else 0 for side in (comparison.before, comparison.after))
    rise = 0 if comparison.cost_outcome == "unknown" else now - was
    return -round(rise, 9), -comparison.extra_tokens, comparison.workload.id


def _cause_changes(
    stores: tuple[Store, Store], sides: tuple[Side | None, Side | None], project: Project | None
) -> Iterator[CauseChange]:
    old, new = ({key[:3]: cause for key, cause in side.causes.items()} if side else {} for side in sides)
    if sides[1] and not sides[1].totals.reusable:  # it had no chance to show a cause, so none has gone
        return
    for name in list(new | old)[:_MAX_SHOWN_CAUSES]:
        cause, side = new.get(name) or old[name], sides[name in new]
        if side and (example := example_of(stores[name in new], cause.row.key, project if name in new else None)):
            plans = {side.workload.id: side.workload.plan}
            example = example._replace(evidence=with_plans_fix(example.evidence, example.turn.verdict, plans))
            before, after = (causes[name].row.turns if name in causes else 0 for causes in (old, new))
            yield CauseChange(
                before, after, example.as_quoted(side.own_text) if side.own_text else example, cause.blame
            )


def _behind(template: Template) -> int:
    start = next((at for at, part in enumerate(template.parts) if not part.is_fixed), len(template.parts))
    return sum(part.tokens for part in template.parts[start:] if part.is_fixed)


def _only_in(template: Template, other: Template, own: OwnText | None) -> Iterator[Passage]:
    opening = template.opening
    for part in (part for part in template.parts if part.is_fixed):
        for is_shared, run in groupby(range(part.start, part.end), lambda at: opening.hashes[at] in other.opening.all):
            pieces = list(run)
            if not is_shared and (tokens := opening.turn.tokens(round(sum(opening.sizes[at] for at in pieces)))):
                text = template.text_of(pieces[0], pieces[-1] + 1)
                yield Passage(tokens, own.passage(text[:_MAX_QUOTED], part.place) if own and text else text)


def _earlier_ids(before: Iterable[Workload], after: Iterable[Workload]) -> dict[str, str]:
    """From a later workload's id to its earlier one, in another store. The most alike are paired first.

    An id that no tag gave depends on the order of the requests, so workloads are paired by their fixed text.
    """
    pairs = [(_likeness(old, new), old.id == new.id, old.id, new.id) for old, new in product(before, after)]
    found: dict[str, str] = {}
    for likeness, _, old, new in sorted(pairs, reverse=True):
        if likeness and new not in found and old not in found.values():
            found[new] = old
    return found


def _likeness(old: Workload, new: Workload) -> float:
    """From 0, for two jobs, to 1."""
    is_tagged = old.provenance.workload_tag and new.provenance.workload_tag
    if is_tagged or old.template is None or new.template is None:
        return float(old.id == new.id)
    (old_kept, old_size), (new_kept, new_size) = _kept(old.template, new.template), _kept(new.template, old.template)
    if not (old_size and new_size):
        return float(old.id == new.id)
    low, high = sorted((old_kept / old_size, new_kept / new_size))
    has_grown = high >= _MIN_SHARE and min(old_kept, new_kept) >= _MIN_GROWN_TOKENS
    has_same_setup = bool(old.template.opening.setup) and old.template.opening.setup == new.template.opening.setup
    # With one opening, the payload cannot be told from the template.
    is_lone_twin = has_same_setup and old.id == new.id and min(old.template.requests, new.template.requests) == 1
    return (low + high) / 2 if low >= _MIN_SHARE or has_grown or is_lone_twin else 0


def _kept(template: Template, other: Template) -> tuple[float, float]:
    """The tokens of its fixed text that the other has, and all the tokens of its fixed text."""
    opening = template.opening
    fixed = frozenset(
        piece for part in template.parts if part.is_fixed for piece in opening.hashes[part.start : part.end]
    )
    return opening.size_of(fixed & other.opening.all), opening.size_of(fixed)
