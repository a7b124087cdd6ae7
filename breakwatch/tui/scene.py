"""Where the user is, and what there is to see from there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from breakwatch.analysis.column import Column
from breakwatch.analysis.conversations import Conversation
from breakwatch.analysis.prefixes import PrefixGroup
from breakwatch.present.finding import Explained
from breakwatch.storage import CauseKey, CauseRow, Gap, StoredTurn, Totals

Tab = Literal["conversations", "causes", "prefixes"]
TABS: tuple[Tab, ...] = ("conversations", "causes", "prefixes")
OLDEST = 0  # as a turn: no id is lower


@dataclass(frozen=True, slots=True)
class Place:
    """What is None is the feed's to choose."""

    tab: Tab = "conversations"
    following: bool = True
    filter: str = ""
    thread: int | None = None
    turn: int | None = None
    cause: CauseKey | None = None
    within_cause: bool = False  # the turns listed are the cause's, not the conversation's
    jump: int = 0  # breaks to move by, which only the store can find
    columns: int = 24  # how many turns the timeline has room for


@dataclass(frozen=True, slots=True)
class Overview:
    totals: Totals
    causes: Sequence[CauseRow]
    gaps: Sequence[Gap]
    losses: Sequence[int]


@dataclass(frozen=True, slots=True)
class Scene:
    place: Place
    overview: Overview
    new_turns: int = 0
    conversations: Sequence[Conversation] = ()
    turns: Sequence[StoredTurn] = ()
    columns: Sequence[Column] = ()
    causes: Sequence[CauseRow] = ()
    agents: Sequence[PrefixGroup] = ()
    chosen: StoredTurn | None = None
    found: Explained = ()
    ran_out: bool = False  # there was no further break to jump to
