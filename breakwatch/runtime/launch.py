"""Starts a host's sidecar, and opens connections to it.

The host keeps one socket to the sidecar, the door, which its forked workers inherit. Each process that records passes
a socket of its own through the door. The sidecar ends when the door and all of those have closed.
"""

import _socket
import os
import signal
import sys
import time
from array import array
from collections import deque
from contextlib import suppress
from pathlib import Path

from breakwatch.core import threads
from breakwatch.core.settings import RUN_FOLDER_VARIABLE
from breakwatch.runtime.protocol import DOOR, RUN_FOLDER, environment
from breakwatch.runtime.sockets import NO_SIGPIPE, Descriptor, Socket, socket_pair

if sys.platform != "win32":
    import fcntl
    import posix  # gevent and eventlet replace the functions of `os`, and leave these

RUN_PYTHON_VARIABLE = "BREAKWATCH_RUN_PYTHON"  # the `own_python` of `breakwatch run`, joined as a PATH is

_PACKAGE_FOLDER = str(Path(__file__).parents[2])  # the one that holds `breakwatch`
_SHELL = "/bin/sh"
_IN_BACKGROUND = '"$@" &'
_FORK_AND_EXEC = "import os, sys; os.fork() or os.execv(sys.argv[1], sys.argv[1:])"
# Its arguments are the host's process id and the import path.
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from breakwatch.runtime.sidecar.process import main; main()"
_CLOSE_ON_EXEC = 1
_MAX_STARTS, _STARTS_SECONDS = 5, 60  # a sidecar that keeps dying is not started over and over
_MAX_FALSE_STARTS = 3
_ORPHAN_SECONDS = 10
_POLL_SECONDS = 0.02


class NoSidecar(Exception):
    """The message says why, for the user."""


def current_user() -> int:
    """A host that drops its privileges leaves the sidecar that has them, and starts another."""
    return 0 if sys.platform == "win32" else os.getuid()


def own_python() -> list[str]:
    """This interpreter and its import path. Empty for a frozen application, whose executable is the host itself."""
    python = Path(sys.executable or "")
    if not python.name.startswith(("python", "pypy")):  # uWSGI and mod_wsgi embed theirs
        python = Path(sys.exec_prefix, "bin", f"python{sys.version_info.major}.{sys.version_info.minor}")
    if hasattr(sys, "frozen") or not os.access(python, os.X_OK):
        return []
    return [str(python), *map(str, sys.path), _PACKAGE_FOLDER]


def _python_of_run() -> list[str]:
    """The Python of `breakwatch run`, if this package is that command's own. The host may lack its libraries."""
    python = os.environ.get(RUN_PYTHON_VARIABLE, "").split(os.pathsep)
    return python if python[-1] == _PACKAGE_FOLDER else []


class Launcher:
    """There is one in a process. A forked child goes on with its parent's."""

    def __init__(self) -> None:
        self._runs_python = _python_of_run()
        self.uses_thread = sys.platform == "win32"
        self._door: Socket | None = None
        self._user = 0
        self._starts: deque[float] = deque(maxlen=_MAX_STARTS)
        self._false_starts = 0
        self._thread_in: int | None = None  # the process in which a sidecar runs on a thread

    @property
    def has_started(self) -> bool:
        return self._door is not None

    def start(self) -> None:
        """Starts a sidecar process unless one is running, and does not wait for it. Raises `NoSidecar`."""
        if not self.uses_thread and not (self._door and self._user == current_user() and not _has_hung_up(self._door)):
            self._start_process()
        if self.uses_thread:  # loaded here, where neither a call waits for it nor a thread of ours imports
            import breakwatch.runtime.sidecar.store_queue  # noqa: F401

    def _start_process(self) -> None:
        self._close_door()
        if len(self._starts) == _MAX_STARTS and time.monotonic() - self._starts[0] < _STARTS_SECONDS:
            raise NoSidecar("its sidecar keeps ending")
        self._starts.append(time.monotonic())
        python, (door, theirs) = self._runs_python or own_python(), socket_pair()
        with suppress(OSError):  # a sandbox forbids it, or the host is at its limit of processes
            if python:
                _spawn([python[0], "-S", "-c", _BOOT, str(os.getpid()), *python[1:]], theirs)
                self._door, self._user = door, current_user()
        theirs.close()
        self.uses_thread = self._door is None

    def connect(self) -> tuple[Socket, Descriptor | None]:
        """The host's end of a new connection, and its spill file. Raises `NoSidecar`."""
        self.start()
        ours, theirs = socket_pair()
        if self._door is None:
            self._serve_on_thread(theirs)
            return ours, None
        spill = _new_spill()
        passed = array("i", [theirs.fileno(), *([spill.number] if spill else [])])
        try:
            self._door.checked().sendmsg([b"+"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, passed)], NO_SIGPIPE)
        except OSError:  # the connection then ends at once, and the next one starts another sidecar
            self._close_door()
        theirs.close()
        return ours, spill

    def note_end(self, *, had_loaded: bool) -> None:
        """Turns to the thread if several sidecars in a row have ended before they could load their libraries."""
        self._false_starts = 0 if had_loaded else self._false_starts + 1
        if self._false_starts >= _MAX_FALSE_STARTS:
            self._close_door()
            self.uses_thread = True

    def _close_door(self) -> None:
        door, self._door = self._door, None
        if door is not None:
            door.close()

    def _serve_on_thread(self, socket: Socket) -> None:
        if self._thread_in not in (None, os.getpid()):  # SQLite's locks do not survive a fork, so the store could break
            raise NoSidecar("it cannot start its sidecar, and this process was forked from one that records")
        from breakwatch.runtime.sidecar.serving import Sidecar

        self._thread_in = os.getpid()
        Sidecar().serve(socket, None)


def _has_hung_up(door: Socket) -> bool:
    """The sidecar never writes to the door, so there is something to read only once it has ended."""
    try:
        door.checked().recv(1)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _new_spill() -> Descriptor | None:
    """A file in memory, since prompts must not touch the disk. Only Linux has those."""
    with suppress(AttributeError, ImportError, OSError):
        import ctypes  # the Pythons of conda and uv have no `os.memfd_create`

        if (number := ctypes.CDLL(None).memfd_create(b"breakwatch", _CLOSE_ON_EXEC)) >= 0:
            return Descriptor(number)
    return None


def _spawn(command: list[str], door: Socket) -> None:
    """Goes through a process that ends at once, so that the sidecar is no child for the host's `os.wait` to find."""
    # The shell takes a tenth as long as Python does, but the smallest containers have none.
    starter = [_SHELL, "-c", _IN_BACKGROUND, "sh"] if Path(_SHELL).exists() else [command[0], "-Sc", _FORK_AND_EXEC]
    variables, folder = environment(), _locked_run_folder()
    if command[0] != sys.executable:
        variables.pop("PYTHONHOME", None)  # it names the host's Python
    try:
        actions = [
            (os.POSIX_SPAWN_DUP2, door.fileno(), DOOR),
            (os.POSIX_SPAWN_DUP2, folder, RUN_FOLDER),
            *((os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in range(3)),
        ]
        with threads.signals_blocked():
            child = posix.posix_spawn(starter[0], starter + command, variables, file_actions=actions, setpgroup=0)
            with suppress(ChildProcessError):  # the host ignores SIGCHLD, so the kernel has reaped it
                posix.waitpid(child, 0)
            _take_back_signal()
    finally:
        os.close(folder)


def _locked_run_folder() -> int:
    """The sidecar keeps this open, so that `run` can wait for one that has not even started to read."""
    try:
        folder = os.open(os.environ[RUN_FOLDER_VARIABLE], os.O_RDONLY)
    except (KeyError, OSError):
        return os.open(os.devnull, os.O_RDONLY)
    with suppress(OSError):
        fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return folder


def _take_back_signal() -> None:
    """Keeps the starter's SIGCHLD from the host's handler, unless a child of the host's has ended too."""
    if hasattr(signal, "sigtimedwait") and signal.sigtimedwait([signal.SIGCHLD], 0):
        with suppress(ChildProcessError):
            if posix.waitid(os.P_ALL, 0, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
                os.kill(os.getpid(), signal.SIGCHLD)


def wait_for_workers_sidecars() -> None:
    """Waits for the sidecars of workers that this process has killed, as a `multiprocessing` pool does at its end."""
    deadline = time.monotonic() + _ORPHAN_SECONDS
    while any(map(_is_orphaned_sidecar, Path("/proc").glob("[0-9]*"))) and time.monotonic() < deadline:
        threads.sleep(_POLL_SECONDS)


def _is_orphaned_sidecar(process: Path) -> bool:
    """True for one in this container that is younger than this process, and whose host has gone."""
    own = Path("/proc/self")
    with suppress(OSError, ValueError):
        arguments = (process / "cmdline").read_bytes().split(b"\0")
        host = arguments[arguments.index(_BOOT.encode()) + 1].decode()
        is_near = (process / "ns/pid").samefile(own / "ns/pid") and _start_of(process) >= _start_of(own)
        return is_near and not Path("/proc", host).exists()
    return False


def _start_of(process: Path) -> int:
    """In clock ticks, from the 22nd field. The second is a name in brackets, which may hold blanks."""
    return int((process / "stat").read_text().rpartition(")")[2].split()[19])
