"""Anthropic Messages: direct, on Vertex and Foundry, and inside Bedrock's InvokeModel."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from breakwatch.core.words import safe_name
from breakwatch.providers.dialects import base
from breakwatch.providers.dialects.base import Json, count, obj, seq, string, unless
from breakwatch.providers.parts import Kind, Part, Role
from breakwatch.providers.reply import THINKING_OFF, Reply, Usage

_OPAQUE_KINDS = {"image": Kind.IMAGE, "document": Kind.FILE, "compaction": Kind.COMPACTION}
_IN_HOURS = re.compile(r"\dh")
_PRICED_BY = "service_tier", "inference_geo", "speed"


def _block(block: Json, role: str) -> Part:
    kind = string(block.get("type"))
    if kind == "text":
        return base.text_part(role, string(block.get("text")), base.rest(block, ("type", "text")))
    if kind == "tool_use":
        return base.call_part(block.get("name"), block.get("id"), block.get("input"))
    if kind == "tool_result":
        content = base.content_parts(block.get("content"), role, _block)
        return base.result_part(content, base.rest(block, ("type", "content")))
    if kind in ("thinking", "redacted_thinking"):
        return base.thinking_part(block.get("thinking"), block.get("signature") or block.get("data"))
    part = base.opaque_part(role, block, _OPAQUE_KINDS.get(kind, Kind.OTHER))
    part.identity = string(block.get("content") if kind == "compaction" else block.get("id"))
    return part


def _tool(value: Any) -> Iterable[Part]:
    tool = {key: member for key, member in obj(value).items() if (key, member) != ("type", "custom")}
    name = tool.get("name") or tool.get("mcp_server_name") or tool.get("type")
    return [base.tool_part(tool, name, base.marker_of(tool))]


def _system(value: Any) -> Iterable[Part]:
    return base.content_parts([value], Role.SYSTEM, _block, path="")


def _message(value: Any) -> Iterable[Part]:
    message = obj(value)
    role = base.role_of(message.get("role"))
    parts = base.content_parts(message.get("content"), role, _block)
    if "output_config" in message:
        parts.append(Part(role, Kind.SETTING, base.dump(message["output_config"]), path=".output_config"))
    return parts


def thinking_setting(value: Any) -> Any:
    thinking = obj(value)
    if thinking.get("type") in (None, "disabled"):
        return None
    return {key: thinking[key] for key in ("type", "budget_tokens") if key in thinking}


def thinking_off(value: Any) -> dict[str, Any]:
    """As a setting, "disabled" is the same as none. On a model that thinks by default they differ."""
    return {THINKING_OFF: "disabled"} if obj(value).get("type") == "disabled" else {}


def _options(body: Json, headers: Mapping[str, str]) -> base.Options:
    choice, output, thread = obj(body.get("tool_choice")), obj(body.get("output_config")), obj(body.get("thread"))
    edits = [obj(edit) for edit in seq(obj(body.get("context_management")).get("edits"))]
    betas = [*headers.get("anthropic-beta", "").split(","), *map(string, seq(body.get("anthropic_beta")))]
    continues = safe_name(thread.get("previous_message_id")) if thread.get("type") == "continue" else None
    return base.Options(
        settings={
            "tool_choice": unless({key: value for key, value in choice.items() if value}, {}, {"type": "auto"}),
            "thinking": thinking_setting(body.get("thinking")),
            "effort": output.get("effort"),
            "output format": output.get("format") or body.get("output_format"),
            "task_budget": output.get("task_budget"),
            "speed": unless(body.get("speed"), "standard"),
            "context_management": edits or None,
            "mcp_servers": [obj(server).get("name") for server in seq(body.get("mcp_servers"))] or None,
            "inference_geo": unless(body.get("inference_geo"), "global"),
            "anthropic-beta": ",".join(sorted({beta.strip() for beta in betas} - {""})) or None,
        },
        others=thinking_off(body.get("thinking")),
        automatic_marker=base.marker_of(body),
        continues=continues,
        inherits_setup=continues is not None,
        keeps_thinking=any(edit.get("keep") in ("all", {"type": "all"}) for edit in edits),
    )


def _fold(events: list[Json]) -> Json:
    message: Json = {}
    blocks: dict[int | None, Json] = {}
    pieces = base.Pieces()
    for event in events:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = obj(event.get("delta"))
            for member in ("text", "thinking", "signature", "content", "partial_json"):
                pieces.add(event.get("index"), member, delta.get(member))
        elif kind == "content_block_start":
            blocks[count(event.get("index"))] = obj(event.get("content_block"))
        elif kind == "message_start":
            message = obj(event.get("message"))
            # The opening figures describe the request as sent. The closing ones sum the server's passes.
            message["first_pass"] = obj(message.get("usage"))
        elif kind == "message_delta":
            stated = {key: value for key, value in obj(event.get("usage")).items() if value is not None}
            message["usage"] = {**obj(message.get("usage")), **stated}
            message["context_management"] = event.get("context_management") or message.get("context_management")
        elif "error" in event and not message:
            return event
    for index, members in pieces.joined():
        blocks.setdefault(index, {}).update(members)
    return {**message, "content": list(blocks.values())}


def _figures(usage: Json) -> tuple[int | None, int | None, int | None]:
    read, write = count(usage.get("cache_read_input_tokens")), count(usage.get("cache_creation_input_tokens"))
    return base.total(count(usage.get("input_tokens")), read, write), read, write


def _answering_passes(usage: Json) -> list[Json]:
    """A compaction's figures are not a prompt's size. After a fallback, the model that answered is the second."""
    passes = [each for each in map(obj, seq(usage.get("iterations"))) if each.get("type") != "compaction"]
    return [each for each in passes if each.get("type") == "fallback_message"] or passes


def written_long(split: Any, written: int | None) -> int | None:
    """From tokens by lifetime, under names such as "ephemeral_1h_input_tokens" or "ttl_12h_tokens".

    None unless they add up: some gateways send zeros, and a sum over the server's passes is not this prompt's.
    """
    total = long = 0
    for name, value in obj(split).items():
        if tokens := count(value):
            total += tokens
            long += tokens if _IN_HOURS.search(name) else 0
    return long if written and total == written else None


def _usage(body: Json) -> Usage:
    usage = obj(body.get("usage"))
    output = count(usage.get("output_tokens"))
    summaries = sum(count(step.get("output_tokens")) or 0 for step in _compactions(usage)) or None
    for first_pass in (*_answering_passes(usage)[:1], body.get("first_pass")):
        figures = _figures(obj(first_pass))
        # Some gateways open a stream with zeros or with no cache figures, and tell the truth at its end.
        if figures[0] and (figures[1] is not None or _figures(usage)[1] is None):
            return Usage(*figures, output, more_output=summaries)
    kinds = {string(obj(block).get("type")) for block in seq(body.get("content"))}
    return Usage(*_figures(usage), output, any(kind.endswith("_tool_result") for kind in kinds), summaries)


def _compactions(usage: Json) -> list[Json]:
    return [step for step in map(obj, seq(usage.get("iterations"))) if step.get("type") == "compaction"]


def _further_passes(body: Json, judged: Usage) -> tuple[int, ...]:
    """What a compaction, or the passes after a server tool, add to the bill. An advisor is another model."""
    usage = obj(body.get("usage"))
    if "iterations" not in usage and "first_pass" not in body:
        return ()
    passes = [step for step in _answering_passes(usage) if step.get("type") != "advisor_message"] or [usage]
    sums = (sum(filter(None, column)) for column in zip(*map(_figures, passes + _compactions(usage)), strict=True))
    further = tuple(
        max(0, whole - (own or 0)) for whole, own in zip(sums, (judged.input, judged.read, judged.write), strict=True)
    )
    return further if further[0] else ()


def _server_edit(body: Json) -> str | None:
    edits = [*seq(obj(body.get("context_management")).get("applied_edits")), *seq(body.get("input_transformations"))]
    edits += _compactions(obj(body.get("usage")))
    return safe_name(obj(edits[0]).get("type")) if edits else None


def _reply(body: Json) -> tuple[Reply, Iterable[Part]]:
    reply = Reply(
        usage=(usage := _usage(body)),
        further_passes=_further_passes(body, usage),
        written_long=written_long(obj(body.get("usage")).get("cache_creation"), usage.write),
        id=safe_name(body.get("id")),
        model=safe_name(body.get("model")),
        server_edit=_server_edit(body),
        miss_reason=safe_name(obj(obj(body.get("diagnostics")).get("cache_miss_reason")).get("type")),
        others={name: safe_name(obj(body.get("usage")).get(name)) for name in _PRICED_BY},
    )
    return reply, base.content_parts(body.get("content"), Role.ASSISTANT, _block)


DIALECT = base.Dialect(
    name="anthropic",
    paths=(
        "/v1/messages",
        base.VERTEX_PROJECT + r"/publishers/anthropic/models/(?!count-tokens)(?P<model>[^/:]+):(?:r|streamR)awPredict",
    ),
    fields={"tools": _tool, "system": _system, "messages": _message},
    envelope=frozenset(
        "model max_tokens stream anthropic_version anthropic_beta cache_control tool_choice thinking output_config "
        "output_format speed context_management mcp_servers inference_geo thread".split()
    ),
    options=_options,
    fold=_fold,
    reply=_reply,
)
