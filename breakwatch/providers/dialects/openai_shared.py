"""What OpenAI's two formats have in common."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from breakwatch.core.words import safe_name
from breakwatch.providers.dialects import anthropic, base
from breakwatch.providers.dialects.base import Json, count, obj, string, unless
from breakwatch.providers.parts import Kind, Part
from breakwatch.providers.reply import REASONING_CONTEXT, Usage

ENVELOPE = frozenset(
    "model stream cache_control tool_choice parallel_tool_calls reasoning prompt_cache_key prompt_cache_options "
    "prompt_cache_retention".split()
)
_MEDIA_KINDS = {
    "image_url": Kind.IMAGE,
    "input_image": Kind.IMAGE,
    "file": Kind.FILE,
    "input_file": Kind.FILE,
    "input_audio": Kind.FILE,
}
_IN_MEMORY_SECONDS = 300
_MAX_USD = 1e6


def content(piece: Json, role: str) -> Part:
    kind = string(piece.get("type"))
    if kind in ("text", "input_text", "output_text"):
        return base.text_part(role, string(piece.get("text")))
    return base.opaque_part(role, piece, _MEDIA_KINDS.get(kind, Kind.OTHER))


def tool(value: Any) -> Iterable[Part]:
    outer = obj(value)
    inner = obj(outer.get(string(outer.get("type"))))  # Chat nests the definition under its type
    definition = {**outer, string(outer.get("type")): None, **inner} if inner else dict(outer)
    if definition.get("type") == "function":
        del definition["type"]
    if definition.get("defer_loading"):  # at most its name and description are in the prompt
        definition = {key: definition[key] for key in ("name", "description", "defer_loading") if key in definition}
    elif definition.get("type") == "namespace" and isinstance(definition.get("tools"), list):
        definition["tools"] = [each for each in definition["tools"] if not obj(each).get("defer_loading")]
    name = definition.get("name") or outer.get("server_label") or outer.get("type")
    return [
        base.tool_part(
            definition, name, base.marker_of(outer) if base.marker_of(inner) is None else base.marker_of(inner)
        )
    ]


def options(body: Json, *, effort: Any, verbosity: Any, output_format: Any) -> base.Options:
    cache = obj(body.get("prompt_cache_options"))
    in_memory = body.get("prompt_cache_retention") in ("in_memory", "in-memory")
    return base.Options(
        settings={
            "prompt_cache_key": body.get("prompt_cache_key"),
            "tool_choice": unless(body.get("tool_choice"), "auto"),
            "parallel_tool_calls": unless(body.get("parallel_tool_calls"), True),
            "effort": effort or obj(body.get("reasoning")).get("effort"),
            "reasoning mode": unless(obj(body.get("reasoning")).get("mode"), "standard"),
            "verbosity": unless(verbosity, "medium"),
            "output format": unless(output_format, {"type": "text"}),
        },
        others={
            "prompt_cache_options": cache,
            "prompt_cache_retention": body.get("prompt_cache_retention"),
            "truncation": body.get("truncation"),
            REASONING_CONTEXT: obj(body.get("reasoning")).get("context"),
        },
        automatic_marker=base.marker_of(body),
        explicit_only=cache.get("mode") == "explicit",
        lifetime=base.seconds(cache.get("ttl")) or (_IN_MEMORY_SECONDS if in_memory else 0),
    )


def _details(stated: Json) -> Json:
    return obj(stated.get("prompt_tokens_details") or stated.get("input_tokens_details"))


def usage(body: Json, *, summed: bool = False) -> Usage:
    """Gateways and servers each spell the cache figures their own way."""
    stated = obj(body.get("usage"))
    details = _details(stated)
    timings = obj(body.get("timings"))  # llama.cpp
    figures = Usage(
        input=count(
            stated.get("prompt_tokens"),
            stated.get("input_tokens"),
            base.total(count(timings.get("prompt_n")), count(timings.get("cache_n")), None),
        ),
        read=count(
            details.get("cached_tokens"),
            stated.get("prompt_cache_hit_tokens"),
            stated.get("cache_read_input_tokens"),
            stated.get("cached_tokens"),
            stated.get("num_cached_tokens"),
            timings.get("cache_n"),
        ),
        write=count(
            details.get("cache_write_tokens"),
            details.get("cache_creation_tokens"),
            details.get("cache_creation_input_tokens"),
            stated.get("cache_creation_input_tokens"),
            details.get("created_cache_tokens"),
        ),
        output=count(stated.get("completion_tokens"), stated.get("output_tokens")),
        summed=summed,
    )
    cached = (figures.read or 0) + (figures.write or 0)
    if figures.input is None:
        return figures
    # Some gateways leave the cached tokens out of the prompt's count. xAI's total has the reasoning on top instead.
    surplus = (count(stated.get("total_tokens")) or 0) - figures.input - (figures.output or 0)
    reasoning = obj(stated.get("completion_tokens_details")).get("reasoning_tokens")
    is_left_out = surplus == cached != reasoning or (figures.read or 0) > 2 * figures.input
    size = count(figures.input + cached) if is_left_out else figures.input
    return replace(figures, input=size, more_output=count(surplus) if surplus == reasoning != 0 else None)


def written_long(body: Json) -> int | None:
    """In OpenAI's spelling, LiteLLM's or DashScope's."""
    details = _details(obj(body.get("usage")))
    names = "cache_write_tokens_details", "cache_creation_token_details", "cache_creation"
    return anthropic.written_long(next(filter(None, map(details.get, names)), None), usage(body).write)


def prompt_usd(body: Json) -> float | None:
    """OpenRouter states it. Its `cost` includes the answer, so that is of no use here."""
    details = obj(obj(body.get("usage")).get("cost_details"))
    stated = details.get("upstream_inference_prompt_cost", details.get("upstream_inference_input_cost"))
    return float(stated) if isinstance(stated, int | float) and 0 < stated < _MAX_USD else None


def route(body: Json) -> dict[str, str]:
    """The tier that served the request, and the upstream that a gateway such as OpenRouter chose."""
    found = {
        "service_tier": safe_name(unless(body.get("service_tier"), "auto")),
        "upstream": safe_name(body.get("provider")),
    }
    return {name: value for name, value in found.items() if value}
