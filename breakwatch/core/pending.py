"""A file that exists while a process holds requests that it has not stored, so that a kill -9 leaves a trace.

The process keeps a lock on it. A file that anyone can lock was therefore left by a process that died with work in
hand. It needs no library and no store, so it also covers a store that is down.
"""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from breakwatch.core.addresses import MEMORY, is_server
from breakwatch.core.settings import data_folder

if sys.platform != "win32":
    import fcntl

_held: set[int] = set()


class Abandoned(NamedTuple):
    writer: int
    since: float
    path: Path


def _stem(location: str) -> Path | None:
    """Beside a SQLite file. For a server, in the data folder under a hash of the address without its password."""
    if location == MEMORY or sys.platform == "win32":
        return None
    if is_server(location):
        return data_folder() / hashlib.sha256(location.rpartition("@")[2].partition("?")[0].encode()).hexdigest()[:16]
    return Path(location.partition(":///")[2] or location)


def _lock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


class PendingFile:
    """A quiet service makes and removes one for each turn, so its path is a string, made once."""

    def __init__(self, location: str, writer: int) -> None:
        stem = _stem(location)
        self._folder, self._path = stem and stem.parent, f"{stem}-pending-{writer:x}"
        self._descriptor: int | None = None

    def create(self) -> None:
        if self._descriptor is not None or self._folder is None:
            return
        with suppress(OSError):  # recording goes on without it
            if not self._folder.is_dir():
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            unnamed = f"{self._path}.new"  # nobody may find it before it is locked
            self._descriptor = os.open(unnamed, os.O_CREAT | os.O_WRONLY, 0o600)
            _held.add(self._descriptor)
            _lock(self._descriptor)
            os.rename(unnamed, self._path)  # noqa: PTH104

    def remove(self) -> None:
        if self._descriptor is None:
            return
        with suppress(OSError):
            os.unlink(self._path)  # noqa: PTH108
        _held.discard(self._descriptor)
        os.close(self._descriptor)
        self._descriptor = None


def abandoned(location: str) -> Iterator[Abandoned]:
    """The files that dead writers of this store left on this machine."""
    if (stem := _stem(location)) is None:
        return
    prefix, names = f"{stem.name}-pending-", []
    with suppress(OSError):
        names = [path.name for path in stem.parent.iterdir() if path.name.startswith(prefix)]
    for name in names:
        path, found = stem.with_name(name), None
        with suppress(OSError, ValueError), path.open("rb") as file:
            writer = int(name.removeprefix(prefix), 16)
            _lock(file.fileno())
            found = Abandoned(writer, path.stat().st_mtime, path)  # it is gone if its writer has just let go
        if found:
            yield found


def _close_in_child() -> None:
    """A child would keep the lock alive after its parent's death."""
    while _held:
        with suppress(OSError):
            os.close(_held.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
