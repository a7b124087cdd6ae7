"""Puts hooks on the libraries' classes, and says which objects they watch.

`wrap` sets only a flag on an object, and shares the class's hook with `install`. A hook in the object's `__dict__`
would pass to its copies, which would then send through the original.
"""

import functools
import inspect
import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any

from breakwatch.core.guard import guarded
from breakwatch.sources.live.call import Take

Method = Callable[..., Any]  # unbound
Hook = Callable[[Method], Method]

_FLAG = "_breakwatch_wrapped"
_ABSENT = object()
# The wrapped object whose method is running. Emptied at the end, since a task that began meanwhile keeps the context.
_delegator: ContextVar[list[object] | None] = ContextVar("breakwatch_delegator", default=None)
_patching = threading.RLock()  # two threads that wrap at once must not take each other's hook for a stranger's
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_patching._at_fork_reinit)  # type: ignore[attr-defined]


class Watched:
    """There is one, `watched`, because the hooks that ask it are on classes that the whole process shares."""

    def __init__(self) -> None:
        self.is_everything = False
        self.take: Take = lambda _: False

    def __contains__(self, sender: object) -> bool:
        return self.is_everything or _FLAG in getattr(sender, "__dict__", ()) or bool(_delegator.get())

    def add(self, sender: object) -> None:
        vars(sender)[_FLAG] = True  # in debug mode, aiohttp's session warns of `setattr`

    def discard(self, sender: object) -> None:
        vars(sender).pop(_FLAG, None)


watched = Watched()


def is_mock(thing: object) -> bool:
    """True for what `unittest.mock` makes, with or without autospec."""
    return "_mock_children" in getattr(thing, "__dict__", ())


class Patch:
    """Replaces an attribute of a class or a module."""

    def __init__(self, owner: Any, name: str, replacement: Any) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self._original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, replacement)

    def undo(self) -> bool:
        """False if someone else has patched over it. It must then stay, because they call it or will restore it."""
        if vars(self._owner).get(self._name) is not self._replacement:
            return False
        if self._original is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._original)
        return True


class Seam:
    """One method of a library's class, with its hook. Get it from `seam`.

    Only the library's own function is ever replaced. A mock or a tracer that is already in its place is left there, as
    undoing it would also remove a hook on top of it. Until it has gone, the hook is added as the method is looked up.
    """

    def __init__(self, kind: type, name: str, hook: Hook) -> None:
        self.kind, self.name, self._hook = kind, name, hook
        self._patch: Patch | None = None
        self._is_kept = False

    def put_on(self) -> None:
        with _patching:
            method: Any = vars(self.kind).get(self.name)
            if self._is_librarys_own(method):
                if self._patch:
                    self._patch.undo()
                self._patch = Patch(self.kind, self.name, functools.wraps(method)(self._hook(method)))
            elif self._patch is None:
                self._patch = Patch(self.kind, "__getattribute__", self._hooking_lookup())

    def keep_on(self) -> None:
        """For good, since there is no telling when the last copy of a wrapped client has gone."""
        self._is_kept = True
        self.put_on()

    def cover(self, sender: Any) -> None:
        """Hooks a method that the host has set on one object, as in `session.send = partial(session.send, timeout=5)`.

        That may never reach the class's hook. It is tied to the object already, so copies behave as they did.
        """
        own = vars(sender).get(self.name)
        if own is not None and isinstance(sender, self.kind) and not is_mock(own) and _FLAG not in vars(sender):
            vars(sender)[self.name] = self._bound_hook(own, sender)

    def take_off(self) -> None:
        with _patching:
            if self._patch and not self._is_kept and self._patch.undo():
                self._patch = None

    def _is_librarys_own(self, method: object) -> bool:
        module = method.__globals__.get("__name__", "") if type(method) is FunctionType else ""
        return bool(module.partition(".")[0] == self.kind.__module__.partition(".")[0])

    def _bound_hook(self, bound: Any, target: Any) -> Any:
        hooked = self._hook(lambda _, *args, **options: bound(*args, **options))
        return MethodType(functools.wraps(getattr(bound, "__func__", bound))(hooked), target)

    def _hooking_lookup(self) -> Method:
        kind: Any = self.kind
        own_lookup = vars(kind).get("__getattribute__")

        def look_up(target: Any, name: str) -> Any:
            found = own_lookup(target, name) if own_lookup else super(kind, target).__getattribute__(name)
            if name != self.name or vars(kind).get("__getattribute__") is not look_up:
                return found
            if self._is_librarys_own(vars(kind).get(name)):
                self.put_on()
                return getattr(target, name)
            with guarded:
                # What is set on the object itself may have come from this lookup, and so be hooked already.
                if isinstance(found, MethodType) and not is_mock(found) and name not in vars(target):
                    return self._bound_hook(found, target)
            return found

        return look_up


_seams: dict[tuple[type, str], Seam] = {}


def seam(kind: type, name: str, hook: Hook) -> Seam:
    return _seams.setdefault((kind, name), Seam(kind, name, hook))


def delegating_seam(kind: type, name: str) -> Seam:
    """For a method that has other clients send its requests. While it runs on a wrapped object, they are watched."""
    return seam(kind, name, _delegate_async if inspect.iscoroutinefunction(getattr(kind, name)) else _delegate)


def overrides_of(sender: object, seams: list[Seam]) -> list[Seam]:
    """A seam for each of those methods that the sender's class overrides.

    An override need not call `super`: google-genai's hands each request to a client of the running event loop's.
    """
    overrides = []
    for base in seams:
        if base.kind in (classes := type(sender).__mro__):
            owner = next((kind for kind in classes if base.name in vars(kind)), base.kind)
            if owner not in base.kind.__mro__ and not is_mock(vars(owner)[base.name]):
                overrides.append(delegating_seam(owner, base.name))
    return overrides


def _delegate(method: Method) -> Method:
    def watch(sender: Any, *args: Any, **options: Any) -> Any:
        with _OnBehalfOf(sender):
            return method(sender, *args, **options)

    return watch


def _delegate_async(method: Method) -> Method:
    async def watch(sender: Any, *args: Any, **options: Any) -> Any:
        with _OnBehalfOf(sender):
            return await method(sender, *args, **options)

    return watch


class _OnBehalfOf:
    def __init__(self, sender: object) -> None:
        self._senders = [sender] if sender in watched else []

    def __enter__(self) -> None:
        self._outer = _delegator.get()
        _delegator.set(self._senders)

    def __exit__(self, *_: object) -> None:
        self._senders.clear()
        _delegator.set(self._outer)  # not `reset`, which raises when a dropped coroutine is closed in another context
