"""Splits a block's text into named sections, at Markdown headings, XML-style tags and the boundary."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from breakwatch.core.credentials import masked_json
from breakwatch.core.exchange import BOUNDARY, FOLD, ContentMode, SectionLabel
from breakwatch.core.words import storable
from breakwatch.detector.prompts.blocks import Block, Item
from breakwatch.detector.prompts.hashes import key_of, key_of_text
from breakwatch.detector.prompts.parse import names
from breakwatch.detector.prompts.parse.shapes import shapes_of
from breakwatch.detector.prompts.parse.tokens import estimate_tokens
from breakwatch.providers import DIALECTS, Kind, Part, Role, count

META = -1  # the `start` of the section that holds a block's other fields, such as a call's id

_MAX_NAME = 60
_MAX_SECTIONS = 500
_MAX_FOLDED = 100_000
_MAX_SHAPED_RESULT = 1024  # shapes are slow to make, and a long result that changes has simply been cleared or rerun
_TAG = r"[^\W\d][\w.:-]{0,40}"
_LANDMARK = re.compile(
    rf"^[ \t]{{0,3}}(?P<fence>```|~~~)"
    rf"|^[ ]{{0,3}}\#{{1,6}}[ \t]+(?P<heading>\S[^\r\n]*)"
    rf"|(?:^[ \t]{{0,8}}|(?<=>))<(?P<open>{_TAG})(?:[ \t][^<>\n]{{0,200}})?>"
    rf"|</(?P<close>{_TAG})(?: [\w -]{{1,40}})?>"
    rf"|(?P<boundary>{BOUNDARY})",
    re.MULTILINE,
)
_LANDMARK_SIGN = re.compile(rf"#|<|`(?=``)|~(?=~~)|{BOUNDARY}")
_MAX_INDENT = 8


class Section(msgspec.Struct, frozen=True, gc=False):
    name: str
    start: int  # in its block's text
    estimate: int
    exact: int  # hash of the text
    trimmed: int  # the same without blanks at the ends, which shift when a neighbour is added
    dynamic: bool = False  # after the boundary in its own block
    shapes: tuple[int, ...] = ()  # stand in for the text when it is not kept
    text: str | None = None

    @property
    def is_meta(self) -> bool:
        return self.start == META


class Source(NamedTuple):
    """An item as it was sent."""

    dialect: str
    field: str
    value: Any

    def parts(self) -> Iterable[Part]:
        if isinstance(fold := self.value, dict) and FOLD in fold:
            messages, tokens = min(count(fold.get("messages")) or 1, _MAX_FOLDED), count(fold.get("tokens")) or 0
            text = f"[{messages} unread messages {fold[FOLD]}]"
            return [Part(Role.USER, Kind.FOLD, text, name=str(messages), hidden_tokens=tokens)]
        return DIALECTS[self.dialect].fields[self.field](self.value)

    def masked(self) -> "Source":
        return Source(self.dialect, self.field, masked_json(self.value))


Outline = list[list[Section]]  # the sections of each of an item's blocks
Content = Source | Outline  # what is kept of an item: its JSON or, in `hashes` mode, its outline without text
Sections = Callable[[Item], Outline]


def outline_of(item: Item, content: Content | None, mode: ContentMode) -> Outline:
    """With no content, each block is one section."""
    if content is None:
        return [[Section("", 0, block.estimate, key_of(block.digest), key_of(block.digest))] for block in item.blocks]
    if not isinstance(content, Source):  # it may have been stored under a mode that kept more names
        return content if mode == "text" else list(map(partial(_with_kept_names, mode), item.blocks, content))
    pairs = zip([part for part in content.parts() if part.is_block], item.blocks, strict=True)
    if mode == "text":
        return [_sections_of(part, block.label) for part, block in pairs]
    return [_with_kept_names(mode, block, _without_text(part, block.label), part.text) for part, block in pairs]


def _sections_of(part: Part, label: SectionLabel | None) -> list[Section]:
    is_cut = part.kind == Kind.TEXT and label is None
    cuts = list(_cuts(part.text)) if is_cut else [(0, label.name if label else "", False)]
    ends = [start for start, _, _ in cuts[1:]] + [len(part.text)]
    sections = [
        _section(name, start, part.text[start:end], dynamic)
        for (start, name, dynamic), end in zip(cuts, ends, strict=True)
        if end > start
    ]
    return [*sections, _section("", META, part.meta, False)] if part.meta else sections


def _without_text(part: Part, label: SectionLabel | None) -> list[Section]:
    """In a message, a hash of the name is all that is left to pair sections by."""
    named = part.role == Role.SYSTEM
    shaped = part.kind != Kind.RESULT or len(part.text) <= _MAX_SHAPED_RESULT
    return [
        replace(
            section,
            name=section.name if named or not section.name else f"{key_of_text(section.name):x}",
            shapes=shapes_of(section.text or "") if shaped else (),
            text=None,
        )
        for section in _sections_of(part, label)
    ]


def _with_kept_names(mode: ContentMode, block: Block, sections: list[Section], text: str = "") -> list[Section]:
    """A label is the user's own name for a block, and is not taken from the prompt."""
    if block.role != Role.SYSTEM or block.label:
        return sections
    return [
        each if mode == "hashes" and names.is_title(each.name, text) else replace(each, name=names.veiled(each.name))
        for each in sections
    ]


def _section(name: str, start: int, text: str, dynamic: bool) -> Section:
    exact, trimmed = key_of_text(text), key_of_text(text.strip())
    return Section(name, start, estimate_tokens(text) if start != META else 1, exact, trimmed, dynamic, (), text)


def _cuts(text: str) -> Iterator[tuple[int, str, bool]]:
    """(start, name, dynamic) for each section. Blanks between sections stay with the earlier one."""
    start, name, dynamic = 0, "", False
    for number, (position, next_name, next_dynamic) in enumerate(_landmarks(text)):
        if number >= _MAX_SECTIONS and next_dynamic == dynamic:
            continue
        if not text[start:position].isspace() and position > start:
            yield start, name, dynamic
            start = position
        elif start:
            start = position
        name, dynamic = next_name, next_dynamic
    if not start or text[start:].strip():
        yield start, name, dynamic


def _matches(text: str) -> Iterator[re.Match[str]]:
    """As `_LANDMARK.finditer`, which tries every place and is twenty times as slow."""
    end = 0
    for sign in _LANDMARK_SIGN.finditer(text):
        if (position := sign.start()) >= end:
            line_start = text.rfind("\n", max(0, position - _MAX_INDENT - 1), position) + 1
            is_indented = end <= line_start >= position - _MAX_INDENT
            match = _LANDMARK.match(text, line_start) if is_indented else None
            if match := match or _LANDMARK.match(text, position):
                end = match.end()
                yield match


def _landmarks(text: str) -> Iterator[tuple[int, str, bool]]:
    marks = list(_matches(text))
    last_close = {mark["close"]: mark.start() for mark in marks if mark["close"]}
    fence, dynamic = None, False
    tags: list[str] = []
    headings = [""]  # the heading in force outside each open tag, and inside the innermost
    for mark in marks:
        position = mark.start()
        if mark["boundary"]:
            dynamic, headings, tags = True, [""], []
        elif mark["fence"]:
            fence = mark["fence"] if fence is None else None if fence == mark["fence"] else fence
            continue
        elif fence:
            continue
        elif mark["heading"]:
            headings[-1] = mark["heading"][:_MAX_NAME].rstrip("# \t")
        elif mark["open"] and len(tags) < 2 and last_close.get(mark["open"], -1) > position:
            tags.append(mark["open"])
            headings.append("")
        elif mark["close"] in tags:
            depth = tags.index(mark["close"])
            del tags[depth:], headings[depth + 1 :]
            position = mark.end()
        else:
            continue
        yield position, storable(" > ".join(filter(None, [*tags, headings[-1]]))), dynamic
