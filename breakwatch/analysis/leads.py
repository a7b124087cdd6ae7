"""Groups the losses that have no proved cause by what came just before them, with the evidence of the user's calls."""

from collections.abc import Sequence
from typing import NamedTuple

from breakwatch.core.leads import Lead
from breakwatch.storage import EventsRow

_LEAST_RATIO = 1.5  # how much likelier a miss must be after the event
_RANK = {each.value: rank for rank, each in enumerate(Lead)}


class LeadGroup(NamedTuple):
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
