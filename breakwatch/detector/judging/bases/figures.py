"""Where a source does not show the messages, only the figures are left to compare."""

import math
from functools import partial

from breakwatch.core.leads import Lead
from breakwatch.detector.judging import thresholds
from breakwatch.detector.judging.bases.basis import Basis
from breakwatch.detector.judging.facts import Facts
from breakwatch.detector.prompts.diff.changes import Change
from breakwatch.detector.prompts.diff.scope import stated_changes
from breakwatch.detector.prompts.history import ancestors
from breakwatch.detector.prompts.parse.turn import Turn

_PATTERN_OF_EVENT = {"edited": "edited", "summarised": "compacted", "summary request": "compacted"}


def of_figures(facts: Facts, parent: Turn) -> Basis | None:
    turn, rules = facts.turn, facts.turn.rules
    event = turn.view and turn.view.event
    # How much of the old history a summary request holds cannot be told.
    if not facts.has_usage or parent.measured_read is None or (event == "summary request" and facts.read):
        return None
    sizes = [turn.size, parent.cached if parent.cached or turn.cached else parent.size]
    if event == "summarised":  # the history was bound to go, so no more could be read than the session began with
        opening = facts.history.turn(turn.thread)
        sizes.append(opening.cached if opening else 0)
    reusable = min(sizes) if min(sizes) >= rules.minimum else 0
    is_other_prompt = turn.size < parent.size * (1 - thresholds.MARKER_ERROR) and event is None
    is_other_prompt = is_other_prompt and not _is_known_to_continue(turn, parent)
    changes = (
        [Change("history_changed", _PATTERN_OF_EVENT[event], "messages", "history", 0, 0, 0, None)] if event else []
    )
    return Basis(
        earlier=parent,
        reusable=reusable,
        cached=reusable,
        end=parent.layout.cached_end,
        noise=max(rules.rounding, thresholds.least_miss(rules, facts.read) - 1),
        least_miss=math.inf if is_other_prompt else 0,
        changes=lambda: changes,
        scopes=lambda: stated_changes(parent, turn),
        line=partial(ancestors, parent, facts.history),
        has_places=False,
        case="figures",
    )


def _is_known_to_continue(turn: Turn, parent: Turn) -> bool:
    """A transcript shows why the prompt may have shrunk, and most of it is left."""
    events = turn.view.preceded_by if turn.view else ()
    has_reason = Lead.NEW_MESSAGE in events or Lead.CLEARED in events or turn.reply.reported_cause is not None
    return has_reason and turn.size > parent.size / 2
