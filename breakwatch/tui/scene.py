"""Where the user is, and what there is to see from there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from breakwatch.analysis.column import Column
from breakwatch.analysis.conversations import Conversation
from breakwatch.analysis.evidence import Evidence
from breakwatch.analysis.prefixes import PrefixGroup
from breakwatch.analysis.standing import Standing
from breakwatch.analysis.workloads import Workload
from breakwatch.present.finding import Explained
from breakwatch.storage import CauseKey, Gap, Point, StoredTurn, Totals

Tab = Literal["workloads", "conversations", "causes", "prefixes"]
TABS: tuple[Tab, ...] = ("workloads", "conversations", "causes", "prefixes")
OLDEST = 0  # as a turn: no id is lower


@dataclass(frozen=True, slots=True)
class Place:
    """What is None is the feed's to choose."""

    tab: Tab = "workloads"
    following: bool = True
    filter: str = ""
    workload: str | None = None
    thread: int | None = None
    turn: int | None = None
    cause: CauseKey | None = None
    within_cause: Tab | None = None  # if the turns listed are the cause's: the tab from which it was opened
    jump: int = 0  # breaks to move by, which only the store can find
    columns: int = 24  # how many turns the timeline has room for


@dataclass(frozen=True, slots=True)
class Overview:
    totals: Totals
    causes: Sequence[Standing]  # those that are live first
    gaps: Sequence[Gap]
    losses: Sequence[int]


class ListedWorkload(NamedTuple):
    id: str
    name: str
    totals: Totals
    causes: Sequence[Standing]

    @property
    def live_loss(self) -> tuple[float, int]:
        """From avoidable causes that are still at work."""
        rows = [each.row for each in self.causes if each.is_live and each.is_avoidable]
        return sum(row.lost_usd for row in rows), sum(row.lost for row in rows)


class Story(NamedTuple):
    """Of the chosen workload."""

    workload: Workload
    points: Sequence[Point]
    causes: Sequence[Standing]
    example: tuple[StoredTurn, Evidence] | None  # of the first cause


@dataclass(frozen=True, slots=True)
class Scene:
    place: Place
    overview: Overview
    new_turns: int = 0
    conversations: Sequence[Conversation] = ()
    turns: Sequence[StoredTurn] = ()
    columns: Sequence[Column] = ()
    causes: Sequence[Standing] = ()
    workloads: Sequence[ListedWorkload] = ()
    story: Story | None = None
    agents: Sequence[PrefixGroup] = ()
    chosen: StoredTurn | None = None
    found: Explained = ()
    notice: str = ""
