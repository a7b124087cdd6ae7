"""Keeps a store under its size cap, a step at a time."""

import math
from collections.abc import Iterator

from breakwatch import storage
from breakwatch.storage import Database

_PRUNE_TO = 0.8
_CHECKS_PER_CAP = 50
_TURN_BYTES = 1500  # what a turn adds beyond its content


class CapKeeper:
    def __init__(self) -> None:
        self._pruning: Iterator[None] | None = None
        self._bytes_until_check = 0.0

    @property
    def is_pruning(self) -> bool:
        return self._pruning is not None

    def note_written(self, turns: int, content_bytes: int) -> None:
        self._bytes_until_check -= content_bytes + turns * _TURN_BYTES

    def step(self, database: Database) -> None:
        """Raises `StoreError`."""
        if self._pruning is None and self._bytes_until_check <= 0:
            cap = storage.cap_of(database) * 2**20
            self._bytes_until_check = min(cap, storage.DEFAULT_CAP_MB * 2**20) / _CHECKS_PER_CAP
            if cap < math.inf and database.size() > cap:
                self._pruning = storage.Pruning(database, max_bytes=cap * _PRUNE_TO).steps()
        pruning, self._pruning = self._pruning, None
        if pruning is not None and next(pruning, False) is not False:
            self._pruning = pruning
