"""Which names from a prompt are kept where its text is not.

Any line of a pasted file that starts with "# " looks like a heading, so a heading may be someone's comment. One that is
not kept is *veiled*: a hash stands for it, by which two prompts' sections are still paired.
"""

import re

from breakwatch.detector.prompts.hashes import key_of_text

_VEILED = re.compile(r"#[0-9a-f]{16}")
_TAG = re.compile(r"[^\W\d]{1,20}(?:[-_][^\W\d]{1,20}){0,3}")
_NUMBERING = re.compile(r"^\d{1,2}[.)] | \d{1,2}$")
_WORD = re.compile(r"[^\W\d_]{1,20}(?:['’/-][^\W\d_]{1,20})?,?|&")
_NAMES_A_SECRET = re.compile(r"pass(?:w|ph|code)|pwd|secret|credential|token\b|key\b|\bpin\b|login", re.IGNORECASE)
_MAX_TITLE_WORDS, _MAX_TITLE_CHARACTERS = 5, 40


def veiled(name: str) -> str:
    return name if not name or is_veiled(name) else f"#{key_of_text(name):016x}"


def is_veiled(name: str) -> bool:
    return bool(_VEILED.fullmatch(name))


def is_title(name: str, text: str = "") -> bool:
    """A section's name is the tags that it lies in, and then its heading. The block's `text` tells the two apart."""
    *tags, last = name.split(" > ")
    is_tag = _TAG.fullmatch(last) and _has_usual_case(last) and f"# {last}" not in text
    return all(map(_TAG.fullmatch, tags)) and bool(is_tag or _is_short_title(last))


def _is_short_title(heading: str) -> bool:
    """A few plain words that start with a capital. A comment has a value, a colon, a full stop or a small letter."""
    words = _NUMBERING.sub("", heading).split(" ")
    return (
        len(words) <= _MAX_TITLE_WORDS
        and len(heading) <= _MAX_TITLE_CHARACTERS
        and not words[0][:1].islower()
        and all(_WORD.fullmatch(word) and _has_usual_case(word) for word in words)
        and not _NAMES_A_SECRET.search(heading)
    )


def _has_usual_case(word: str) -> bool:
    """A random key mixes its cases."""
    return word.isupper() or word.istitle() or word[1:] == word[1:].lower()
