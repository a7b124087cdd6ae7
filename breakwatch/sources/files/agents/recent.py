"""A bounded mapping for what every row of a transcript adds to, where an LRU cache would cost more than the row."""

import math
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Recent(Generic[_Value]):
    """Keeps at least the last `size` values that were set, and at most twice as many."""

    def __init__(self, size: float = math.inf) -> None:
        self._size = size
        self._newer: dict[str, _Value] = {}
        self._older: dict[str, _Value] = {}

    def get(self, key: str) -> _Value | None:
        return self._newer[key] if key in self._newer else self._older.get(key)

    def pop(self, key: str) -> _Value | None:
        older = self._older.pop(key, None)
        return self._newer.pop(key, older)

    def __setitem__(self, key: str, value: _Value) -> None:
        if len(self._newer) >= self._size:
            self.age()
        self._newer[key] = value

    def age(self) -> None:
        """Forgets the values that have not been set since it was last called."""
        self._older, self._newer = self._newer, {}
