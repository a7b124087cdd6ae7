"""LiteLLM's StandardLoggingPayload. It holds what the caller gave LiteLLM, which is not quite what LiteLLM sent."""

import re
from collections.abc import Iterable

from breakwatch.core.exchange import Exchange, Provenance, SourceView
from breakwatch.providers import RESPONSE_HEADERS, Json, Usage, count, obj, seq, string
from breakwatch.sources.bodies import allowed
from breakwatch.sources.files.entry import Logged
from breakwatch.sources.files.reading import (
    RowReader,
    encoded,
    has_markers,
    host_of,
    id_of,
    is_cut,
    lifetime_of,
    reply_body,
    time_of,
    usage_only,
)

_DIALECTS = {"completion": "openai-chat", "anthropic_messages": "anthropic", "responses": "openai-responses"}
_MADE_UP_ID = re.compile(r"chatcmpl-[0-9a-f]{8}-[0-9a-f-]{27}")


def _figures(row: Json, usage: Json) -> Usage:
    details = obj(usage.get("prompt_tokens_details"))
    whole = count(usage.get("prompt_tokens"), row.get("prompt_tokens"))
    read = count(details.get("cached_tokens"), usage.get("cache_read_input_tokens"))
    write = count(details.get("cache_creation_tokens"), usage.get("cache_creation_input_tokens"))
    if whole is not None and write and (read or 0) + write > whole:  # until late 2025 it left the writes out
        whole += write
    return Usage(whole, read, write, count(usage.get("completion_tokens")))


class LiteLlm(RowReader):
    title = "LiteLLM"

    @staticmethod
    def recognises(row: Json) -> bool:
        return {"call_type", "startTime", "model"} <= row.keys()

    def take(self, row: Json, line: int) -> Iterable[Logged]:
        kind = string(row.get("call_type"))
        dialect = _DIALECTS.get(kind) or _DIALECTS.get(kind.removeprefix("a"))
        if dialect is None or row.get("cache_hit") is True:  # LiteLLM's own cache answered
            return []
        response, model, start = obj(row.get("response")), row.get("model"), time_of(row.get("startTime"), "startTime")
        usage = obj(obj(row.get("metadata")).get("usage_object")) or obj(response.get("usage"))
        response_id = None if _MADE_UP_ID.fullmatch(string(response.get("id"))) else response.get("id")
        said = [obj(choice).get("message") for choice in seq(response.get("choices"))]
        reply = reply_body(_figures(row, usage), response.get("model") or model, response_id, said)
        history = "input" if dialect == "openai-responses" else "messages"
        request = encoded({**obj(row.get("model_parameters")), "model": model, history: row.get("messages")})
        view = SourceView(
            source="litellm",
            call=id_of(row.get("litellm_call_id"), row.get("id")) or str(start),
            unseen=() if has_markers(request) else ("markers",),  # it can be told to add them itself
            host=host_of(row.get("api_base")),
            lifetime=lifetime_of(obj(obj(usage.get("prompt_tokens_details")).get("cache_creation_token_details"))),
            session=id_of(row.get("session_id"), row.get("trace_id")),
            is_loose=True,
        )
        if seq(row.get("messages")) and not is_cut(request):
            exchange = Exchange(url="", dialect=dialect, request=request, response=reply, time=start, view=view)
        else:
            exchange = usage_only(view, {"model": model}, reply, start, Provenance())
        exchange.response_dialect, exchange.status = "genai", 500 if row.get("status") == "failure" else 200
        headers = obj(obj(row.get("hidden_params")).get("additional_headers")).items()
        provided = ((name.removeprefix("llm_provider-"), value) for name, value in headers)
        exchange.response_headers = allowed(provided, RESPONSE_HEADERS - {"content-encoding"})
        end, first = (
            time_of(row.get("endTime"), "endTime"),
            time_of(row.get("completionStartTime"), "completionStartTime"),
        )
        exchange.duration, exchange.first_byte = (each and start and max(0, each - start) for each in (end, first))
        return [Logged(line, exchange)]
