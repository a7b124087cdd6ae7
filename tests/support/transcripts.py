"""An exchange log's calls, as each coding agent would have written them down."""

import hashlib
import json
import sqlite3
from contextlib import closing
from datetime import datetime


def saved(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))
    return path


def _unmarked(blocks):
    return [{key: value for key, value in block.items() if key != "cache_control"} for block in blocks]


def _sha(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def claude_rows(log, *, session="session-00000a", with_requests=True, version="2.1.400", **common):
    """Takes a log in Anthropic's dialect."""
    rows, hashes, base = [], [], None
    common = {"sessionId": session, "cwd": "/work/shop", "version": version, **common}

    def add(kind, time, message, **more):
        parent = next((row["uuid"] for row in reversed(rows) if "uuid" in row), None)
        uuid = f"{session}-{len(rows)}"
        rows.append(
            {"parentUuid": parent, "type": kind, "uuid": uuid, "timestamp": time, "message": message, **common, **more}
        )

    for number, line in enumerate(log.lines):
        request, reply, time = line["request"], line["response"], line["time"]
        messages = [{"role": each["role"], "content": _unmarked(each["content"])} for each in request["messages"]]
        add("user", time, {"role": "user", "content": messages[-1]["content"][0]["text"]})
        if with_requests:
            shape, new = {"system": _unmarked(request["system"]), "tools": request["tools"]}, list(map(_sha, messages))
            keep = next(
                (at for at, pair in enumerate(zip(hashes, new, strict=False)) if pair[0] != pair[1]), len(hashes)
            )
            rows.append({"type": "api-request-shape", "shapeHash": _sha(shape), "shape": shape})
            for message in messages[keep : max(keep, len(messages) - 2)]:
                rows.append({"type": "api-request-blob", "hash": _sha(message), "message": message})
            paths = ["system", 0], ["messages", len(messages) - 1, "content", 0]
            rows.append(
                {
                    "type": "api-request",
                    "id": f"request-{number}",
                    "timestamp": time,
                    "shapeHash": _sha(shape),
                    "params": {
                        key: value for key, value in request.items() if key not in ("system", "tools", "messages")
                    },
                    "base": base,
                    "keep": keep,
                    "tail": new[keep:],
                    "cacheControl": [{"path": path, "value": {"type": "ephemeral"}} for path in paths],
                }
            )
            hashes, base = new, f"request-{number}"
        add("assistant", time, {**reply, "content": reply["content"][:1]}, requestRef=base)
        add("assistant", time, {**reply, "content": []}, requestRef=base)  # each block's row has the whole usage
    return rows


def codex_rows(log, *, thread="thread-00000b", with_records=True, with_tools=True):
    """Takes a log in the Responses dialect."""
    rows, total = [], 0

    def add(kind, time, **payload):
        rows.append({"timestamp": time, "ordinal": len(rows), "type": kind, "payload": payload})

    def say(time, role, text):
        add("response_item", time, type="message", role=role, content=[{"type": "input_text", "text": text}])

    first, time = log.lines[0]["request"], log.lines[0]["time"]
    add("session_meta", time, id=thread, session_id=thread, cwd="/work/shop", cli_version="0.200.0")
    if with_tools:
        add("response_item", time, type="additional_tools", tools=first["tools"])
        say(time, "developer", first["instructions"])
    for line in log.lines:
        request, reply, time = line["request"], line["response"], line["time"]
        add("turn_context", time, model=request["model"], **request.get("reasoning", {}))
        say(time, "user", request["input"][-1]["content"])
        add("response_item", time, **reply["output"][0])
        size, read = reply["usage"]["input_tokens"], reply["usage"]["input_tokens_details"]["cached_tokens"]
        usage, total = {"input_tokens": size, "cached_input_tokens": read, "output_tokens": 5}, total + size
        if with_records:
            add("token_usage_record", time, response_id=reply["id"], model=request["model"], usage=usage)
        for _ in range(2):
            add(
                "event_msg",
                time,
                type="token_count",
                info={"last_token_usage": usage, "total_token_usage": {"total_tokens": total}},
            )
    return rows


def gemini_rows(log):
    rows = [{"sessionId": "session-00000c", "projectHash": "1", "startTime": log.lines[0]["time"]}]
    for number, line in enumerate(log.lines):
        usage, text = line["response"]["usageMetadata"], line["request"]["contents"][-1]["parts"]
        tokens = {"input": usage["promptTokenCount"], "cached": usage.get("cachedContentTokenCount", 0)}
        reply = {"id": f"g{number}", "timestamp": line["time"], "type": "gemini", "model": "gemini-2.5-flash"}
        rows += [{"id": f"u{number}", "type": "user", "content": text}, *[{**reply, "tokens": tokens}] * 3]
    return rows


def opencode_database(path, log, agents=()):
    """Takes a log in Anthropic's dialect."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript(
            """PRAGMA journal_mode=WAL; CREATE TABLE session (id, parent_id, directory, title, version);
            CREATE TABLE message (id, session_id, time_created, data);
            INSERT INTO session VALUES ('ses_00000d', NULL, '/work/shop', 'Tidy the docs', '1.20.0')"""
        )
        for number, line in enumerate(log.lines):
            usage, time = line["response"]["usage"], datetime.fromisoformat(line["time"]).timestamp() * 1000
            cache = {"read": usage["cache_read_input_tokens"], "write": usage["cache_creation_input_tokens"]}
            data = {
                "role": "assistant",
                "modelID": line["request"]["model"],
                "agent": dict(agents).get(number, "build"),
                "time": {"created": time},
                "tokens": {"input": usage["input_tokens"], "cache": cache},
            }
            database.execute(
                "INSERT INTO message VALUES (?, 'ses_00000d', ?, ?)", (f"m{number}", time, json.dumps(data))
            )
    return path
