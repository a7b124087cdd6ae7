"""Tells a conversation's own thread from its sub-agents and its side requests, such as titles and summaries."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from breakwatch.storage import ThreadRow

Kind = Literal["main", "sub-agent", "side"]


class Conversation(NamedTuple):
    row: ThreadRow
    kind: Kind
    has_owner: bool  # it is listed under its main thread


def conversations_of(threads: Sequence[ThreadRow]) -> list[Conversation]:
    """In the order given, except that the threads of one session or label stay together, the main ones first."""
    families: dict[int, list[ThreadRow]] = defaultdict(list)
    for row in threads:
        families[row.family or -row.thread].append(row)
    with_tools = {row.service for row in threads if row.tools}
    listed = []
    for members in families.values():
        lead = min(members, key=lambda row: (row.sub_agent, not row.tools, row.turns == 1, row.first_at))
        kinds = [(row, _kind(row, lead, row.service in with_tools)) for row in members]
        has_main = any(kind == "main" for _, kind in kinds)
        listed += [
            Conversation(row, kind, has_main and kind != "main")
            for row, kind in sorted(kinds, key=lambda pair: pair[1] != "main")
        ]
    return listed


def _kind(row: ThreadRow, lead: ThreadRow, among_agents: bool) -> Kind:
    if row.sub_agent:
        return "sub-agent"
    if not row.tools and row.turns == 1 and not row.reusable and (row is not lead or (among_agents and not row.label)):
        return "side"
    # A thread that starts once the lead has ended, or on its prefix, is the same agent after a summary or a reset.
    is_within = row is not lead and row.static_hash != lead.static_hash and row.first_at <= lead.last_at
    return ("sub-agent" if row.tools else "side") if is_within else "main"
