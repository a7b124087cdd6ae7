"""A cache of bounded weight."""

import random
from operator import indexOf, itemgetter
from typing import Generic, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Memo(Generic[_Key, _Value]):
    """Evicts at random: conversations take turns, and on a cyclic load LRU evicts just what is needed next."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: dict[_Key, _Value] = {}
        self._weights: list[tuple[_Key, int]] = []
        self._weight = 0
        self._random = random.Random(0)
        self.get = self._values.get

    def put(self, key: _Key, value: _Value, weight: int = 1) -> None:
        if key not in self._values:
            while self._weights and self._weight + weight > self._capacity:
                self._evict()
            self._weights.append((key, weight))
            self._weight += weight
        self._values[key] = value

    def discard(self, key: _Key) -> None:
        """Searches from the newest entry, so it is quick only for a recent one."""
        if self._values.pop(key, None) is not None:
            age = indexOf(map(itemgetter(0), reversed(self._weights)), key)
            self._weight -= self._weights.pop(-1 - age)[1]

    def _evict(self) -> None:
        weights, index = self._weights, self._random.randrange(len(self._weights))
        weights[index], weights[-1] = weights[-1], weights[index]
        key, weight = weights.pop()
        del self._values[key]
        self._weight -= weight

    def clear(self) -> None:
        self._values.clear()
        self._weights.clear()
        self._weight = 0
