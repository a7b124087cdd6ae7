"""Estimates token counts without a tokenizer.

Byte-pair tokenizers give about one token to a word, more to long words, digits, punctuation and other scripts.
Counting those classes is far closer than bytes / 4 across prose, code and JSON, and takes a few passes in C.
Estimates only ever share out a reported count among blocks, or stand in where the provider reported none.
"""

from functools import lru_cache

from breakwatch.core.words import utf8


def _class_of(byte: int) -> str:
    character = chr(byte)
    if byte >= 0x80:
        return "u"
    if character.isalpha():
        return "a"
    if character.isdigit():
        return "0"
    return {"\n": "n", " ": " "}.get(character, ".")


_CLASSES = "".join(map(_class_of, range(256))).encode()
# A least-squares fit to SmolLM2's tokenizer on English prose, Markdown, Python and tool schemas. The weight of
# non-ASCII bytes is set lower, because hosted models have larger vocabularies.
_WEIGHTS = (
    (b" a", 0.92),
    (b".a", 1.8),
    (b"na", 1.8),
    (b"aaaaaaaa", 0.9),
    (b"0", 1.0),
    (b" 0", 1.1),
    (b".", 1.0),
    (b"..", -1.9),
    (b"n", 0.8),
    (b"u", 0.45),
)


def estimate_tokens(text: str) -> int:
    return _remembered_estimate(text) if len(text) in _REMEMBERED_LENGTHS else _estimate(text)


def _estimate(text: str) -> int:
    classes = b" " + utf8(text).translate(_CLASSES)
    return round(sum(classes.count(pattern) * weight for pattern, weight in _WEIGHTS))


# A message comes again without its marker, and a section beside one that has changed.
_remembered_estimate = lru_cache(128)(_estimate)
_REMEMBERED_LENGTHS = range(256, 16_384)
