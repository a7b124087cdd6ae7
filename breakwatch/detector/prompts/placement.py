"""Finds a turn's place among the earlier ones: its parent, its thread and its workload."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from breakwatch.detector.prompts.hashes import index_key
from breakwatch.detector.prompts.history import LOOKED_BACK, History, ancestors
from breakwatch.detector.prompts.lineage.by_ids import parent_by_ids, unfolded, with_held_history
from breakwatch.detector.prompts.lineage.keys import Keys
from breakwatch.detector.prompts.lineage.parents import Parent, find_parent
from breakwatch.detector.prompts.lineage.same_call import figures_key
from breakwatch.detector.prompts.parse.pieces import Pieces
from breakwatch.detector.prompts.parse.texts import Texts
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.detector.prompts.workloads.membership import (
    RECENT_OPENINGS,
    Finder,
    Membership,
    adoption_key,
    cached_key,
    document_key,
    founder_key,
    last_use_of_named_cache,
    members_key,
    named_cache_key,
    pool_key,
    workload_without_content,
)
from breakwatch.detector.prompts.workloads.opening import Opening
from breakwatch.detector.prompts.workloads.templates import is_about_one_document, show_a_pool

_BUSY_SECONDS = 10


class AmongOpenings(NamedTuple):
    opening: Opening
    membership: Membership
    finder: Finder

    def latest(self) -> list[Turn]:
        return [each.turn for each in self.finder.latest(self.membership.workload, LOOKED_BACK)]


class Placed(NamedTuple):
    turn: Turn  # in its thread and workload, and with any history that the server holds
    parent: Parent | None
    keys: Keys
    among: AmongOpenings | None  # if it opens a thread, or its thread has no workload
    figures_key: int | None

    @property
    def lacks_held_history(self) -> bool:
        return self.parent is None and self.turn.context.continues is not None

    @property
    def as_opening(self) -> AmongOpenings | None:
        return self.among if self.turn.thread == self.turn.id else None

    @property
    def pieces(self) -> Mapping[bytes, list[Pieces]]:
        return among.opening.item_pieces if (among := self.as_opening) else {}

    @property
    def adopted(self) -> list[Turn]:
        return [each.turn for each in among.membership.adopted] if (among := self.as_opening) else []

    @property
    def is_in_busy_workload(self) -> bool:
        recent = among.membership.recent if (among := self.as_opening) else ()
        if len(recent) < RECENT_OPENINGS or self.turn.time is None:
            return False
        return self.turn.time - recent[-1].turn.filed_at <= _BUSY_SECONDS

    def keys_to_file_under(self) -> list[int]:
        turn, keys = self.turn, [*self.keys.to_file_under(), *filter(None, [self.figures_key])]
        relatives = [self.parent.turn] if self.parent else []
        if among := self.as_opening:
            opening, membership, _ = among
            workload = membership.workload
            keys += [members_key(workload), *opening.keys_to_file_under(membership.closest)]
            flags = (
                (pool_key, membership.shows_pool),
                (document_key, membership.shows_document),
                (founder_key, membership.is_founder),
                (cached_key, turn.used_cache),
            )
            keys += [key(workload) for key, is_set in flags if is_set]
            keys += [adoption_key(each.turn) for each in membership.adopted]
            relatives += [each.turn for each in membership.recent]
        # These are filed again each hour, or each scanned session, so that pruning does not take the fact away.
        lately = [other for other in relatives if other.is_skimmed or other.filed_at // 3600 == turn.filed_at // 3600]
        keys += sorted(endpoint_keys(turn).difference(*map(endpoint_keys, lately)))
        return [*keys, named_cache_key(turn)] if turn.context.named_cache else keys

    def missing_parent_keys(self) -> list[int]:
        """A turn that is filed under one of these later calls for a new judgement."""
        parent = self.parent
        may_lack_it = parent is None or parent.is_by_hint or self.turn.layout.run.reply_count(parent.end) > 1
        return self.keys.of_missing_parent() if may_lack_it else []


def endpoint_keys(turn: Turn) -> set[int]:
    """The keys that record what this turn proves: that its endpoint caches, and that the endpoint reports reads."""
    if not turn.shows_cache:
        return set()
    return {turn.destination_key, _reports_reads_key(turn)} if turn.reply.usage.read else {turn.destination_key}


def _reports_reads_key(turn: Turn) -> int:
    """A server's streams, or a library's traces, may never carry a figure that its plain responses have."""
    return index_key("reads", turn.destination_key, turn.reply.streamed, turn.view and turn.view.library)


def place(sent: Turn, history: History, texts: Texts) -> Placed:
    turn, parent = with_held_history(sent, history)
    keys = Keys(turn)
    if parent is None and turn.context.continues is None:
        is_whole = not (turn.lacks_messages or turn.is_skimmed)
        by_content = find_parent(turn, keys, history, texts.sections) if is_whole else None
        parent = by_content or parent_by_ids(turn, keys, history)
    if parent and turn.is_skimmed:
        turn, parent = unfolded(turn, parent)
    turn = _in_thread(turn, parent)
    if _leaves_out_its_read(turn, parent, history):
        turn = turn.but(traits=msgspec.structs.replace(turn.traits, absent_is_zero=True))
    if last_use := last_use_of_named_cache(turn, history):
        tokens = min(turn.measured_read or 0, last_use.measured_read or 0)
        turn = turn.but(stored_token_hours=tokens * turn.since(last_use) / 3600)
    turn, among = _in_workload(turn, history, texts)
    by_figures = figures_key(sent.usage, is_wire=turn.view is None) if turn.usage.input else None
    return Placed(turn, parent, keys, among, by_figures)


def _in_thread(turn: Turn, parent: Parent | None) -> Turn:
    parent_id = parent.turn.id if parent else None
    is_new_agent = parent is not None and turn.context.agent not in (0, parent.turn.context.agent)
    if parent is None or parent.repeats_opening or is_new_agent:
        return turn.but(parent=parent_id, thread=turn.id, opening_replies=turn.layout.run.reply_count(), sibling=None)
    owner = parent.turn
    if turn.view and turn.context.client and owner.view:  # a session keeps its name, though its title may change
        turn = turn.but(provenance=turn.provenance._replace(conversation=owner.provenance.conversation))
    return turn.but(
        parent=parent_id,
        thread=owner.thread,
        opening_replies=owner.opening_replies,
        workload=owner.workload,
        sibling=None,
    )


def _in_workload(turn: Turn, history: History, texts: Texts) -> tuple[Turn, AmongOpenings | None]:
    if turn.thread != turn.id and turn.workload is not None:
        return turn, None
    if turn.lacks_messages:
        return turn.but(workload=workload_without_content(turn)), None
    finder = Finder(opening := Opening(turn, texts), history, texts)
    membership = finder.membership()
    same_document = [each for each in membership.recent if is_about_one_document(opening, each)]
    membership = membership._replace(
        shows_pool=show_a_pool([opening, *membership.recent]), shows_document=len(same_document) > 1
    )
    return turn.but(workload=membership.workload), AmongOpenings(opening, membership, finder)


def _leaves_out_its_read(turn: Turn, parent: Parent | None, history: History) -> bool:
    """Some servers give the figure only on a hit. A zero stated earlier in the conversation rules that out."""
    if turn.usage.read is not None or turn.usage.input is None or not history.filed_under([_reports_reads_key(turn)]):
        return False
    return parent is None or all(earlier.reply.usage.read != 0 for earlier in ancestors(parent.turn, history))
