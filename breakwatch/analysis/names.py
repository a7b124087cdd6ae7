"""Names each workload by what sets it apart from the others in its store."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from breakwatch.core.agents import AGENTS
from breakwatch.core.words import counted
from breakwatch.detector import Turn, common_ends

_MAX_NAME = 60
_MIN_NAME = 16  # a shorter line is a heading or a tag
_IN_VIEW = 28  # characters of a name that a row shows at 80 columns
_NAMED_TOOLS = 2
_NAMES_NOTHING = re.compile(
    r"^[#<{\[]|^x-anthropic-billing|helpful (AI )?assistant|^Your (in|out)put fields|^In adhering to this structure"
    r"|^All interactions will be|^Output format|^Respond with the corresponding output"
    r"|^Use this format|^Put field tags|^Write string values literally"
)


class Traits(NamedTuple):
    """What a workload could be named by, the best first."""

    sentences: Sequence[str]
    labels: Sequence[str]  # these need no text
    qualifiers: Sequence[str | None]  # added to a name that others have too


@dataclass(slots=True)
class KnownNames:
    """What a store remembers, since traits take a workload's content to find."""

    version: Hashable = None
    names: Mapping[str, str] = field(default_factory=dict)
    traits: dict[str, tuple[Hashable, Traits]] = field(default_factory=dict)


def traits_of(turn: Turn, fixed_sentences: Sequence[str], tools: Sequence[str], fixed_tokens: int) -> Traits:
    given = turn.provenance
    function, file = _function_and_file(given.origin)
    library_function, library_file = _function_and_file(given.library_frame)
    qualifiers = turn.model, given.service, function, library_function
    if turn.view and turn.context.client:
        return Traits(
            (), [AGENTS[turn.context.client].title + (", sub-agents" if turn.context.agent else "")], qualifiers
        )
    if given.workload_tag:
        return Traits((), [given.workload_tag], qualifiers)
    labels = [
        function and f"{function} in {file}",
        library_function and f"{library_function} in {library_file.partition('/')[0]}",
        _by_tools(tools),
        given.origin and f"call at {given.origin.rpartition(' in ')[0]}",
        (given.span or given.service or turn.view.source) if turn.view and turn.lacks_messages else None,
    ]
    by_size = f"{counted(fixed_tokens, 'fixed token')} to {turn.model or 'an unknown model'}"
    sentences = [each for each in fixed_sentences if len(each) >= _MIN_NAME and not _NAMES_NOTHING.search(each)]
    sentences.sort(key=lambda each: not each[0].isalpha())  # prose reads better than a list's item
    return Traits([each.rstrip(".:") for each in sentences], list(filter(None, labels)) or [by_size], qualifiers)


def distinct_names(traits: Mapping[str, Traits]) -> dict[str, str]:
    """By workload id. No two are the same."""
    holders = Counter(option for each in traits.values() for option in {*each.sentences, *each.labels})
    best = {}
    for workload, each in traits.items():
        options = each.sentences or each.labels
        best[workload] = min(options, key=lambda option: holders[option])
    sentences = {name for workload, name in best.items() if traits[workload].sentences}
    names = {
        workload: _shortened(_from_difference(name, sentences)) if traits[workload].sentences else name
        for workload, name in best.items()
    }
    for name, count in Counter(names.values()).items():
        if count > 1:
            alike = [workload for workload in names if names[workload] == name]
            columns = zip(*(traits[each].qualifiers for each in alike), strict=False)
            telling = next((each for each in columns if all(each) and len(set(each)) == count), alike)
            names |= {workload: f"{name} ({qualifier})" for workload, qualifier in zip(alike, telling, strict=True)}
    return names


def _function_and_file(frame: str | None) -> tuple[str | None, str]:
    """`<module>` and `<lambda>` are no names."""
    place, _, function = (frame or "").rpartition(" in ")
    return function if function.isidentifier() else None, place.rpartition(":")[0]


def _by_tools(tools: Sequence[str]) -> str | None:
    more = f" and {len(tools) - _NAMED_TOOLS} more" if len(tools) > _NAMED_TOOLS else ""
    return f"agent with {', '.join(tools[:_NAMED_TOOLS])}{more}" if tools else None


def _from_difference(sentence: str, others: set[str]) -> str:
    """Drops an opening that another name has too, if it would fill a narrow row."""
    shared = max((common_ends(sentence, other)[0] for other in others - {sentence}), default=0)
    if shared < _IN_VIEW:
        return sentence
    start = sentence.find(" ", shared - _IN_VIEW // 2, shared) + 1
    return f"…{sentence[start or shared - _IN_VIEW // 2 :]}"


def _shortened(sentence: str) -> str:
    if len(sentence) <= _MAX_NAME:
        return sentence
    start = sentence[:_MAX_NAME]
    return (start.rpartition(" ")[0] or start).rstrip(",;:") + "…"
