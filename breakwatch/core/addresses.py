"""Checks a store's path or URL, and a provider's. No message here quotes the address, which may hold a password."""

import re
from urllib.parse import urlsplit

MEMORY = ":memory:"

_EXAMPLE = "postgresql://USER:PASSWORD@HOST:PORT/DATABASE"
_KEYWORDS = re.compile(r"(?:^|[\s;/])(?:host|hostaddr|dbname|user|password|server|pwd)\s*=", re.IGNORECASE)
_MISTYPED_URL = re.compile(
    r"""^[\s"']*(?:jdbc:)?(?:postgres(?:ql)?|pg|psql)(?:\+\w+)?(?:[:;]|//)  # a scheme without its "://"
      | [^/\\:]{2,}:[^\\]+@  # USER:PASSWORD@ with no scheme
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SERVER_URL = re.compile(
    r"""[a-z][a-z0-9+]*://
        (?:[^:/?@]*(?::(?![^@]*\?[^@]*=)[^@]*)?@)?  # the user and the password, which is not the start of a query
        (?:\[[0-9a-f:.]+]|[\w.%-]*)
        (?::(?P<port>[^/?]*))?
        (?:/[^?\s=@;&:]*)?
        (?:\?(?P<query>[^\s@]*))?
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_server(location: str) -> bool:
    return "://" in location and not location.startswith("sqlite")


def check(location: str) -> None:
    """Raises ValueError if `location` is a server's address with a mistake in it."""
    if is_server(location):
        _check_url(location)
    elif _KEYWORDS.search(location) or _MISTYPED_URL.search(location):
        raise ValueError(f"looks like a server's address, but is not a URL. Write it as {_EXAMPLE}")


def base_url(text: str) -> str:
    """A provider's, with no slash at its end. Raises ValueError."""
    try:
        url = urlsplit(text.strip())
        _ = url.port  # reading it checks it
    except ValueError:
        raise ValueError("is not a URL") from None
    if url.scheme not in ("http", "https") or not url.hostname or not url.geturl().isprintable():
        raise ValueError("must be a URL that starts with http:// or https://")
    if "@" in url.netloc or url.query or url.fragment:
        raise ValueError("must have no user name, password, query or fragment. Credentials are sent in a header")
    return url.geturl().rstrip("/")


def _check_url(url: str) -> None:
    if url.count("@") > 1:
        raise ValueError("has more than one @. In a user name or a password, write @ as %40")
    if (parts := _SERVER_URL.fullmatch(url)) is None:
        raise ValueError(f"cannot be read. Write it as {_EXAMPLE}, with any @ : / ? or blank in a name percent-encoded")
    ports = [parts["port"] or "", *re.findall(r"(?:^|&)port=([^&]*)", parts["query"] or "")]
    if not all(_is_port(each) for listed in ports if listed for each in listed.split(",")):
        raise ValueError(f"has a port that is not a number from 1 to 65535. Write it as {_EXAMPLE}")


def _is_port(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 5 and 0 < int(text) <= 65535
