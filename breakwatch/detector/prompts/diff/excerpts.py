"""The little of a change's two texts that a finding keeps."""

import re

from breakwatch.core.words import storable
from breakwatch.detector.prompts.diff.changes import Change
from breakwatch.detector.prompts.diff.patterns import common_ends

_MARGIN = 60
_MAX_EXCERPT = 240
_MAX_WORD = 40
_REST_OF_WORD = re.compile(rf"\w{{0,{_MAX_WORD}}}")


def excerpts_of(change: Change) -> tuple[str | None, str | None]:
    if change.old is None or change.new is None:
        return None, None
    if change.cause == "tools_changed" and change.offset is None:
        return _names(change.old, change.new), _names(change.new, change.old)
    return near_difference(change.old, change.new)


def near_difference(old: str, new: str) -> tuple[str, str]:
    """The lines that differ, or as many whole words of them as are near the first difference."""
    head, tail = common_ends(old, new)
    start = max(old.rfind("\n", 0, head) + 1, head - _MARGIN)
    start -= _word_length(old[max(0, start - _MAX_WORD) : start][::-1], 0)

    def excerpt(text: str) -> str:
        differs_to = len(text) - tail
        line_end = text.find("\n", differs_to)
        end = min(len(text) if line_end < 0 else line_end, differs_to + _MARGIN, start + _MAX_EXCERPT)
        return storable(text[start : end + _word_length(text, end)])

    return excerpt(old), excerpt(new)


def _word_length(text: str, start: int) -> int:
    return len(match[0]) if (match := _REST_OF_WORD.match(text, start)) else 0


def _names(these: str, those: str) -> str:
    """The tools that only `these` has, or all of them if only the order differs."""
    names, others = these.splitlines(), set(those.splitlines())
    return ", ".join(names if set(names) == others else [name for name in names if name not in others])[:_MAX_EXCERPT]
