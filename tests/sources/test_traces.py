"""OpenTelemetry traces, in files."""

import json

import pytest

from tests.support.chat import Chat, prose
from tests.support.log import CLOCK, Log, blame, clock_log, rows, run, statuses, stored
from tests.support.spans import OFFICIAL, TRACE, content_attributes, export_request, span, traced, usage_attributes
from tests.support.transcripts import saved

UNEXPLAINED = [("unexplained", None, None)]


def checked(tmp_path, *requests):
    return rows("check", saved(tmp_path / "traces.jsonl", requests))


def openinference(line):
    whole = {"input.value": json.dumps(line["request"]), "output.value": json.dumps(line["response"])}
    return {"openinference.span.kind": "LLM", **whole}


def flattened(line):
    request = line["request"]
    attributes = {"openinference.span.kind": "LLM", "llm.model_name": request["model"]}
    for index, message in enumerate(request["messages"]):
        attributes |= {f"llm.input_messages.{index}.message.{key}": message[key] for key in ("role", "content")}
    usage = line["response"]["usage"]
    read = usage["prompt_tokens_details"]["cached_tokens"]
    return {
        **attributes,
        "llm.token_count.prompt": usage["prompt_tokens"],
        "llm.token_count.prompt_details.cache_read": read,
    }


def langfuse(line):
    request, reply = line["request"], line["response"]
    members = {
        "input": json.dumps({"tools": request["tools"], "messages": request["messages"]}),
        "output": json.dumps(reply["choices"][0]["message"]),
        "usage_details": json.dumps(reply["usage"]),
        "model.name": request["model"],
        "type": "generation",
    }
    return {f"langfuse.observation.{name}": value for name, value in members.items()}


@pytest.mark.parametrize(
    ("dialect", "attributes_of", "unseen"),
    [
        ("anthropic", content_attributes, ["markers"]),
        ("anthropic", openinference, []),
        ("chat", flattened, ["tools", "markers"]),
        ("chat", langfuse, ["markers"]),
    ],
)
def test_a_clock_is_found_in_each_librarys_spans(tmp_path, dialect, attributes_of, unseen):
    log = clock_log(dialect=dialect)
    found = checked(tmp_path, traced(log, attributes_of))
    assert [blame(each) for each in found] == [[], *[[CLOCK]] * 3]
    assert [each["tokens"]["lost"] for each in found] == [each["tokens"]["lost"] for each in log.verdicts()]
    assert [found[-1][key] for key in ("unseen", "service", "release", "trace_id")] == [
        unseen,
        "support",
        "1.5.0",
        TRACE,
    ]


def test_without_content_a_loss_is_unexplained_and_says_what_to_turn_on(tmp_path):
    found = checked(tmp_path, traced(clock_log(), usage_attributes))
    assert [blame(each) for each in found] == [[], *[UNEXPLAINED] * 3]
    assert "CAPTURE_MESSAGE_CONTENT" in found[-1]["findings"][0]["fix"]


def test_calls_that_only_share_a_trace_are_not_a_conversation_and_not_called_healthy(tmp_path):
    log = Log()
    for number in range(3):
        log.send(Chat(sections={"Role": prose(number, 1500 + 100 * number)}).ask())
    request = traced(log, lambda line: {**usage_attributes(line), "gen_ai.response.finish_reasons": ["stop"]})
    run("import", saved(tmp_path / "traces.jsonl", [request]))
    assert [(each["parent"], each["findings"]) for each in stored()] == [(None, [])] * 3
    assert "100% of the input could not be judged" in run("why").stdout


def test_with_no_markers_in_sight_none_is_said_to_be_missing(tmp_path):
    log = Log()
    log.talk(3, Chat(marked=False))
    assert blame(log.verdicts()[-1])[0][0] == "no_marker"
    last = checked(tmp_path, traced(log))[-1]
    assert blame(last) == UNEXPLAINED
    assert last["findings"][0]["fix"].startswith("Nothing is written to the cache")


@pytest.mark.parametrize(
    "cut",
    [
        lambda messages: {"gen_ai.input.messages": json.dumps(messages)[:900]},
        lambda messages: {"gen_ai.input.messages": json.dumps(messages[2:])},
        lambda messages: {"gen_ai.system_instructions": "[]"},
        lambda messages: {"gen_ai.tool.definitions": '[{"name": "re'},
        lambda messages: {"gen_ai.input.messages": json.dumps(messages[-1:]), "anthropic.content.truncated": True},
        lambda messages: {
            "gen_ai.input.messages": json.dumps([{"role": "user", "content": "__REDACTED__"}, *messages[1:]])
        },
    ],
    ids=["cut JSON", "the oldest dropped", "no system text", "cut tools", "said to be cut", "redacted"],
)
def test_text_that_the_source_cut_is_never_an_edit(tmp_path, cut):
    log = Log()
    chat = log.talk(3)
    log.cache._entries.clear()
    log.talk(1, chat)

    def attributes_of(line):
        whole = content_attributes(line)
        return {**whole, **cut(json.loads(whole["gen_ai.input.messages"]))} if line is log.lines[-1] else whole

    assert [blame(each) for each in checked(tmp_path, traced(log, attributes_of))] == [[], [], [], UNEXPLAINED]


def test_a_window_that_really_slides_is_still_named(tmp_path):
    log = Log()
    chat = log.talk(4)
    del chat.messages[:2]
    log.talk(1, chat)
    assert blame(checked(tmp_path, traced(log))[-1]) == [("history_changed", "truncated", "messages")]


@pytest.mark.parametrize("has_id", [True, False])
@pytest.mark.parametrize("is_one_file", [True, False])
def test_one_call_in_several_spans_is_one_turn(tmp_path, has_id, is_one_file):
    log = clock_log()
    inner = [
        span(100 + number, line, usage_attributes(line), parent=number) for number, line in enumerate(log.lines, 1)
    ]
    outer = traced(log, lambda line: content_attributes(line) | ({} if has_id else {"gen_ai.response.id": ""}))
    requests = [export_request({"com.anthropic.sdk.python": inner}), outer]
    for number, part in enumerate([requests] if is_one_file else [[each] for each in requests]):
        run("import", saved(tmp_path / f"{number}.jsonl", part))
    assert [blame(each) for each in stored()] == [[], *[[CLOCK]] * 3]


def test_the_enclosing_span_gives_the_origin(tmp_path):
    log = clock_log(2)
    code = {"code.file.path": "app/main.py", "code.line.number": 15, "code.function.name": "answer"}
    around = export_request({"app": [span(999, log.lines[0], code, parent=None, name="POST /support")]})
    run("import", saved(tmp_path / "traces.jsonl", [traced(log), around]))
    assert "Called from app/main.py:15 in answer · In the span POST /support" in run("why").stdout


def test_an_indented_export_in_a_folder_and_our_own_spans(tmp_path):
    (tmp_path / "traces").mkdir()
    request = traced(clock_log(2))
    request["resourceSpans"] += traced(clock_log(4), library="breakwatch")["resourceSpans"]
    (tmp_path / "traces/export.json").write_text(json.dumps(request, indent=2))
    assert statuses(rows("check", tmp_path / "traces")) == ["cold", "break"]


def test_a_library_that_may_not_know_of_the_cache_gives_no_read_of_zero(tmp_path):
    def bare(line):
        return {name: value for name, value in usage_attributes(line).items() if "cache" not in name}

    reads = [checked(tmp_path, traced(clock_log(2), bare, each))[1]["tokens"]["read"] for each in (OFFICIAL, "other")]
    assert reads == [0, None]
