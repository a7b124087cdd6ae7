"""Gemini generateContent. The API takes every name in camelCase and in snake_case."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from breakwatch.core.words import safe_name
from breakwatch.providers.dialects import base
from breakwatch.providers.dialects.base import Json, count, obj, seq, string
from breakwatch.providers.parts import Kind, Part, Role
from breakwatch.providers.reply import Reply, Usage

_SNAKE = re.compile(r"_([a-z])")


def _camel(value: Any) -> Json:
    return {_SNAKE.sub(lambda match: match[1].upper(), key): member for key, member in obj(value).items()}


def _part(value: Json, role: str) -> Part:
    part = _camel(value)
    if "functionCall" in part:
        call = obj(part["functionCall"])
        return base.call_part(call.get("name"), call.get("id"), call.get("args"))
    if "functionResponse" in part:
        result = obj(part["functionResponse"])
        response = obj(result.get("response"))
        text = string(next(iter(response.values()))) if len(response) == 1 else ""
        return Part(Role.USER, Kind.RESULT, text or base.dump(response), base.rest(result, ("response",)))
    if "text" in part:
        return (
            base.thinking_part(part["text"], "") if part.get("thought") else base.text_part(role, string(part["text"]))
        )
    media = _camel(part.get("inlineData") or part.get("fileData"))
    if media:
        is_image = string(media.get("mimeType")).startswith("image/")
        return base.opaque_part(role, media, Kind.IMAGE if is_image else Kind.FILE)
    return base.opaque_part(role, part, omit=("thoughtSignature",))


def _tools(value: Any) -> Iterable[Part]:
    for name, member in _camel(value).items():
        if name != "functionDeclarations":
            yield base.tool_part({name: member}, name)
        else:
            for index, declaration in enumerate(map(_camel, seq(member))):
                part = base.tool_part(declaration, declaration.get("name"))
                part.path = f".functionDeclarations[{index}]"
                yield part


def _content(value: Any, role: str | None = None) -> Iterable[Part]:
    parts = value if isinstance(value, str) else obj(value).get("parts")
    return base.content_parts(parts, role or base.role_of(obj(value).get("role")), _part, ".parts")


def _system(value: Any) -> Iterable[Part]:
    return _content(value, Role.SYSTEM)


def cache_off(control: Any) -> dict[str, str]:
    """For `Options.others`. Gemini's rule takes any entry of this name for a request that declines the cache."""
    return {"cache_control": "off"} if string(obj(control).get("mode", control)).lower() == "off" else {}


def _options(value: Json, headers: Mapping[str, str]) -> base.Options:
    body = _camel(value)
    config = _camel(body.get("generationConfig"))
    return base.Options(
        settings={
            "cachedContent": body.get("cachedContent"),
            "tool_choice": body.get("toolConfig"),
            "output format": config.get("responseSchema") or config.get("responseJsonSchema"),
        },
        others=cache_off(body.get("cacheControl")),
        named_cache=bool(body.get("cachedContent")),
    )


def _parts_of(body: Json) -> list[Any]:
    return seq(obj(obj(next(iter(seq(body.get("candidates"))), None)).get("content")).get("parts"))


def _fold(events: list[Json]) -> Json:
    body: Json = {}
    text: list[str] = []
    others = []
    for event in events:
        if "error" in event and body:
            break
        body.update(event)
        for part in map(obj, _parts_of(event)):
            if "text" not in part:
                others.append(part)
            elif not part.get("thought"):
                text.append(string(part["text"]))
    return {**body, "candidates": [{"content": {"parts": [{"text": "".join(text)}, *others]}}]}


def _reply(body: Json) -> tuple[Reply, Iterable[Part]]:
    stated = obj(body.get("usageMetadata"))
    usage = Usage(
        input=count(stated.get("promptTokenCount")),
        read=count(stated.get("cachedContentTokenCount")),
        output=count(stated.get("candidatesTokenCount")),
        summed=bool(count(stated.get("toolUsePromptTokenCount"))),
        more_output=count(stated.get("thoughtsTokenCount")),
    )
    tier = base.string(stated.get("serviceTier") or stated.get("trafficType")).lower().removeprefix("on_demand_")
    names = safe_name(body.get("responseId")), safe_name(body.get("modelVersion"))
    reply = Reply(usage, *names, others=base.priced_tier(tier))
    return reply, base.content_parts(_parts_of(body), Role.ASSISTANT, _part)


DIALECT = base.Dialect(
    name="gemini",
    paths=(
        base.VERTEX_PROJECT + r"(?:/publishers/google)?/models/(?P<model>[^/:]+):(?:g|streamG)enerateContent",
        base.VERTEX_PROJECT + r"/(?P<model>(?:endpoints|tunedModels)/[^/:]+):(?:g|streamG)enerateContent",
    ),
    fields={"tools": _tools, "systemInstruction": _system, "system_instruction": _system, "contents": _content},
    envelope=frozenset(
        "model cachedContent cached_content toolConfig tool_config generationConfig generation_config "
        "cacheControl cache_control".split()
    ),
    options=_options,
    fold=_fold,
    reply=_reply,
    operation="generate_content",
)
