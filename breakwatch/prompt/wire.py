"""How each API spells text, tools, markers and a request."""

from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]

_SCOPE_BETA = "prompt-caching-scope-2026-01-05"


class Anthropic:
    """The other APIs are described by how they differ from this one."""

    extends_messages = True  # a block may be added to a message that has been cached
    has_lookback = True
    marks_tools = True

    def text(self, text: str) -> Json:
        return {"type": "text", "text": text}

    def tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}

    def content_key(self, message: Json) -> str | None:
        """The member that holds a message's blocks, if they can take a marker."""
        return "content"

    def can_mark(self, block: Json) -> bool:
        return block.get("type") not in ("thinking", "redacted_thinking") and block.get("text") != ""

    def mark(self, blocks: list[Json], index: int, *, is_long: bool, is_global: bool = False) -> None:
        lifetime, scope = {"ttl": "1h"} if is_long else {}, {"scope": "global"} if is_global else {}
        blocks[index]["cache_control"] = {"type": "ephemeral", **lifetime, **scope}

    def request(self, model: str, tools: list[Json], system: list[Json], messages: list[Json]) -> Json:
        return {"model": model, **_present(tools=tools, system=system), "messages": messages}

    def extras(self, betas: Sequence[str], *, has_markers: bool, sends_scope: bool) -> Json:
        betas = [*betas, *([_SCOPE_BETA] if sends_scope and _SCOPE_BETA not in betas else [])]
        return {"extra_headers": {"anthropic-beta": ",".join(betas)}} if betas else {}


class Converse(Anthropic):
    def text(self, text: str) -> Json:
        return {"text": text}

    def tool(self, name: str, description: str, schema: Json) -> Json:
        return {"toolSpec": {"name": name, "description": description, "inputSchema": {"json": schema}}}

    def can_mark(self, block: Json) -> bool:
        return "reasoningContent" not in block

    def mark(self, blocks: list[Json], index: int, *, is_long: bool, is_global: bool = False) -> None:
        blocks.insert(index + 1, {"cachePoint": {"type": "default", **({"ttl": "1h"} if is_long else {})}})

    def request(self, model: str, tools: list[Json], system: list[Json], messages: list[Json]) -> Json:
        return {"modelId": model, **_present(toolConfig=_present(tools=tools), system=system), "messages": messages}

    def extras(self, betas: Sequence[str], *, has_markers: bool, sends_scope: bool) -> Json:
        return {"additionalModelRequestFields": {"anthropic_beta": list(betas)}} if betas else {}


class Chat(Anthropic):
    """In explicit mode, the only one that writes four markers. It looks up nothing but the request's own."""

    extends_messages = has_lookback = marks_tools = False

    def tool(self, name: str, description: str, schema: Json) -> Json:
        return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}

    def content_key(self, message: Json) -> str | None:
        return None if message.get("role") == "assistant" else "content"

    def mark(self, blocks: list[Json], index: int, *, is_long: bool, is_global: bool = False) -> None:
        blocks[index]["prompt_cache_breakpoint"] = {"mode": "explicit"}

    def request(self, model: str, tools: list[Json], system: list[Json], messages: list[Json]) -> Json:
        opening = [{"role": "system", "content": system}] if system else []
        return {"model": model, **_present(tools=tools), "messages": opening + messages}

    def extras(self, betas: Sequence[str], *, has_markers: bool, sends_scope: bool) -> Json:
        return {"prompt_cache_options": {"mode": "explicit"}} if has_markers else {}


class ClaudeOverChat(Chat):
    """Gateways pass Anthropic's markers on."""

    has_lookback = True
    mark = Anthropic.mark
    extras = Anthropic.extras


class Responses(Chat):
    def text(self, text: str) -> Json:
        return {"type": "input_text", "text": text}

    def tool(self, name: str, description: str, schema: Json) -> Json:
        return {"type": "function", "name": name, "description": description, "parameters": schema, "strict": False}

    def content_key(self, message: Json) -> str | None:
        if message.get("type") in ("function_call_output", "custom_tool_call_output"):
            return "output"
        return "content" if message.get("role") in ("user", "system", "developer") else None

    def mark(self, blocks: list[Json], index: int, *, is_long: bool, is_global: bool = False) -> None:
        blocks[index]["prompt_cache_breakpoint"] = {"mode": "explicit", **({"ttl": "12h"} if is_long else {})}

    def request(self, model: str, tools: list[Json], system: list[Json], messages: list[Json]) -> Json:
        # Not `instructions`, which takes no marker and which some models never cache.
        opening = [{"role": "developer", "content": system}] if system else []
        return {"model": model, **_present(tools=tools), "input": opening + messages}


def _present(**members: Any) -> Json:
    return {name: value for name, value in members.items() if value}


APIS = {"anthropic": Anthropic, "bedrock": Converse, "openai-chat": Chat, "openai-responses": Responses}
