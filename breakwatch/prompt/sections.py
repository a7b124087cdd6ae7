"""A prompt's named sections, in the order that lets the most requests share the longest prefix."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from breakwatch.prompt.tools import ToolSet, refuse_repeats

# Text, or a function that gives it. The function takes nothing, or the conversation's `state`.
Content = str | Callable[..., str | Awaitable[str | None] | None] | None

# In cache order. "shared" is the static zone, and "context" goes into the first user message.
ZONES = ("shared", "project", "conversation", "uncached", "context")


class StaticSectionChanged(ValueError):
    """A static section gave another text than it did before. `section` is its name."""

    def __init__(self, section: str) -> None:
        super().__init__(section)
        self.section = section

    def __str__(self) -> str:
        return (
            f"the static section {self.section!r} differs between two builds, so it would split the cache. "
            "Declare it with dynamic(), or move what varies out of it"
        )


@dataclass(frozen=True, slots=True, eq=False)
class Section:
    """Made by `static`, `dynamic`, `dangerously_uncached` and `context`."""

    name: str
    content: Content
    zone: str
    reason: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise ValueError("a section needs a name")
        if not (self.content is None or isinstance(self.content, str) or callable(self.content)):
            raise TypeError(f"the section {self.name!r} must be text or a function, not {type(self.content).__name__}")


def static(name: str, content: Content) -> Section:
    """The same for every conversation. A function is called on every build, to check that it is."""
    return Section(name, content, "shared")


def dynamic(name: str, content: Content, *, scope: Literal["project", "conversation"] = "conversation") -> Section:
    """Computed once per conversation. `scope` says who else gets the same text, and so how early it goes."""
    if scope not in ("project", "conversation"):
        raise ValueError('scope must be "project" or "conversation"')
    return Section(name, content, scope)


def dangerously_uncached(name: str, content: Content, *, reason: str) -> Section:
    """Computed on every turn. Each change pays again for the whole history, and the finding quotes `reason`."""
    if not isinstance(reason, str) or not reason.strip():
        raise ValueError(f"the uncached section {name!r} needs a reason")
    return Section(name, content, "uncached", reason)


def context(name: str, content: Content) -> Section:
    """Computed once per conversation, and put into its first user message."""
    return Section(name, content, "context")


class Prompt:
    """What all conversations of one agent have in common. Make it once, and share it freely."""

    def __init__(self, *sections: Section, tools: ToolSet | None = None) -> None:
        if not all(isinstance(section, Section) for section in sections):
            raise TypeError("a Prompt takes sections made by static(), dynamic(), context() or dangerously_uncached()")
        refuse_repeats("section", (section.name for section in sections))
        self._sections = sorted(sections, key=lambda section: ZONES.index(section.zone))
        self._tools = ToolSet() if tools is None else tools
        self._first_built: dict[str, str | None] = {}

    def _check_static(self, name: str, text: str | None) -> None:
        if self._first_built.setdefault(name, text) != text:
            raise StaticSectionChanged(name)
