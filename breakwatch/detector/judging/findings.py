"""Makes a `Finding` of what a check has found, with the advice that the table of causes has for it."""

from typing import Any

from breakwatch.core import causes
from breakwatch.core.advice import advice_for
from breakwatch.core.causes import Values
from breakwatch.core.verdict import Finding
from breakwatch.detector.prompts.diff.changes import Change
from breakwatch.detector.prompts.diff.excerpts import excerpts_of
from breakwatch.detector.prompts.diff.scope import ScopeChange
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.providers import ROUTING_HEADERS, Role
from breakwatch.providers.rules import ROUTE_SETTINGS

_DECLARED_UNCACHED = (
    'This section is declared uncached, because "{}". Each change loses the history: send it as a reminder.'
)


def of_cause(
    cause: str,
    *,
    case: str | None = None,
    between_requests: Values | None = None,
    values: Values | None = None,
    **fields: Any,
) -> Finding:
    """`case` and `between_requests` pick other advice from the cause's row, and `values` fill it in."""
    pattern = fields.get("pattern")
    fields.setdefault("fix", advice_for(cause, pattern, fields.get("section"), case, between_requests, values).fix)
    return Finding(cause=cause, avoidable=causes.is_avoidable(cause, pattern), **fields)


def at_position(cause: str, turn: Turn, position: int, **fields: Any) -> Finding:
    """A finding that points at the block which ends at `position`."""
    if not position:
        return of_cause(cause, **fields)
    layout = turn.layout
    zone = layout.zone_of(position - 1)
    section = "messages" if zone == "history" else "tools" if layout.roles[position - 1] == Role.TOOLS else "system"
    return of_cause(cause, **{"section": section, "path": layout.placed(position - 1).path, "zone": zone, **fields})


def of_scope(scope: ScopeChange, between_requests: Values | None) -> Finding:
    fields: dict[str, Any] = {"before": scope.before, "after": scope.after, "between_requests": between_requests}
    if scope.name == "model":
        return of_cause("model_changed", section="model", path="model", **fields)
    return of_setting(scope.name, case=scope.case, values={"before": scope.before, "after": scope.after}, **fields)


def is_route(name: str) -> bool:
    return name in ROUTE_SETTINGS or name in ROUTING_HEADERS


def of_setting(name: str, **fields: Any) -> Finding:
    return of_cause("route_changed" if is_route(name) else "setting_changed", section=name, **fields)


def of_change(change: Change, case: str | None = None, between_requests: Values | None = None) -> Finding:
    before, after = excerpts_of(change)
    fields: dict[str, Any] = (
        {"fix": _DECLARED_UNCACHED.format(change.label.reason)} if change.label and change.label.reason else {}
    )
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
