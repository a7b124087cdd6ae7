"""Decides which of a prompt's text may leave the machine, and describes the rest by its kind and size.

A program's *own* text is what it sends whoever its user is. The evidence is a few *witnesses*: openings of one
workload, spread over its history and its tenants. Text is the program's own only if every witness has it. One
conversation does not show what varies, and one tenant's requests do not show what belongs to that tenant.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from breakwatch.core.credentials import MASK_START
from breakwatch.core.exchange import TENANT
from breakwatch.core.verdict import Finding, without_numbers
from breakwatch.core.words import counted
from breakwatch.detector.memos import lazy
from breakwatch.detector.prompts.diff.changes import PlacedSection, is_named_by_place, sections_at
from breakwatch.detector.prompts.parse.names import is_title
from breakwatch.detector.prompts.parse.sections import Sections
from breakwatch.detector.prompts.parse.shapes import clocks_and_ids
from breakwatch.detector.prompts.parse.turn import Turn

_WITNESSES_FOR_SETUP = 2
_WITNESSES_FOR_MESSAGES = 3  # two users may well ask the same
_MAX_BLOCKS, _MAX_CHARACTERS = 400, 300_000  # of a witness that are read
# Words in a row. Fewer may recur by chance. A colon counts as one, so that a label at a line's start is enough.
_MIN_RUN, _MIN_RUN_AT_LINE_START = 4, 2
_ADDRESS = r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+"
_WORD = re.compile(rf"{_ADDRESS}|\*{{3}}[\w*]*|\w+|[\n:=]")
_KINDS = {
    "e-mail address": re.compile(_ADDRESS),
    "credential": re.compile(r"(?:\w+[-_.])*\*{3}[\w*\s]*"),
    "number": re.compile(r"[\d.,]+"),
}
_TIME_OF_DAY = re.compile(r"\d[:：h]\d\d")
_EPOCH_FROM, _DAY = 10**9, timedelta(days=1)
_YEAR = re.compile(r"(?<!\d)(?:19|20)\d\d(?!\d)")
# The values of these are picked from a provider's list. Any other, such as a routing key, may name a customer.
_CHOICES = "model effort thinking image speed verbosity service_tier upstream anthropic-beta cache_control".split()


class OwnText:
    def __init__(self, witnesses: Sequence[Turn], sections: Sections, *, keeps_text: bool = True) -> None:
        """Without `keeps_text` it knows only names, and takes little memory."""
        tenants = {turn.provenance.tags.get(TENANT) for turn in witnesses} - {None}
        distinct = {turn.layout.digests_of(0, turn.layout.end): turn for turn in witnesses}
        witnesses = [] if len(tenants) == 1 else list(distinct.values())
        placed = [_sections_of(turn, sections, len(witnesses) >= _WITNESSES_FOR_MESSAGES) for turn in witnesses]
        is_enough = len(witnesses) >= _WITNESSES_FOR_SETUP
        named = [
            {part.name for part in found if "@" not in part.name and (is_enough or _is_title(part))} for found in placed
        ]
        shared = set.intersection(*named) if named else set()
        self._may_have_tenants = bool(tenants) or not witnesses
        self._names = shared | set(map(without_numbers, shared))
        self._placed = placed if is_enough and keeps_text else [[]]

    @lazy
    def _texts(self) -> list[str]:
        """Each witness as its words, with a blank on both sides of each."""
        texts = ("\n".join(placed.section.text or "" for placed in found) for found in self._placed)
        return [_spaced(["\n", *_WORD.findall(text[:_MAX_CHARACTERS])]) for text in texts]

    def has_section(self, name: str) -> bool:
        """A tool's name is written by a programmer, so it is private only where tenants may have tools of their own."""
        is_free_tool = name.startswith("tools > ") and not self._may_have_tenants
        return is_named_by_place(name) or is_free_tool or name in self._names

    def section(self, name: str) -> str:
        part, _, own_name = name.partition(" > ")
        kind = "name" if part == "tools" else "heading"
        return name if self.has_section(name) else f"{part} > {_described(own_name, kind)}"

    def section_of(self, finding: Finding) -> str | None:
        """For a log, a span or an annotation. In a message, the position says more than the heading."""
        if finding.zone == "history" and " > " in (finding.section or ""):
            return (finding.path or "messages").partition(".")[0]
        return finding.section and self.section(finding.section)

    def finding(self, finding: Finding, sent: datetime | None) -> Finding:
        """The finding as it may leave the machine. `sent` is its request's time."""
        old, new = finding.before, finding.after
        if _quotes_the_request(finding):
            old, new = self._half(finding, old, new, sent), self._half(finding, new, old, sent)
        section = finding.section and self.section(finding.section)
        return replace(finding, section=section, before=old, after=new)

    def _half(self, finding: Finding, text: str | None, other: str | None, sent: datetime | None) -> str | None:
        if not text or text == "(default)":
            return text
        if finding.cause == "tools_changed" and finding.offset is None:
            return self._tools(text)
        is_clock = finding.pattern in ("timestamp", "identifier") or finding.cause == "marker_misplaced"
        return self._quoted(text, clocks_unlike=other if is_clock else None, sent=sent)

    def passage(self, text: str, place: str) -> str:
        """For a part of a template, which lists the tools by their names."""
        return self._tools(text) if place == "tools" else self._quoted(text)

    def _tools(self, names: str) -> str:
        """For a list with commas."""
        return ", ".join(self.section(f"tools > {name}").removeprefix("tools > ") for name in names.split(", ") if name)

    def has_sentence(self, sentence: str) -> bool:
        return self._has(_WORD.findall(sentence))

    def _quoted(self, text: str, *, clocks_unlike: str | None = None, sent: datetime | None = None) -> str:
        """The clocks and ids that `clocks_unlike` does not have are quoted too. `sent` is the request's time."""
        pieces, done = [], 0
        for start, end, is_id in clocks_and_ids(text) if clocks_unlike is not None else ():
            if (value := text[start:end]) not in (clocks_unlike or "") and (is_id or _is_clock(value, sent)):
                pieces += [*self._pieces(text[done:start], starts_line=not done), value]
                done = end
        return "".join([*pieces, *self._pieces(text[done:], starts_line=not done)])

    def _pieces(self, text: str, *, starts_line: bool) -> Iterator[str]:
        words = list(_WORD.finditer(text))
        done, at, hidden = 0, 0, list[re.Match[str]]()
        while at <= len(words):
            is_line_start = words[at - 1][0] == "\n" if at else starts_line
            count = self._own_run([word[0] for word in words[at:]], is_line_start=is_line_start)
            if at < len(words) and not count and words[at][0] != "\n":
                hidden.append(words[at])
            elif hidden:
                start, end = hidden[0].start(), hidden[-1].end()
                yield from (text[done:start], _described(text[start:end]))
                done, hidden = end, []
            at += count or 1
        yield text[done:]

    def _own_run(self, words: list[str], *, is_line_start: bool) -> int:
        """How many of the first words are own, if that is enough to be sure of it."""

        def longest(start: list[str]) -> int:
            return next((at for at in range(len(words)) if not self._has([*start, *words[: at + 1]])), len(words))

        if (count := longest([])) >= _MIN_RUN:
            return count
        return count if is_line_start and (count := longest(["\n"])) >= _MIN_RUN_AT_LINE_START else 0

    def _has(self, words: list[str]) -> bool:
        run = _spaced(words)
        return "@" not in run and MASK_START not in run and all(run in text for text in self._texts)


def _quotes_the_request(finding: Finding) -> bool:
    """Other findings hold our own words, such as "idle 7m"."""
    is_of_text = finding.pattern or finding.cause.endswith(("_changed", "_misplaced"))
    return bool(is_of_text) and finding.section not in _CHOICES


def _sections_of(turn: Turn, sections: Sections, has_messages: bool) -> list[PlacedSection]:
    end = min(_MAX_BLOCKS, turn.layout.end if has_messages else turn.layout.setup_end)
    return [placed for at in range(end) for placed in sections_at(turn.layout, at, sections)]


def _is_title(placed: PlacedSection) -> bool:
    """With a single witness, a name must also read as a title that names nobody, which a later capital might."""
    name = placed.section.name
    names_nobody = all(word.islower() or word == "&" for word in name.rpartition(" > ")[2].split()[1:])
    return placed.placed.block.label is not None or (names_nobody and is_title(name, placed.section.text or ""))


def _spaced(words: list[str]) -> str:
    return f" {' '.join(words)} "


def _is_clock(value: str, sent: datetime | None) -> bool:
    """A date from another day may be a birthday or an appointment, and ten digits may be a telephone number."""
    numbers = list(map(int, re.findall(r"\d+", value)))
    if _TIME_OF_DAY.search(value):
        return sent is None or all(abs(int(year) - sent.year) <= 1 for year in _YEAR.findall(value))
    if sent is None or not numbers:
        return False
    if numbers[0] > _EPOCH_FROM:
        return abs(int(str(numbers[0])[:10]) - sent.timestamp()) < _DAY.total_seconds()
    return any({day.year, day.day} <= set(numbers) for day in (sent - _DAY, sent, sent + _DAY))


def _described(text: str, kind: str | None = None) -> str:
    kinds = (name for name, pattern in _KINDS.items() if pattern.fullmatch(text))
    is_value = [found[:2] for found in clocks_and_ids(text)] == [(0, len(text))]
    return f"[{kind or next(kinds, 'date or id' if is_value else 'text')}, {counted(len(text), 'character')}]"
