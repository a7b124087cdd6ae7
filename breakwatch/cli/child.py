"""Runs a program so that it, and whoever started it, cannot tell that anything stands between them."""

import errno
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

import click

from breakwatch.core.words import visible

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_FROM_KEYS = ("SIGINT", "SIGQUIT")


def supervise(command: Sequence[str], environment: Mapping[str, str], meanwhile: Callable[[], None]) -> int:
    """The exit status, or minus the signal that ended the program."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        elif signal.Signals(number).name not in _FROM_KEYS or not _terminal_signals_us():
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    for number in numbers:
        signal.signal(number, pass_on)
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        click.echo(f"breakwatch: {visible(command[0])}: {error.strerror}", err=True)
        sys.exit(127 if error.errno == errno.ENOENT else 126)  # as a shell does
    for number in early:
        child.send_signal(number)
    while child.returncode is None:
        with suppress(subprocess.TimeoutExpired):
            child.wait(0.5)
        meanwhile()
    for number in numbers:
        signal.signal(number, signal.SIG_DFL)
    return child.returncode


def _terminal_signals_us() -> bool:
    """If so, it signals the child too, and passing Ctrl-C on would make it two."""
    if os.name != "posix":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def end_as(status: int) -> NoReturn:
    """By the same signal, if that is how the child ended: a shell script stops at a Ctrl-C only then."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the child's core file is the one that matters
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)
