"""Which stored requests are safe to send again, and how one run of them is kept apart from all other traffic."""

import re
from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_64_hexdigest

from breakwatch.core.words import utf8
from breakwatch.providers.dialects import DIALECTS
from breakwatch.providers.dialects.base import BILLING_LINE, Json, obj, seq, string
from breakwatch.providers.wire import RUN_TAG
from breakwatch.providers.writing import SPELLINGS, Spelling

# Only the kinds of tool and block that are known to be safe are listed, so a provider's new kind is not sent.
_CLIENT_TOOL = re.compile(r"|custom|function|namespace|local_shell|apply_patch|(?:bash|text_editor|memory)_\d+")
_TEXT_TYPES = frozenset(
    "text input_text output_text refusal message document content search_result thinking redacted_thinking reasoning "
    "tool_use tool_result tool_reference function_call function_call_output custom_tool_call custom_tool_call_output "
    "local_shell_call local_shell_call_output apply_patch_call apply_patch_call_output additional_tools compaction "
    "configuration_update".split()
)
_NESTS_BLOCKS = frozenset(
    "system systemInstruction system_instruction messages input contents content parts output source "
    "functionResponse function_response".split()
)
_MEDIA_MEMBERS = "inlineData", "inline_data", "fileData", "file_data", "audio"
_HELD_MEMBERS = "previous_response_id", "conversation", "prompt", "thread", "cachedContent", "cached_content"
_SEARCHING_MODEL = re.compile(r"-search|deep-research|sonar|compound|:online|@preset", re.IGNORECASE)
_TOOL_FIELDS = "functions", "tools"
_DECLARATIONS = "functionDeclarations", "function_declarations"


def hindrance_in(request: Json, model: str) -> str | None:
    """Why the request must not be sent."""
    if any(name in request for name in _HELD_MEMBERS):
        return "the provider holds a part of the prompt"
    blocks = [request, *_blocks_in(request)]
    edits = seq(obj(request.get("context_management")).get("edits"))
    # The server's summary of a history is billed as output, and the request's limit does not bound it.
    compacts = any(string(obj(edit).get("type")).startswith("compact") for edit in edits)
    if compacts or request.get("mcp_servers") or _SEARCHING_MODEL.search(model) or any(map(_has_server_tool, blocks)):
        return "the provider could run a tool of its own"
    is_text = all(string(block.get("type", "text")) in _TEXT_TYPES for block in blocks)
    has_media = any(block.get(name) for block in blocks for name in _MEDIA_MEMBERS)
    return None if is_text and not has_media else "an image, a file or a server tool's result cannot be rebuilt"


def _blocks_in(owner: Json) -> Iterator[Json]:
    """Its messages and blocks, at any depth. A call's arguments are the user's own JSON, and are not among them."""
    for name in _NESTS_BLOCKS.intersection(owner) if owner.get("type") != "tool_use" else ():
        for block in filter(None, map(obj, _listed(owner[name]))):
            yield block
            yield from _blocks_in(block)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _has_server_tool(owner: Json) -> bool:
    def is_run_by_client(tool: Json) -> bool:
        if tool.keys().isdisjoint(("type", "name")):  # Gemini names a tool's kind by its member
            return tool.keys() <= {*_DECLARATIONS}
        return bool(_CLIENT_TOOL.fullmatch(string(tool.get("type")))) and not _has_server_tool(tool)

    return not all(is_run_by_client(obj(tool)) for tool in _listed(owner.get("tools") or []))


def unstored(request: Json) -> Json:
    """Asks the Responses API not to keep it, unless it names reasoning that the API must then look up."""
    items = map(obj, seq(request.get("input")))
    looks_up = any(item.get("type") == "reasoning" and not item.get("encrypted_content") for item in items)
    return request if looks_up else {**request, "store": False}


def key_for_run(routing_key: str, run_id: str) -> str:
    """Requests that shared a routing key still do, but not with production."""
    return f"{run_id}-{xxh3_64_hexdigest(utf8(routing_key))}"


def tag_for_run(request: Json, dialect: str, run_id: str) -> bool:
    """Opens its tools and its text with the run's tag, in place. A run's requests then share just what they did before.

    It returns False if the first tool takes no description, so that other traffic can still share that tool.
    """
    tag, spelling = RUN_TAG.format(run_id), SPELLINGS[dialect]
    listed = (obj(tool) for name in _TOOL_FIELDS for tool in _listed(request.get(name) or []))
    tools = [tool for entry in listed for tool in _definitions_in(entry) if not tool.get("defer_loading")]
    described = [tool for tool in tools if tool.get("type", "custom") in ("custom", "function", "namespace")]
    for tool in described[:1]:
        tool["description"] = tag + string(tool.get("description"))
    fields = [name for name in DIALECTS[dialect].fields if request.get(name) and name not in _TOOL_FIELDS]
    for name in fields if dialect == "openai-responses" else fields[:1]:  # some models put `input` first
        request[name] = _opened_with(tag, request[name], spelling, are_items=name == "input")
    if key := string(request.get("prompt_cache_key")):
        request["prompt_cache_key"] = key_for_run(key, run_id)
    return tools[:1] == described[:1]


def _definitions_in(tool: Json) -> list[Json]:
    declared = [obj(declaration) for name in _DECLARATIONS for declaration in seq(tool.get(name))]
    return declared or [obj(tool.get(string(tool.get("type")))) or tool]  # Chat nests it under its type


def _opened_with(tag: str, value: Any, spelling: Spelling, *, are_items: bool = False) -> Any:
    """`value` is a text, a block, a message, or a list of those. What has no text gets the tag ahead of it."""
    if isinstance(value, dict):
        member = "text" if "text" in value else spelling.content
        return {**value, member: _opened_with(tag, value.get(member), spelling)}
    if not isinstance(value, list):
        return tag + string(value)
    first, block = obj(next(iter(value), None)), {**spelling.text, "text": tag}
    if string(first.get("text")).startswith(BILLING_LINE):  # it is left out of the prompt only if it comes first
        return [first, *_opened_with(tag, value[1:], spelling)]
    if "text" in first or (spelling.content in first and first.get("type", "message") == "message"):
        return [_opened_with(tag, first, spelling), *value[1:]]
    return [{**spelling.user, spelling.content: [block]} if are_items else block, *value]
