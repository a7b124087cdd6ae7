"""A word-level diff in bounded time: trim the ends, align lines, then align the words of the lines that differ."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from rich.text import Text

from breakwatch.core.words import visible
from breakwatch.detector import common_ends, hunks
from breakwatch.present.style import Palette

_LINE = re.compile(r"[^\n]{1,200}?(?:\n|[,.;] )|[^\n]{1,200}\n?|\n")  # also cuts JSON and prose that have no line ends
_WORD = re.compile(r"[A-Za-z0-9_À-ɏ]+|.", re.DOTALL)
_WORD_END = re.compile(r"[A-Za-z0-9_À-ɏ]{0,40}")
_MAX_PAIRS = 40_000_000  # past this, a stretch is shown as replaced whole
_MAX_REFINED = 40
_MAX_REFINED_CHARACTERS = 4000
_MAX_GROUPS = 20
_MAX_LINES = 24  # of one side of one group
_MAX_LINE = 600
_CONTEXT = 60
_BLANKS = str.maketrans({" ": "·", "\t": "→", "\r": "␍"})


class Edit(NamedTuple):
    old: range
    new: range


def edits_between(old: str, new: str) -> list[Edit]:
    if old == new:
        return []
    head, tail = common_ends(old, new)
    head -= _word_length(old[max(0, head - 40) : head][::-1])
    tail -= _word_length(old[len(old) - tail :])
    coarse = _align(old, new, Edit(range(head, len(old) - tail), range(head, len(new) - tail)), _LINE)
    edits = []
    for index, edit in enumerate(coarse):
        is_refined = index < _MAX_REFINED and max(map(len, edit)) <= _MAX_REFINED_CHARACTERS
        words = _align(old, new, edit, _WORD) if is_refined else [edit]
        # Unrelated texts share their blanks and little words, which is noise.
        is_rewrite = len(words) > 3 and sum(len(each.old) for each in words) > len(edit.old) * 0.6
        edits += [edit] if is_rewrite else words
    return edits


def _word_length(text: str) -> int:
    return len(match[0]) if (match := _WORD_END.match(text)) else 0


def _align(old: str, new: str, within: Edit, unit: re.Pattern[str]) -> list[Edit]:
    lines = (text.count("\n", part.start, part.stop) for text, part in zip((old, new), within, strict=True))
    if math.prod(lines) > _MAX_PAIRS:  # the check below, before paying to cut the texts up
        return [within]
    a, b = (unit.findall(text, part.start, part.stop) for text, part in zip((old, new), within, strict=True))
    if len(a) * len(b) > _MAX_PAIRS:
        return [within]
    at_a, at_b = (
        list(accumulate(map(len, units), initial=part.start)) for units, part in zip((a, b), within, strict=True)
    )
    return [Edit(range(at_a[x.start], at_a[x.stop]), range(at_b[y.start], at_b[y.stop])) for x, y in hunks(a, b)]


def diff_lines(old: str, new: str, palette: Palette, *, context: int = 1) -> list[Text]:
    """Each change as its old and new lines, with `context` unchanged lines around it."""
    groups = list(islice(_groups(old, edits_between(old, new)), _MAX_GROUPS + 1))
    lines: list[Text] = []
    shown_to = 0
    for index, group in enumerate(groups[:_MAX_GROUPS]):
        start, end = _line_start(old, group[0].old.start), _line_end(old, group[-1].old.stop)
        # Whole lines added or removed do not involve the line that follows.
        ends = [text[part.stop - 1 : part.stop] for text, part in zip((old, new), group[-1], strict=True)]
        if all(last == "\n" or part.stop == 0 for last, part in zip(ends, group[-1], strict=True)):
            end = group[-1].old.stop
        above = old[shown_to:start].split("\n")[:-1] if old[start - 1 : start] == "\n" else []
        if index and (len(above) > context or not above) and start > shown_to + 1:
            lines.append(Text("  …", palette.muted))
        lines += [_context_line(line, palette) for line in above[len(above) - min(context, len(above)) :]]
        before, after = group[0].old.start - start, end - group[-1].old.stop
        lines += _side(old, [edit.old for edit in group], before, after, "-", palette.bad)
        lines += _side(new, [edit.new for edit in group], before, after, "+", palette.good)
        shown_to = end + (old[end : end + 1] == "\n" and end > group[-1].old.stop)
    if len(groups) > _MAX_GROUPS:
        lines.append(Text("  … and more changes", palette.muted))
    elif groups and old[shown_to - 1 : shown_to] == "\n":
        lines += [_context_line(line, palette) for line in old[shown_to:].split("\n", context)[:context] if line]
    return lines


def _groups(old: str, edits: list[Edit]) -> Iterator[list[Edit]]:
    group: list[Edit] = []
    for edit in edits:
        between = old[group[-1].old.stop : edit.old.start] if group else ""
        if "\n" in between or len(between) > 2 * _CONTEXT:
            yield group
            group = []
        group.append(edit)
    if group:
        yield group


def _line_start(text: str, position: int) -> int:
    return max(text.rfind("\n", 0, position) + 1, position - _CONTEXT)


def _line_end(text: str, position: int) -> int:
    end = text.find("\n", position, position + _CONTEXT)
    return min(len(text), position + _CONTEXT) if end < 0 else end


def _context_line(line: str, palette: Palette) -> Text:
    return Text("  " + visible(line[: 2 * _CONTEXT]) + ("…" if len(line) > 2 * _CONTEXT else ""), palette.muted)


def _side(text: str, changed: Sequence[range], before: int, after: int, sign: str, colour: str) -> list[Text]:
    start, end = changed[0].start - before, changed[-1].stop + after
    if start >= end:
        return []
    whole, done = Text("…" if start > 0 and text[start - 1] != "\n" else ""), start
    for part in changed:
        whole.append(visible(text[done : part.start]))
        piece = text[part.start : min(part.stop, part.start + _MAX_LINES * _MAX_LINE)]
        piece = "\n".join(piece.split("\n", _MAX_LINES + 1)[: _MAX_LINES + 1])
        whole.append(_with_blanks_shown(piece), "bold reverse")
        done = part.stop
    whole.append(
        visible(text[done:end]) + ("…" if text[end : end + 1] not in ("", "\n") and text[end - 1] != "\n" else "")
    )
    lines = [
        Text(f"{sign} ", colour) + (line[:_MAX_LINE] + Text("…") if len(line) > _MAX_LINE else line)
        for line in whole.split("\n")[:_MAX_LINES]
    ]
    if (hidden := text.count("\n", start, end - 1) + 1 - _MAX_LINES) > 0:
        lines.append(Text(f"{sign} … and {hidden:,} more lines", colour))
    return lines


def _with_blanks_shown(piece: str) -> str:
    """Blanks at the ends of a change may be all there is to it. Those between its words are left to read as prose."""
    core = piece.strip(" \t\r\n")
    start = piece.index(core) if core else len(piece)
    lead, trail = (part.translate(_BLANKS).replace("\n", "↵\n") for part in (piece[:start], piece[start + len(core) :]))
    return lead + visible(core, keep="\n") + trail
