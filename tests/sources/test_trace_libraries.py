"""Spans in the forms of particular libraries and backends, and calls that are spread over several batches."""

import json

import httpx2
import pytest

from tests.cli.test_collect import collecting
from tests.support.log import CLOCK, blame, clock_log, rows, run, stored
from tests.support.spans import OFFICIAL, TRACE, content_attributes, export_request, span, traced, usage_attributes
from tests.support.transcripts import saved

CLOCKS = [[], *[[CLOCK]] * 3]
BARE = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4.1", "gen_ai.usage.input_tokens": 3000}
READ = {**BARE, "gen_ai.usage.cache_read.input_tokens": 2048}


def checked(tmp_path, *requests):
    return rows("check", saved(tmp_path / "traces.jsonl", requests))


def figures(verdicts):
    return [(each["tokens"]["input"], each["tokens"]["read"]) for each in verdicts]


def test_a_stream_in_logfire_is_one_call(tmp_path):
    log, spans = clock_log(), []
    for number, line in enumerate(log.lines, 1):
        whole = {**content_attributes(line), "request_data": "{}"}
        asked = {name: value for name, value in whole.items() if not any(map(name.count, ("usage", "output", ".id")))}
        spans += [span(number, line, {**asked, "logfire.span_type": "span"})]
        spans += [span(100 + number, line, {**whole, "logfire.span_type": "log"})]
    assert figures(checked(tmp_path, export_request({"logfire.anthropic": spans}))) == figures(log.verdicts())


def test_vercels_spans(tmp_path):
    def attributes_of(line):
        request = line["request"]
        return {
            "ai.operationId": "ai.streamText.doStream",
            "ai.model.id": request["model"],
            "ai.prompt.messages": json.dumps([{"role": "system", "content": request["system"]}, *request["messages"]]),
            "ai.prompt.tools": list(map(json.dumps, request["tools"])),
            "ai.response.providerMetadata": json.dumps({"anthropic": {"usage": line["response"]["usage"]}}),
        }

    found = checked(tmp_path, traced(log := clock_log(), attributes_of, "ai"))
    assert figures(found) == figures(log.verdicts())
    assert found[-1]["findings"][0]["cause"] == "system_changed"


def litellm_batches(log):
    def raw(line):
        return {f"llm.anthropic.{name}": str(value) for name, value in (line["request"] | line["response"]).items()}

    last = {name: value for name, value in usage_attributes(log.lines[-1]).items() if "cache" not in name}
    job = span(999, log.lines[0], {**last, "gen_ai.response.id": "chatcmpl-" + "1" * 30}, parent=None)
    spans = [span(number, line, raw(line), name="raw_gen_ai_request") for number, line in enumerate(log.lines, 1)]
    return export_request({"litellm": spans}), export_request({"app": [job]})


def test_each_of_litellms_calls_inside_an_applications_span(tmp_path):
    assert [blame(each) for each in checked(tmp_path, *litellm_batches(clock_log()))] == CLOCKS


def test_the_applications_span_in_a_later_batch_is_no_further_call():
    with collecting() as url:
        for batch in litellm_batches(clock_log()):
            httpx2.post(url, json=batch, timeout=60)
    assert [blame(each) for each in stored()] == CLOCKS


def test_a_parent_and_child_with_no_response_id_in_separate_files_are_one_call(tmp_path):
    line = clock_log(1).lines[0]
    for number, parent in ((1, 2), (2, 999), (3, 999)):  # the third is a sibling with the same figures
        run(
            "import", saved(tmp_path / f"{number}.jsonl", [export_request({"app": [span(number, line, READ, parent)]})])
        )
    assert len(stored()) == 2


def test_botocores_input_leaves_the_cached_tokens_out(tmp_path):
    request = traced(clock_log(1), lambda line: READ, "opentelemetry.instrumentation.botocore.bedrock-runtime")
    assert figures(checked(tmp_path, request)) == [(5048, 2048)]


@pytest.mark.parametrize(("lifetime", "has_expired"), [("5m", True), ("1h", False)])
def test_claude_codes_span_gives_the_lifetime(tmp_path, lifetime, has_expired):
    log = clock_log(2)
    log.lines[0]["time"], log.lines[1]["time"] = "2026-03-02T09:00:00Z", "2026-03-02T09:20:00Z"
    request = traced(log, lambda line: {**usage_attributes(line), "cache_ttl": lifetime, "session.id": "one"})
    assert ("5m" in json.dumps(checked(tmp_path, request)[1]["findings"])) == has_expired


def test_tempo_jaeger_and_one_span_to_a_line(tmp_path):
    [group] = traced(clock_log(1), lambda line: READ)["resourceSpans"]
    tags = [{"key": key, "value": value} for key, value in READ.items()]
    jaeger = {"traceID": TRACE, "spanID": "cd" * 8, "startTime": 1780000000000000, "duration": 9, "tags": tags}
    for export in (
        {"batches": [{"resource": {}, "instrumentationLibrarySpans": group["scopeSpans"]}]},
        {"data": [{"traceID": TRACE, "spans": [jaeger]}]},
        {"trace_id": TRACE, "span_id": "cd" * 8, "start_time": "2026-03-02T09:00:00Z", "attributes": READ},
    ):
        [found] = checked(tmp_path, export)
        assert (figures([found]), found["trace_id"]) == ([(3000, 2048)], TRACE)


def logged(log):
    """An event for each message, in two batches that split each call."""

    def event(number, name, blocks):
        text = {"stringValue": "".join(each["text"] for each in blocks)}
        body = {"kvlistValue": {"values": [{"key": "content", "value": text}]}}
        body = {"kvlistValue": {"values": [{"key": "message", "value": body}]}} if name == "choice" else body
        return {"traceId": TRACE, "spanId": f"{number:016x}", "eventName": f"gen_ai.{name}", "body": body}

    first, second = [], []
    for number, line in enumerate(log.lines, 1):
        first += [event(number, "system.message", line["request"]["system"])]
        second += [event(number, f"{each['role']}.message", each["content"]) for each in line["request"]["messages"]]
        second += [event(number, "choice", line["response"]["content"])]
    return [{"resourceLogs": [{"scopeLogs": [{"logRecords": each}]}]} for each in (first, second)]


@pytest.mark.parametrize("place", [0, 3])
def test_log_events_are_joined_to_their_span_whichever_comes_first(place):
    first, second = logged(log := clock_log())
    batches = [first, first, second]  # one is sent again
    batches.insert(place, traced(log, usage_attributes))
    with collecting() as url:
        for batch in batches:
            to = url.replace("traces", "logs") if "resourceLogs" in batch else url
            assert httpx2.post(to, json=batch, timeout=60).status_code == 200
    assert [[each["pattern"] for each in verdict["findings"]] for verdict in stored()] == [[], *[[CLOCK[1]]] * 3]
    assert [each["unseen"] for each in stored()] == [["tools", "markers"]] * 4


def test_one_bad_time_rejects_only_its_span():
    spans = [span(number, line, usage_attributes(line)) for number, line in enumerate(clock_log().lines, 1)]
    spans[1]["startTimeUnixNano"] = "soon"
    with collecting() as url:
        answer = httpx2.post(url, json=export_request({OFFICIAL: spans}), timeout=60)
    assert (answer.status_code, answer.json()["partialSuccess"]["rejectedSpans"], len(stored())) == (200, "1", 3)


@pytest.mark.parametrize("library", [OFFICIAL, "other"])
def test_with_neither_content_nor_cache_figures_nothing_is_judged(tmp_path, library):
    traces = saved(tmp_path / "traces.jsonl", [traced(clock_log(), lambda line: BARE, library)])
    said = run("check", traces, status=2).output
    assert "proves nothing: 4 requests showed neither content nor a cached token" in said
    assert "CAPTURE_MESSAGE_CONTENT" in said
    assert "no avoidable loss" not in said
    run("import", traces)
    report = run("why").stdout
    assert "100% of the input could not be judged" in report
    assert "CAPTURE_MESSAGE_CONTENT" in report
