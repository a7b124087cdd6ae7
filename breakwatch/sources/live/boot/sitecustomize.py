"""Starts recording in each Python program under `breakwatch run`, which puts this folder first on PYTHONPATH.

Any interpreter may load this file, so it keeps to old syntax and to modules that are loaded anyway.
"""
# ruff: noqa: PTH120, PTH123

import os
import sys


def _borrow() -> None:
    """Loads the package that this file lies in, and none of the libraries beside it. They may clash with the host's."""
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    spec = PathFinder.find_spec("breakwatch", [__file__.rsplit(os.sep, 5)[0]])
    assert spec is not None and spec.loader is not None
    package = sys.modules["breakwatch"] = module_from_spec(spec)
    try:
        spec.loader.exec_module(package)
    except Exception:
        del sys.modules["breakwatch"]
        raise


def _start() -> None:
    try:
        try:
            __import__("breakwatch")
        except ImportError:
            _borrow()
        sys.modules["breakwatch"].install()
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
