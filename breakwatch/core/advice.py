"""Words a finding from its terms. The edit that undoes it, if there is one, supplies the sentence on what to do."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from breakwatch.core.agents import advice_for_user
from breakwatch.core.causes import ANY, CAUSES
from breakwatch.core.verdict import Finding

NOTHING_SHOWN = (
    "Turn on content capture (for OpenTelemetry's own instrumentations, "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT) and include any log events, "
    "or record the requests with `breakwatch run`."
)
# Each of these terms adds its sentence to a finding that has it, before the fix or after it.
_BEFORE = {
    "reason": 'This section is declared uncached, because "{reason}".',
    "behind": "{behind} fixed tokens lie behind text that varies.",
    "unwritten": "Nothing is written to the cache, so check that the requests have cache markers.",
    "unseen": "The source does not show the request's {unseen}.",
}
_AFTER = {
    "leads": "It differs from the last request in {leads}: try keeping that the same.",
    "old_lifetime": "The lifetime was {old_lifetime}, and is now {new_lifetime}.",
    "hoisted": "It has a new system message. Some servers move those to the front: try sending it in the user's role.",
    "no_breakpoint": "Mark the end of the history with prompt_cache_breakpoint: the automatic one was not read.",
    "unsent_key": "Send {unsent_key}, the same for requests that share a prefix, so that they reach one server.",
    "own_server": (
        "Check that the server's prefix cache is on, that the shared text is longer than its block size, "
        "and that no other request takes the slot."
    ),
    "providers_advice": "{providers_advice}",
    "unchanged": "The blocks before it did not change, and a marker ({marker}) on {unchanged} would keep them.",
    "hidden": "Mending this alone saves little, because another fault hides it.",
}


def advice_for(finding: Finding, edits_words: str) -> str:
    if for_agents_user := advice_for_user(finding):
        return for_agents_user
    terms = defaultdict(str, finding.terms, section=finding.section or "")

    def remarks(table: Mapping[str, str]) -> Iterator[str]:
        return (sentence.format_map(terms) for term, sentence in table.items() if term in finding.terms)

    hint = _fitting(CAUSES[finding.cause].hints, finding).format_map(terms)
    fix = edits_words or note_for(finding).format_map(terms)
    return " ".join(filter(None, [*remarks(_BEFORE), hint, fix, *remarks(_AFTER)]))


def note_for(finding: Finding) -> str:
    """What the table of causes says in place of an edit's words. It is empty if an edit can make the fix."""
    return _fitting(CAUSES[finding.cause].notes, finding)


def _fitting(sentences: Mapping[str, str], finding: Finding) -> str:
    section, pattern, terms = finding.section or None, finding.pattern, finding.terms
    keys = terms.get("case"), section, f"{pattern}: {section}", pattern, *terms, ANY
    return next((sentences[key] for key in keys if key is not None and key in sentences), "")
