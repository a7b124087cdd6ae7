"""A tool list that never changes. What would change it, a rare tool, a late one or a mode, goes through calls."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from breakwatch.core import plain

SEARCH, CALL = "search_tools", "call_tool"
_MAX_FOUND = 5
_WORD = re.compile(r"[^\W_]+")


def refuse_repeats(kind: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"more than one {kind} is named {name!r}")


class Tool:
    """`schema` is copied, so a later change to it reaches no request. A deferred tool is found by searching."""

    def __init__(
        self, name: str, description: str, schema: Mapping[str, Any] | None = None, *, deferred: bool = False
    ) -> None:
        self._name, self._description, self._deferred = name, description, deferred
        self._schema = plain.dumps(schema or {"type": "object", "properties": {}})

    def _definition(self) -> tuple[str, str, dict[str, Any]]:
        return self._name, self._description, json.loads(self._schema)


@dataclass(frozen=True, slots=True)
class Mode:
    """A way of working, such as read-only planning. While it is on, only the tools in `allows` may be called."""

    name: str
    instructions: str
    _: KW_ONLY
    allows: Collection[str] | None = None


class ToolCall(NamedTuple):
    name: str
    arguments: Mapping[str, Any]


def _object(**properties: str) -> dict[str, Any]:
    members = {name: {"type": kind} for name, kind in properties.items()}
    return {"type": "object", "properties": members, "required": list(properties)}


_SEARCH_TOOLS = (
    Tool(SEARCH, "Find more tools by keyword. Gives their names and argument schemas.", _object(query="string")),
    Tool(CALL, f"Call a tool that {SEARCH} found.", _object(name="string", arguments="object")),
)


class ToolSet:
    """Sent sorted by name. With `late`, a conversation may add tools, even if none is deferred yet."""

    def __init__(self, *tools: Tool, modes: Iterable[Mode] = (), late: bool = False) -> None:
        self._deferred = {tool._name: tool for tool in tools if tool._deferred}
        self._is_searchable = late or bool(self._deferred)
        self._modes: dict[str, Mode] = {}
        self._switches: dict[str, tuple[Mode, bool]] = {}
        listed = [tool for tool in tools if not tool._deferred] + (list(_SEARCH_TOOLS) if self._is_searchable else [])
        for mode in modes:
            enter, leave = f"enter_{mode.name}_mode", f"exit_{mode.name}_mode"
            self._modes[mode.name] = mode
            self._switches.update({enter: (mode, True), leave: (mode, False)})
            listed += [Tool(enter, f"Start {mode.name} mode."), Tool(leave, f"End {mode.name} mode.")]
        refuse_repeats("tool", (tool._name for tool in [*listed, *(tool for tool in tools if tool._deferred)]))
        self._listed = {tool._name: tool for tool in sorted(listed, key=lambda tool: tool._name)}


@dataclass(slots=True)
class Toolbox:
    """One conversation's view of a tool set."""

    tools: ToolSet
    late: dict[str, Tool] = field(default_factory=dict)
    mode: Mode | None = None

    def add(self, tools: Collection[Tool]) -> None:
        if not self.tools._is_searchable:
            raise ValueError("to add tools in mid-conversation, make the ToolSet with late=True")
        refuse_repeats("tool", [*self.tools._listed, *self.tools._deferred, *(tool._name for tool in tools)])
        self.late.update({tool._name: tool for tool in tools})

    def switch(self, name: str | None) -> None:
        if name is not None and name not in self.tools._modes:
            raise ValueError(f"the ToolSet has no mode named {name!r}")
        self.mode = None if name is None else self.tools._modes[name]

    def mode_notice(self) -> str:
        if self.mode is None:
            return "No mode is on. Every tool may be used."
        allows = self.mode.allows
        limit = "" if allows is None else f" Only these tools may be used: {', '.join(sorted(allows)) or 'none'}."
        return f"{self.mode.name} mode is on. {self.mode.instructions}{limit}"

    def late_notice(self) -> str:
        return f"These tools can now be found with {SEARCH}: {', '.join(sorted(self.late))}."

    def route(self, name: str, arguments: Mapping[str, Any] | str) -> ToolCall | str:
        """The model wrote both, so a mistake is answered in words that it can act on."""
        hidden = {**self.tools._deferred, **self.late}
        if (given := _arguments(arguments)) is None:
            return "The arguments must be a JSON object."
        if name in self.tools._switches:
            mode, is_on = self.tools._switches[name]
            if self.mode in (None, mode):  # one mode's limits are not escaped by way of another
                self.mode = mode if is_on else None
            return self.mode_notice()
        if self.tools._is_searchable and name == SEARCH:
            return _search(str(given.get("query", "")), hidden.values())
        if self.tools._is_searchable and name == CALL:
            wanted = str(given.get("name"))
            if wanted not in hidden:
                return f"{SEARCH} has no tool named {wanted!r}."
            return self.route(wanted, given.get("arguments") or {})
        if name not in self.tools._listed and name not in hidden:
            return f"There is no tool named {name!r}."
        if self.mode and self.mode.allows is not None and name not in self.mode.allows:
            return f"{name} was not run. {self.mode_notice()}"
        return ToolCall(name, given)


def _arguments(value: Any) -> Mapping[str, Any] | None:
    try:
        value = json.loads(value or "{}") if isinstance(value, str) else value
    except ValueError:
        return None
    return value if isinstance(value, Mapping) else None


def _search(query: str, tools: Iterable[Tool]) -> str:
    wanted = set(_WORD.findall(query.lower()))
    scores = {tool: sum(word in f"{tool._name} {tool._description}".lower() for word in wanted) for tool in tools}
    found = sorted((tool for tool in scores if scores[tool]), key=lambda tool: (-scores[tool], tool._name))
    if not found:
        return "No tool matches. There are: " + (", ".join(sorted(tool._name for tool in scores)) or "none") + "."
    keys = "name", "description", "schema"
    return json.dumps([dict(zip(keys, tool._definition(), strict=True)) for tool in found[:_MAX_FOUND]])
