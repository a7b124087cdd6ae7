"""Libraries that depart from the GenAI conventions. Their spans are rewritten under the names that `content` reads."""

import ast
import json
from contextlib import suppress
from typing import Any

from breakwatch.providers import DIALECTS, Json, Usage, count, obj, seq, string
from breakwatch.sources.files.reading import decoded
from breakwatch.sources.files.traces.spans import Span

LITELLM_REQUEST = "raw_gen_ai_request"
_REQUEST_KEYS = "tools", "system", "messages", "tool_choice", "thinking"
_USAGE = "input_tokens", "cache_read.input_tokens", "cache_write.input_tokens", "output_tokens"


def conventional(span: Span) -> Span:
    if string(span.get("ai.operationId")).endswith((".doGenerate", ".doStream")):
        return _of_vercel(span)
    if span.name == LITELLM_REQUEST:
        return _of_litellm(span)
    return _of_logfire(span) if span.get("logfire.span_type") and span.get("request_data") else span


def _with(span: Span, attributes: Json) -> Span:
    known = {name: value for name, value in attributes.items() if value is not None}
    return span._replace(attributes=span.attributes | known)


def _usage(figures: Usage) -> Json:
    return {f"gen_ai.usage.{name}": value for name, value in zip(_USAGE, figures.counts, strict=True)}


def _providers_figures(usage: Json) -> Usage:
    dialect = "openai-responses" if "input_tokens_details" in usage else "anthropic"
    return DIALECTS["openai-chat" if "prompt_tokens" in usage else dialect].reply({"usage": usage})[0].usage


def _of_logfire(span: Span) -> Span:
    """A stream is a span that ends as the reply begins, and then a log that has the whole call."""
    has_reply = span.get("gen_ai.usage.input_tokens", "gen_ai.output.messages", "response_data") is not None
    if span.get("logfire.span_type") != "log" and not (has_reply or span.has_failed):
        return span._replace(attributes={})
    if span.start and isinstance(took := span.get("duration"), float) and 0 < took < span.start:
        span = span._replace(start=span.start - took)
    raw = span.get("gen_ai.usage.raw")  # the only place where it records a count of 0
    return _with(span, _usage(_providers_figures(obj(decoded(raw) or raw))))


def _of_vercel(span: Span) -> Span:
    metadata = obj(decoded(span.get("ai.response.providerMetadata")))
    figures = _providers_figures(obj(obj(metadata.get("anthropic")).get("usage")))
    if not figures.input:
        read = span.get("ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens")
        figures = Usage(
            count(span.get("gen_ai.usage.input_tokens", "ai.usage.inputTokens", "ai.usage.promptTokens")),
            count(read, obj(metadata.get("openai")).get("cachedPromptTokens")),
            count(span.get("ai.usage.inputTokenDetails.cacheWriteTokens")),
            count(span.get("ai.usage.outputTokens", "ai.usage.completionTokens")),
        )
    messages = [_vercel_message(obj(each)) for each in seq(decoded(span.get("ai.prompt.messages")))]
    tools = [obj(decoded(each)) for each in seq(span.get("ai.prompt.tools"))]
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": span.get("gen_ai.request.model", "ai.model.id"),
        "gen_ai.input.messages": messages or None,
        "gen_ai.tool.definitions": list(map(_unmarked, tools)) or None,
    }
    return _with(span, attributes | _usage(figures))


def _unmarked(value: Json) -> Json:
    """Cache markers are among the options, and a marker that moves is not an edit."""
    return {name: each for name, each in value.items() if name not in ("providerOptions", "providerMetadata")}


def _vercel_message(message: Json) -> Json:
    content = message.get("content")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else map(obj, seq(content))
    return {"role": message.get("role"), "parts": list(map(_vercel_part, parts))}


def _vercel_part(part: Json) -> Json:
    call = {"id": part.get("toolCallId"), "name": part.get("toolName")}
    if part.get("type") == "tool-call":
        return {"type": "tool_call", **call, "arguments": part.get("input", part.get("args"))}
    if part.get("type") == "tool-result":
        return {"type": "tool_call_response", **call, "response": json.dumps(part.get("output", part.get("result")))}
    return {"type": "reasoning", "content": part.get("text")} if part.get("type") == "reasoning" else _unmarked(part)


def _literal(value: Any) -> Any:
    """LiteLLM writes lists and objects as Python does. None for one that was cut short."""
    if not string(value).startswith(("[", "{")):
        return value
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(value)))
    return None


def _of_litellm(span: Span) -> Span:
    """Inside an application's span, each call overwrites that span's attributes, and only this child tells of it."""
    named = [(name.split(".", 2), value) for name, value in span.attributes.items() if name.startswith("llm.")]
    members = {path[-1]: _literal(value) for path, value in named}
    if not (figures := _providers_figures(obj(members.get("usage")))).input:
        return span
    request = {name: members[name] for name in _REQUEST_KEYS if name in members}
    is_anthropic = "llm.anthropic.messages" in span.attributes
    is_known = (is_anthropic or "choices" in members) and span.is_whole and None not in request.values()
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": members.get("model"),
        "gen_ai.response.id": members.get("id"),
        "input.value": request if is_known else None,
        "output.value": {name: value for name, value in members.items() if name not in request},
    }
    span = span._replace(attributes={}, library="litellm.anthropic" if is_anthropic else span.library)
    return _with(span, attributes | _usage(figures))
