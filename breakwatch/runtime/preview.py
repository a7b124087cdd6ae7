"""Judges a request that has not been sent against the turns that have, on the caller's thread."""

import os
import threading
from dataclasses import replace
from functools import lru_cache

from breakwatch.core.addresses import MEMORY
from breakwatch.core.exchange import Exchange
from breakwatch.core.settings import Settings
from breakwatch.core.verdict import Verdict
from breakwatch.runtime.pipeline import Pipeline
from breakwatch.storage import NoStore, StoreError


def preview_in_store(exchange: Exchange, current: Settings) -> Verdict:
    pipeline, lock = _pipeline(Settings(db=current.location, content=current.content, rules=current.rules), os.getpid())
    with lock:
        try:
            return pipeline.preview(exchange)
        except NoStore:
            return Pipeline(replace(pipeline.settings, db=MEMORY)).preview(exchange)
        except StoreError as error:
            raise OSError(str(error)) from None
        finally:
            pipeline.database.close()


@lru_cache(maxsize=1)
def _pipeline(current: Settings, process: int) -> "tuple[Pipeline, threading.Lock]":
    """Kept for its memory of the items that it has read. A forked child gets its own, with its own lock."""
    return Pipeline(current, create=False), threading.Lock()
