"""Decides which requests `proxy` and `collect` answer.

Neither has a password, and any web page that the user opens can make the browser send to their ports. The page may do
so openly, or under a name of its own that it has rebound to this machine.
"""

import ipaddress
import socket
from collections.abc import Iterable, Mapping
from urllib.parse import urlsplit

from breakwatch.core.guard import warn_once

# Public DNS cannot serve these, so no page is rebound under one. The last two are a container's names for its host.
_LOCAL_NAMES = frozenset({"localhost", "host.docker.internal", "host.containers.internal"})
_FROM_A_PAGE = "requests from web pages are refused. If the page is yours, pass its host name to --allow-host"
_WRONG_HOST = "the Host header does not name this machine. If the name is yours, pass it to --allow-host"


class Admission:
    def __init__(self, listener: socket.socket, allowed_hosts: Iterable[str] = ()) -> None:
        self._is_on_loopback = _is_loopback(listener.getsockname()[0])
        self._names = _LOCAL_NAMES | set(filter(None, map(_host_in, allowed_hosts)))

    def refusal(self, headers: Mapping[str, str]) -> str | None:
        """Why a request with these headers is refused, or None. `headers` must ignore case."""
        reason = self._reason(headers)
        if reason:  # also said here, since browsers and exporters do not show the answer
            warn_once(reason, "breakwatch: answered 403, because %s.", reason)
        return reason

    def _reason(self, headers: Mapping[str, str]) -> str | None:
        authority, origin = headers.get("host", "localhost"), headers.get("origin")
        host = _host_in(authority)
        if origin is None:
            # An image or a link has no Origin. Sec-Fetch-Mode would not do, because Node's fetch sends that too.
            if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
                return _FROM_A_PAGE
        elif not self._is_trusted(_host_in(origin)):
            # Some WebSocket libraries give the server's own address as the origin. An address cannot be rebound.
            return None if origin == f"http://{authority}" and self._is_own_address(host) else _FROM_A_PAGE
        if self._is_trusted(host) or self._is_own_address(host):
            return None
        # On a network the server has names that it cannot know, so only browsers are held to the list.
        is_browser = headers.get("user-agent", "").startswith("Mozilla/")
        return _WRONG_HOST if self._is_on_loopback or is_browser else None

    def _is_trusted(self, host: str) -> bool:
        return host in self._names or host.endswith(".localhost") or _is_loopback(host)

    def _is_own_address(self, host: str) -> bool:
        """Any address may be, behind a container's port mapping."""
        return not self._is_on_loopback and _address_of(host) is not None


def _host_in(text: str) -> str:
    """The host of an origin or of a Host header, in lower case. Empty if there is none."""
    try:
        return (urlsplit(text if "://" in text else f"//{text}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    return (address := _address_of(host)) is not None and address.is_loopback
