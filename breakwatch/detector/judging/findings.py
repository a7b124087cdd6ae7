"""Makes a `Finding` of what a check has found, with the advice that the table of causes has for it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from breakwatch.core import causes
from breakwatch.core.advice import advice_for
from breakwatch.core.causes import Values
from breakwatch.core.verdict import Finding
from breakwatch.core.words import storable
from breakwatch.detector.diff.changes import Change
from breakwatch.detector.diff.patterns import common_ends
from breakwatch.detector.parse.turn import Turn
from breakwatch.providers import THINKING_OFF, Kind, Role
from breakwatch.providers.rules import ROUTE_SETTINGS

_MAX_PER_CAUSE = 6
_MARGIN = 60
_MAX_EXCERPT = 240
_DECLARED_UNCACHED = (
    'This section is declared uncached, because "{}". Each change loses the history: send it as a reminder.'
)


def of_cause(cause: str, *, case: str | None = None, between_requests: Values | None = None, **fields: Any) -> Finding:
    """`case` and `between_requests` pick other advice from the cause's row. `fields` are the finding's own."""
    pattern = fields.get("pattern")
    fields.setdefault("fix", advice_for(cause, pattern, fields.get("section"), case, between_requests).fix)
    return Finding(cause=cause, avoidable=causes.is_avoidable(cause, pattern), **fields)


def advised(finding: Finding, between_requests: Values) -> Finding:
    advice = advice_for(finding.cause, finding.pattern, finding.section, None, between_requests)
    return replace(finding, fix=advice.fix)


def at_position(cause: str, turn: Turn, position: int, **fields: Any) -> Finding:
    """A finding that points at the block which ends at `position`."""
    if not position:
        return of_cause(cause, **fields)
    layout = turn.layout
    if position > layout.setup_end:
        zone, section = "history", "messages"
    else:
        zone = "static" if position <= layout.static_end else "dynamic"
        section = "tools" if layout.roles[position - 1] == Role.TOOLS else "system"
    return of_cause(cause, **{"section": section, "path": layout.placed(position - 1).path, "zone": zone, **fields})


def of_setting(name: str, earlier: Turn, turn: Turn) -> Finding:
    cause = "route_changed" if name in ROUTE_SETTINGS else "setting_changed"
    case = "screenshot" if name == "image" and Kind.RESULT_WITH_IMAGE in turn.layout.kinds else None
    return of_cause(cause, case=case, section=name, before=_value_of(name, earlier), after=_value_of(name, turn))


def _value_of(name: str, turn: Turn) -> str | None:
    if name == "host":
        return turn.context.host
    if name == "image":
        return "images" if name in turn.layout.settings else "no images"
    if name == "thinking" and turn.context.has(THINKING_OFF, "disabled"):
        return "disabled"
    stated = turn.reply.route.get(name) or turn.context.shown.get(name)
    return stated or (None if name in turn.context.settings else "(default)")


def of_changes(
    changes: Iterable[Change], case: str | None = None, between_requests: Values | None = None
) -> list[Finding]:
    """One finding for each distinct kind of change. Thirty results cleared at once are one thing to mend."""
    found: dict[tuple[str, str, str], Finding] = {}
    for change in changes:
        key = change.cause, change.pattern, change.section.partition("[")[0]
        if key not in found and sum(cause == change.cause for cause, _, _ in found) < _MAX_PER_CAUSE:
            found[key] = of_change(change, case, between_requests)
    return list(found.values())


def of_change(change: Change, case: str | None = None, between_requests: Values | None = None) -> Finding:
    before, after = _excerpts(change)
    fields = {"fix": _DECLARED_UNCACHED.format(change.label.reason)} if change.label and change.label.reason else {}
    return of_cause(
        change.cause,
        case=case,
        between_requests=between_requests,
        pattern=change.pattern,
        section=change.section,
        path=change.path,
        offset=change.offset,
        zone=change.zone,
        before=before,
        after=after,
        **fields,
    )


def _excerpts(change: Change) -> tuple[str | None, str | None]:
    """The lines that differ, or as much of them as is near the first difference."""
    if change.old is None or change.new is None:
        return None, None
    if change.cause == "tools_changed" and change.offset is None:
        return _names(change.old, change.new), _names(change.new, change.old)
    head, tail = common_ends(change.old, change.new)
    start = max(change.old.rfind("\n", 0, head) + 1, head - _MARGIN)
    excerpts = []
    for text in (change.old, change.new):
        differs_to = len(text) - tail
        line_end = text.find("\n", differs_to)
        end = min(len(text) if line_end < 0 else line_end, differs_to + _MARGIN, start + _MAX_EXCERPT)
        excerpts.append(storable(text[start:end]))
    return excerpts[0], excerpts[1]


def _names(these: str, those: str) -> str:
    """The tools that only `these` has, or all of them if only the order differs."""
    names, others = these.splitlines(), set(those.splitlines())
    return ", ".join(names if set(names) == others else [name for name in names if name not in others])[:_MAX_EXCERPT]
