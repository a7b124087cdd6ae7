"""What one span shows of a model call, under the names of the GenAI conventions, OpenInference or Langfuse."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from breakwatch.core.exchange import PARTS, RequestPart
from breakwatch.providers import DIALECTS, Json, Usage, count, obj, seq, string
from breakwatch.sources.files.reading import decoded, encoded, has_markers, is_cut, usage_of_rest
from breakwatch.sources.files.traces.spans import Span

_GENERATING = ("chat", "generate_content", "text_completion")
_INPUT = "gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"
_OUTPUT = "gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"
_READ = (
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cache_read_input_tokens",
    "llm.token_count.prompt_details.cache_read",
)
_WRITE = (
    "gen_ai.usage.cache_write.input_tokens",
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_creation_input_tokens",
    "llm.token_count.prompt_details.cache_write",
)
# These leave out a count of 0. From any other library, no figure may mean that it does not know of the cache.
_OMIT_ZEROS = "opentelemetry.instrumentation.genai.", "pydantic-ai", "openinference.instrumentation.anthropic"
_FLAT_MESSAGE = re.compile(r"(?:llm\.input_messages|gen_ai\.prompt)\.(\d{1,6})\.(?:message\.)?(.+)")
_FLAT_CALL = re.compile(r"tool_calls\.(\d{1,4})\.(?:tool_call\.)?(?:function\.)?(id|name|arguments)")


class Prompt(NamedTuple):
    dialect: str
    request: bytes
    unseen: tuple[RequestPart, ...]


class Answer(NamedTuple):
    id: Any
    model: Any
    figures: Usage
    said: list[Any]  # messages, in the `genai` dialect
    whole: bytes = b""  # the provider's own response, in the prompt's dialect


def is_call(span: Span) -> bool:
    if kind := span.get("openinference.span.kind", "langfuse.observation.type"):
        return kind in ("LLM", "generation")
    return span.get("gen_ai.operation.name", "llm.request.type") in _GENERATING


def model_of(span: Span) -> Any:
    names = "gen_ai.request.model", "llm.request.model_name", "llm.model_name", "langfuse.observation.model.name"
    return span.get(*names, "gen_ai.response.model")


def _structured(span: Span, *names: str) -> Any:
    value = span.get(*names)
    return decoded(value) if isinstance(value, str) else value


def prompt_of(span: Span) -> Prompt | None:
    """None if it has none, or if any of its text was cut or redacted."""
    prompt = _kept_whole(span) or _by_convention(span)
    return None if prompt is None or span.get("anthropic.content.truncated") or is_cut(prompt.request) else prompt


def _dialect_of(request: Json, span: Span) -> str | None:
    if "contents" in request or "input" in request:
        return ("gemini" if "contents" in request else "openai-responses") if "model" in request else None
    messages = seq(request.get("messages"))
    if not messages or not all("role" in obj(each) for each in messages):
        return None  # such as a framework's own objects
    return "anthropic" if "system" in request or span.library.endswith(".anthropic") else "openai-chat"


def _kept_whole(span: Span) -> Prompt | None:
    value = _structured(span, "input.value", "langfuse.observation.input")
    request = {"messages": value} if isinstance(value, list) else obj(value)
    if (dialect := _dialect_of(request, span)) is None:
        return None
    body = encoded({"model": model_of(span), **request})
    if "model" in request:  # it is the request itself, and not a library's pick from it
        return Prompt(dialect, body, ())
    shown = {"tools": "tools" in request, "markers": has_markers(body)}
    return Prompt(dialect, body, tuple(part for part in PARTS if not shown.get(part, True)))


def _by_convention(span: Span) -> Prompt | None:
    if not (messages := seq(_structured(span, "gen_ai.input.messages")) or _flattened_messages(span)):
        return None
    system, tools = _structured(span, "gen_ai.system_instructions"), _structured(span, "gen_ai.tool.definitions")
    tools = seq(tools) or [decoded(text) for name, text in span.attributes.items() if name.startswith("llm.tools.")]
    has_system = bool(seq(system)) or obj(messages[0]).get("role") in ("system", "developer")
    shown = {"tools": bool(tools) and all(tools), "system": has_system, "messages": True}
    request = {"model": model_of(span), "system": seq(system), "messages": messages}
    request |= {"tools": tools} if shown["tools"] else {}
    return Prompt("genai", encoded(request), tuple(part for part in PARTS if not shown.get(part)))


def _flattened_messages(span: Span) -> list[Json]:
    """Each member of each message is an attribute, so a span's limit on attributes drops some."""
    members: dict[int, Json] = defaultdict(dict)
    for name, value in span.attributes.items() if span.is_whole else ():
        if match := _FLAT_MESSAGE.fullmatch(name):
            members[int(match[1])][match[2]] = value
    return [_unflattened(members[index]) for index in sorted(members)]


def _unflattened(members: Json) -> Json:
    calls: dict[str, Json] = defaultdict(dict)
    for name, value in members.items():
        if match := _FLAT_CALL.fullmatch(name):
            calls[match[1]][match[2]] = value
    return {
        "role": members.get("role"),
        "content": [value for name, value in members.items() if name == "content" or name.endswith("content.text")],
        "tool_call_id": members.get("tool_call_id"),
        "tool_calls": [{"id": each.get("id"), "function": each} for each in calls.values()],
    }


def answer_of(span: Span, prompt: Prompt | None) -> Answer:
    output = _structured(span, "output.value", "langfuse.observation.output")
    if prompt and prompt.dialect != "genai" and (reply := DIALECTS[prompt.dialect].reply(obj(output))[0]).usage.input:
        return Answer(reply.id, reply.model, reply.usage, [], encoded(output))
    said = [output] if "role" in obj(output) else seq(_structured(span, "gen_ai.output.messages"))
    response_id = span.get("gen_ai.response.id") or obj(output).get("id")
    return Answer(response_id, span.get("gen_ai.response.model", "llm.response.model_name"), _figures(span), said)


def _figures(span: Span) -> Usage:
    if details := obj(_structured(span, "langfuse.observation.usage_details")):
        return _of_langfuse(details)
    whole, read, write, output = (count(span.get(*names)) for names in (_INPUT, _READ, _WRITE, _OUTPUT))
    if whole is not None and (span.library.startswith(_OMIT_ZEROS) or write is not None):
        read = read or 0
    if read is not None and "claude" in string(model_of(span)):
        write = write or 0
    # botocore's and older libraries pass on the provider's own count, which leaves the cached tokens out.
    is_botocore = ".botocore" in span.library or span.get("rpc.system") == "aws-api"  # some exports name no library
    if whole is not None and (is_botocore or (read or 0) + (write or 0) > whole):
        return usage_of_rest(whole, read, write, output)
    return Usage(whole, read, write, output)


def _of_langfuse(details: Json) -> Usage:
    """OpenAI's own usage, or Langfuse's counts, of which none includes another."""
    usage = DIALECTS["openai-chat"].reply({"usage": details})[0].usage
    if usage.input and (usage.read or 0) + (usage.write or 0) <= usage.input:
        return usage
    read = count(*map(details.get, ("input_cached_tokens", "cache_read_input_tokens", "input_cache_read")))
    write = count(*map(details.get, ("cache_creation_input_tokens", "input_cache_creation")))
    return usage_of_rest(count(details.get("input"), details.get("input_tokens")), read, write, details.get("output"))
