"""The sidecar as a process: it serves whoever comes through the door, and ends when they have all gone."""

import gc
import logging
import os
import signal
import socket
import struct
from contextlib import suppress
from pathlib import Path

from breakwatch.runtime.protocol import DOOR, RUN_FOLDER
from breakwatch.runtime.sidecar.serving import Sidecar
from breakwatch.runtime.sockets import Descriptor, Socket

# A service manager sends these to every process of a service, while the host may still be finishing its requests.
_STOP_SIGNALS = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
_PEER = struct.Struct("iII")  # its process, user and group
_OBJECTS_PER_COLLECTION = 50_000  # turns have no cycles


class _ToHosts(logging.Handler):
    def __init__(self, sidecar: Sidecar) -> None:
        super().__init__()
        self._sidecar = sidecar

    def emit(self, record: logging.LogRecord) -> None:
        for host in self._sidecar.hosts():
            host.warn(record.getMessage())


def main() -> None:
    os.setsid()
    _close_hosts_files()
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    sidecar = Sidecar(load_libraries=_load_libraries)
    logging.getLogger("breakwatch").addHandler(_ToHosts(sidecar))
    door = socket.socket(fileno=DOOR)
    door.setblocking(True)
    while (knock := socket.recv_fds(door, 1, 2))[0]:
        if descriptors := knock[1]:
            _admit(sidecar, Socket(descriptors[0]), next(map(Descriptor, descriptors[1:]), None))
    sidecar.finish()
    os._exit(0)  # the worker may be stuck on a server that has frozen


def _close_hosts_files() -> None:
    """Closes those that are listed. On some Pythons `os.closerange` tries every number, which takes minutes."""
    for listing in Path("/proc/self/fd"), Path("/dev/fd"):
        for number in [int(path.name) for path in listing.glob("*")]:
            if number > RUN_FOLDER:
                with suppress(OSError):  # the listing's own
                    os.close(number)


def _admit(sidecar: Sidecar, connection: Socket, spill: Descriptor | None) -> None:
    if _is_own_users(connection):
        sidecar.serve(connection, spill)
        return
    connection.close()
    if spill:
        spill.close()


def _load_libraries() -> None:
    """Ends the process if they cannot be loaded. The host then records on a thread."""
    try:
        import breakwatch.runtime.sidecar.store_queue  # noqa: F401
    except ImportError:
        os._exit(1)
    gc.freeze()


def _is_own_users(connection: Socket) -> bool:
    """A worker that has dropped its privileges still has the door, and must not have files written with ours."""
    if not hasattr(socket, "SO_PEERCRED"):
        return True
    _, user, _ = _PEER.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))
    return user in (os.getuid(), os.geteuid())
