"""Masks the credentials in a text.

A mask is as long as what it hides, so offsets into the text still hold. It carries a few bits of the credential's hash
in the form of an id, so a key that rotates still shows as a change. Masking a text twice changes nothing more.

Every new block of a prompt comes through here, and a pattern that is tried at every place would cost more than all the
rest of recording. So each rule has *signs*, which are found by a plain search, and is matched only where one stands.
"""

import re
import string
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

MASK_START = "***"

_Span = tuple[int, int]
_SHORTEST = 7  # characters that can hold a credential, as "pwd=abc" does
_MAX_REMEMBERED = 4096  # characters
_KEY_CHARACTERS = (string.ascii_letters + string.digits + "_-.+/=~").encode()
_AS_RUNS = bytes(ord("k") if byte in _KEY_CHARACTERS else ord(" ") for byte in range(256))
_LONG_RUN = re.compile(b"k" * 18 + b"+")  # spelled out, so that the search is for a literal

# How issuers begin their keys. The prefix stays readable, to say whose key it was.
_PREFIXES = """
    sk- (?:sk|rk)_(?:live|test|prod)_ whsec_ gsk_ xai- pplx- r8_ hf_ api_org_ nvapi- tvly- pcsk_ csk- fw_ lsv2_ tgp_v1_
    AIza ya29\\. GOCSPX- ABSK bedrock-api-key- LTAI dapi gh[pousr]_ github_pat_ gl(?:pat|dt|rt|ptt|cbt|oas|soat)-
    xox[abeoprs]- xapp- npm_ pypi- rubygems_ dckr_pat_ do[opr]_v1_ shp(?:at|ca|pa|ss)_ sq0(?:atp|csp)- SG\\. xkeysib-
    hv[sb]\\. dp\\.(?:pt|st)\\. ops_ AGE-SECRET-KEY- lin_api_ ntn_ PMAK- pul- pscale_(?:tkn|pw|oauth)_ sntry[su]_ glsa_
    glc_ sbp_ sb_secret_ HRKU- ATATT AKCp fo1_ fm[12][ar]?_ sha256~ dt0c01\\.
"""
_WORD_START = r"(?:(?<![A-Za-z0-9_-])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?=sk-(?:ant|proj)-))"  # or after an escape
_ISSUED_KEY = re.compile(
    rf"{_WORD_START}(?:(?:{'|'.join(_PREFIXES.split())})(?P<key>[\w+/=~-]{{16,}}(?:\.[\w-]{{6,}})*)"
    r"|A[KS]IA(?P<aws>[A-Z0-9]{16})\b"
    r"|eyJ(?P<jwt>[\w-]{8,}+\.[\w-]{8,}+(?:\.[\w-]*)+))",
    re.ASCII,
)
_QUOTE = r"""(?:\\{0,3}["'`])"""
_IS = rf"(?:\*\*)?{_QUOTE}?]?(?:(?: is)?[ \t]{{0,8}}(?P<assigned>:=|=>|[:=](?!=)|>)(?:\*\*)?[ \t]{{0,8}}| is | )"
_NAME = (
    r"(?:secret|token|credential|passw|auth(?!or(?!iz))|bearer|sig(?=(?:nature)?=)"
    r"|(?<!cache.)(?<!public.)(?<!potency.)key)"
)
_VALUE = r"(?P<key>(?:\d{1,9}\|)?[\w+/~.-]{12,}+=*)(?![(\[])"
_NAMED_KEY = re.compile(rf"{_NAME}\w{{0,30}}?{_IS}{_QUOTE}?{_VALUE}", re.IGNORECASE | re.ASCII)
# A few words or a line's end may come between, as in prose, tables and YAML. A value so far off must be plainly a key.
_NEARBY_KEY = re.compile(
    rf"(?:{_NAME}|a[ks]ia)\w{{0,30}}+(?:(?:\W|(?<=\\)n){{1,24}}+[a-z]{{1,12}}+){{0,3}}?(?:\W|(?<=\\)n){{1,24}}+"
    r"(?P<key>[\w+/~-]{16,}+=*)",
    re.IGNORECASE | re.ASCII,
)
_NAME_SIGNS = "secret", "token", "credential", "passw", "auth", "bearer", "key", "sig=", "signature="
_PASSWORD = re.compile(
    rf"(?:pass(?:word|wd|phrase|(?<=_pass))|(?<!old)pwd|secret){_IS}"
    rf"""(?:{_QUOTE}(?P<quoted>[^\s"'`\\][^\n"'`\\]{{2,200}}){_QUOTE}"""
    r"""|(?P<bare>(?:(?![;&][\w ]{1,30}=|</)[^\s"'`\\]){3,200}))""",
    re.IGNORECASE,
)
# In code and in prose, these stand where a password would.
_NOT_A_PASSWORD = re.compile(
    r"\$(?:[{(]|\w+$)|[%<{\[(/*:=]|[\w.]+[(\[]|[a-z_]+(?:\.[a-z_]\w*)+$|[a-z_]*(?:pass|pwd|secret)[a-z_]*$"
    r"|(?:none|null|nil|true|false|undefined|str|string|bytes|text|any|required|optional|yes|the|your)(?:$|[)\]}])",
    re.IGNORECASE,
)
_AFTER_A_SIGN = {
    "://": r"""://[^\s/:"']{0,200}:(?!\d{1,5}[/?#]|[${<])(?P<key>[^\s"'\\/]{1,200}|[^\s"'\\@]{1,200})@[\w\[]""",
    "authorization": rf"authorization{_IS}{_QUOTE}?(?:bearer|basic|token|api-?key) (?P<key>[\w+/~.|-]{{8,}}+=*)",
    "cookie": rf"""cookie{_QUOTE}?: ?{_QUOTE}?[\w.-]{{1,60}}=(?P<key>[^\n"'\\]{{8,4096}})""",
    " -u ": rf""" -u {_QUOTE}?[\w.@-]{{1,100}}:(?![\d$])(?P<key>[^\s"'\\]{{4,200}})""",
    "mysql": r"""mysql\w{0,8} [^\n]{0,200}?(?<= )-p(?P<key>[^\s"'\\$]{4,200})""",
    "hooks.slack.com": r"hooks\.slack\.com/\w+/(?P<key>[\w/]{20,})",
    "/api/webhooks/": r"/api/webhooks/\d+/(?P<key>[\w-]{20,})",
}
_URL_USER = re.compile(r"://(?P<key>[\w.~-]{16,200}+):?@", re.ASCII)
_PRIVATE_KEY = re.compile(
    r"private key(?: block)?-----(?P<body>(?:(?!-----).){0,20000}+)(?P<end>-----END)?", re.I | re.S
)
_BASE64 = re.compile(r"(?<![\\A-Za-z0-9+/])[A-Za-z0-9+/]{4,}=*|(?<=\\[nr])[A-Za-z0-9+/]{4,}=*")
_CUT_URL = re.compile(r"://[^\s/:@]*:(?!\d{1,5}$)([^\s/@]+)$|^[^\s:@]*:(?!//)([^\s@]+)@")
_CUT_REACH, _CUT_KEY = 24, 10  # how near to an excerpt's start, and how long, the rest of a key may be
_KEY_LINE = 40  # characters of base64 in a row, which no prose has
_WORDS = re.compile(r"[A-Za-z0-9]+")
_NAMES_A_CREDENTIAL = re.compile(r"pass|pwd|secret|token|key|credential|auth|cookie", re.IGNORECASE)


def masked(text: str) -> str:
    if len(text) < _SHORTEST or not (spans := sorted(_credentials_in(text), key=lambda span: (span[0], -span[1]))):
        return text
    pieces, done = [], 0
    for start, end in spans:
        if end > done:
            pieces += [text[done:start], _mask_for(text[max(start, done) : end])]
            done = end
    return "".join([*pieces, text[done:]])


# Names recur in every request, and a message comes once with its marker and once without.
_remembered = lru_cache(512)(masked)
_names_a_credential = lru_cache(512)(_NAMES_A_CREDENTIAL.search)


def masked_json(value: Any) -> Any:
    """A copy. A member's name can show its value to be a credential."""
    if isinstance(value, str):
        return _remembered(value) if len(value) <= _MAX_REMEMBERED else masked(value)
    if isinstance(value, list):
        return list(map(masked_json, value))
    if isinstance(value, dict):
        copy, label = {}, value.get("name")  # in lists of headers or variables, it stands beside the `value`
        for name, member in value.items():
            telling = label if name == "value" and label and isinstance(label, str) else name
            is_suspect = _names_a_credential(telling)
            copy[_remembered(name)] = _masked_member(telling, member) if is_suspect else masked_json(member)
        return copy
    return value


def masked_excerpt(text: str) -> str:
    """For a text that was cut out before it was masked, and so may have lost what shows a credential to be one."""

    def masked_run(run: re.Match[str]) -> str:
        is_suspect = len(run[0]) >= _KEY_LINE or (run.start() < _CUT_REACH and len(run[0]) >= _CUT_KEY)
        is_mixed = not run[0].islower() and not run[0].isupper() and not run[0].isdigit()
        return _mask_for(run[0]) if is_suspect and is_mixed and _is_random(run[0]) else run[0]

    text = _BASE64.sub(masked_run, masked(text))
    return _CUT_URL.sub(lambda url: url[0].replace(url[url.lastindex or 0], _mask_for(url[url.lastindex or 0])), text)


def _masked_member(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return masked_json(value)
    if isinstance(value, list):
        return [_masked_member(name, element) for element in value]
    return masked(f'{name}: "{value}"')[len(name) + 3 : -1] if isinstance(value, str) else value


def _mask_for(secret: str) -> str:
    if MASK_START in secret:
        return secret
    digest = zlib.crc32(secret.encode(errors="replace"))
    return f"{MASK_START}x{digest % 10}x{digest >> 16:04x}".ljust(len(secret), "*")[: len(secret)]


def _credentials_in(text: str) -> Iterator[_Span]:
    folded = text.encode("ascii", "replace").lower()  # one byte for each character
    for run in _LONG_RUN.finditer(folded.translate(_AS_RUNS)):
        for match in _ISSUED_KEY.finditer(text, *run.span()):
            if match["key"] is None or _is_random(match["key"]):
                yield match.span(match.lastgroup or 0)
    lowered = folded.decode()  # most texts are short, and `in` has far less overhead on `str` than on `bytes`
    for sign in filter(lowered.__contains__, _RULES_BY_SIGN):
        for pattern, spans_in in _RULES_BY_SIGN[sign]:
            at = lowered.find(sign)
            while at >= 0:
                if found := pattern.match(text, at):
                    for start, end in spans_in(found):
                        yield start, end
                        at = max(at, end - 1)
                at = lowered.find(sign, at + 1)


def _is_random(value: str) -> bool:
    """Names in code are short words, joined by separators or by a few capitals."""
    return any(
        (len(word) >= 8 and not word.isalpha() and not word.isdigit())
        or (len(word) >= 16 and len(word) < 4 * sum(map(str.isupper, word)) and not word.isupper())
        or (len(word) >= 20 and (word.islower() or word.isupper()))
        for word in _WORDS.findall(value)
    )


def _key(match: re.Match[str]) -> Iterator[_Span]:
    yield match.span("key")


def _random_key(match: re.Match[str]) -> Iterator[_Span]:
    if _is_random(match["key"]):
        yield match.span("key")


def _plain_key(match: re.Match[str]) -> Iterator[_Span]:
    """Ids and hashes are written in one case, or follow a prefix such as `toolu_`."""
    key = match["key"]
    if any(map(str.isdigit, key)) and key.lower() != key != key.upper() and _is_random(re.split("[_-]", key)[0]):
        yield match.span("key")


def _password(match: re.Match[str]) -> Iterator[_Span]:
    """A plain word counts only where it is assigned, and nothing else follows it on its line."""
    group = "quoted" if match["quoted"] else "bare"
    value = match[group] if match["quoted"] else match[group].rstrip(",;:.)")
    ends_line = match.string[match.end() : match.end() + 1] in "\r\n\\\"'`;&<"
    is_plain = not any(map(str.isdigit, value)) and not re.search(r"[!@#$%^&+]", value)
    is_assigned = match["assigned"] and (match["quoted"] or ends_line or match[0].count(" ") == 0)
    if len(value) >= 3 and (is_assigned or not is_plain) and not _NOT_A_PASSWORD.match(value):
        yield match.start(group), match.start(group) + len(value)


def _private_key(match: re.Match[str]) -> Iterator[_Span]:
    """Line by line, which keeps the line ends and any JSON around it whole."""
    runs = _BASE64.finditer(match.string, *match.span("body"))
    has_key = False
    for run in runs:
        is_line = len(run[0]) >= _KEY_LINE
        if is_line or (has_key and match["end"]):
            yield run.span()
        has_key |= is_line


_RULES: list[tuple[str, re.Pattern[str], Callable[[re.Match[str]], Iterator[_Span]]]] = [
    *((sign, _NAMED_KEY, _random_key) for sign in _NAME_SIGNS),
    *((sign, _NEARBY_KEY, _plain_key) for sign in (*_NAME_SIGNS, "akia", "asia")),
    *((sign, _PASSWORD, _password) for sign in ("pass", "pwd", "secret")),
    *((sign, re.compile(pattern, re.IGNORECASE), _key) for sign, pattern in _AFTER_A_SIGN.items()),
    ("://", _URL_USER, _random_key),
    ("private key", _PRIVATE_KEY, _private_key),
]
_RULES_BY_SIGN = {sign: [rule[1:] for rule in _RULES if rule[0] == sign] for sign, _, _ in _RULES}
