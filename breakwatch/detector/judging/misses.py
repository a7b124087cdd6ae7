"""Before the provider is blamed for a miss, all that is normally ignored is compared.

What differs on misses and not on hits is the cause. With less evidence than that, a difference is a *lead*.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from breakwatch.core.advice import miss_advice
from breakwatch.core.verdict import Finding
from breakwatch.detector.history import History
from breakwatch.detector.judging import findings, thresholds
from breakwatch.detector.parse.turn import Turn
from breakwatch.providers import ROUTING_HEADERS, Role

_MARKER_LIFETIME = "marker lifetime"
_MAX_LEADS = 3
_HOISTED = "It has a new system message. Some servers move those to the front: try sending it in the user's role."
_OWN_SERVER = (
    "Check that the server's prefix cache is on, that the shared text is longer than its block size, "
    "and that no other request takes the slot."
)
# These only shape the answer.
_HARMLESS = frozenset("temperature top_p top_k seed n stop stop_sequences stream_options".split())
_HARMLESS |= {"max_tokens", "max_completion_tokens", "max_output_tokens", "inferenceConfig", "generate"}


def ancestors(turn: Turn, history: History) -> Iterator[Turn]:
    """`turn`, its parent and so on, for a few turns."""
    each: Turn | None = turn
    for _ in range(thresholds.ANCESTORS):
        if each is None:
            return
        yield each
        each = history.turn(each.parent) if each.parent else None


def explain_miss(turn: Turn, parent: Turn, history: History) -> Finding:
    differing = _differences(parent, turn)
    if (key := turn.rules.routing_key) in differing:
        return findings.of_cause("route_changed", section=key, case="routing key")
    on_hits: list[set[str]] = []
    on_misses: list[set[str]] = []
    for child, older in pairwise(ancestors(parent, history)) if differing else ():
        if child.measured_read is not None and older.cached:
            is_hit = older.cached - child.measured_read <= child.rules.rounding + older.cached * thresholds.MARKER_ERROR
            (on_hits if is_hit else on_misses).append(_differences(older, child))
    leads = sorted(differing.difference(*on_hits))
    proven = [name for name in leads if on_hits and on_misses and all(name in each for each in on_misses)]
    if len(proven) == 1:
        return findings.of_cause(
            "route_changed" if proven[0] in ROUTING_HEADERS else "setting_changed", section=proven[0]
        )
    old, new = (each.layout.roles.count(Role.SYSTEM, each.layout.setup_end) for each in (parent, turn))
    remedies = [_HOISTED] if new > old and not turn.rules.exact else []
    return provider_miss(turn, [*leads, *_rewritten(parent, turn)][:_MAX_LEADS], remedies)


def provider_miss(turn: Turn, leads: Sequence[str] = (), suspicions: Sequence[str] = ()) -> Finding:
    rules, context, remedies = turn.rules, turn.context, list(suspicions)
    if rules.caching == "breakpoints" and not turn.layout.markers:
        remedies.append("Mark the end of the history with prompt_cache_breakpoint: the automatic one was not read.")
    elif (key := rules.routing_key) and key not in context.settings and key not in (context.others or {}):
        remedies.append(f"Send {key}, the same for requests that share a prefix, so that they reach one server.")
    elif rules.provider == "self-hosted" and not remedies:
        remedies.append(_OWN_SERVER)
    fix = miss_advice(leads, [*remedies, *filter(None, [rules.miss_advice])])
    return findings.of_cause("provider_miss", section=leads[0] if leads else None, fix=fix)


def _differences(earlier: Turn, turn: Turn) -> set[str]:
    old, new = earlier.context.others, turn.context.others
    names = set() if old is None or new is None else {name for name, _ in old.items() ^ new.items()}
    lifetimes = [{mark.lifetime for mark in each.layout.breakpoints} for each in (earlier, turn)]
    if all(lifetimes) and lifetimes[0] != lifetimes[1]:
        names.add(_MARKER_LIFETIME)
    return names - _HARMLESS


def _rewritten(earlier: Turn, turn: Turn) -> list[str]:
    """The first item that says the same in other JSON: a string for a block, or a new id or signature."""
    old = {field.name: field.items for field in earlier.fields if not field.held}
    pairs = [
        (f"{field.name}[{index}]" if field.is_list else field.name, was, now)
        for field in turn.fields
        for index, (was, now) in enumerate(zip(old.get(field.name, ()), field.items, strict=False))
        if was.markers == now.markers and not field.held
    ]
    found = [f"how {path} is written" for path, was, now in pairs if was.key != now.key and was.run == now.run]
    return found[:1] if len(found) < len(pairs) else []  # if all differ, another program has written them down
