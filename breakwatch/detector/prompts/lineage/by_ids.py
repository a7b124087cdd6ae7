"""Finds a parent by a source's own ids, for a turn whose content does not lead to one."""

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


def _may_continue(earlier: Turn, turn: Turn) -> bool:
    """A conversation goes on where it was left open, and only grows."""
    return earlier.view is not None and not earlier.view.ends_thread and turn.size > earlier.size


def session_key(turn: Turn) -> int | None:
    return Keys(turn).of_session()
