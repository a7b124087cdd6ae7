"""The whole difference between two turns. Verdicts, the timeline and the diff on screen all come from here."""

from breakwatch.detector.diff.changes import Change
from breakwatch.detector.diff.messages import MessageDiff, inserted_into_setup
from breakwatch.detector.diff.setup import setup_changes
from breakwatch.detector.parse.sections import Sections
from breakwatch.detector.parse.turn import Turn


def changes_between(parent: Turn, turn: Turn, up_to: int, parent_end: int, sections: Sections) -> list[Change]:
    """Every change to the parent's prompt before position `up_to`, in cache order."""
    old, new = parent.layout, turn.layout
    if inserted := inserted_into_setup(old, new, sections):
        return [inserted]
    changes = [change for change in setup_changes(old, new, sections) if change.position < up_to]
    if any(field.held for field in parent.fields) and not any(field.held for field in turn.fields):
        return changes  # the parent's history was never sent, so there is nothing to compare with
    in_messages = MessageDiff(old, new, up_to, parent_end, sections).changes(strips_thinking=turn.strips_thinking)
    return changes + [change for change in in_messages if not change.is_remainder]


def differences(earlier: Turn, turn: Turn, parent_end: int | None, sections: Sections) -> list[Change]:
    """The changes behind a stored verdict, with their whole texts. `parent_end` is None if `earlier` is a sibling."""
    if parent_end is None:
        return setup_changes(earlier.layout, turn.layout, sections)
    return changes_between(earlier, turn, earlier.layout.end, min(parent_end, turn.layout.end), sections)
