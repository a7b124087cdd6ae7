"""Follows the leads of `keys`, and decides which of the turns that they find is really the parent."""

from collections.abc import Iterator
from typing import NamedTuple

from breakwatch.core.exchange import TENANT
from breakwatch.detector.prompts.diff.messages import MessageDiff
from breakwatch.detector.prompts.diff.setup import setup_changes
from breakwatch.detector.prompts.hashes import identifies_conversation
from breakwatch.detector.prompts.history import History
from breakwatch.detector.prompts.lineage.keys import REPLIES_PROBED, Keys, Lead, Match
from breakwatch.detector.prompts.parse.sections import Sections
from breakwatch.detector.prompts.parse.turn import Turn

# How much two requests must share where only a hint links them. A faulty conversation changes a line or a result, and
# keeps nearly all the rest. Unrelated ones share next to nothing, so the figure only has to lie between.
_MIN_SHARE = 0.5
_MIN_INSTRUCTION_TOKENS = 256
_DUPLICATE_SECONDS = 3600  # a nightly job may well send the same request as yesterday


class Parent(NamedTuple):
    turn: Turn
    end: int  # the position in the child at which the parent's prompt ends
    repeats_opening: bool = False  # the child is the same first request again: another conversation, on the same cache
    is_summarised: bool = False  # the child has a summary in place of all its replies
    is_by_id: bool = False  # only the source's own ids link the two
    is_by_hint: bool = False  # a turn that is not stored yet may fit better

    def is_comparable_with(self, child: Turn) -> bool:
        """By content. Two sources write one prompt down in two ways, which would look like edits."""
        pair = self.turn, child
        if all(each.view is None for each in pair):
            return True
        if any(each.lacks_messages for each in pair) or (self.is_by_id and not self.is_summarised):
            return False
        return is_written_alike(*pair) and self.turn.is_skimmed == child.is_skimmed

    def only_opens_like(self, child: Turn) -> bool:
        """One-shot requests that are the same up to their marker look like retries, and are not."""
        is_retry = self.turn.layout.run.digests == child.layout.run.digests
        return self.repeats_opening and not is_retry and self.is_comparable_with(child)

    def is_duplicated_by(self, child: Turn) -> bool:
        """True if the child sends an answered request again, unchanged and within the hour, for the same tenant."""
        old, pair = self.turn, (self.turn, child)
        if old.reply.failed or any(turn.lacks_messages or turn.is_skimmed for turn in pair):
            return False
        is_same = old.layout.end == child.layout.end and old.layout.run.digests == child.layout.run.digests
        senders = {(turn.model, turn.provenance.tags.get(TENANT)) for turn in pair}
        return is_same and len(senders) == 1 and child.since(old) <= _DUPLICATE_SECONDS


def is_written_alike(one: Turn, other: Turn) -> bool:
    return len({(turn.view and turn.view.source, turn.context.dialect) for turn in (one, other)}) == 1


def find_parent(turn: Turn, keys: Keys, history: History, sections: Sections) -> Parent | None:
    def parents(leads: list[Lead]) -> Iterator[Parent]:
        filed = history.filed_under([lead.key for lead in leads])
        for lead in leads:
            candidate = history.turn(filed[lead.key]) if lead.key in filed else None
            if candidate and came_before(candidate, turn) and _is_parent(candidate, turn, lead, sections):
                is_summarised = lead.match is Match.SESSION and not keys.replies
                repeats_opening = bool(candidate.reply.fingerprints) and not keys.replies and not is_summarised
                is_by_hint = lead.match in (Match.HINT, Match.SESSION)
                yield Parent(candidate, lead.parent_end, repeats_opening, is_summarised, is_by_hint=is_by_hint)

    parent = next(parents(list(keys.leads(only_nearest=True))), None) or next(parents(list(keys.leads())), None)
    if parent is None or _has_same_setup(parent.turn, turn):
        return parent
    # Agents that are sent the same messages, such as a guardrail and the agent it guards, each keep their own cache.
    own = next(parents([lead for lead in keys.leads(only_nearest=True) if lead.match is Match.EVERYTHING]), None)
    return own if own and turn.layout.run.reply_count(own.end) <= 1 else parent


def came_before(candidate: Turn, turn: Turn) -> bool:
    is_later = candidate.time is not None and turn.time is not None and candidate.time > turn.time
    return not is_later and candidate.id != turn.id


def _is_parent(candidate: Turn, turn: Turn, lead: Lead, sections: Sections) -> bool:
    if lead.match in (Match.REPLY, Match.EVERYTHING):
        return True
    if lead.match is Match.SESSION:
        return _is_reshaped(candidate, turn) if turn.layout.run.reply_count() else _is_summarised(candidate, turn)
    if lead.match is Match.OPENING:
        # Different agents are asked the same question. If the reply was not seen, nothing can tell them apart.
        is_same_agent = not candidate.reply.fingerprints or _has_similar_setup(candidate, turn, sections)
        return is_same_agent and not _are_named_apart(candidate, turn)
    # Replies that the opening request already held are examples, which are also put to other agents and models.
    has_only_examples = turn.layout.run.reply_count() <= candidate.opening_replies
    if lead.match is Match.MESSAGES:
        return not has_only_examples or _is_same_agent(candidate, turn, sections)
    if has_only_examples:
        is_same_question = _last_digest(candidate) == _last_digest(turn)
        if not is_same_question or not _is_same_agent(candidate, turn, sections):
            return False
    return _confirms_hint(candidate, turn, lead, sections)


def _is_reshaped(candidate: Turn, turn: Turn) -> bool:
    """A client rewrites its history for another model, and keeps the ids of its tool calls."""
    if candidate.layout.run.reply_count() <= candidate.opening_replies:
        return False
    old, new = (
        {block.fingerprint for item in each.layout.messages for block in item.blocks} for each in (candidate, turn)
    )
    return any(map(identifies_conversation, old & new))


def _is_summarised(candidate: Turn, turn: Turn) -> bool:
    """Under a client's own session id, the same agent starts again with some of its old messages and some new text."""
    old, new = candidate.layout, turn.layout
    if not turn.context.session or not new.tools_end:
        return False
    old_setup = {placed.block.digest for placed in old.setup}
    system = [placed.block for placed in new.setup[new.tools_end :]]
    is_same_agent = any(block.digest in old_setup and block.estimate >= _MIN_INSTRUCTION_TOKENS for block in system)
    earlier = {block.digest for item in old.messages for block in item.blocks}
    kept = [block.digest in earlier for item in new.messages for block in item.blocks]
    return is_same_agent and any(kept) and not all(kept)


def _confirms_hint(candidate: Turn, turn: Turn, lead: Lead, sections: Sections) -> bool:
    if _are_named_apart(candidate, turn):
        return False
    return _shares_an_identifying_reply(candidate, turn) or _has_similar_messages(candidate, turn, lead, sections)


def _are_named_apart(other: Turn, turn: Turn) -> bool:
    return len({each.given_name for each in (other, turn)} - {None}) > 1


def _is_same_agent(other: Turn, turn: Turn, sections: Sections) -> bool:
    if _are_named_apart(other, turn) or not _has_same_destination(other, turn):
        return False
    return _has_similar_setup(other, turn, sections)


def _last_digest(turn: Turn) -> bytes:
    return turn.layout.digests_of(turn.layout.end - 1, turn.layout.end)


def _has_same_destination(other: Turn, turn: Turn) -> bool:
    return (other.context.host, other.model) == (turn.context.host, turn.model)


def _has_same_setup(other: Turn, turn: Turn) -> bool:
    old, new = other.layout, turn.layout
    return _has_same_destination(other, turn) and old.digests_of(0, old.setup_end) == new.digests_of(0, new.setup_end)


def _has_similar_setup(other: Turn, turn: Turn, sections: Sections) -> bool:
    old, new = other.layout, turn.layout
    differing = sum(change.estimate for change in setup_changes(old, new, sections))
    return differing <= max(old.estimates[old.setup_end], new.estimates[new.setup_end], 1) * (1 - _MIN_SHARE)


def _has_similar_messages(other: Turn, turn: Turn, lead: Lead, sections: Sections) -> bool:
    old = other.layout
    changes = MessageDiff(old, turn.layout, old.end, lead.parent_end, sections).changes()
    differing = sum(change.estimate for change in changes)
    return differing <= (old.estimates[old.end] - old.estimates[old.setup_end]) * (1 - _MIN_SHARE)


def _shares_an_identifying_reply(candidate: Turn, turn: Turn) -> bool:
    """Whether the turn replays the latest reply in the candidate's own history."""

    def fingerprints(each: Turn, replies: int) -> set[int]:
        layout = each.layout
        return {layout.block(at).fingerprint for run in layout.run.latest_replies(replies) for at in range(*run)}

    return any(map(identifies_conversation, fingerprints(candidate, 1) & fingerprints(turn, REPLIES_PROBED)))
