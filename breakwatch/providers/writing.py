"""Writes a prompt as the JSON of a request. It is the reverse of the dialects' readers.

What an edit has not touched is copied from the recorded request, so a dialect's rarer members pass through.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from breakwatch.providers.dialects import DIALECTS, ollama
from breakwatch.providers.dialects.base import MARKER_KEYS, Json, count, obj, seq, string
from breakwatch.providers.parts import MEDIA_PREFIX, Role
from breakwatch.providers.rules import Traits


class Spelling(NamedTuple):
    content: str = "content"  # the member of a message that lists its blocks
    text: Mapping[str, Any] = MappingProxyType({"type": "text"})  # a block of text, without its text
    answer_text: Mapping[str, Any] | None = None  # the same in an assistant's message, where that differs
    user: Mapping[str, str] = MappingProxyType({"role": "user"})  # a message, without its content
    system_role: str = "system"
    system_path: str = "{}[{}]"  # of a block in the member that holds the system text
    has_result_messages: bool = False  # a tool's result is a message of its own, and takes no text beside it
    has_cache_options: bool = False  # it takes `prompt_cache_options`


SPELLINGS = {
    "anthropic": Spelling(),
    "bedrock": Spelling(text={}),
    "gemini": Spelling("parts", {}, system_path="{}.parts[{}]"),
    "gemini-interactions": Spelling(user={"type": "user_input"}, system_path="{}", has_result_messages=True),
    "genai": Spelling("parts"),
    "ollama": Spelling(system_path="{}", has_result_messages=True),
    "openai-chat": Spelling(has_result_messages=True, has_cache_options=True),
    "openai-responses": Spelling(
        text={"type": "input_text"},
        answer_text={"type": "output_text", "annotations": []},
        system_role="developer",
        system_path="{}",
        has_result_messages=True,
        has_cache_options=True,
    ),
}
# Where the dialects keep each setting that an edit can take from another request, unless that is under its own name.
_SETTING_MEMBERS = {
    "effort": ("reasoning_effort", "reasoning.effort", "output_config.effort", "outputConfig.effort"),
    "thinking": ("thinking", "think", "additionalModelRequestFields.thinking"),
    "tool_choice": ("tool_choice", "toolConfig.toolChoice"),
    "verbosity": ("verbosity", "text.verbosity"),
    "output format": (
        "response_format",
        "text.format",
        "output_config.format",
        "output_format",
        "outputConfig.textFormat",
    ),
    **{name: (f"options.{name}",) for name in ollama.LOAD_OPTIONS},
}
_OUTPUT_LIMITS = {  # each with its least value. OpenAI's reasoning models refuse `max_tokens`, and fewer than 16
    "bedrock": ("inferenceConfig.maxTokens", 16),
    "gemini": ("generationConfig.maxOutputTokens", 1),
    "gemini-interactions": ("generation_config.max_output_tokens", 16),
    "ollama": ("options.num_predict", 1),
    "openai-chat": ("max_completion_tokens", 16),
    "openai-responses": ("max_output_tokens", 16),
}
_GEMINI_OUTPUT = re.compile("max_?output_?tokens|candidate_?count", re.IGNORECASE)
_NESTS_MARKERS = "content", "output", "tool_calls", "function", "toolResult"
_PATH = re.compile(r"\.(\w+)(?:\[(\d+)])?")


class DraftBlock(NamedTuple):
    text: str | None = None  # if it is new text. Otherwise it lies at `path` in `item`
    item: Any = None
    path: str = ""
    marker: Json | None = None


class DraftItem(NamedTuple):
    field: str
    role: str
    blocks: list[DraftBlock]
    recorded: Any = None  # the item whose other members it keeps
    is_intact: bool = False  # it has that item's blocks


def marker_for(traits: Traits, dialect: str, ttl: str | None) -> Json:
    """`ttl` is None for the default lifetime."""
    name, lifetime = traits.marker_name(dialect), {"ttl": ttl} if ttl else {}
    kinds = {"cachePoint": {"type": "default"}, "cache_control": {"type": "ephemeral"}}
    return {name: kinds.get(name, {"mode": "explicit"}) | lifetime}


def with_setting(envelope: Json, name: str, donor: Json) -> Json:
    for path in _SETTING_MEMBERS.get(name, (name,)):
        envelope = with_member(envelope, path, _member(donor, path))
    if name == "thinking":  # the output limit must lie above its budget
        for path in ("max_tokens", "inferenceConfig.maxTokens"):
            limits = [count(_member(request, path)) or 0 for request in (envelope, donor)]
            envelope = with_member(envelope, path, max(limits) or None)
    return envelope


def _member(envelope: Json, path: str) -> Any:
    outer, _, inner = path.partition(".")
    return obj(envelope.get(outer)).get(inner) if inner else envelope.get(outer)


def with_member(envelope: Json, path: str, value: Any) -> Json:
    """None takes the member out."""
    outer, _, inner = path.partition(".")
    if inner:
        value = with_member(obj(envelope.get(outer)), inner, value) or None
    return {name: member for name, member in {**envelope, outer: value}.items() if member is not None}


def with_least_output(request: Json, dialect: str, provider: str, *, is_warm_up: bool) -> tuple[Json, int]:
    """Gives the request, unstreamed and with the lowest limit on its output, and that limit.

    Anthropic takes 0 for a warm-up, except beside a thinking budget, a schema or a forced tool.
    """
    thinking = obj(request.get("additionalModelRequestFields", request)).get("thinking")
    # A limit must lie above the budget for thinking. OpenRouter has that under `reasoning`.
    budget = count(obj(thinking).get("budget_tokens"), obj(request.get("reasoning")).get("max_tokens")) or 0
    member, least = _OUTPUT_LIMITS.get(dialect, ("max_tokens", 1))
    if dialect == "openai-chat" and provider not in ("openai", "azure.ai.openai"):
        member, least = "max_tokens", 1 if provider == "self-hosted" else least  # many servers ignore the newer name
    elif dialect == "anthropic" and is_warm_up:
        is_forced = obj(request.get("tool_choice")).get("type") in ("any", "tool")
        has_schema = "output_format" in request or "format" in obj(request.get("output_config"))
        least = int(bool(budget or is_forced or has_schema))
    elif dialect == "gemini":
        config = obj(request.get("generationConfig") or request.get("generation_config"))
        kept = {name: value for name, value in config.items() if not _GEMINI_OUTPUT.fullmatch(name)}
        request = with_member(request, "generation_config", None) | {"generationConfig": kept}
    if dialect != "ollama":  # it streams unless it is told not to
        request = with_member(request, "stream", None)
    return with_member(request, member, budget + least), budget + least


def made_up_request(dialect: str, tool: str | None, texts: Sequence[tuple[str, Json | None]]) -> Json:
    """`tool` describes its one tool. The texts come with their markers: the system's, the user's, and so on."""
    spelling, schema = SPELLINGS[dialect], {"type": "object", "properties": {"query": {"type": "string"}}}
    schema_name = "input_schema" if dialect == "anthropic" else "parameters"
    function: Json = {"name": "find", "description": tool, schema_name: schema}
    roles = [spelling.system_role, *["user", "model" if dialect == "gemini" else "assistant"] * len(texts)]
    messages: list[Json] = []
    for role, (text, marker) in zip(roles, texts, strict=False):
        is_plain = marker is None and dialect == "openai-chat"  # some compatible servers take no list of blocks
        kind = (role == "assistant" and spelling.answer_text) or spelling.text
        content = text if is_plain else _marked({**kind, "text": text}, marker)
        messages.append({"role": role, spelling.content: content})
    request: Json
    if dialect == "gemini":
        request = {"systemInstruction": {"parts": messages[0]["parts"]}, "contents": messages[1:]}
        function = {"functionDeclarations": [function]}
    elif dialect == "anthropic":
        request = {"system": messages[0]["content"], "messages": messages[1:]}
    elif dialect == "openai-chat":
        request, function = {"messages": messages}, {"type": "function", "function": function}
    else:  # llama.cpp needs each item's type
        request = {"input": [{"type": "message", **message} for message in messages]}
        function = {"type": "function", **function}
    return with_member(request, "tools", tool and [function])


def request_of(dialect: str, envelope: Json, items: Sequence[DraftItem], strings: Mapping[str, bool]) -> bytes:
    """`strings` says of each field whether it was recorded as a string."""
    if dialect == "ollama":
        return json.dumps(_with_plain_strings(envelope, items, strings), separators=(",", ":")).encode()
    spelling, history, fields = SPELLINGS[dialect], DIALECTS[dialect].history, dict[str, list[Any]]()
    for item in items:
        if item.role == Role.TOOLS:
            written = _tools(item)
        elif item.field == history:
            written = [_message(item, spelling)]
        else:
            written = _elements(item.blocks, spelling)
        fields.setdefault(item.field, []).extend(written)
    request = dict(envelope)
    for name, value in fields.items():
        if name == history or name in ("tools", "functions", "toolConfig.tools"):
            request = with_member(request, name, value)
        elif dialect == "gemini":
            request[name] = {"parts": value}
        elif (text := _plain_text(value)) is not None and strings.get(name):
            request[name] = text
        elif dialect == "gemini-interactions":
            request[name] = "\n".join(element["text"] for element in value)
        elif name == "instructions":  # it is a string, so its blocks and markers need a message
            fields[history].insert(0, {"role": spelling.system_role, "content": value})
        else:
            request[name] = value
    return json.dumps(request, separators=(",", ":")).encode()


def _with_plain_strings(envelope: Json, items: Sequence[DraftItem], fields: Collection[str]) -> Json:
    """Ollama takes no blocks. A message has one string and a list of images, and so has a request with a `prompt`."""
    request = dict(envelope)
    for item in items:
        if item.role == Role.TOOLS or (item.is_intact and item.field == "messages"):
            request.setdefault(item.field, []).append(item.recorded)
            continue
        owner, name = request, item.field if item.field in fields and item.field != "images" else "prompt"
        if "messages" in fields:
            recorded = obj(item.recorded) or {"role": "user" if item.role == Role.USER else "system"}
            owner, name = with_member(recorded, "images", None) | {"content": ""}, "content"
            request.setdefault("messages", []).append(owner)
        blocks = [block for block in item.blocks if not block.path.startswith((".thinking", ".tool_calls"))]
        for text in (string(obj(element).get("text")) for element in _elements(blocks, SPELLINGS["ollama"])):
            if text.startswith(MEDIA_PREFIX):
                owner.setdefault("images", []).append(text)
            else:
                owner[name] = f"{owner[name]}\n{text}" if owner.get(name) else text
    return request


def _tools(item: DraftItem) -> list[Any]:
    block, tool = item.blocks[-1], _unmarked(item.recorded)
    if not item.is_intact and (place := _PATH.fullmatch(block.path)):  # one of several that an item lists
        name = next(name for name, member in tool.items() if isinstance(member, list))
        tool = {**({"type": tool["type"]} if "type" in tool else {}), name: [tool[name][int(place[2])]]}
    return _marked(tool, block.marker)


def _message(item: DraftItem, spelling: Spelling) -> Any:
    message, marker = _unmarked(item.recorded), item.blocks[-1].marker
    if item.is_intact and isinstance(message, dict) and not any(block.marker for block in item.blocks):
        return message
    result = next((name for name in ("output", "result") if name in obj(message)), None)
    if result or obj(message).get("role") in ("tool", "function"):
        *rest, last = _as_blocks(message[name := result or "content"], spelling)
        return {**message, name: [*rest, *_marked(last, marker)]}
    if spelling.content not in obj(message):
        message = dict(spelling.user) if item.role == Role.USER else {"role": spelling.system_role}
    if item.role == Role.ASSISTANT and spelling.answer_text:
        spelling = spelling._replace(text=spelling.answer_text)
    inside = [block for block in item.blocks if block.path.startswith(f".{spelling.content}") or not block.path]
    if item.blocks[-1] not in inside:  # a call, which is a member of the message
        message = {**message, **(marker or {})}
    if not (elements := _elements(inside, spelling)):
        return message
    text = _plain_text(elements) if isinstance(message.get(spelling.content), str) else None
    return {**message, spelling.content: elements if text is None else text}


def _elements(blocks: Sequence[DraftBlock], spelling: Spelling) -> list[Any]:
    elements = []
    for block in blocks:
        value = block.item if block.text is None else block.text
        if block.text is None and (place := _PATH.fullmatch(block.path)) and isinstance(value, dict):
            value = _as_blocks(value[place[1]], spelling)[int(place[2] or 0)]
        elements += _marked(_unmarked(_as_blocks(value, spelling)[0]), block.marker)
    return elements


def _as_blocks(content: Any, spelling: Spelling) -> list[Any]:
    listed = content if isinstance(content, list) else [content]
    return [{**spelling.text, "text": element} if isinstance(element, str) else element for element in listed]


def _plain_text(elements: list[Any]) -> str | None:
    is_plain = len(elements) == 1 and obj(elements[0]).keys() <= {"type", "text", "annotations"}
    return elements[0].get("text") if is_plain else None


def _marked(element: Any, marker: Json | None) -> list[Any]:
    """On Converse, a marker is an element of its own."""
    if marker is None:
        return [element]
    return [element, marker] if "cachePoint" in marker else [{**element, **marker}]


def _unmarked(value: Any) -> Any:
    if isinstance(value, list):
        return [_unmarked(element) for element in seq(value) if obj(element).keys() != {"cachePoint"}]
    if not isinstance(value, dict):
        return value
    members = ((name, member) for name, member in value.items() if name not in MARKER_KEYS)
    return {name: _unmarked(member) if name in _NESTS_MARKERS else member for name, member in members}
