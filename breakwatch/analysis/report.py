"""Why the bill is what it is: the totals, and the causes ranked by money."""

from dataclasses import dataclass
from statistics import median

from breakwatch.analysis.store import Store
from breakwatch.analysis.workloads import name_of
from breakwatch.core.verdict import Finding
from breakwatch.storage import CauseKey, CauseRow, Gap, StoredTurn, Totals

_MIN_TIMED_TURNS = 2


@dataclass(frozen=True, slots=True)
class Cause:
    row: CauseRow
    example: StoredTurn  # the latest turn that it struck
    finding: Finding
    conversations: int
    since_release: str | None
    workload_name: str


@dataclass(frozen=True, slots=True)
class Report:
    totals: Totals
    statuses: dict[str, int]
    conversations: int
    workloads: int
    causes: list[Cause]
    more_causes: int
    unpriced_models: list[str]
    gaps: list[Gap]
    first_byte: tuple[float, float] | None  # medians for hits and for breaks


def report_of(store: Store, limit: int) -> Report:
    queries = store.queries
    with store.snapshot():
        parts = queries.totals_by("status", "model")
        statuses: dict[str, int] = {}
        for (status, _), totals in parts.items():
            statuses[status] = statuses.get(status, 0) + totals.turns
        rows = queries.causes(max(limit, 1000))
        releases = queries.totals_by("service", "release")
        timings = [queries.first_bytes(status) for status in ("hit", "break")]
        return Report(
            totals=Totals.of(parts.values()),
            statuses=statuses,
            conversations=queries.conversation_count(),
            workloads=queries.workload_count(),
            causes=[cause for row in rows[:limit] if (cause := cause_of(store, row, releases))],
            more_causes=len(rows[limit:]),
            unpriced_models=sorted({model for (_, model), totals in parts.items() if totals.unpriced}),
            gaps=queries.gaps(),
            first_byte=(median(timings[0]), median(timings[1])) if min(map(len, timings)) >= _MIN_TIMED_TURNS else None,
        )


def example_of(store: Store, key: CauseKey) -> tuple[StoredTurn, Finding] | None:
    for example in store.queries.turns_with(key, each_way=1):
        return example, next(
            finding for finding in example.verdict.findings if CauseKey.of(finding, example.verdict) == key
        )
    return None


def cause_of(store: Store, row: CauseRow, releases: dict[tuple[str, ...], Totals]) -> Cause | None:
    if (found := example_of(store, row.key)) is None:
        return None
    conversations, since = store.queries.conversations_with(row.key), _since_release(store, row.key, releases)
    return Cause(row, *found, conversations, since, name_of(store, row.key.workload, row.last_turn))


def _since_release(store: Store, key: CauseKey, releases: dict[tuple[str, ...], Totals]) -> str | None:
    """The release that first showed the cause, if the service's earlier ones had their chance and did not."""
    struck = store.queries.first_seen(key)
    service = min(struck, key=lambda row: row[2])[0]
    affected = {release for other, release, _ in struck if other == service}
    in_order = sorted((totals.first_at, release) for (other, release), totals in releases.items() if other == service)
    first = next((index for index, (_, release) in enumerate(in_order) if release in affected), 0)
    had_chance = any(releases[service, release].reusable for _, release in in_order[:first])
    return in_order[first][1] or None if had_chance else None
