"""What is kept in memory: for the life of an object, and between turns."""

import random
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from cachetools import RRCache

_Value = TypeVar("_Value")


class lazy(Generic[_Value]):
    """`functools.cached_property` without its lock of Python 3.11, which a forked child could inherit held."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> _Value:
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


def memo(capacity: int, size_of: Callable[[_Value], int] = lambda value: 1) -> RRCache[Any, _Value]:
    """Evicts at random: conversations take turns, and on such a cyclic load LRU evicts just what is needed next."""
    choose = random.Random(0).choice  # not the module's own generator, which belongs to the host
    return RRCache(capacity, choose, lambda value: min(capacity, size_of(value)))
