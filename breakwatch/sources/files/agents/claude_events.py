"""What the rows of a Claude Code transcript show between two calls."""

from typing import Any

from breakwatch.core.leads import Lead
from breakwatch.providers import Json, obj, seq, string
from breakwatch.sources.files.agents.claude_requests import blocks_of

_MANY_TOOLS = 10
_OF_TOOL = {
    "ToolSearch": Lead.TOOL_SEARCH,
    "Skill": Lead.SKILL,
    **dict.fromkeys(("EnterPlanMode", "ExitPlanMode"), Lead.MODE),
    **dict.fromkeys(("Task", "Agent"), Lead.SUB_AGENT),
}
_OF_NOTE = {  # by a system row's subtype, or an attachment's type
    "api_error": Lead.ERROR,
    "local_command": Lead.COMMAND,
    "microcompact_boundary": Lead.CLEARED,
    "date_change": Lead.NEW_DATE,
    "invoked_skills": Lead.SKILL,
    **dict.fromkeys(("deferred_tools_delta", "mcp_instructions_delta"), Lead.TOOL_LIST),
    **dict.fromkeys(("plan_mode", "plan_mode_exit", "auto_mode", "auto_mode_exit"), Lead.MODE),
}
_OF_OPENING = {
    "Base directory for this skill": Lead.SKILL,
    "Continue from where you left off": Lead.RESUME,
    "[Request interrupted": Lead.INTERRUPTION,
    "<command-": Lead.COMMAND,
    "<task-notification": Lead.SUB_AGENT,
}
_OF_STATE = {"permissionMode": Lead.MODE, "cwd": Lead.PLACE, "gitBranch": Lead.PLACE, "entrypoint": Lead.RESUME}


class Events:
    def __init__(self) -> None:
        self._seen: set[Lead] = set()
        self._state: dict[str, Any] = {}
        self._tool_calls = 0

    def taken(self) -> set[Lead]:
        """Those since it was last called."""
        seen, self._seen, self._tool_calls = self._seen, set(), 0
        return seen

    def add(self, row: Json, message: Json) -> None:
        kind = row.get("type")
        if kind == "assistant":
            self._add_reply(row, message)
        elif kind == "user":
            self._add_user(row, message)
        else:
            note = obj(row.get("attachment") or row.get("data"))
            if lead := _OF_NOTE.get(string(row.get("subtype") or note.get("type"))):
                self._seen.add(lead)
            if note.get("hookName") == "SessionStart:resume":
                self._seen.add(Lead.RESUME)

    def _add_reply(self, row: Json, message: Json) -> None:
        blocks = list(map(obj, blocks_of(message.get("content"))))
        if row.get("isApiErrorMessage"):
            is_limit = row.get("error") == "rate_limit" or any("limit" in string(b.get("text")).lower() for b in blocks)
            self._seen.add(Lead.LIMIT if is_limit else Lead.ERROR)
        for block in blocks:
            if block.get("type") != "tool_use":
                continue
            self._tool_calls += 1
            name = string(block.get("name"))
            if lead := _OF_TOOL.get(name):
                self._seen.add(lead)
            elif name in ("Edit", "Write") and string(obj(block.get("input")).get("file_path")).endswith("CLAUDE.md"):
                self._seen.add(Lead.INSTRUCTIONS)
            if self._tool_calls == _MANY_TOOLS:
                self._seen.add(Lead.MANY_TOOLS)

    def _add_user(self, row: Json, message: Json) -> None:
        for name, lead in _OF_STATE.items():
            if (value := row.get(name)) is not None and self._state.setdefault(name, value) != value:
                self._state[name] = value
                self._seen.add(lead)
        for block in map(obj, blocks_of(message.get("content"))):
            if block.get("type") == "text":
                text = string(block.get("text"))
                self._seen.update(lead for start, lead in _OF_OPENING.items() if text.startswith(start))
                if not row.get("isMeta"):
                    self._seen.add(Lead.NEW_MESSAGE)
            elif "image" in [obj(part).get("type") for part in (block, *seq(block.get("content")))]:
                self._seen.add(Lead.IMAGE)
