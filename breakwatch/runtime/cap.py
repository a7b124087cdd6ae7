"""Keeps a store under its size cap, a step at a time."""

import math
import time
from collections.abc import Callable, Iterator

from breakwatch import storage
from breakwatch.storage import Database

_PRUNE_TO = 0.8
_EXIT_SECONDS = 1
_CHECKS_PER_CAP = 50
_TURN_BYTES = 1500  # what a turn adds beyond its content


class CapKeeper:
    def __init__(self) -> None:
        self._pruning: Iterator[None] | None = None
        self._pause: Callable[[], None] = lambda: None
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
                job = storage.Pruning(database, max_bytes=cap * _PRUNE_TO)
                self._pruning, self._pause = job.steps(), job.pause
        pruning, self._pruning = self._pruning, None
        if pruning is not None and next(pruning, False) is not False:
            self._pruning = pruning

    def wind_up(self, database: Database) -> None:
        """At exit: a little more work, and the rest is left to the next process. Raises `StoreError`."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.is_pruning and time.monotonic() < deadline:
            self.step(database)
        if self.is_pruning:
            self._pruning = None
            self._pause()
