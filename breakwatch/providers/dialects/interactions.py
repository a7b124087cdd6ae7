"""Gemini's Interactions API. Its history is a list of *steps*, which the server may hold."""

from collections.abc import Iterable, Mapping
from typing import Any

from breakwatch.core.words import safe_name
from breakwatch.providers.dialects import base
from breakwatch.providers.dialects.base import Json, count, obj, seq, string
from breakwatch.providers.dialects.gemini import cache_off
from breakwatch.providers.parts import Kind, Part, Role
from breakwatch.providers.reply import Reply, Usage

_MEDIA_KINDS = {"image": Kind.IMAGE, "document": Kind.FILE, "audio": Kind.FILE, "video": Kind.FILE}


def _content(piece: Json, role: str) -> Part:
    kind = string(piece.get("type"))
    if kind == "text":
        return base.text_part(role, string(piece.get("text")))
    return base.opaque_part(role, piece, _MEDIA_KINDS.get(kind, Kind.OTHER))


def _step(value: Any) -> Iterable[Part]:
    step = obj(value)
    kind = string(step.get("type"))
    if kind in ("user_input", "model_output") or "role" in step:
        role = Role.ASSISTANT if kind == "model_output" else base.role_of(step.get("role"))
        return base.content_parts(step.get("content"), role, _content)
    if kind == "function_call":
        return [base.call_part(step.get("name"), step.get("id"), step.get("arguments"))]
    if kind == "function_result":
        content = base.content_parts(step.get("result"), Role.USER, _content)
        return [base.result_part(content, base.dump({"id": step.get("call_id")}))]
    if kind == "thought":
        return [base.thinking_part("", step.get("signature"))]
    if kind.endswith(("_call", "_result")):  # of a tool that the server runs
        return [base.opaque_part(Role.ASSISTANT, step)]
    return base.content_parts([value], Role.USER, _content, path="")  # bare content is the user's


def _tool(value: Any) -> Iterable[Part]:
    tool = obj(value)
    return [base.tool_part(tool, tool.get("name") or tool.get("type"))]


def _system(value: Any) -> Iterable[Part]:
    return base.content_parts(value, Role.SYSTEM, _content, path="")


def _options(body: Json, headers: Mapping[str, str]) -> base.Options:
    return base.Options(
        settings={"output format": body.get("response_format"), "cachedContent": body.get("cached_content")},
        others=cache_off(body.get("cache_control")),
        continues=safe_name(body.get("previous_interaction_id")),
        named_cache=bool(body.get("cached_content")),
    )


def _fold(events: list[Json]) -> Json:
    interaction: Json = {}
    steps: dict[int | None, Json] = {}
    pieces = base.Pieces()
    for event in events:
        interaction |= {key: value for key, value in obj(event.get("interaction")).items() if value}
        if event.get("event_type") == "step.start":
            steps[count(event.get("index"))] = obj(event.get("step"))
        elif event.get("event_type") == "step.delta":
            for member in ("text", "arguments", "signature"):
                pieces.add(event.get("index"), member, obj(event.get("delta")).get(member))
        elif "error" in event and not interaction:
            return event
    for index, members in pieces.joined():
        steps.setdefault(index, {}).update(members, content=members.get("text"))
    return {"steps": list(steps.values()), **interaction}


def _reply(body: Json) -> tuple[Reply, Iterable[Part]]:
    stated = obj(body.get("usage"))
    usage = Usage(
        input=count(stated.get("total_input_tokens")),
        read=count(stated.get("total_cached_tokens")),
        output=count(stated.get("total_output_tokens")),
        summed=bool(count(stated.get("total_tool_use_tokens"))),
        more_output=count(stated.get("total_thought_tokens")),
    )
    tier = safe_name(base.unless(body.get("service_tier"), "standard"))
    route = {"service_tier": tier} if tier else {}
    reply = Reply(usage=usage, id=safe_name(body.get("id")), model=safe_name(body.get("model")), route=route)
    return reply, [part for step in seq(body.get("steps")) for part in _step(step) if part.role == Role.ASSISTANT]


DIALECT = base.Dialect(
    name="gemini-interactions",
    paths=(r"/v1(?:beta1?)?" + base.VERTEX_PROJECT + "/interactions",),
    fields={"tools": _tool, "system_instruction": _system, "input": _step},
    envelope=frozenset("model stream response_format cached_content cache_control previous_interaction_id".split()),
    options=_options,
    fold=_fold,
    reply=_reply,
    history_stand_ins=("previous_interaction_id",),
    shares_path=lambda url: True,  # other services have an `/interactions` too
    operation="generate_content",
)
