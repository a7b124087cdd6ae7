"""All that is known about providers. Only this package reads their JSON.

The names here need the standard library only, because the hooks use them inside the host. The rest of the interface is
`wire`, which takes bodies apart; `rules`, how each provider caches; `prices`; and `tables`, which loads those two.
"""

from breakwatch.providers.dialects import DIALECTS
from breakwatch.providers.dialects.base import MARKER_KEYS, MEDIA_TOKENS, Dialect, Options, seconds
from breakwatch.providers.endpoints import REQUEST_HEADERS, RESPONSE_HEADERS, Endpoint, endpoint_of, session_of
from breakwatch.providers.parts import Kind, Part, Role
from breakwatch.providers.reply import Reply, Usage

__all__ = [
    "DIALECTS",
    "MARKER_KEYS",
    "MEDIA_TOKENS",
    "REQUEST_HEADERS",
    "RESPONSE_HEADERS",
    "Dialect",
    "Endpoint",
    "Kind",
    "Options",
    "Part",
    "Reply",
    "Role",
    "Usage",
    "endpoint_of",
    "seconds",
    "session_of",
]
