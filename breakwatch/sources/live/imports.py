"""Calls a function when a module is imported, so that `install` never imports a library that the host does not use."""

import importlib.util
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from breakwatch.core.guard import guarded

Callback = Callable[[ModuleType], None]


class ImportWatch:
    """A finder that finds nothing itself."""

    def __init__(self, callbacks: Mapping[str, Callback]) -> None:
        self._callbacks = dict(callbacks)
        self._searching = threading.local()
        sys.meta_path.insert(0, self)
        for name in callbacks:
            if name in sys.modules:
                self.notify(importlib.import_module(name))  # waits if another thread is still importing it

    def stop(self) -> None:
        self._callbacks.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def notify(self, module: ModuleType) -> None:
        if callback := self._callbacks.pop(module.__name__, None):
            with guarded:
                callback(module)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._callbacks or getattr(self._searching, "is_on", False):
            return None
        self._searching.is_on = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.is_on = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: ModuleSpec, watch: ImportWatch) -> None:
        self._spec, self._watch = spec, watch
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader  # the module never sees the stand-in
        self._loader.exec_module(module)
        self._watch.notify(module)
