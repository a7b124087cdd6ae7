"""How numbers, findings and other people's text are written down."""

import re
import unicodedata
from collections.abc import Sequence
from datetime import date, datetime
from functools import lru_cache
from typing import Any

from breakwatch.core import causes
from breakwatch.core.credentials import masked

_MASK_REACH = 256  # past a cut, so that a credential which it goes through is still recognised
_RESPONSE_ID = re.compile(r"(?:msg|resp)_[A-Za-z0-9]+")  # every call has a new one, and no mask applies to it
_SUSPECT = re.compile(r"[^ -~]")
_NAMED = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}
# Letters and marks by category, but drawn as nothing.
_BLANK_LOOKING = frozenset("\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\uffa0")

HOW_TO_KEEP_TEXT = "`breakwatch import FOLDER` adds the whole requests, while the agent still has its transcripts"
HOW_TO_START = """Record some traffic first, in any of these ways:

  breakwatch scan                                    from your coding agents' own transcripts
  client = breakwatch.wrap(anthropic.Anthropic())    in your program
  breakwatch run -- python agent.py                  with no change to it
  breakwatch import traffic.jsonl                    from a log, traces, a HAR file or a cassette

Or see what it looks like: breakwatch demo"""


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def storable(text: str) -> str:
    """`text` with lone surrogates and NUL spelled out: databases and JSON encoders refuse them."""
    return text.encode("utf-8", "backslashreplace").decode().replace("\0", "\\x00")


def safe_name(value: Any, limit: int = 200) -> str | None:
    """A name or an id from outside, masked, cut short and safe to store. None for anything but text."""
    return _safe(value[: limit + _MASK_REACH], limit) if isinstance(value, str) and value else None


@lru_cache(1024)
def _safe(name: str, limit: int) -> str:
    return name[:limit] if _RESPONSE_ID.fullmatch(name) else storable(masked(name)[:limit])


def visible(text: str, *, keep: str = "") -> str:
    """Spells out what a terminal would obey or hide. An invisible character may be the very thing that changed."""
    return _SUSPECT.sub(lambda match: match[0] if match[0] in keep else _spelled(match[0]), text)


def _spelled(character: str) -> str:
    if (
        unicodedata.category(character)[0] not in "CZ"
        and character not in _BLANK_LOOKING
        and not _is_selector(character)
    ):
        return character
    return _NAMED.get(character) or character.encode("unicode_escape").decode()


def _is_selector(character: str) -> bool:
    return "\ufe00" <= character <= "\ufe0f" or "\U000e0100" <= character <= "\U000e01ef"


def headline(cause: str, pattern: str | None, section: str | None) -> str:
    """A finding in a few words, safe to print."""
    return causes.title_of(cause, pattern, visible(section or ""))


def decimals_of(usd: float) -> int:
    return 2 if abs(usd) >= 0.0995 or not usd else 3 if abs(usd) >= 0.00995 else 4


def dollars(usd: float) -> str:
    sign, usd = "-" if usd < 0 else "", abs(usd)
    if 0 < usd < 0.0001:
        return f"{sign}<$0.0001"
    return f"{sign}${usd:,.{decimals_of(usd)}f}"


def rounded(usd: float | None) -> float | None:
    """For JSON: without the noise that adding floats leaves."""
    return None if usd is None else round(usd, 9)


def compact(count: int | None) -> str:
    if count is None:
        return "?"
    for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(count) >= size * 0.9995:
            decimals = 1 if abs(count) < size * 99.95 else 0
            return f"{count / size:.{decimals}f}{unit}"
    return str(count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('s', 'x')) else 's'}"


def listed(names: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def percent(share: float) -> str:
    """Never rounds a loss away, or up to everything."""
    return "<1%" if 0 < share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def lifetime_name(seconds: float) -> str:
    """As requests spell it."""
    return f"{seconds / 3600:g}h" if seconds >= 3600 else f"{seconds / 60:g}m"


def lifetime_words(seconds: float) -> str:
    count, unit = (seconds / 3600, "hour") if seconds >= 3600 else (seconds / 60, "minute")
    return "an hour" if seconds == 3600 else counted(round(count), unit)


def span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:.0f}s"


def wait(seconds: float) -> str:
    return f"{seconds:.{1 + (abs(seconds) < 1)}f}s" if abs(seconds) < 20 else span(seconds)


def minute_of(at: float) -> str:
    """In local time."""
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M}"


def day_of(moment: date) -> str:
    return f"{moment:%a} {moment.day} {moment:%b}"
