"""Lets a forked child finish the imports that one of our threads was in the middle of.

The worker takes about a second to import its libraries, and a fork must not wait for that. But the child inherits
modules that are half run, and import locks whose owner is gone: its next import of any of them would hang. They cannot
simply be imported afresh, because the modules that did finish, compiled ones among them, already refer to them. So
each is run again in its own module object, when it is next imported.
"""

import importlib
import sys
import time
import warnings
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType
from typing import Any

from breakwatch.core import threads

_MAX_WAIT_SECONDS = 0.04
_POLL_SECONDS = 0.0005


def _import_locks() -> dict[str, Any]:
    locks: dict[str, Any] = importlib.import_module("importlib._bootstrap")._module_locks
    return locks


def _unfinished() -> list[str]:
    locks = _import_locks().copy()
    return [name for name, lock in locks.items() if getattr(lock(), "owner", None) in threads.own_idents]


def let_compiled_modules_finish() -> None:
    """Before a fork. A compiled module cannot be run again, and takes a few milliseconds."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while any(map(_is_compiled, _unfinished())) and time.monotonic() < deadline:
        threads.sleep(_POLL_SECONDS)


def _is_compiled(name: str) -> bool:
    return isinstance(getattr(sys.modules.get(name), "__loader__", None), ExtensionFileLoader)


def resume_unfinished_imports() -> None:
    """In the child."""
    names = _unfinished()
    threads.own_idents.clear()
    for name in names:
        del _import_locks()[name]
    if modules := {name: sys.modules.pop(name) for name in names if name in sys.modules}:
        sys.meta_path.insert(0, _Resumer(modules))


class _Resumer:
    """A finder and a loader."""

    def __init__(self, modules: dict[str, ModuleType]) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._modules or (original := self._modules[name].__spec__) is None:
            return None
        spec = ModuleSpec(name, self, origin=original.origin, loader_state=original.loader)  # type: ignore[arg-type]
        spec.submodule_search_locations, spec.has_location = original.submodule_search_locations, original.has_location
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._modules.pop(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        spec.loader, spec.loader_state = spec.loader_state, None
        with warnings.catch_warnings(action="ignore"):  # what it had already registered, it registers again
            spec.loader.exec_module(module)
