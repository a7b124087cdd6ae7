"""The one policy for what is kept in memory between turns."""

import random
from collections.abc import Callable
from typing import Any, TypeVar

from cachetools import RRCache

_Value = TypeVar("_Value")


def memo(capacity: int, size_of: Callable[[_Value], int] = lambda value: 1) -> RRCache[Any, _Value]:
    """Evicts at random: conversations take turns, and on such a cyclic load LRU evicts just what is needed next."""
    choose = random.Random(0).choice  # not the module's own generator, which belongs to the host
    return RRCache(capacity, choose, lambda value: min(capacity, size_of(value)))
