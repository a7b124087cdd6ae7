"""Runs a function before the process ends. A host that would lose something by them has its hard exits covered too.

A graceful stop ends in one of three calls. Celery's and multiprocessing's children call `os._exit`. uvicorn drains its
requests, puts back the default signal handler and calls `signal.raise_signal`, and most hand-written handlers do the
same with `os.kill`. A signal handler of ours would either displace the host's or be displaced by it, so those three
calls are wrapped instead.
"""

import atexit
import functools
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

_MACHINES_NAMESPACE = 0xEFFFFFFC  # the inode that Linux gives the PID namespace of the machine itself
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]


def _is_fatal(number: object) -> bool:
    return isinstance(number, int) and number in _STOP_SIGNALS and signal.getsignal(number) == signal.SIG_DFL


# Each with a test of whether its arguments end this process.
_WAYS_OUT: tuple[tuple[ModuleType, str, Callable[[tuple[object, ...]], bool]], ...] = (
    (os, "_exit", lambda arguments: True),
    (signal, "raise_signal", lambda arguments: any(map(_is_fatal, arguments))),
    (os, "kill", lambda arguments: arguments[:1] == (os.getpid(),) and any(map(_is_fatal, arguments[1:]))),
)


@functools.cache
def ends_with_container() -> bool:
    """True in a PID namespace, where the kernel kills every process as soon as the first one ends."""
    try:
        return Path("/proc/self/ns/pid").stat().st_ino != _MACHINES_NAMESPACE
    except OSError:
        return os.getpid() == 1


def run_before_exit(last_act: Callable[[], None]) -> None:
    """Also covers the workers of `multiprocessing`, which run its finalisers in place of `atexit`."""
    atexit.register(last_act)
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, last_act, exitpriority=0)


def run_before_hard_exit(last_act: Callable[[], None]) -> None:
    """`last_act` may be run more than once. A forked child inherits the arrangement.

    Only the builtins are wrapped. Anything else, such as a test's mock, is left until a later call finds it gone.
    """
    for module, name, is_end in _WAYS_OUT:
        found = getattr(module, name)
        if type(found) is BuiltinFunctionType and found.__name__ == name:
            setattr(module, name, _LikeBuiltin(module, found, last_act, is_end))


class _LikeBuiltin:
    """Not a function, which would bind as a method where a class keeps it as an attribute."""

    def __init__(
        self,
        module: ModuleType,
        builtin: Callable[..., Any],
        last_act: Callable[[], None],
        is_end: Callable[[tuple[object, ...]], bool],
    ) -> None:
        functools.update_wrapper(self, builtin)
        self.__module__ = module.__name__  # so that it is pickled by name
        self._builtin, self._last_act, self._is_end = builtin, last_act, is_end

    def __call__(self, *arguments: object, **options: object) -> Any:
        try:
            if self._is_end(arguments):
                self._last_act()
        finally:  # a second Ctrl-C cuts the wait short, and must not keep the process alive
            result = self._builtin(*arguments, **options)
        return result

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return BuiltinFunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builtin, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._builtin

    def __hash__(self) -> int:
        return hash(self._builtin)

    def __repr__(self) -> str:
        return repr(self._builtin)

    def __reduce__(self) -> str:
        return self._builtin.__name__
