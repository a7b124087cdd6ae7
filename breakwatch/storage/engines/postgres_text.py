"""Keeps any Unicode text in a database whose encoding is not UTF-8.

A character that the encoding lacks is stored as SUB, its code point in hexadecimal, and a semicolon. So is SUB itself.
Every other character is stored as it is, so other clients can read it.
"""

import re
from functools import lru_cache

_SUB = "\x1a"  # ASCII's control character for this purpose
_DOUBTFUL = re.compile(f"[{_SUB}\x80-\U0010ffff]")
_ESCAPE = re.compile(f"{_SUB}((?:10|[0-9a-f])?[0-9a-f]{{1,4}});")


def escape(text: str, codec: str) -> str:
    return text if codec == "utf-8" else _DOUBTFUL.sub(lambda found: _as_stored(found[0], codec), text)


def unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)


@lru_cache(maxsize=4096)
def _as_stored(character: str, codec: str) -> str:
    # Some codecs take a character and give back another: EUC-JP turns a yen sign into a backslash.
    survives = character.encode(codec, "replace").decode(codec, "replace") == character
    return character if survives and character != _SUB else f"{_SUB}{ord(character):x};"
