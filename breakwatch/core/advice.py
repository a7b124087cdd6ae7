"""Picks a finding's fix from the table of causes, and fills it in."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from breakwatch.core.causes import CAUSES, NO_REMEDY, PATTERNS, Advice, Values
from breakwatch.core.exchange import PARTS
from breakwatch.core.words import listed

MARK_UNCHANGED = {
    "system_changed": "The {tokens:,} tokens before it did not change: put a marker ({marker}) on {path} to keep them.",
    "history_changed": (
        "Or, since this block carried the marker, put the marker ({marker}) on the last block that stays, {path}, "
        "to keep the {tokens:,} tokens before it."
    ),
}
NOTHING_SHOWN = (
    "Turn on content capture (for OpenTelemetry's own instrumentations, "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT) and include any log events, "
    "or record the requests with `breakwatch run`."
)
ONLY_TOGETHER = "Mending this alone saves little: another fault hides it ({})."
_MISS_HINTS = {
    "hoisted": "It has a new system message. Some servers move those to the front: try sending it in the user's role.",
    "no breakpoint": "Mark the end of the history with prompt_cache_breakpoint: the automatic one was not read.",
    "no routing key": "Send {key}, the same for requests that share a prefix, so that they reach one server.",
    "own server": (
        "Check that the server's prefix cache is on, that the shared text is longer than its block size, "
        "and that no other request takes the slot."
    ),
}


def miss_advice(
    leads: Sequence[str], hint: str | None, values: Values, providers_advice: str | None, *, is_intact: bool
) -> str:
    """`values` has the routing `key`, and the markers' lifetimes `before` and `after` if those are a lead."""
    if is_intact and not (leads or hint or providers_advice):
        return CAUSES["provider_miss"].advice.fix
    sentences = [
        "The prompt's text was intact, and the provider did not read it."
        if is_intact
        else "The prompt changed, but not in a way that explains this part of the loss: the provider did not read it.",
        f"It differs from the last request in {' and in '.join(leads)}: try keeping that the same." if leads else None,
        "The lifetime was {before}, and is now {after}.".format_map(values) if "before" in values else None,
        _MISS_HINTS[hint].format_map(values) if hint else None,
        providers_advice,
    ]
    return " ".join(filter(None, sentences))


def unexplained_advice(source: str, unseen: Collection[str], *, is_uncached: bool) -> str:
    hidden = [part for part in PARTS if part in unseen]
    case = f"{source} without content" if {"system", "messages"} & set(unseen) else None
    sentences = [
        "Nothing is written to the cache, so check that the requests have cache markers." if is_uncached else "",
        f"The source does not show the request's {listed(hidden)}." if hidden else "",
        advice_for("unexplained", None, None, case).fix,
    ]
    return " ".join(filter(None, sentences))


def advice_for(
    cause: str,
    pattern: str | None,
    section: str | None,
    case: str | None = None,
    between: Values | None = None,
    given: Values | None = None,
) -> Advice:
    """The most particular advice in the cause's row. `between` is given for a finding between two openings."""
    row, varying = CAUSES[cause], PATTERNS[pattern].varying if pattern else None
    keys = [key for key in (case, f"{pattern}: {section}", "varying" if varying else pattern, section) if key]
    keys.sort(key=lambda key: not key.startswith("the previous "))  # whatever its pattern, an answer is to be replayed
    fitting = [*(row.cases[key] for key in keys if key in row.cases), row.advice]
    if between is not None and row.between_requests and case not in row.cases:
        # A shuffle or a stray blank is a slip with a fix of its own. Any other difference is there by design.
        is_slip = pattern is not None and (PATTERNS[pattern].is_slip or cause == "tools_changed")
        fitting.insert(1 if is_slip and len(fitting) > 1 else 0, row.between_requests)
    values = {"section": section, "varying": varying or "what varies", **_phrases({**(between or {}), **(given or {})})}
    remedy = next((each.remedy for each in fitting if each.remedy), None)
    has_none = remedy == NO_REMEDY or (pattern is not None and not PATTERNS[pattern].avoidable)
    return Advice(fitting[0].fix.format_map(defaultdict(str, values)), None if has_none else remedy)


def _phrases(values: Values) -> dict[str, str | None]:
    """A provider that takes no markers is never told of them."""
    marker, behind = values.get("marker"), values.get("behind")
    return {
        **values,
        "and_mark": f", and put a cache marker ({marker}) where the fixed text ends" if marker else "",
        "lie_behind": f"{behind} fixed tokens lie behind text that varies. " if behind else "",
    }


def own_advice(fix: str) -> str:
    """Without the warning that another fault hides this one, which may name a section of a prompt."""
    return fix.partition(ONLY_TOGETHER.partition("(")[0])[0].rstrip()
