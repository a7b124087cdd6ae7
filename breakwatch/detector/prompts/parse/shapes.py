"""The *shapes* of a text: for each pattern, the text with that kind of difference taken out.

Two texts differ only in a clock if their `timestamp` shapes are equal. Hashes of the shapes therefore classify a change
even when the text is not kept. They are stored, so a shape's recipe may not change.

A pattern that is tried at every place is slow. So each begins with a cheap test that most places fail, and a long text
is shaped in chunks, which are remembered. Neither changes a shape, unless the text has over `_MAX_CHUNKS`.
"""

import json
import re
import unicodedata
import zlib
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache
from typing import NamedTuple

from breakwatch.core.words import utf8
from breakwatch.detector.prompts.hashes import shape_hash

_MAX_JSON_VALUES = 20
_MIN_CHUNK = 2048  # characters
_MAX_REMEMBERED_CHUNK = 8192
_REMEMBERED_CHUNKS = 256
_MAX_CHUNKS = 48  # in a longer text, only those at its two ends are searched for clocks, ids and the like
_CUT_ODDS = 16  # one in this many of the places where a chunk may end
_MAY_CUT = re.compile(r"\s(?<=\D{25})(?=\D{24})")  # no date or numbered line reaches across it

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
# Where a time can start: at a digit, a month, a weekday, or a word for a part of the day.
_TIME_STARTS = re.compile(
    r"[\djfmasondtwlv星月火水木金土日上下午](?:(?<=\d)(?<![0-9].)|(?<=[星月火水木金土日上下午])|(?<!\w.)(?=..)(?:"
    r"(?<=j)(?:an|u[nle]|eu)|(?<=f)(?:eb|r[ie])|(?<=m)(?:a[ry]|on|i[té]|er)|(?<=a)(?:pr|ug)|(?<=s)(?:ep|a[tm]|un|on|áb)"
    r"|(?<=o)ct|(?<=n)ov|(?<=d)(?:ec|i[em]|o[nm])|(?<=t)(?:ue|hu)|(?<=w)ed|(?<=l)un|(?<=v)(?:en|ie)))",
    re.IGNORECASE,
)
_ZONE = re.compile(r"(?<=\d )(?:UTC|GMT|[A-Z]{1,2}[SDE]T)\b")
_UUID_SIGN = re.compile(r"-[0-9a-fA-F]{4}-")
_UUID = re.compile(r"(?<![0-9a-f])[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_PREFIXED_ID_SIGN = re.compile(r"_(?<=u_|e_|l_|g_|q_|p_|s_|c_)[\w-]{8}")
_PREFIXED_ID = re.compile(r"\b(?:(?:toolu|srvtoolu|tooluse|call|msg|req|resp|sess|rs|fc)_[\w-]{8,}|tmp\w{8}\b)")
_TOKEN = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*+[0-9]|[A-Fa-f]{7})[A-Za-z0-9]{5,}")
# A token is an id if it is hexadecimal ("3fa9c2", not "facade") or mixes letters and digits ("x7Kp2", not "utf8").
_HEX = re.compile(r"(?=.*\d)(?=.*[a-f])[0-9a-f]+|[a-f]{7,}|\d{9,}", re.IGNORECASE)
_HEX_ID = re.compile(r"(?<![\w*])(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{6,32}(?![\w@])")
_MIXED = re.compile(r"[A-Za-z]\d+[A-Za-z]|\d[A-Za-z]+\d|\d[A-Za-z]{4}|^(?=.{16}).*\d")
_BASE64 = re.compile(r"[A-Za-z0-9+/_-](?<![A-Za-z0-9+/_-].)[A-Za-z0-9+/_-]{31,}={0,2}")
_NUMBER = re.compile(r"\d\d*(?:[.,]\d+)*")
_MASK_RUN = re.compile(r"\x00(?:[\s,]*\x00)+")
_PIECE = re.compile(r"[^\s,;|\[\]{}()\"']+|\S")
_LIST_NUMBER = re.compile(r"^\s{0,8}\d{1,3}[.)]\s", re.MULTILINE)
_GIST_TOKEN = re.compile(r"\w+|[{}\[\],:\n]")
_ESCAPE = re.compile(r"\\{1,2}u([0-9a-fA-F]{4})|\\(/)")
_NUMBER_SPELLING = re.compile(r"\d(?<![\w.:-].)\d{0,14}(?:\.\d{1,17})?(?:[eE][-+]?\d{1,3})?(?![\w:-]|\.\d)")
_INVISIBLE = re.compile("[\u200b-\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff\u00ad]")
_ESCAPED_BLANK = re.compile(r"\\[nrt]")
_QUOTES = str.maketrans("‘’“”", "''\"\"")


def without_whitespace(text: str) -> str:
    return "".join(_ESCAPED_BLANK.sub("", text).split())


def _encoding(text: str) -> str:
    text = _ESCAPE.sub(lambda match: match[2] or chr(int(match[1], 16)), text)
    if not text.isascii():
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
    return " ".join(sorted([piece.rstrip(".") for piece in pieces]))


def _timestamp(text: str) -> str:
    kept, done = [], 0
    for start in _TIME_STARTS.finditer(text):
        if start.start() >= done and (match := _TIME.match(text, start.start())):
            kept.append(text[done : match.start()])
            done = match.end()
    return _MASK_RUN.sub("\0", "\0".join([*kept, text[done:]]))


def _mask_token(match: re.Match[str]) -> str:
    return "\0" if _HEX.fullmatch(match[0]) or _MIXED.search(match[0][:64]) else match[0]


def _mask_base64(match: re.Match[str]) -> str:
    text = match[0]
    # Random base64 has capitals, and one character in 32 is a separator. A path or a snake_case name has more.
    return "\0" if text.lower() != text and sum(map(text.count, "/_-")) < len(text) / 12 else text


def _without_long_ids(text: str) -> str:
    if _UUID_SIGN.search(text):
        text = _UUID.sub("\0", text)
    if "tmp" in text or _PREFIXED_ID_SIGN.search(text):
        text = _PREFIXED_ID.sub("\0", text)
    return _BASE64.sub(_mask_base64, text)


def _identifier(text: str) -> str:
    return _TOKEN.sub(_mask_token, _timestamp(_without_long_ids(text)))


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


class _Shaped(NamedTuple):
    """The shapes of one chunk that can be joined to those of the next."""

    whitespace: str
    encoding: str
    reordered: str
    timestamp: str
    identifier: str
    counter: str


def shapes_of(text: str) -> tuple[int, ...]:
    chunks = list(_chunks(text))
    middle = range(_MAX_CHUNKS // 2, len(chunks) - _MAX_CHUNKS // 2)
    shaped = [_unsearched(chunk) if index in middle else _searched(chunk) for index, chunk in enumerate(chunks)]
    shapes = {name: "".join(parts) for name, parts in zip(_Shaped._fields, zip(*shaped, strict=True), strict=True)}
    if len(chunks) > 1 and not middle:
        shapes["reordered"] = " ".join(sorted(" ".join(each.reordered for each in shaped).split(" ")))
    shapes["key_order"] = _key_order(text)
    return tuple(shape_hash(shapes[name]) for name, _ in SHAPES)


def _chunks(text: str) -> Iterator[str]:
    """The text picks the cuts, so an edit leaves the other chunks as they were."""
    start = 0
    while len(text) - start > _MIN_CHUNK * 2:
        places = (match.end() for match in _MAY_CUT.finditer(text, start + _MIN_CHUNK))
        if (end := next((at for at in places if not zlib.crc32(utf8(text[at - 24 : at])) % _CUT_ODDS), None)) is None:
            break
        yield text[start:end]
        start = end
    yield text[start:]


def _shape(chunk: str) -> _Shaped:
    timestamp, without_ids = _timestamp(chunk), _without_long_ids(chunk)
    identifier = _TOKEN.sub(_mask_token, timestamp if without_ids == chunk else _timestamp(without_ids))
    counter = _NUMBER.sub("\0", identifier)
    return _Shaped(without_whitespace(chunk), _encoding(chunk), _reordered(chunk), timestamp, identifier, counter)


_remembered_shape = lru_cache(_REMEMBERED_CHUNKS)(_shape)


def _searched(chunk: str) -> _Shaped:
    return _remembered_shape(chunk) if len(chunk) <= _MAX_REMEMBERED_CHUNK else _shape(chunk)


def _unsearched(chunk: str) -> _Shaped:
    compact = without_whitespace(chunk)
    return _Shaped(compact, compact, chunk, chunk, chunk, chunk)


def gist_of(text: str) -> int:
    """The same for two texts whose lines, lists or JSON members differ only in order. It is never stored.

    It is stricter than the `reordered` shape, because an edit will send one such text in place of the other.
    """
    return hash(_unordered(unicodedata.normalize("NFKC", _LIST_NUMBER.sub("", text)).replace("\\n", "\n")))


def _unordered(text: str) -> Hashable:
    """Each bracket, and outside brackets each line, becomes a sorted group of its phrases."""
    groups: list[list[int]] = [[], []]
    words: list[str] = []
    for token in [*_GIST_TOKEN.findall(text), "\n"]:
        if token in "{[":
            groups.append([hash((*words, token))])
        elif token in ",\n}]" or (token == ":" and len(groups) == 2):
            groups[-1] += [hash((*words, token == ":"))] if words else []
        else:
            words.append(token)
            continue
        words = []
        if (token in "}]" and len(groups) > 2) or (token == "\n" and len(groups) == 2 and groups[1]):
            closed = hash(tuple(sorted(groups.pop())))
            groups[-1].append(closed)
            groups += [[]] * (len(groups) == 1)
    return tuple(tuple(sorted(group)) for group in groups)


def volatile_in(text: str) -> tuple[str, str] | None:
    """The pattern and the text of the first thing that looks like a clock or an id."""
    for match in _TIME.finditer(text):
        if re.search(r"\d{4}|\d:\d\d:\d", match[0]):
            return "timestamp", match[0]
    return ("identifier", found[0]) if (found := _UUID.search(text)) else None


def clocks_and_ids(text: str) -> Iterator[tuple[int, int, bool]]:
    """Where each starts and ends, and whether it is an id. A date and the time beside it are one."""
    ids = [(*match.span(), True) for pattern in (_UUID, _PREFIXED_ID, _HEX_ID) for match in pattern.finditer(text)]
    clocks = [(*match.span(), False) for pattern in (_TIME, _ZONE) for match in pattern.finditer(text)]
    start, end, is_id = 0, 0, False
    for first, last, is_next_id in sorted([*ids, *clocks]):
        if end and (first < end or (not (is_id or is_next_id) and text[end:first].strip(" ,T") in ("", "at"))):
            end, is_id = max(end, last), is_id or is_next_id
            continue
        yield from [(start, end, is_id)] if end else []
        start, end, is_id = first, last, is_next_id
    yield from [(start, end, is_id)] if end else []
