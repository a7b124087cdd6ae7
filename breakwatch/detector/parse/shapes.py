"""The *shapes* of a text: for each pattern, the text with that kind of difference taken out.

Two texts differ only in a clock if their `timestamp` shapes are equal. Hashes of the shapes therefore classify a change
even when the text is not kept. They are stored, so a shape's recipe may not change.
"""

import json
import re
import unicodedata
from collections.abc import Callable

from breakwatch.detector.hashes import shape_hash

_MAX_JSON_VALUES = 20

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_WORD = r"[^\W\d_]{3,12}\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|er|\.)?"
_WEEKDAY = (
    r"(?:mon|tues|wednes|thurs|fri|satur|sun)day|mon|tue|wed|thu|fri|sat|sun"
    r"|(?:mon|diens|donners|frei|sams|sonn)tag|mittwoch|(?:lun|mar|mercre|jeu|vendre|same)di|dimanche"
    r"|lunes|martes|miércoles|jueves|viernes|sábado|domingo"
)
_TIME = re.compile(
    rf"""(?<![0-9])(?:
        \d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}T? | \d{{1,2}}[-/.]\d{{1,2}}[-/.]\d{{4}} | \d{{1,2}}/\d{{1,2}}/\d{{2}}
      | \d{{1,2}}[:：]\d{{2}}(?:[:：]\d{{2}}(?:[.,]\d{{1,9}})?)?(?:\s?[ap]\.?m\b\.?)?(?:Z|[-+]\d{{2}}:?\d{{2}})?
      | \b\d{{1,2}}\s?[ap]m\b | \b\d{{1,2}}h\d{{2}}\b
      | \b20\d\d[01]\d[0-3]\d(?:[T_-]?[0-2]\d[0-5]\d(?:[0-5]\d)?Z?)?\b | \b[12][0-9]{{9}}(?:[0-9]{{3}}|\.\d{{1,9}})?\b
      | \d{{1,4}}\s?[年月日時时点分秒년월일시분초]
      | \b{_DAY}\s(?:de\s|of\s)?{_WORD},?\s(?:de\s)?(?:19|20)\d\d | \b{_MONTH}\s(?:{_DAY},?\s)?(?:19|20)\d\d
      | \b{_MONTH}\s{{1,2}}{_DAY}\b | \b{_DAY}\s{_MONTH}\b
    )(?![0-9](?<![T年月日時时点分년월일시분].))
    | \b(?:{_WEEKDAY})\b | 星期[一二三四五六日天] | [月火水木金土日]曜日 | 上午 | 下午 | 午前 | 午後""",
    re.IGNORECASE | re.VERBOSE,
)
_UUID = re.compile(r"(?<![0-9a-f])[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_PREFIXED_ID = re.compile(r"\b(?:(?:toolu|srvtoolu|tooluse|call|msg|req|resp|sess|rs|fc)_[\w-]{8,}|tmp\w{8}\b)")
_TOKEN = re.compile(r"[A-Za-z0-9]{5,}")
# A token is an id if it is hexadecimal ("3fa9c2", not "facade") or mixes letters and digits ("x7Kp2", not "utf8").
_HEX = re.compile(r"(?=.*\d)(?=.*[a-f])[0-9a-f]+|[a-f]{7,}|\d{9,}", re.IGNORECASE)
_MIXED = re.compile(r"[A-Za-z]\d+[A-Za-z]|\d[A-Za-z]+\d|\d[A-Za-z]{4}|^(?=.{16}).*\d")
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{32,}={0,2}")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_MASK_RUN = re.compile(r"\x00(?:[\s,]*\x00)+")
_PIECE = re.compile(r"[^\s,;|\[\]{}()\"']+|\S")
_LIST_NUMBER = re.compile(r"^\s{0,8}\d{1,3}[.)]\s", re.MULTILINE)
_ESCAPE = re.compile(r"\\{1,2}u([0-9a-fA-F]{4})|\\(/)")
_NUMBER_SPELLING = re.compile(r"(?<![\w.:-])\d{1,15}(?:\.\d{1,17})?(?:[eE][-+]?\d{1,3})?(?![\w:-]|\.\d)")
_INVISIBLE = re.compile("[\u200b-\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff\u00ad]")
_BLANK = re.compile(r"\s+|\\[nrt]")
_QUOTES = str.maketrans("‘’“”", "''\"\"")


def without_whitespace(text: str) -> str:
    return _BLANK.sub("", text)


def _encoding(text: str) -> str:
    text = _ESCAPE.sub(lambda match: match[2] or chr(int(match[1], 16)), text)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins escaped surrogate pairs
    text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).translate(_QUOTES)
    return without_whitespace(_NUMBER_SPELLING.sub(lambda match: repr(float(match[0])), text))


def _key_order(text: str) -> str:
    """Sorts the keys of each JSON object in the text."""
    pieces, done, start = [], 0, 0
    for _ in range(_MAX_JSON_VALUES):
        if (start := text.find("{", start)) < 0:
            break
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
            pieces += [text[done:start], json.dumps(value, sort_keys=True)]
            done = start = end
        except (ValueError, RecursionError):
            start += 1
    return "".join(pieces) + text[done:]


def _reordered(text: str) -> str:
    pieces = _PIECE.findall(_LIST_NUMBER.sub("", text.replace("\\n", "\n")))
    return " ".join(sorted(piece.rstrip(".") for piece in pieces))


def _timestamp(text: str) -> str:
    return _MASK_RUN.sub("\0", _TIME.sub("\0", text))


def _mask_token(match: re.Match[str]) -> str:
    return "\0" if _HEX.fullmatch(match[0]) or _MIXED.search(match[0][:64]) else match[0]


def _mask_base64(match: re.Match[str]) -> str:
    text = match[0]
    # Random base64 has capitals, and one character in 32 is a separator. A path or a snake_case name has more.
    return "\0" if text.lower() != text and sum(map(text.count, "/_-")) < len(text) / 12 else text


def _identifier(text: str) -> str:
    text = _BASE64.sub(_mask_base64, _PREFIXED_ID.sub("\0", _UUID.sub("\0", text)))
    return _TOKEN.sub(_mask_token, _timestamp(text))


def _counter(text: str) -> str:
    return _NUMBER.sub("\0", _identifier(text))


# Narrowest first. A later mask includes the earlier ones, so a clock beside an id is an `identifier`. Hashes of
# these are stored by position, so a new pattern goes at the end.
SHAPES: tuple[tuple[str, Callable[[str], str]], ...] = (
    ("whitespace", without_whitespace),
    ("encoding", _encoding),
    ("key_order", _key_order),
    ("reordered", _reordered),
    ("timestamp", _timestamp),
    ("identifier", _identifier),
    ("counter", _counter),
)


def shapes_of(text: str) -> tuple[int, ...]:
    return tuple(shape_hash(shape(text)) for _, shape in SHAPES)


def volatile_in(text: str) -> tuple[str, str] | None:
    """The pattern and the text of the first thing that looks like a clock or an id."""
    for match in _TIME.finditer(text):
        if re.search(r"\d{4}|\d:\d\d:\d", match[0]):
            return "timestamp", match[0]
    return ("identifier", found[0]) if (found := _UUID.search(text)) else None
