"""The workloads in a store: their names, their totals and their templates."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

from breakwatch.analysis.plans import NO_PLAN, Plans
from breakwatch.analysis.store import Store
from breakwatch.core.agents import AGENTS
from breakwatch.core.exchange import Provenance
from breakwatch.core.words import counted
from breakwatch.detector import Opening, Section, Stretch, in_a_row, is_cut, tool_name
from breakwatch.providers import Role
from breakwatch.storage import Totals

_OPENINGS = 4  # that a template is drawn from
_MAX_TEXT = 400
_MAX_NAME = 60
_MIN_NAME = 16  # a shorter line is a heading or a tag
_GENERIC_TOKENS = 16  # so little system text is not the instructions
_NAMED_TOOLS = 2
_NAMES_NOTHING = re.compile(r"^[#<]|^x-anthropic-billing|helpful (AI )?assistant")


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
    model: str | None
    template: Template | None  # None if its content is damaged

    @property
    def provenance(self) -> Provenance:
        """Of its latest opening."""
        return self.template.opening.turn.provenance if self.template else Provenance()


def workloads_of(store: Store, limit: int | None = None, plans: Plans | None = None) -> list[Workload]:
    """Those whose plans save most come first, then those that lost most, and then the dearest."""

    def rank(workload: str, totals: Totals) -> tuple[float, ...]:
        saved = (plans or {}).get(workload, NO_PLAN).saved_usd
        return -saved, -totals.avoidable_usd, -totals.alarms, -totals.input_usd, -totals.input

    with store.snapshot():
        rows = [(key[0], totals) for key, totals in store.queries.totals_by("workload").items()]
        rows.sort(key=lambda row: (rank(*row), row[0]))
        return [workload_of(store, *row) for row in rows[:limit]]


def workload_of(store: Store, workload: str, totals: Totals) -> Workload:
    template = template_of(store, workload, totals.last_turn)
    if template is None:
        return Workload(workload, workload, totals, None, None)
    return Workload(workload, _name_of(template), totals, template.opening.turn.model, template)


def name_of(store: Store, workload: str, up_to: int) -> str:
    """As of the turn `up_to`."""
    template = template_of(store, workload, up_to)
    return _name_of(template) if template else workload


def matching(store: Store, wanted: str) -> list[Workload]:
    """By id or name, or failing that by part of a name."""
    if totals := store.queries.totals_by("workload").get((wanted,)):
        return [workload_of(store, wanted, totals)]
    alike = [each for each in workloads_of(store) if wanted.casefold() in each.name.casefold()]
    return [each for each in alike if each.name == wanted] or alike


def template_of(store: Store, workload: str, up_to: int) -> Template | None:
    with store.snapshot():
        turns = map(store.history.turn, store.queries.latest_openings(workload, _OPENINGS, up_to) or [up_to])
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


def _name_of(template: Template) -> str:
    """The user's tag, or the first sentence of the instructions, or what can be told without any text."""
    turn = template.opening.turn
    if turn.view and turn.context.client:
        return AGENTS[turn.context.client].title + (", sub-agents" if turn.context.agent else "")
    if name := turn.provenance.workload_tag or _first_sentence(template):
        return name
    if origin := turn.provenance.origin:
        place, _, function = origin.rpartition(" in ")
        return f"{function} in {place.rpartition(':')[0]}"
    if tools := sorted(
        tool_name(turn.layout, at)
        for at, role in enumerate(turn.layout.roles[: turn.layout.setup_end])
        if role == Role.TOOLS
    ):
        more = f" and {len(tools) - _NAMED_TOOLS} more" if len(tools) > _NAMED_TOOLS else ""
        return f"agent with {', '.join(tools[:_NAMED_TOOLS])}{more}"
    if turn.view and turn.lacks_messages:
        return turn.provenance.span or turn.provenance.service or turn.view.source
    fixed = sum(part.tokens for part in template.parts if part.is_fixed)
    return f"{counted(fixed, 'fixed token')} to {turn.model or 'an unknown model'}"


def _first_sentence(template: Template) -> str | None:
    opening = template.opening
    fixed = [part for part in template.parts if part.is_fixed and part.text and part.place != "tools"]
    blocks = [list(parts) for _, parts in groupby(fixed, key=lambda part: opening.block_at(part.start))]

    def rank(parts: list[Part]) -> tuple[bool, int]:
        tokens = sum(part.tokens for part in parts)
        is_instructions = parts[0].start < opening.setup_end and tokens > _GENERIC_TOKENS
        return is_instructions, -parts[0].start if is_instructions else tokens

    for part in max(blocks, key=rank, default=[]):
        text, start = part.text or "", 0
        for length in opening.lengths[part.start : part.end]:
            sentence, start = " ".join(text[start : start + length].split()), start + length
            if len(sentence) >= _MIN_NAME and not _NAMES_NOTHING.search(sentence):
                return sentence.rstrip(".:") if len(sentence) <= _MAX_NAME else _shortened(sentence)
    return None


def _shortened(sentence: str) -> str:
    start = sentence[:_MAX_NAME]
    return (start.rpartition(" ")[0] or start).rstrip(",;:") + "…"
