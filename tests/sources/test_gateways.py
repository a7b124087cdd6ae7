"""The logs of gateways, recording proxies and harnesses."""

import gzip
import json
from datetime import datetime, timedelta

import pytest

from tests.support.log import CLOCK, Log, blame, clock_log, rows, run, statuses
from tests.support.transcripts import saved


def epoch(line):
    return datetime.fromisoformat(line["time"]).timestamp()


def litellm(line):
    request, usage = line["request"], line["response"]["usage"]
    whole = usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]
    return {
        "id": line["response"]["id"],
        "trace_id": "run-1",
        "call_type": "anthropic_messages",
        "startTime": epoch(line),
        "model": request["model"],
        "messages": [{"role": "system", "content": request["system"]}, *request["messages"]],
        "model_parameters": {"tools": request["tools"]},
        "response": {"usage": {**usage, "prompt_tokens": whole}},
    }


def claude_trace(line):
    request = {
        "timestamp": epoch(line),
        "url": line["url"],
        "headers": {"x-api-key": "sk-secret"},
        "body": line["request"],
    }
    return {"request": request, "response": {"status_code": 200, "body": line["response"]}, "logged_at": line["time"]}


def claude_tap(line):
    return {
        "timestamp": (datetime.fromisoformat(line["time"]) + timedelta(seconds=2)).isoformat(),
        "duration_ms": 2000,
        "request": {"method": "POST", "path": "/v1/messages?beta=true", "body": line["request"]},
        "response": {"status": 200, "body": line["response"]},
        "upstream_base_url": "https://api.anthropic.com",
    }


def bedrock(line):
    return {
        "schemaType": "ModelInvocationLog",
        "timestamp": line["time"],
        "region": "us-east-1",
        "requestId": line["time"],
        "operation": "Converse" if "converse" in line["url"] else "InvokeModel",
        "modelId": "us.anthropic.claude-sonnet-4-6",
        "input": {"inputBodyJson": line["request"]},
        "output": {"outputBodyJson": line["response"]},
    }


def cloudwatch(line):
    return {"timestamp": 1, "message": json.dumps(bedrock(line))}


def essentials(verdicts):
    return [(each["time"], blame(each), each["tokens"], each["lost_usd"], each["unseen"]) for each in verdicts]


@pytest.mark.parametrize(
    ("dialect", "row_of"),
    [
        ("anthropic", litellm),
        ("anthropic", claude_trace),
        ("anthropic", claude_tap),
        ("converse", bedrock),
        ("invoke", bedrock),
        ("converse", cloudwatch),
    ],
)
def test_each_gives_the_verdicts_of_the_wire(tmp_path, dialect, row_of):
    log = clock_log(dialect=dialect)
    path = saved(tmp_path / "log.jsonl", map(row_of, log.lines))
    assert essentials(rows("check", path)) == essentials(log.verdicts())
    run("import", path)
    assert "sk-secret" not in run("export").stdout


def test_bedrocks_gzipped_batches_are_picked_from_a_folder_and_a_large_body_leaves_usage(tmp_path):
    records = [bedrock(line) for line in clock_log(dialect="converse").lines]
    records[-1]["input"] = {"inputBodyS3Path": "s3://logs/1"}
    (tmp_path / "batch.json.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    *_, last = found = rows("check", tmp_path)
    assert (len(found), len(last["unseen"]), last["findings"], last["tokens"]["read"]) == (4, 4, [], 0)


def test_litellms_cut_text_and_its_own_cache_hits(tmp_path):
    written = [litellm(line) for line in clock_log(3).lines]
    written[2]["messages"][1] = {"role": "user", "content": "The start... (litellm_truncated skipped 900 chars)"}
    found = rows("check", saved(tmp_path / "log.jsonl", [*written, {**written[0], "id": "again", "cache_hit": True}]))
    assert [blame(each) for each in found] == [[], [CLOCK], [("unexplained", None, None)]]


def test_claude_taps_compact_form(tmp_path):
    log = clock_log()
    records = [claude_tap(json.loads(json.dumps(line))) for line in log.lines]
    for record in records:
        record["request"]["body"]["tools"] = {"__claude_tap_blob_ref__": {"hash": "sha256:1"}}
    document = {
        "__claude_tap_compact_trace__": {"version": 1},
        "records": [{"__claude_tap_compact_record__": {}, "record": each} for each in records],
        "blobs": {"sha256:1": {"payload": log.lines[0]["request"]["tools"]}},
    }
    assert essentials(rows("check", saved(tmp_path / "trace.json", [document]))) == essentials(log.verdicts())


def test_a_mini_swe_agent_trajectory(tmp_path):
    log = Log("chat")
    log.talk(3)
    messages = log.lines[0]["request"]["messages"][:1]
    for line in log.lines:
        reply = {**line["response"], "created": epoch(line)}
        messages += [line["request"]["messages"][-1], {**reply["choices"][0]["message"], "extra": {"response": reply}}]
    document = {"info": {}, "messages": messages, "trajectory_format": "mini-swe-agent-1", "instance_id": "task-7"}
    (tmp_path / "task.traj.json").write_text(json.dumps(document, indent=1))
    found = rows("check", tmp_path)
    assert (statuses(found), found[2]["conversation"]) == (["cold", "hit", "hit"], "task-7")
