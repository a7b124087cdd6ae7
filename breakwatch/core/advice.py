"""Words for the findings that no edit undoes, and for what is known of a fault beside its edit."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from breakwatch.core.causes import ANY, CAUSES, PATTERNS, Values
from breakwatch.core.exchange import PARTS
from breakwatch.core.verdict import Finding
from breakwatch.core.words import listed

MARK_UNCHANGED = "The blocks before it did not change, and a marker ({marker}) on {path} would keep them."
NOTHING_SHOWN = (
    "Turn on content capture (for OpenTelemetry's own instrumentations, "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT) and include any log events, "
    "or record the requests with `breakwatch run`."
)
ONLY_TOGETHER = "Mending this alone saves little, because another fault hides it."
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
        return CAUSES["provider_miss"].notes[ANY]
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
        CAUSES["unexplained"].notes.get(case or ANY) or CAUSES["unexplained"].notes[ANY],
    ]
    return " ".join(filter(None, sentences))


def note_for(finding: Finding, case: str | None, values: Values, *, is_opening: bool) -> str:
    """The fix, if no edit can make it."""
    note = _fitting(CAUSES[finding.cause].notes, finding, case, values, is_opening)
    return note and f"{hint_for(finding, case, values, is_opening=is_opening)} {note}".lstrip()


def hint_for(finding: Finding, case: str | None, values: Values, *, is_opening: bool) -> str:
    """What is known of the fault. It goes before the fix."""
    if reason := values.get("reason"):
        return f'This section is declared uncached, because "{reason}".'
    is_behind = values.get("behind") and finding.pattern and not PATTERNS[finding.pattern].is_slip
    behind = f"{values['behind']} fixed tokens lie behind text that varies. " if is_behind else ""
    return (behind + _fitting(CAUSES[finding.cause].hints, finding, case, values, is_opening)).rstrip()


def _fitting(sentences: Mapping[str, str], finding: Finding, case: str | None, values: Values, is_opening: bool) -> str:
    keys = (
        finding.section or None,
        case,
        f"{finding.pattern}: {finding.section}",
        finding.pattern,
        "opening" if is_opening else None,
        ANY,
    )
    sentence = next((sentences[key] for key in keys if key is not None and key in sentences), "")
    return sentence.format_map(defaultdict(str, section=finding.section, **values))
