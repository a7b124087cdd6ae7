"""Whether each cause is still at work, and which release brought it or ended it.

Only requests that read the cache can show that a cause is gone. A fault is still there, and has no finding, where the
prompt is under a model's minimum, or the endpoint caches nothing or reports nothing.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from breakwatch.analysis.store import Store
from breakwatch.core import causes
from breakwatch.core.agents import AGENTS
from breakwatch.detector import DAY, is_costly
from breakwatch.storage import CauseRow, Totals

_CHANCES_MISSED = 3  # a cause is gone when, at its old rate, a later release would have shown it this often
_CHANCES_MISSED_UNLABELLED = 6  # with no release to mark the moment of a fix
_MAX_COUNTED = 1000
_MAX_TIMED = 30  # causes, each of which takes two queries

_Release = tuple[str, ...]  # a service, and its release


class Standing(NamedTuple):
    row: CauseRow
    new_in: str | None
    is_live: bool
    gone_since: str | None  # a release, if one ended it
    daily_usd: float | None
    is_costly: bool

    @property
    def is_avoidable(self) -> bool:
        return causes.is_avoidable(self.row.key.cause, self.row.key.pattern or None)


def ranked_causes(store: Store, limit: int) -> list[Standing]:
    """The costliest first, whether it is gone or not."""
    queries = store.queries
    rows, struck = queries.causes(limit), queries.causes_by_release()
    of_workload: dict[str, dict[_Release, Totals]] = {}
    for key, totals in queries.totals_by("workload", "service", "release").items() if rows else ():
        of_workload.setdefault(key[0], {})[key[1:]] = totals
    everything = queries.totals_by("service", "release")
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
        found.append(Standing(row, new_in, is_live, gone_since, daily, is_costly(row.lost, whole.input, whole.read)))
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
