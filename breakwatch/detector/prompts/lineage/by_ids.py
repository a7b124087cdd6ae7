"""Finds a parent by a source's own ids, for a turn whose content does not lead to one."""

from dataclasses import replace

from breakwatch.detector.prompts.history import History
from breakwatch.detector.prompts.lineage.keys import Keys, response_key
from breakwatch.detector.prompts.lineage.parents import Parent
from breakwatch.detector.prompts.parse.turn import Turn


def parent_by_ids(turn: Turn, keys: Keys, history: History) -> Parent | None:
    if (view := turn.view) is None or (view.is_loose and not turn.lacks_messages):
        return None
    key = response_key(view.follows) if view.follows else keys.of_session()
    found = history.filed_under([key]).get(key) if key else None
    if found is None or found == turn.id or (earlier := history.turn(found)) is None:
        return None
    if view.is_loose and not _may_continue(earlier, turn):
        return None
    return Parent(earlier, turn.layout.end, is_summarised=view.event == "summarised", is_by_id=True)


def unfolded(turn: Turn, parent: Parent) -> tuple[Turn, Parent]:
    """Sizes a skimmed turn by its parent. If it brings its parent's messages, the two can be compared by content."""
    earlier = parent.turn
    if turn.view and earlier.view and (earlier.is_skimmed or not earlier.lacks_messages):
        scale = earlier.view.scale if earlier.is_skimmed else earlier.size / (earlier.layout.estimate or 1)
        turn = turn.but(view=replace(turn.view, scale=scale))
    if (whole := earlier.as_parent_of(turn)) is earlier:
        return turn, parent
    old, new = whole.layout, turn.layout
    replies = new.run.latest_replies(1)
    is_retry = old.digests_of(old.setup_end, old.end) == new.digests_of(new.setup_end, new.end)
    end = new.end if is_retry or not replies else replies[0][0]
    is_summarised = parent.is_summarised and not replies
    return turn, Parent(whole, end, repeats_opening=is_retry and not replies, is_summarised=is_summarised)


def _may_continue(earlier: Turn, turn: Turn) -> bool:
    """A conversation goes on where it was left open, and only grows."""
    return earlier.view is not None and not earlier.view.ends_thread and turn.size > earlier.size


def session_key(turn: Turn) -> int | None:
    return Keys(turn).of_session()
