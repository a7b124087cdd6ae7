"""Words a cause as a `Finding`."""

from collections.abc import Iterable

from breakwatch.detector import fixes, patterns
from breakwatch.detector.blocks import Role, storable
from breakwatch.detector.compare import Change
from breakwatch.detector.turn import Turn
from breakwatch.verdict import Finding, Zone

_UNAVOIDABLE = frozenset({"expired", "below_minimum", "server_edit", "provider_miss", "compacted"})
_ROUTES = frozenset({"host", "workspace", "upstream", "prompt_cache_key", "inference_geo"})
_MAX_PER_CAUSE = 6
_MARGIN = 60
_MAX_EXCERPT = 240

# The providers' own miss reasons, and the causes of ours that say the same.
_SAME_REASON = {
    "model_changed": {"model_changed", "setting_changed"},  # Anthropic reports a change of speed this way
    "system_changed": {"system_changed"},
    "tools_changed": {"tools_changed"},
    "messages_changed": {"history_changed", "server_edit"},
    "input_changed": {"history_changed", "system_changed"},
    "context_compacted": {"history_changed", "server_edit"},
    "prompt_cache_key_changed": {"route_changed"},
    "text_format_changed": {"setting_changed"},
    "reasoning_effort_changed": {"setting_changed"},
    "verbosity_changed": {"setting_changed"},
    "service_tier_changed": {"setting_changed"},
}


def of_cause(cause: str, turn: Turn | None = None, position: int | None = None, **fields: str | None) -> Finding:
    """A finding that is about no change of text. `position` is the end of the block in `turn` that it points at."""
    path: str | None = None
    zone: Zone | None = None
    if turn is not None and position:
        layout = turn.layout
        path = layout.slot(position - 1).path
        zone = "history" if position > layout.setup_end else "static" if position <= layout.static_end else "dynamic"
        level = "tools" if layout.roles[position - 1] == Role.TOOLS else "system"
        fields.setdefault("section", "messages" if zone == "history" else level)
    return Finding(
        cause=cause,
        section=fields.get("section"),
        path=fields.get("path", path),
        zone=zone,
        before=fields.get("before"),
        after=fields.get("after"),
        avoidable=cause not in _UNAVOIDABLE,
        fix=fields.get("fix") or fixes.for_cause(cause),
    )


def of_setting(name: str, parent: Turn, turn: Turn) -> Finding:
    cause = "route_changed" if name in _ROUTES else "setting_changed"
    before, after = (_shown(name, each) for each in (parent, turn))
    return of_cause(cause, section=name, before=before, after=after, fix=fixes.for_setting(name))


def _shown(name: str, turn: Turn) -> str | None:
    if name == "host":
        return turn.context.host
    if name == "image":
        return "images" if name in turn.layout.settings else "no images"
    stated = turn.reply.route.get(name) or turn.context.shown.get(name)
    return stated or (None if name in turn.context.settings else "(default)")


def of_changes(changes: Iterable[Change], *, first_turn: bool = False, setup_fix: str | None = None) -> list[Finding]:
    """One finding for each distinct kind of change. Thirty results cleared at once are one thing to mend."""
    found: dict[tuple[str, str, str], Finding] = {}
    for change in changes:
        key = change.cause, change.pattern, change.section.partition("[")[0]
        if key in found or sum(cause == change.cause for cause, _, _ in found) >= _MAX_PER_CAUSE:
            continue
        before, after = _excerpts(change)
        fix = fixes.for_change(change.cause, change.pattern, first_turn=first_turn)
        if change.label and change.label.reason:
            fix = fixes.UNCACHED.format(change.label.reason)
        elif setup_fix and change.cause != "history_changed":
            fix = setup_fix
        found[key] = Finding(
            cause=change.cause,
            pattern=change.pattern,
            section=change.section,
            path=change.path,
            offset=change.offset,
            zone=change.zone,
            before=before,
            after=after,
            avoidable=change.pattern not in _UNAVOIDABLE,
            fix=fix,
        )
    return list(found.values())


def _excerpts(change: Change) -> tuple[str | None, str | None]:
    """The lines that differ, or as much of them as is near the first difference."""
    if change.old is None or change.new is None:
        return None, None
    head, tail = patterns.common_ends(change.old, change.new)
    if change.cause == "tools_changed" and change.offset is None:
        return _names(change.old, change.new), _names(change.new, change.old)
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


def provider_agrees(reason: str | None, findings: Iterable[Finding]) -> bool | None:
    """Whether the provider's own diagnosis matches ours. None if it gave none that can be compared."""
    causes = {finding.cause for finding in findings}
    if reason == "cache_hit":  # it compares two requests and nothing else, so only a change contradicts it
        return not any(cause.endswith("_changed") for cause in causes)
    return bool(causes & _SAME_REASON[reason]) if reason in _SAME_REASON else None
