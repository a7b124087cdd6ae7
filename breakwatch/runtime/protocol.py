"""What a host and its sidecar say to each other. The two may run different versions of Python.

The host sends:
  environment  the variables that the sidecar may read
  labels       what `breakwatch.prompt` has said about sections since the last time
  begin        a call's number and opening, with its request as the body
  end          its number and ending, with its response as the body
  dropped      a call that no sidecar could store
  a question   its number and arguments: flush, close, preview or rules

The sidecar sends:
  released     the numbers of calls that it is done with, and whether it had to give them up
  break        a call's number, with its pickled `Verdict` for `on_break`
  event, gap   for the host's telemetry
  warning      a line for the host's log
  working      a sign of life
  answer       a question's number, with its pickled result or error
"""

import json
import os
from dataclasses import fields
from functools import lru_cache
from typing import Any

from breakwatch.core.exchange import Exchange, Provenance
from breakwatch.core.settings import Settings
from breakwatch.providers import REQUEST_HEADERS, RESPONSE_HEADERS
from breakwatch.sources.bodies import allowed
from breakwatch.sources.live import Call

# The descriptors that a sidecar starts with.
DOOR = 3  # through which hosts pass their sockets
RUN_FOLDER = 4  # only held open, with a lock for which `breakwatch run` waits

# How the names of the variables begin. No provider's key has such a name.
_FOR_PYTHON = ("PYTHONHOME", "PYTHONUTF8", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX", "LD_LIB", "DYLD_", "LC_")
_FOR_STORES = ("XDG_DATA_HOME", "SQLITE_TMPDIR", "KRB5", "SSL_CERT_")
_LIBPQ = ("PGAPP", "PGC", "PGDAT", "PGGSS", "PGHOST", "PGKRB", "PGLO", "PGOPT", "PGPASS", "PGPORT", "PGREQ", "PGS")
_WHOLE_NAMES = {"HOME", "LANG", "PGTARGETSESSIONATTRS", "PGUSER", "TMPDIR", "TZ"}
_FOR_EXPORTERS = ("OTEL_", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "REQUESTS_CA_BUNDLE")

# The attributes of a `Call` that are sent as they are.
_OPENING = ("time", "started")
_ENDING = ("status", "is_decoded", "error", "first_byte", "first_token", "arrivals", "duration")


def environment(*, exports: bool = False) -> dict[str, str]:
    """The few of the host's variables that its sidecar needs."""
    prefixes = _FOR_PYTHON + _FOR_STORES + _LIBPQ + (_FOR_EXPORTERS if exports else ())
    return {name: os.environ[name] for name in os.environ if name in _WHOLE_NAMES or name.upper().startswith(prefixes)}


def settings_text(settings: Settings) -> str:
    """JSON, in which `on_break` says only whether there is a callback."""
    values = {field.name: getattr(settings, field.name) for field in fields(settings)}
    return json.dumps({**values, "ignore": sorted(settings.ignore), "on_break": settings.on_break is not None})


@lru_cache(maxsize=64)
def settings_of(text: str) -> tuple[Settings, bool]:
    """The settings, and whether the host has a callback."""
    values = json.loads(text)
    has_callback, ignore = values.pop("on_break"), frozenset(values.pop("ignore"))
    return Settings(**values, ignore=ignore), has_callback


def opening_of(call: Call, refusal: str | None) -> list[object]:
    """Headers are filtered here, so that no key leaves the host."""
    headers = allowed(call.request_headers, REQUEST_HEADERS)
    return [call.endpoint, headers, refusal, *(getattr(call, name) for name in _OPENING)]


def ending_of(call: Call) -> list[object]:
    headers = allowed(call.response_headers, RESPONSE_HEADERS)
    sizes = list(map(len, call.chunks))
    return [_plain(call.provenance), headers, sizes, *(getattr(call, name) for name in _ENDING)]


def unsent_values(exchange: Exchange) -> list[object]:
    """Describes a request that is only previewed."""
    return [exchange.url, exchange.dialect, exchange.request_headers, exchange.time, _plain(exchange.provenance)]


def unsent_exchange(values: list[Any], request: bytes) -> Exchange:
    url, dialect, headers, at, provenance = values
    whose = Provenance(*provenance)
    return Exchange(url=url, dialect=dialect, request=request, request_headers=headers, time=at, provenance=whose)


def _plain(provenance: Provenance) -> Provenance:
    """JSON cannot write the read-only mapping of a call without tags."""
    return provenance._replace(tags=dict(provenance.tags))


def restore_opening(call: Call, values: list[Any]) -> None:
    call.refusal, *others = values
    vars(call).update(zip(_OPENING, others, strict=True))


def restore_ending(call: Call, ending: list[Any], response: bytes) -> None:
    provenance, headers, sizes, *others = ending
    call.provenance, call.response_headers, start = Provenance(*provenance), headers.items(), 0
    call.chunks = [response[start : (start := start + size)] for size in sizes]
    call.size += len(response)
    vars(call).update(zip(_ENDING, others, strict=True))
