"""An exchange log's calls, as tracing libraries would have recorded them."""

import json
from datetime import datetime

OFFICIAL = "opentelemetry.instrumentation.genai.anthropic"
TRACE = "ab" * 16


def usage_attributes(line):
    """Of a call in Anthropic's dialect. Zeros are left out, as the official instrumentation does."""
    usage = line["response"]["usage"]
    read, write = usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]
    counts = {
        "input_tokens": usage["input_tokens"] + read + write,
        "cache_read.input_tokens": read,
        "cache_write.input_tokens": write,
    }
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": line["request"]["model"],
        "gen_ai.response.id": line["response"]["id"],
        "gen_ai.response.finish_reasons": ["tool_call"],
        **{f"gen_ai.usage.{name}": value for name, value in counts.items() if value},
    }


def content_attributes(line):
    def parts(blocks):
        return [{"type": "text", "content": block["text"]} for block in blocks]

    request = line["request"]
    messages = [{"role": each["role"], "parts": parts(each["content"])} for each in request["messages"]]
    return {
        **usage_attributes(line),
        "gen_ai.system_instructions": json.dumps(parts(request["system"])),
        "gen_ai.tool.definitions": json.dumps(request["tools"]),
        "gen_ai.input.messages": json.dumps(messages),
        "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts(line["response"]["content"])}]),
    }


def _value(value):
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(_value, value))}}
    kind = {bool: "boolValue", int: "intValue", str: "stringValue"}[type(value)]
    return {kind: str(value) if kind == "intValue" else value}


def _pairs(attributes):
    return [{"key": key, "value": _value(value)} for key, value in attributes.items()]


def span(number, line, attributes, parent=999, name="chat"):
    start = int(datetime.fromisoformat(line["time"]).timestamp() * 1e9)
    ids = {"traceId": TRACE, "spanId": f"{number:016x}", "parentSpanId": f"{parent:016x}" if parent else ""}
    times = {"startTimeUnixNano": str(start), "endTimeUnixNano": str(start + 10**9)}
    return {**ids, **times, "name": name, "attributes": _pairs(attributes)}


def export_request(by_library):
    scopes = [{"scope": {"name": library}, "spans": spans} for library, spans in by_library.items()]
    resource = {"attributes": _pairs({"service.name": "support", "service.version": "1.5.0"})}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": scopes}]}


def traced(log, attributes_of=content_attributes, library=OFFICIAL):
    """One export request."""
    return export_request(
        {library: [span(number, line, attributes_of(line)) for number, line in enumerate(log.lines, 1)]}
    )
