"""The workloads in a store: their names, their totals and their templates."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

from breakwatch.analysis.store import Store
from breakwatch.core.words import counted
from breakwatch.detector import Opening, Stretch, in_a_row, is_cut
from breakwatch.providers import Role
from breakwatch.storage import Totals

_OPENINGS = 4  # that a template is drawn from
_MAX_TEXT = 400
_MAX_NAME = 60
_MIN_NAME = 16  # a shorter line is a heading or a tag
_GENERIC_TOKENS = 16  # "You are a helpful assistant." names nothing
_NAMED_TOOLS = 2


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
    parts: list[Part]
    requests: int  # that it was drawn from. With one, nothing is known to vary


@dataclass(frozen=True, slots=True)
class Workload:
    id: str
    name: str
    totals: Totals
    model: str | None
    template: Template | None  # None if its content is damaged


def workloads_of(store: Store, limit: int | None = None) -> list[Workload]:
    """Those that lost most come first, and then the dearest."""
    with store.snapshot():
        rows = [(key[0], totals) for key, totals in store.queries.totals_by("workload").items()]
        rows.sort(key=lambda row: (-row[1].avoidable_usd, -row[1].alarms, -row[1].input_usd, -row[1].input, row[0]))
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
        stretches = in_a_row(latest, earlier).stretches
        return Template(latest, [part for each in stretches for part in _parts(store, latest, each)], len(openings))


def _parts(store: Store, opening: Opening, stretch: Stretch) -> Iterator[Part]:
    """Cut where a block ends, except between two tools."""
    layout = opening.turn.layout
    inner = [at for position, at in enumerate(opening.starts) if position >= layout.tools_end]
    for start, end in pairwise(sorted({*stretch[:2], *(at for at in inner if stretch.start < at < stretch.end)})):
        first, last = opening.block_at(start), opening.block_at(end - 1)
        placed = opening.blocks[first]
        place, text = placed.path or "", text_between(store, opening, start, end)
        if placed.block.role == Role.TOOLS:
            place, text = "tools", ", ".join(each.block.name for each in opening.blocks[first : last + 1])
        is_marked = end == opening.starts[last + 1] and last + 1 in layout.markers
        tokens = opening.turn.tokens(round(sum(opening.sizes[start:end])))
        yield Part(place, stretch.is_fixed, tokens, text and text[:_MAX_TEXT], is_marked, start, end)


def text_between(store: Store, opening: Opening, start: int, end: int) -> str | None:
    """Of pieces that lie in one block."""
    placed = opening.blocks[opening.block_at(start)]
    sections = [each for each in store.sections(placed.item)[placed.rank] if not each.is_meta]
    if not sections or any(each.text is None for each in sections):
        return None
    text = "".join(each.text or "" for each in sections)
    offset = opening.offset_of(start)
    return text[offset : offset + sum(opening.lengths[start:end])] if is_cut(placed.block) else text


def _name_of(template: Template) -> str:
    """The user's tag, or the first sentence of the instructions, or what can be told without any text."""
    turn = template.opening.turn
    if name := turn.provenance.workload_tag or _first_sentence(template):
        return name
    if tools := sorted(template.opening.tool_names):
        more = f" and {len(tools) - _NAMED_TOOLS} more" if len(tools) > _NAMED_TOOLS else ""
        return f"agent with {', '.join(tools[:_NAMED_TOOLS])}{more}"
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

    for part in sorted(max(blocks, key=rank, default=[]), key=lambda part: part.tokens <= _GENERIC_TOKENS):
        text, start = part.text or "", 0
        for length in opening.lengths[part.start : part.end]:
            sentence, start = " ".join(text[start : start + length].split()), start + length
            if len(sentence) >= _MIN_NAME and not sentence.startswith(("#", "<")):
                return sentence.rstrip(".:") if len(sentence) <= _MAX_NAME else _shortened(sentence)
    return None


def _shortened(sentence: str) -> str:
    start = sentence[:_MAX_NAME]
    return (start.rpartition(" ")[0] or start).rstrip(",;:") + "…"
