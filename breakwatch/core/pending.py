"""Files beside a store that say what a sidecar holds for it. They need no library, and no store that works.

A pending file exists while the sidecar holds requests that it has not stored. The sidecar keeps a lock on it, so a file
that anyone can lock was left by a sidecar that died with work in hand. A closing file exists while it stores what an
ended host has left, and a report waits for that.
"""

import hashlib
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from breakwatch.core.addresses import MEMORY, is_server
from breakwatch.core.settings import data_folder

if sys.platform != "win32":
    import fcntl

INTERRUPTED = "a writer ended with work in hand"
_MAX_CLOSING_SECONDS = 20
_SIDECAR_START_SECONDS = 2
_POLL_SECONDS = 0.02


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


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class PendingFile:
    """A quiet service makes and removes one for each turn, so its path is a string, made once."""

    def __init__(self, location: str, writer: int, kind: str = "pending") -> None:
        stem = _stem(location)
        self._folder, self._path = stem and stem.parent, f"{stem}-{kind}-{writer:x}"
        self._descriptor: int | None = None

    def create(self) -> None:
        if self._descriptor is not None or self._folder is None:
            return
        with suppress(OSError):  # recording goes on without it
            if not self._folder.is_dir():
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            unnamed = f"{self._path}.new"  # nobody may find it before it is locked
            self._descriptor = os.open(unnamed, os.O_CREAT | os.O_WRONLY, 0o600)
            _try_lock(self._descriptor)
            os.rename(unnamed, self._path)  # noqa: PTH104

    def remove(self) -> None:
        if self._descriptor is None:
            return
        with suppress(OSError):
            os.unlink(self._path)  # noqa: PTH108
        os.close(self._descriptor)
        self._descriptor = None


@contextmanager
def closing_file(location: str) -> Iterator[None]:
    file = PendingFile(location, int.from_bytes(os.urandom(7)), "closing")
    file.create()
    try:
        yield
    finally:
        file.remove()


def wait_for_ended_hosts(location: str) -> None:
    """Waits until the last turns of hosts that have just ended are in the store."""
    deadline = time.monotonic() + _MAX_CLOSING_SECONDS
    for path in _files(location, "closing"):
        with suppress(OSError), path.open("rb") as file:
            if _locked_by(deadline, file.fileno()):
                path.unlink()  # it is still there only if its sidecar was killed


def wait_for_sidecars_of_run(folder: Path) -> None:
    """Waits until they end, or have had the time to make their closing files. Those of background programs go on."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        _locked_by(time.monotonic() + _SIDECAR_START_SECONDS, descriptor)
        os.close(descriptor)


def _locked_by(deadline: float, descriptor: int) -> bool:
    while not _try_lock(descriptor):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def abandoned(location: str) -> Iterator[Abandoned]:
    """The pending files that dead writers of this store left on this machine."""
    for path in _files(location, "pending"):
        found = None
        with suppress(OSError, ValueError), path.open("rb") as file:
            writer = int(path.name.rpartition("-")[2], 16)
            if _try_lock(file.fileno()):
                found = Abandoned(writer, path.stat().st_mtime, path)  # it is gone if its writer has just let go
        if found:
            yield found


def _files(location: str, kind: str) -> list[Path]:
    with suppress(OSError):
        if stem := _stem(location):
            paths = stem.parent.iterdir()
            return [path for path in paths if path.name.startswith(f"{stem.name}-{kind}-") and path.suffix != ".new"]
    return []
