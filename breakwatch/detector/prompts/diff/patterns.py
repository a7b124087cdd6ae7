"""Names the narrowest kind of difference between two texts, by comparing their shapes."""

from collections.abc import Sequence

from rapidfuzz.distance import Postfix, Prefix

from breakwatch.detector.prompts.parse.shapes import SHAPES, shapes_of, without_whitespace

_CONTEXT = 100  # enough on each side of a change to hold the rest of its date or id
_SHORT_CHANGE, _LONG_CHANGE = 500, 4096  # characters
_MIN_SHARED_WORDS = 0.6


def pattern_of_shapes(old: Sequence[int], new: Sequence[int]) -> str:
    return next((name for (name, _), a, b in zip(SHAPES, old, new, strict=False) if a == b), "edited")


def pattern_of(old: str, new: str) -> str:
    head, tail = common_ends(old, new)
    start, spare = max(0, head - _CONTEXT), max(0, tail - _CONTEXT)
    near = old[start : len(old) - spare], new[start : len(new) - spare]
    if (length := max(map(len, near))) > _SHORT_CHANGE and not _may_have_a_pattern(*near):
        return "edited"
    if length > _LONG_CHANGE:
        return pattern_of_shapes(shapes_of(old), shapes_of(new))
    for name, shape in SHAPES:
        if name == "key_order" and sorted(without_whitespace(near[0])) != sorted(without_whitespace(near[1])):
            continue
        before, after = (old, new) if name == "key_order" else near
        if shape(before) == shape(after):
            return name
    return "edited"


def _may_have_a_pattern(old: str, new: str) -> bool:
    """It rules out unrelated texts cheaply. A shuffle or a change of form keeps the letters, and a clock the words."""
    if all(old.count(letter) == new.count(letter) for letter in "hlos"):  # none is in an escape or a number
        return True
    old_words, new_words = (set(filter(str.isalpha, each[:_LONG_CHANGE].split())) for each in (old, new))
    return (
        len(old_words & new_words) >= len(old_words | new_words) * _MIN_SHARED_WORDS or old.isascii() != new.isascii()
    )


def common_ends(old: str, new: str) -> tuple[int, int]:
    """How many characters the two share at the start and, after those, at the end."""
    head = Prefix.similarity(old, new)
    return head, min(Postfix.similarity(old, new), len(old) - head, len(new) - head)
