"""The stored losses in the light of the fit: what each endpoint's traits account for, and the leads on the rest."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from breakwatch.analysis.causes import Cause, Loss
from breakwatch.core.leads import Lead
from breakwatch.detector import NO_PLAN, CauseShare, Effects, Plans, TraitLoss
from breakwatch.storage import CauseRow, EventsRow, Totals

_ALL = 0.995
_SAMPLING_ERROR = 1.5
_LEAST_RATIO = 1.5  # how much likelier a miss must be after an event
_RANK = {lead.value: rank for rank, lead in enumerate(Lead)}


class CostlyTrait(NamedTuple):
    """Over all the workloads that it strikes."""

    trait: TraitLoss
    loss: Loss
    turns: int
    saved_usd: float
    workloads: list[str]


class DividedLoss(NamedTuple):
    by_workload: dict[str, Totals]  # with what the waits show in place of what was predicted or misreported
    traits: list[CostlyTrait]
    causes: list[Cause]  # less what is put under a trait
    timed_turns: int  # that the waits judge
    false_hits: int  # turns that are stored as hits, and lost tokens to a trait


def losses_of(totals: Mapping[str, Totals], causes: Sequence[Cause], plans: Plans) -> DividedLoss:
    """`totals` are by workload."""
    rows = {tuple(cause.row.key): cause.row for cause in causes}
    taken = defaultdict[tuple[str, ...], list[CauseShare]](list)
    struck, corrected, false_hits = defaultdict[object, list[CostlyTrait]](list), {}, 0.0
    for workload, stored in totals.items():
        effects, sums, unseen, size = plans.get(workload, NO_PLAN).effects, stored, Loss(), stored.size

        def take(shares: Sequence[CauseShare], workload: str = workload, size: int = size) -> Loss:
            keys = ((*share.name, workload) for share in shares)
            parts = [
                (key, _bounded(share, rows[key], size)) for key, share in zip(keys, shares, strict=True) if key in rows
            ]
            for key, share in parts:
                taken[key].append(share)
            return Loss.of(Loss.in_row(rows[key], plans[workload], share.tokens) for key, share in parts)

        for trait in effects.losses:
            tokens = min(round(trait.unseen * size), sums.unknown if trait.false_hits else size)
            usd = tokens * trait.unseen_usd / trait.unseen if tokens else 0
            own = Loss(tokens, 0 if usd else tokens, usd, 0 if usd else tokens * (effects.seconds_per_token or 0))
            loss = Loss.of([own, take(trait.taken)])
            if trait.false_hits:
                sums = _with_unknown_as_lost(sums, own)
                false_hits += trait.false_hits * sums.turns * bool(tokens)
            else:
                unseen = Loss.of([own, unseen])
            costly = CostlyTrait(trait, loss, round(trait.turns * sums.turns), trait.saved_usd * size, [workload])
            struck[trait.destination, trait.trait, trait.gone_since].append(costly)
        corrected[workload] = (
            _as_timed(sums, effects, unseen, take(effects.dismissed)) if effects.timed or unseen.lost else sums
        )
    remaining = list(filter(None, (_less(cause, taken[cause.row.key]) for cause in causes)))
    return DividedLoss(
        corrected,
        list(map(_joined, struck.values())),
        sorted(remaining, key=lambda cause: (-cause.row.lost_usd, -cause.row.lost)) if struck else remaining,
        round(sum(sums.turns * plans.get(workload, NO_PLAN).effects.timed for workload, sums in totals.items())),
        round(false_hits),
    )


def _bounded(share: CauseShare, row: CauseRow, size: int) -> CauseShare:
    """Older turns may have lost far more than the sample, and the sample cannot say why."""
    factor = min(1, _SAMPLING_ERROR * share.of_input * size / (share.tokens * row.lost or 1))
    return share._replace(tokens=share.tokens * factor, turns=share.turns * factor)


def _with_unknown_as_lost(sums: Totals, loss: Loss) -> Totals:
    return sums._replace(
        unknown=sums.unknown - loss.lost,
        unknown_usd=sums.unknown_usd * (1 - loss.lost / (sums.unknown or 1)),
        lost=sums.lost + loss.lost,
        reusable=sums.reusable + loss.lost,
        unpriced=sums.unpriced + loss.unpriced,
        lost_usd=sums.lost_usd + loss.lost_usd,
    )


def _as_timed(sums: Totals, effects: Effects, unseen: Loss, dismissed: Loss) -> Totals:
    size = sums.size
    lost, served = (
        max(0, sums.lost + unseen.lost - dismissed.lost),
        round(sums.served * (1 - effects.timed) + effects.served * size),
    )
    unknown = max(0, min(sums.unknown, round(size * (1 - effects.timed)), size - served - lost))
    return sums._replace(
        read=max(sums.read, served),
        served=served,
        lost=lost,
        unknown=unknown,
        fresh=max(0, size - served - lost - unknown),
        reusable=served + lost,
        unpriced=max(0, sums.unpriced + unseen.unpriced - dismissed.unpriced),
        lost_usd=max(0, sums.lost_usd + unseen.lost_usd - dismissed.lost_usd),
        input_usd=sums.input_usd + unseen.lost_usd - dismissed.lost_usd,
    )


def _joined(parts: Sequence[CostlyTrait]) -> CostlyTrait:
    return CostlyTrait(
        max(parts, key=lambda part: part.loss.lost).trait,
        Loss.of(part.loss for part in parts),
        sum(part.turns for part in parts),
        sum(part.saved_usd for part in parts),
        [workload for part in sorted(parts, key=lambda part: -part.loss.lost) for workload in part.workloads],
    )


def _less(cause: Cause, taken: Sequence[CauseShare]) -> Cause | None:
    """None if nothing is left of it."""
    row, tokens, turns = cause.row, 1 - sum(share.tokens for share in taken), 1 - sum(share.turns for share in taken)
    if tokens < 1 - _ALL:
        return None
    counts: dict[str, Any] = {name: round(getattr(row, name) * tokens) for name in ("lost", "unpriced", "avoidable")}
    counts |= {name: math.ceil(getattr(row, name) * turns - 1e-9) for name in ("turns", "leading", "predicted")}
    daily_usd = cause.daily_usd and cause.daily_usd * tokens
    return cause._replace(row=row._replace(**counts, lost_usd=row.lost_usd * tokens), daily_usd=daily_usd)


class LeadGroup(NamedTuple):
    """The losses with no proved cause that came just after one kind of event."""

    event: str
    calls: int  # that came after it, and that no earlier group accounts for
    misses: int
    rate_of_rest: float | None  # None if there is no other call
    lost: int
    lost_usd: float | None
    survived: float  # the share of the reusable prefix that its misses read


def leads_of(rows: Sequence[EventsRow]) -> list[LeadGroup]:
    """The costliest first. A call counts once, so a common event gets no credit for a telling one's misses."""
    groups = []
    for event in sorted({each for row in rows for each in row.events}, key=lambda each: (_RANK.get(each, 0), each)):
        after, rest = [row for row in rows if event in row.events], [row for row in rows if event not in row.events]
        calls, misses = sum(row.calls for row in after), sum(row.misses for row in after)
        rate = sum(row.misses for row in rest) / sum(row.calls for row in rest) if rest else None
        if not misses or misses / calls < (rate or 0) * _LEAST_RATIO:
            continue
        lost, read = sum(row.lost for row in after), sum(row.read for row in after)
        usd = None if any(row.unpriced for row in after) else sum(row.lost_usd for row in after)
        groups.append(LeadGroup(event, calls, misses, rate, lost, usd, read / (read + lost)))
        rows = rest
    return sorted(groups, key=lambda group: (-(group.lost_usd or 0), -group.lost))
