"""A provider's answer in each dialect: whole, or as the events of a stream."""

import base64
import json
import struct
import zlib


def shape_of(url):
    ends = {"/chat/completions": "chat", "/responses": "responses", "/converse": "converse", "enerateContent": "gemini"}
    return next((shape for end, shape in ends.items() if end in url), "anthropic")


def whole(shape, number, model, text, usage):
    total, read, write = usage
    if shape == "anthropic":
        counts = {"input_tokens": total - read - write, "output_tokens": 5}
        counts |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": write}
        head = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": model}
        return {**head, "content": [{"type": "text", "text": text}], "stop_reason": "end_turn", "usage": counts}
    if shape == "chat":
        counts = {"prompt_tokens": total, "completion_tokens": 5, "total_tokens": total + 5}
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        head = {"id": f"chatcmpl-{number}", "object": "chat.completion", "created": 1, "model": model}
        return {**head, "choices": [choice], "usage": {**counts, "prompt_tokens_details": {"cached_tokens": read}}}
    if shape == "responses":
        counts = {"input_tokens": total, "output_tokens": 5, "total_tokens": total + 5}
        counts |= {"input_tokens_details": {"cached_tokens": read}, "output_tokens_details": {"reasoning_tokens": 0}}
        item = {"id": f"msg_{number}", "type": "message", "role": "assistant", "status": "completed"}
        item["content"] = [{"type": "output_text", "text": text, "annotations": []}]
        head = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": model, "status": "completed"}
        return {**head, "output": [item], "usage": counts}
    if shape == "converse":
        counts = {"inputTokens": total - read - write, "outputTokens": 5, "totalTokens": total + 5}
        counts |= {"cacheReadInputTokens": read, "cacheWriteInputTokens": write}
        message = {"role": "assistant", "content": [{"text": text}]}
        return {"output": {"message": message}, "stopReason": "end_turn", "usage": counts, "metrics": {"latencyMs": 1}}
    counts = {"promptTokenCount": total, "candidatesTokenCount": 5, "totalTokenCount": total + 5}
    counts |= {"cachedContentTokenCount": read} if read else {}
    candidate = {"content": {"role": "model", "parts": [{"text": text}]}, "finishReason": "STOP"}
    return {"responseId": f"r{number}", "modelVersion": model, "candidates": [candidate], "usageMetadata": counts}


def events(shape, reply, text):
    """(name, data) pairs."""
    halves = text[: len(text) // 2], text[len(text) // 2 :]
    if shape == "anthropic":
        stream = [
            {"type": "message_start", "message": {**reply, "content": [], "stop_reason": None}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            *({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": h}} for h in halves),
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": reply["usage"]},
            {"type": "message_stop"},
        ]
        return [(each["type"], each) for each in stream]
    if shape == "chat":
        head = {**reply, "object": "chat.completion.chunk", "usage": None}
        deltas = [{"role": "assistant", "content": halves[0]}, {"content": halves[1]}]
        chunks = [{**head, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        chunks.append({**head, "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
        return [(None, each) for each in [*chunks, {**head, "choices": [], "usage": reply["usage"]}]]
    if shape == "responses":
        item = reply["output"][0]
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        stream = [
            {"type": "response.created", "response": {**reply, "output": [], "usage": None, "status": "in_progress"}},
            {"type": "response.output_item.added", "output_index": 0, "item": {**item, "content": []}},
            {"type": "response.content_part.added", **place, "part": {**item["content"][0], "text": ""}},
            *({"type": "response.output_text.delta", **place, "delta": half, "logprobs": []} for half in halves),
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": reply},
        ]
        return [(each["type"], {**each, "sequence_number": at}) for at, each in enumerate(stream)]
    if shape == "converse":
        return [
            ("messageStart", {"role": "assistant"}),
            *(("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": half}}) for half in halves),
            ("contentBlockStop", {"contentBlockIndex": 0}),
            ("messageStop", {"stopReason": "end_turn"}),
            ("metadata", {"usage": reply["usage"], "metrics": reply["metrics"]}),
        ]
    said = [{"content": {"role": "model", "parts": [{"text": half}]}} for half in halves]
    said[-1]["finishReason"] = "STOP"
    return [(None, {**reply, "candidates": [each]}) for each in said]


def server_sent(name, data):
    return ((f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n").encode()


def aws_frame(name, data):
    fields = {":event-type": name, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        struct.pack(f">B{len(k)}sBH", len(k), k.encode(), 7, len(v)) + v.encode() for k, v in fields.items()
    )
    payload = json.dumps(data).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


def streamed(url, reply, text):
    """The content type, and the chunks on the wire."""
    shape = shape_of(url)
    stream = events(shape, reply, text)
    if "/invoke" in url:
        stream = [("chunk", {"bytes": base64.b64encode(json.dumps(data).encode()).decode()}) for _, data in stream]
    if "/model/" in url:
        return "application/vnd.amazon.eventstream", [aws_frame(*event) for event in stream]
    return "text/event-stream", [*(server_sent(*event) for event in stream), *[b"data: [DONE]\n\n"] * (shape == "chat")]
