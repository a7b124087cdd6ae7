"""The whole difference between two turns. Verdicts, the timeline and the diff on screen all come from here."""

import re
from collections.abc import Iterable
from dataclasses import replace

from breakwatch.detector.prompts.diff.changes import Change
from breakwatch.detector.prompts.diff.messages import (
    MIN_SUMMARY_TOKENS,
    MessageDiff,
    inserted_into_setup,
    shared_blocks,
)
from breakwatch.detector.prompts.diff.setup import setup_changes
from breakwatch.detector.prompts.parse.sections import Sections
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.providers import Kind, Role

_MAX_PER_CAUSE = 6
# With this much of the system text replaced, the request is another agent's, so advice on one section would mislead.
_REPLACED_SHARE = 0.8
_SUMMARY = re.compile("summar", re.IGNORECASE)


def changes_between(parent: Turn, turn: Turn, up_to: int, parent_end: int, sections: Sections) -> list[Change]:
    """Every change to the parent's prompt before position `up_to`, in cache order."""
    old, new = parent.layout, turn.layout
    if inserted := inserted_into_setup(old, new, sections):
        return [inserted]
    changes = [change for change in setup_changes(old, new, sections) if change.position < up_to]
    if any(field.held for field in parent.fields) and not any(field.held for field in turn.fields):
        return changes  # the parent's history was never sent, so there is nothing to compare with
    in_messages = MessageDiff(old, new, up_to, parent_end, sections).changes(strips_thinking=turn.strips_thinking)
    shown = [change for change in in_messages if not change.is_remainder]
    # A window that slides by one exchange strikes on every turn, whatever the system text says.
    is_batch = old.run.reply_count() - new.run.reply_count(0, parent_end) > 1
    return _with_summary_in_setup(changes, shown) if is_batch else changes + shown


def _with_summary_in_setup(in_setup: list[Change], in_messages: list[Change]) -> list[Change]:
    """Some frameworks put the summary of the messages that they drop into the system text, and keep the latest ones."""
    if [change.pattern for change in in_messages] == ["truncated"]:
        for change in in_setup:
            is_new_text = change.cause == "system_changed" and change.pattern in ("added", "edited")
            is_summary = change.pattern == "added" or _SUMMARY.search(f"{change.section} {(change.new or '')[-4000:]}")
            if is_new_text and is_summary and change.estimate >= MIN_SUMMARY_TOKENS:
                summary = replace(change, cause="history_changed", pattern="compacted", section="messages")
                return [*(each for each in in_setup if each is not change), summary]
    return in_setup + in_messages


def differences(earlier: Turn, turn: Turn, parent_end: int | None, sections: Sections) -> list[Change]:
    """The changes behind a stored verdict, with their whole texts. `parent_end` is None if `earlier` is a sibling."""
    if parent_end is None:
        return setup_changes(earlier.layout, turn.layout, sections)
    return changes_between(earlier, turn, earlier.layout.end, min(parent_end, turn.layout.end), sections)


def distinct(changes: Iterable[Change]) -> list[Change]:
    """The first of each kind. Thirty results that are cleared at once are one thing to mend."""
    found: dict[tuple[str, str, str], Change] = {}
    for change in changes:
        key = change.cause, change.pattern, change.section.partition("[")[0]
        if key not in found and sum(cause == change.cause for cause, _, _ in found) < _MAX_PER_CAUSE:
            found[key] = change
    return list(found.values())


def kind_of_swap(earlier: Turn, turn: Turn, changes: list[Change]) -> str | None:
    """When the setup was swapped as a whole, the advice for one changed section would mislead."""
    old, new = earlier.layout, turn.layout
    system = sum(placed.block.estimate for placed in old.setup if placed.block.role == Role.SYSTEM)
    replaced = sum(c.estimate for c in changes if c.cause == "system_changed" and c.pattern in ("edited", "removed"))
    if replaced > system * _REPLACED_SHARE:
        return "another agent"
    if old.tools_end > 0 and new.tools_end == 0:
        return "side request"
    deferred = [each.kinds.count(Kind.DEFERRED_TOOL) for each in (old, new)]
    return "deferred" if deferred[1] - deferred[0] == new.tools_end - old.tools_end != 0 else None


def shared_messages(earlier: Turn, turn: Turn) -> int:
    """How many blocks their messages share from the start."""
    return shared_blocks(earlier.layout, turn.layout)


def was_cut_by_source(earlier: Turn, turn: Turn, parent_end: int, change: Change) -> bool:
    """A source may shorten what it logs. Text is then gone from the history, but the provider's count is no lower."""
    if change.cause != "history_changed" or change.pattern == "compacted" or not (turn.unseen or earlier.unseen):
        return False
    old, new = earlier.layout, turn.layout
    gone = old.estimates[old.end] - new.estimates[min(parent_end, new.end)]
    unaccounted = turn.size - earlier.size - (new.estimate - old.estimate)
    return gone > 0 and unaccounted > gone / 2
