"""Records a made-up conversation in memory, since libraries import, compile and cache much on first use."""

import json
from functools import cache

from breakwatch import storage
from breakwatch.core.exchange import Exchange
from breakwatch.core.settings import MEMORY, Settings
from breakwatch.runtime import store_queue as store_queue  # the worker's own code
from breakwatch.runtime.pipeline import Pipeline
from breakwatch.sources import bodies


def prepare_for(location: str) -> None:
    _rehearse()
    storage.load_libraries_for(location)


@cache
def _rehearse() -> None:
    bodies.decoded(b"", "gzip")
    pipeline = Pipeline(Settings(db=MEMORY))
    for turn in range(2):
        pipeline.record([parsed for parsed in [pipeline.parse(_exchange(turn))] if parsed])
    pipeline.database.close()


def _exchange(turn: int) -> Exchange:
    messages = [{"role": role, "content": "Go on."} for role in ("user", "assistant", "user")[: 2 * turn + 1]]
    request = {"model": "claude-sonnet-4-5", "cache_control": {}, "system": f"Turn {turn}.", "messages": messages}
    usage = {"input_tokens": 1, "cache_creation_input_tokens": 2000}
    response = {"type": "message", "content": [{"type": "text", "text": "Go on."}], "usage": usage}
    return Exchange(
        url="",
        dialect="anthropic",
        request=json.dumps(request).encode(),
        response=json.dumps(response).encode(),
        time=float(turn),
    )
