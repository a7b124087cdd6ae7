"""The list of conversations: which threads belong together, and what each is called."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from breakwatch.analysis.store import Store
from breakwatch.analysis.workloads import name_of
from breakwatch.detector import (
    Opening,
)
from breakwatch.providers import Role
from breakwatch.storage import ThreadRow

_MAX_TITLE = 80


Kind = Literal["main", "sub-agent", "side"]


class Conversation(NamedTuple):
    row: ThreadRow
    kind: Kind
    has_owner: bool  # it is listed under its main thread
    title: str | None = None


def conversations_of(threads: Sequence[ThreadRow]) -> list[Conversation]:
    """Tells a conversation's own thread from its sub-agents and its side requests, such as titles and summaries.

    In the order given, except that the threads of one session or label stay together, the main ones first.
    """
    families: dict[int, list[ThreadRow]] = defaultdict(list)
    for row in threads:
        families[row.family or -row.thread].append(row)
    listed = []
    for members in families.values():
        lead = min(members, key=lambda row: (row.sub_agent, not row.tools, row.turns == 1, row.first_at))
        kinds = [(row, _kind(row, lead)) for row in members]
        has_main = any(kind == "main" for _, kind in kinds)
        listed += [
            Conversation(row, kind, has_main and kind != "main")
            for row, kind in sorted(kinds, key=lambda pair: pair[1] != "main")
        ]
    return listed


def _kind(row: ThreadRow, lead: ThreadRow) -> Kind:
    if row.sub_agent:
        return "sub-agent"
    if not row.tools and row.turns == 1 and not row.reusable and row is not lead:
        return "side"
    # A thread that starts once the lead has ended, or on its prefix, is the same agent after a summary or a reset.
    is_within = row is not lead and row.static_hash != lead.static_hash and row.first_at <= lead.last_at
    return ("sub-agent" if row.tools else "side") if is_within else "main"


def title_of(store: Store, thread: int) -> str | None:
    """The first words that the user sent and its workload's template did not; with no text, the workload's name."""
    if (turn := store.turn_in_scope(thread)) is None:
        return None
    sibling = store.history.turn(turn.sibling) if turn.sibling else None  # for its hashes, so in any scope
    if turn.view and turn.context.client:  # its name has its title
        return None
    opening, fixed = Opening(turn, store.texts), Opening(sibling, store.texts).all if sibling else frozenset()
    for position in range(turn.layout.setup_end, turn.layout.end):
        placed = opening.blocks[position]
        text = "".join(each.text or "" for each in store.sections(placed.item)[placed.rank] if not each.is_meta)
        pieces = range(opening.starts[position], opening.starts[position + 1])
        own = next((index for index in pieces if opening.hashes[index] not in fixed), None)
        if placed.block.role == Role.USER and own is not None and text and not text.startswith("<system-reminder"):
            return " ".join(text[opening.offset_of(own) :][:_MAX_TITLE].split())
    return name_of(store, turn.workload or "")
