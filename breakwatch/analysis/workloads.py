"""The workloads in a store: their totals, their templates, and names that tell them apart."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise
from typing import NamedTuple

from breakwatch.analysis.store import Store
from breakwatch.core.agents import AGENTS
from breakwatch.core.exchange import Provenance
from breakwatch.core.words import counted
from breakwatch.detector import NO_PLAN, Opening, Plan, Section, Stretch, Turn, common_ends, in_a_row, is_cut, tool_name
from breakwatch.providers import Role
from breakwatch.storage import Totals

_OPENINGS = 4  # that a template is drawn from
_ONE_SHOT_SAMPLE = 8
_MAX_TEXT = 400
_MAX_SENTENCES = 50  # that are tried as a name for sending, since each is a search
_GENERIC_TOKENS = 16  # so little system text is not the instructions
_MAX_COMPARED = 100  # the busiest workloads. The names of the others end in their ids
_MAX_NAME = 60
_MIN_NAME = 16  # a shorter line is a heading or a tag
_IN_VIEW = 28  # characters of a name that a row shows at 80 columns
_NAMED_TOOLS = 2
_NAMES_NOTHING = re.compile(
    r"^[#<{\[]|^x-anthropic-billing|helpful (AI )?assistant|^Your (in|out)put fields|^In adhering to this structure"
    r"|^All interactions will be|^Output format|^Respond with the corresponding output"
    r"|^Use this format|^Put field tags|^Write string values literally"
)


class Part(NamedTuple):
    """Text in a row, in one block or in the tools, that is all fixed or all varies."""

    place: str
    is_fixed: bool
    tokens: int
    text: str | None  # how it starts in the latest request, if text was kept
    is_marked: bool  # a marker follows it
    start: int  # in the opening's pieces
    end: int


@dataclass(frozen=True, slots=True)
class Template:
    opening: Opening  # the latest
    sections: list[list[Section]]  # of each of its blocks
    requests: int  # that it was drawn from. With one, nothing is known to vary
    parts: list[Part] = field(default_factory=list)

    def text_of(self, start: int, end: int) -> str | None:
        """Of pieces that lie in one block, or the names of tools. None if no text was kept."""
        opening, position = self.opening, self.opening.block_at(start)
        block = opening.blocks[position].block
        if block.role == Role.TOOLS:
            return ", ".join(
                tool_name(opening.turn.layout, at) for at in range(position, opening.block_at(end - 1) + 1)
            )
        texts = [each.text for each in self.sections[position] if not each.is_meta]
        if not texts or None in texts:
            return None
        text, offset = "".join(filter(None, texts)), opening.offset_of(start)
        return text[offset : offset + sum(opening.lengths[start:end])] if is_cut(block) else text


@dataclass(frozen=True, slots=True)
class Workload:
    id: str
    name: str
    totals: Totals
    models: Sequence[str] = ()  # the busiest first
    template: Template | None = None  # None if its content is gone or damaged
    plan: Plan = NO_PLAN

    @property
    def provenance(self) -> Provenance:
        """Of its latest opening."""
        return self.template.opening.turn.provenance if self.template else Provenance()

    @property
    def best_usd(self) -> float | None:
        """The input bill less what its plan saves. None if no request has a price."""
        return self.totals.input_usd - self.plan.saved_usd if self.totals.input_usd else None


class Naming(NamedTuple):
    """What a workload could be named by, the best first."""

    sentences: Sequence[str]
    labels: Sequence[str]  # these need no text
    qualifiers: Sequence[str | None]  # added to a name that others have too


def workload_of(store: Store, workload: str, plan: Plan = NO_PLAN) -> Workload:
    totals, parts = store.totals_by("workload")[workload,], store.totals_by("workload", "model")
    turns = {model: part.turns for (name, model), part in parts.items() if name == workload and model}
    models, template = sorted(turns, key=lambda model: -turns[model]), template_of(store, workload, totals.last_turn)
    return Workload(workload, name_of(store, workload), totals, models, template, plan)


def name_of(store: Store, workload: str) -> str:
    """It is chosen among all the workloads in scope, so narrowing a report to one does not rename it."""
    whole = store.of_workload(None)

    def naming(workload: str, totals: Totals) -> Naming:
        """It is found again each time the workload doubles, because the first requests do not show what is fixed."""
        find = partial(_stored_naming, whole, workload, totals)
        return whole.remembered(("naming", workload), find, totals.turns.bit_length())

    def of_the_busiest() -> dict[str, str]:
        rows = sorted(whole.workloads.items(), key=lambda row: (-row[1].turns, row[0]))
        return distinct_names({row[0]: naming(*row) for row in rows[:_MAX_COMPARED]})

    with store.snapshot():
        if name := whole.remembered("names", of_the_busiest).get(workload):
            return name
        if (totals := whole.totals_by("workload").get((workload,))) is None:
            return workload
        return f"{distinct_names({workload: naming(workload, totals)})[workload]} ({workload})"


def is_one_shot(store: Store, workload: str) -> bool:
    """True if each of its latest requests opened a conversation of its own."""
    totals = store.workloads[workload]
    count = min(store.totals_by("workload", "duplicate").get((workload, 0), totals).turns, _ONE_SHOT_SAMPLE)
    openings = store.queries.latest_openings(workload, count, totals.last_turn)
    return len(openings) == count > 1 and all(row.turns == 1 for each in openings for row in store.queries.thread(each))


def matching(store: Store, wanted: str) -> dict[str, str]:
    """The ids and names of the workloads that have this id or name, or failing that this part of a name."""
    if wanted in store.workloads:
        return {wanted: wanted}
    names = {workload: name_of(store, workload) for workload in store.workloads}
    alike = {workload: name for workload, name in names.items() if wanted.casefold() in name.casefold()}
    return {workload: name for workload, name in alike.items() if name == wanted} or alike


def template_of(store: Store, workload: str, up_to: int) -> Template | None:
    return store.remembered(("template", workload), partial(_template_up_to, store, workload, up_to), up_to)


def _template_up_to(store: Store, workload: str, up_to: int) -> Template | None:
    with store.snapshot():
        turns = list(map(store.turn_in_scope, store.queries.latest_openings(workload, _OPENINGS, up_to)))
        if not any(turns):
            turns = [store.history.turn(up_to)]
        if not (openings := [Opening(turn, store.texts) for turn in turns if turn]):
            return None
        latest, *earlier = openings
        template = Template(latest, [store.sections(each.item)[each.rank] for each in latest.blocks], len(openings))
        template.parts.extend(part for each in in_a_row(latest, earlier).stretches for part in _parts(template, each))
        return template


def _parts(template: Template, stretch: Stretch) -> Iterator[Part]:
    """Cut where a block ends, except between two tools."""
    opening, layout = template.opening, template.opening.turn.layout
    inner = [at for at in opening.starts[layout.tools_end :] if stretch.start < at < stretch.end]
    for start, end in pairwise(sorted({stretch.start, *inner, stretch.end})):
        first, last = opening.block_at(start), opening.block_at(end - 1)
        place = "tools" if first < layout.tools_end else opening.blocks[first].path or ""
        is_marked = end == opening.starts[last + 1] and last + 1 in layout.markers
        tokens, text = opening.turn.tokens(round(sum(opening.sizes[start:end]))), template.text_of(start, end)
        yield Part(place, stretch.is_fixed, tokens, text and text[:_MAX_TEXT], is_marked, start, end)


def _stored_naming(store: Store, workload: str, totals: Totals) -> Naming:
    if (template := template_of(store, workload, totals.last_turn)) is None:
        latest = store.queries.turn(totals.last_turn)
        tag = latest and store.quotes != "none" and latest.verdict.tags.get("workload")
        return Naming((), [tag or (latest and latest.verdict.origin) or workload], ())
    turn, sentences = template.opening.turn, list(_fixed_sentences(template))
    tools = [
        tool_name(turn.layout, at)
        for at, role in enumerate(turn.layout.roles[: turn.layout.setup_end])
        if role == Role.TOOLS
    ]
    if store.quotes == "none":
        turn, sentences, tools = turn.but(provenance=turn.provenance._replace(tags={})), [], []
    elif store.quotes == "own":
        own = store.own_text(workload)
        sentences = list(filter(own.has_sentence, sentences[:_MAX_SENTENCES]))
        tools = [name for name in tools if own.has_section(f"tools > {name}")]
    return naming_of(turn, sentences, sorted(tools), sum(part.tokens for part in template.parts if part.is_fixed))


def _fixed_sentences(template: Template) -> Iterator[str]:
    """The instructions come first, and then the longest block."""
    opening = template.opening
    fixed = [part for part in template.parts if part.is_fixed and part.text and part.place != "tools"]
    blocks = [list(parts) for _, parts in groupby(fixed, key=lambda part: opening.block_at(part.start))]

    def rank(parts: list[Part]) -> tuple[bool, int]:
        tokens = sum(part.tokens for part in parts)
        is_instructions = parts[0].start < opening.setup_end and tokens > _GENERIC_TOKENS
        return is_instructions, -parts[0].start if is_instructions else tokens

    for part in (part for parts in sorted(blocks, key=rank, reverse=True) for part in parts):
        text, start = template.text_of(part.start, part.end) or "", 0
        for length in opening.lengths[part.start : part.end]:
            yield " ".join(text[start : start + length].split())
            start += length


def naming_of(turn: Turn, fixed_sentences: Sequence[str], tools: Sequence[str], fixed_tokens: int) -> Naming:
    given = turn.provenance
    function, file = _function_and_file(given.origin)
    library_function, library_file = _function_and_file(given.library_frame)
    qualifiers = turn.model, given.service, function, library_function
    if turn.view and turn.context.client:
        return Naming(
            (), [AGENTS[turn.context.client].title + (", sub-agents" if turn.context.agent else "")], qualifiers
        )
    if given.workload_tag:
        return Naming((), [given.workload_tag], qualifiers)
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
    return Naming([each.rstrip(".:") for each in sentences], list(filter(None, labels)) or [by_size], qualifiers)


def distinct_names(namings: Mapping[str, Naming]) -> dict[str, str]:
    """By workload id. No two are the same."""
    holders = Counter(option for each in namings.values() for option in {*each.sentences, *each.labels})
    best = {}
    for workload, each in namings.items():
        options = each.sentences or each.labels
        best[workload] = min(options, key=lambda option: holders[option])
    sentences = {name for workload, name in best.items() if namings[workload].sentences}
    names = {
        workload: _shortened(_from_difference(name, sentences)) if namings[workload].sentences else name
        for workload, name in best.items()
    }
    for name, count in Counter(names.values()).items():
        if count > 1:
            alike = [workload for workload in names if names[workload] == name]
            columns = zip(*(namings[each].qualifiers for each in alike), strict=False)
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
