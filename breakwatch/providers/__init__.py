"""All that is known about providers. Only this package reads their JSON.

The names here need the standard library only, because the hooks use them inside the host. The rest of the interface is
`wire`, which takes bodies apart; `writing`, which writes edited ones; `rules`, how each provider caches; `prices`;
`tables`, which loads those two; and `calling` and `resending`, with which `verify` sends requests.
"""

from breakwatch.providers.dialects import DIALECTS
from breakwatch.providers.dialects.anthropic import written_long
from breakwatch.providers.dialects.base import (
    MARKER_KEYS,
    MEDIA_TOKENS,
    Dialect,
    Json,
    Options,
    count,
    obj,
    seconds,
    seq,
    string,
)
from breakwatch.providers.endpoints import (
    REQUEST_HEADERS,
    RESPONSE_HEADERS,
    ROUTING_HEADERS,
    Endpoint,
    client_of,
    endpoint_of,
    host_of,
    retrieval_of,
    session_of,
    unread_api,
)
from breakwatch.providers.parts import MEDIA_PREFIX, Kind, Part, Role
from breakwatch.providers.reply import PRICED_TIERS, REASONING_CONTEXT, THINKING_OFF, Reply, Said, Usage
