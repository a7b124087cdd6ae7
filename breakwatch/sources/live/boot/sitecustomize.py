"""Starts recording in each Python program under `breakwatch run`, which puts this folder first on PYTHONPATH.

Any interpreter may load this file, so it keeps to old syntax and to modules that are loaded anyway.
"""
# ruff: noqa: PTH120, PTH123

import os
import sys


def _start() -> None:
    try:
        __import__("breakwatch").install()
    except Exception:
        # `run` does the telling. This process's own stderr may be a tool result, on its way into a prompt.
        try:
            with open(os.environ["BREAKWATCH_RUN_NOTE"], "xb") as note:
                note.write(os.fsencode(sys.executable))
        except (KeyError, OSError):
            pass


def _hand_over() -> None:
    """Imports the sitecustomize that this one hides."""
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
try:
    _hand_over()  # first, as it may be what makes breakwatch importable
finally:
    _start()
