"""Runs a function before the process ends, also by the ways out that skip `atexit`.

uvicorn drains its requests, puts back the signal handlers that it found, and raises the signal again. Celery's and
multiprocessing's children call `os._exit`. A signal handler of ours would either displace the host's or be displaced
by it, so the calls that end the process are wrapped instead. Each then does exactly what it would have done.
"""

import atexit
import functools
import os
import signal
from collections.abc import Callable
from typing import Any

from breakwatch.core.guard import guarded

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]


def _ends_the_process(number: object) -> bool:
    return any(number == each and signal.getsignal(each) == signal.SIG_DFL for each in _STOP_SIGNALS)


@functools.cache
def run_before_exit(last_act: Callable[[], None]) -> None:
    """`last_act` may be run more than once. A forked child inherits the arrangement."""
    atexit.register(last_act)
    _wrap(os, "_exit", last_act, lambda arguments: True)
    _wrap(signal, "raise_signal", last_act, lambda arguments: any(map(_ends_the_process, arguments)))
    _wrap(os, "kill", last_act, _kills_this_process)


def _kills_this_process(arguments: tuple[object, ...]) -> bool:
    return arguments[:1] == (os.getpid(),) and any(map(_ends_the_process, arguments[1:]))


def _wrap(module: Any, name: str, last_act: Callable[[], None], is_end: Callable[[tuple[object, ...]], bool]) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def wrapper(*arguments: object, **options: object) -> Any:
        try:
            with guarded:
                if is_end(arguments):
                    last_act()
        finally:  # a second Ctrl-C cuts the wait short, and must not keep the process alive
            result = original(*arguments, **options)
        return result

    wrapper.__module__ = module.__name__  # so that it can still be pickled by name
    setattr(module, name, wrapper)
