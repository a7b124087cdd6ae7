"""Judges a request that has not been sent against the turns that have."""

from dataclasses import replace
from functools import lru_cache

from breakwatch.core import threads
from breakwatch.core.addresses import MEMORY
from breakwatch.core.exchange import Exchange
from breakwatch.core.settings import Settings
from breakwatch.core.verdict import Verdict
from breakwatch.runtime.pipeline import Pipeline
from breakwatch.storage import NoStore, StoreError

_lock = threads.new_lock()


def preview_in_store(exchange: Exchange, current: Settings) -> Verdict:
    with _lock:
        pipeline = _pipeline(Settings(db=current.location, content=current.content, rules=current.rules))
        try:
            return pipeline.preview(exchange)
        except NoStore:
            return Pipeline(replace(pipeline.settings, db=MEMORY)).preview(exchange)
        except StoreError as error:
            raise OSError(str(error)) from None
        finally:
            pipeline.database.close()


@lru_cache(maxsize=1)
def _pipeline(current: Settings) -> Pipeline:
    """Kept for its memory of the items that it has read."""
    return Pipeline(current, create=False)
