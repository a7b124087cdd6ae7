"""Judges a request that has not been sent against the turns that have."""

import os
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from breakwatch import labels, plain, settings
from breakwatch.capture.call import allowed
from breakwatch.endpoints import endpoint_of
from breakwatch.exchange import REQUEST_HEADERS, Exchange
from breakwatch.live import recorder
from breakwatch.pipeline import Pipeline
from breakwatch.settings import Settings
from breakwatch.storage.errors import NoStore, StoreError
from breakwatch.verdict import Verdict

_FLUSH_SECONDS = 5


def verdict_for(request: Mapping[str, Any], url: str, headers: Mapping[str, str]) -> Verdict:
    if (endpoint := endpoint_of(str(url))) is None:
        raise ValueError("url must be the whole address of a generation endpoint, such as …/v1/messages")
    current = settings.current()
    # What the SDKs do with these two arguments.
    request = {**request, **(request.get("extra_body") or {})}
    headers = {**headers, **(request.get("extra_headers") or {})}
    exchange = Exchange(
        url=endpoint.url,
        dialect=endpoint.dialect,
        request=plain.dumps(request).encode(),
        request_headers=allowed(headers.items(), REQUEST_HEADERS),
        time=time.time(),
        conversation=recorder.label.get(),
        service=current.service,
        release=current.release,
        labels=labels.known,
    )
    if recorder.diversions:
        return recorder.diversions[-1].preview(exchange)
    recorder.settle(_FLUSH_SECONDS)  # the parent may still be in the queue
    pipeline, lock = _pipeline(Settings(db=current.location, content=current.content, rules=current.rules), os.getpid())
    with lock:
        try:
            return pipeline.preview(exchange)
        except NoStore:
            return Pipeline(replace(pipeline.settings, db=settings.MEMORY)).preview(exchange)
        except StoreError as error:
            raise OSError(str(error)) from None
        finally:
            pipeline.database.close()


@lru_cache(maxsize=1)
def _pipeline(current: Settings, process: int) -> "tuple[Pipeline, threading.Lock]":
    """Kept for its memory of the items that it has read. A forked child gets its own, with its own lock."""
    return Pipeline(current, create=False), threading.Lock()
