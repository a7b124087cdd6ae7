"""`functools.cached_property` without the lock that it has in Python 3.11, which a forked child could inherit held."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class lazy(Generic[_Value]):
    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> _Value:
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
