"""`whatif --output` writes the user's own requests with the plan applied."""

import json
import stat
from collections.abc import Iterable
from datetime import datetime
from functools import cache
from types import UnionType
from typing import Annotated, Literal, Required, Union, get_args, get_origin, get_type_hints

import botocore.session
import pytest
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from botocore.validate import validate_parameters
from google.genai import types as gemini
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming
from typing_extensions import is_typeddict

from tests.support.cache import BillingCache, Cache
from tests.support.chat import CLAUDE, MARK, MODELS, Chat, prose
from tests.support.log import Log, clock_log, run, tick

NEWER_GPT = "gpt-5.6"
ENDPOINTS = [
    ("anthropic", CLAUDE),
    ("chat", "gpt-4.1"),
    ("chat", NEWER_GPT),
    ("responses", "gpt-4.1"),
    ("responses", NEWER_GPT),
    ("converse", MODELS["converse"]),
    ("converse", f"us.openai.{NEWER_GPT}"),
    ("gemini", MODELS["gemini"]),
]
SDK_TYPES = {
    "anthropic": MessageCreateParamsNonStreaming,
    "chat": CompletionCreateParamsNonStreaming,
    "responses": ResponseCreateParamsNonStreaming,
}
members_of = cache(get_type_hints)


def written(log, *remedies):
    result = run("whatif", "-", "--output", "-", *(f"--remedy={remedy}" for remedy in remedies), stdin=log.text())
    return [json.loads(line) for line in result.stdout.splitlines()]


def requests_of(lines):
    return [line["request"] for line in lines]


def fits(value, kind):
    """Pydantic would not do: it passes over unknown members, and looks into an `Iterable` only when that is read."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Required, Annotated):
        return fits(value, arguments[0])
    if origin in (Union, UnionType):
        return any(fits(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin in (list, Iterable):
        return isinstance(value, list) and all(fits(element, arguments[0]) for element in value)
    if not is_typeddict(kind):
        return isinstance(value, origin or kind)
    members = members_of(kind, include_extras=True)
    required = {name for name, member in members.items() if get_origin(member) is Required}
    has_members = isinstance(value, dict) and required <= value.keys() <= members.keys()
    return has_members and all(fits(member, members[name]) for name, member in value.items())


@cache
def converse_shape():
    return botocore.session.Session().get_service_model("bedrock-runtime").operation_model("Converse").input_shape


def check_legal(dialect, request):
    if dialect == "converse":
        validate_parameters({"modelId": "any", **request}, converse_shape())
        assert json.dumps(request).count("cachePoint") <= 4
    elif dialect == "gemini":
        assert request.keys() <= {"contents", "systemInstruction", "tools", "generationConfig"}
        gemini.GenerationConfig.model_validate(request.get("generationConfig", {}))
        for content in [*request["contents"], request["systemInstruction"]]:
            gemini.Content.model_validate(content)
        for tool in request["tools"]:
            gemini.Tool.model_validate(tool)
    else:
        assert fits(request, SDK_TYPES[dialect])
        BillingCache().use(request["model"], request)  # it refuses too many markers, and any that is out of place
        answers = [item for item in request.get("input", ()) if item.get("role") == "assistant"]
        assert "input_text" not in json.dumps(answers)


def body_of(chat, dialect):
    """With all that the SDK's types require, and with the answers as the Responses API gives them."""
    body = chat.body(dialect)
    for tool in body["tools"] if dialect == "responses" else ():
        tool["strict"] = False
    for number, item in enumerate(body.get("input", ())):
        if item["role"] == "assistant":
            item["content"] = [{"type": "output_text", "text": item["content"], "annotations": []}]
            item |= {"type": "message", "id": f"msg_{number}", "status": "completed"}
    return body


def faulty_chats(dialect, model):
    """They have a clock, and tools that change places. The log's own cache knows no breakpoints of GPT-5.6."""
    log = Log(dialect, usage="gpt-5.6" not in (model or ""))
    for number in range(3):
        chat = Chat(model=model)
        for turn in range(4):
            tick(chat.ask(prose((number, turn), 150)), len(log.lines))
            chat.tools = dict(reversed(chat.tools.items()))
            log.send(chat, body=body_of(chat, dialect))
    return log


def fan_out(dialect="anthropic", model=None, count=4, **extra):
    log = Log(dialect)
    for number in range(count):
        log.cache = Cache()  # none finds what another wrote
        chat = Chat(model=model, extra=extra).ask(prose(number, 50))
        log.send(chat, body=body_of(chat, dialect), after=0.01)
    return log


def test_the_file_is_private_and_has_each_request_with_its_time_and_tags(tmp_path):
    log = Log()
    log.talk(12, change=tick, tags={"tenant": "acme"})
    result = run("whatif", log.save(tmp_path / "log.jsonl"), "--output", path := tmp_path / "mended.jsonl")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert "wrote 12 edited requests, and 0 as they were" in result.stderr
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    for number, (line, sent) in enumerate(zip(lines, log.lines, strict=True)):
        assert list(line) == ["url", "time", "tags", "of", "request_headers", "request"]
        assert (line["url"], line["tags"], line["of"]) == (sent["url"], {"tenant": "acme"}, f"msg_{number}")
        assert datetime.fromisoformat(line["time"]) == datetime.fromisoformat(sent["time"])
        assert f"09:00:{number:02}" in json.dumps(line["request"]["messages"][-1])
    assert len({json.dumps(request["system"]) for request in requests_of(lines)}) == 1


@pytest.mark.parametrize("mode", ["hashes", "opaque"])
def test_without_text_it_says_why_and_writes_nothing(tmp_path, monkeypatch, mode):
    monkeypatch.setenv("BREAKWATCH_CONTENT", mode)
    run("import", "-", stdin=clock_log(12).text())
    result = run("whatif", "--output", path := tmp_path / "mended.jsonl", status=2)
    assert "recorded in `hashes` or `opaque` mode, so there is no text to write" in result.stderr
    assert not path.exists()


def test_an_existing_file_is_left_alone(tmp_path):
    log = clock_log(12).save(tmp_path / "log.jsonl")
    assert "log.jsonl: File exists" in run("whatif", log, "--output", log, status=2).stderr
    assert log.read_text() == clock_log(12).text()


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    result = run("whatif", "-", "--output", tmp_path / "absent" / "out.jsonl", stdin=clock_log(12).text(), status=2)
    assert "out.jsonl: No such file or directory" in result.stderr


@pytest.mark.parametrize("dialect", ["anthropic", "chat", "responses", "converse", "gemini"])
def test_requests_that_need_no_step_come_out_as_they_went_in(dialect):
    log = Log(dialect)
    log.talk(12, Chat(sections={"Role": f"Réponds en français.  \r\n{prose('Role', 1500)}"}))
    for request, sent in zip(requests_of(written(log)), requests_of(log.lines), strict=True):
        # The order of a request's own members means nothing, but the order inside a schema does.
        assert json.dumps(sorted(request.items())) == json.dumps(sorted(sent.items()))


def test_a_member_that_the_store_does_not_keep_is_named():
    log = Log("chat")
    log.talk(3, Chat(extra={"temperature": 0.2}))
    assert "add them back: temperature." in run("whatif", "-", "--output", "-", stdin=log.text()).stderr


def test_a_warm_up_comes_first_and_has_only_the_shared_prefix():
    log = fan_out(count=12, stream=True)
    warm_up, *others = written(log)
    request, first = warm_up["request"], others[0]["request"]
    assert [line["of"] for line in (warm_up, *others)] == [None, *(f"msg_{number}" for number in range(12))]
    assert datetime.fromisoformat(warm_up["time"]) < datetime.fromisoformat(others[0]["time"])
    assert (request["tools"], request["system"]) == (first["tools"], first["system"])
    assert request["system"][-1]["cache_control"] == MARK
    assert request["messages"] == [{"role": "user", "content": [{"type": "text", "text": "Reply with OK."}]}]
    assert (request["max_tokens"], "stream" in request) == (0, False)  # Anthropic refuses to stream no tokens


THINKING = {"thinking": {"type": "enabled", "budget_tokens": 2000}}


@pytest.mark.parametrize(
    ("dialect", "extra", "limit"),
    [
        ("anthropic", THINKING, {"max_tokens": 2001}),
        ("anthropic", {"tool_choice": {"type": "any"}}, {"max_tokens": 1}),
        ("converse", {}, {"inferenceConfig": {"maxTokens": 16}}),
        ("converse", {"additionalModelRequestFields": THINKING}, {"inferenceConfig": {"maxTokens": 2016}}),
        ("chat", {}, {"max_completion_tokens": 16}),  # OpenAI's reasoning models refuse `max_tokens`
        ("responses", {}, {"max_output_tokens": 16}),
        ("gemini", {}, {"generationConfig": {"maxOutputTokens": 1}}),
    ],
)
def test_a_warm_up_asks_for_as_little_as_its_api_allows(dialect, extra, limit):
    warm_up = written(fan_out(dialect, **extra), "warm")[0]["request"]
    assert {name: warm_up.get(name) for name in limit} == limit
    check_legal(dialect, warm_up)


@pytest.mark.parametrize(("dialect", "model"), ENDPOINTS)
def test_a_plans_requests_are_legal(dialect, model):
    log = faulty_chats(dialect, model)
    requests = requests_of(written(log))
    assert requests != requests_of(log.lines)
    for request in requests:
        check_legal(dialect, request)


@pytest.mark.parametrize(("dialect", "model"), ENDPOINTS)
def test_named_remedies_keep_requests_legal(dialect, model):
    remedies = "lifetime=12h", "send_last=system > Environment", "sort_tools"
    for request in requests_of(written(faulty_chats(dialect, model), *remedies)):
        check_legal(dialect, request)


def test_anthropic_gets_four_markers_at_most_and_the_long_ones_first():
    places = "tools=5m,system[0]=1h,messages[0].content[0]=5m,messages[1].content[0]=1h,last=5m"
    request = written(faulty_chats("anthropic", CLAUDE), f"place_markers={places}")[-1]["request"]
    blocks = [*request["tools"], *request["system"], *(message["content"][0] for message in request["messages"])]
    lifetimes = [block["cache_control"].get("ttl", "5m") for block in blocks if "cache_control" in block]
    assert lifetimes == ["1h", "1h", "1h", "5m"]
    check_legal("anthropic", request)


def test_responses_gets_no_breakpoint_on_an_answer():
    log = faulty_chats("responses", NEWER_GPT)
    request = written(log, "place_markers=input[1].content[0]=30m")[-1]["request"]
    question, answer = request["input"][:2]
    assert question["content"][0]["prompt_cache_breakpoint"] == {"mode": "explicit"}
    assert answer == log.lines[-1]["request"]["input"][1]
    check_legal("responses", request)


def test_an_example_answer_that_is_lengthened_stays_output_text():
    log = Log("responses")
    for number in range(4):
        chat = Chat(messages=[prose("example", 50), prose("its answer", 50), prose(number, 50)])
        log.send(chat, body=body_of(chat, "responses"))
    request = written(log, "lengthen=100")[-1]["request"]
    assert "long enough to be cached" in json.dumps(request["input"][1])
    check_legal("responses", request)


def test_converse_gets_its_markers_as_blocks_of_their_own():
    log = faulty_chats("converse", MODELS["converse"])
    request = written(log, "place_markers=tools=1h,system[0]=1h,last=5m")[-1]["request"]
    assert (
        request["toolConfig"]["tools"][-1] == request["system"][-1] == {"cachePoint": {"type": "default", "ttl": "1h"}}
    )
    assert request["messages"][-1]["content"][-1] == {"cachePoint": {"type": "default"}}
    check_legal("converse", request)


@pytest.mark.parametrize("remedies", [(), ("lifetime=1h",), ("warm",)])
@pytest.mark.parametrize("source", ["store", "recording"])
def test_no_credential_is_written(source, remedies):
    secret = "7hQ2mZr8KpW4xTn6VbY3cJd9FgS5uEa2"
    server = {"type": "url", "name": "crm", "url": "https://crm.example.com", "authorization_token": secret}
    log, chat = Log(), Chat(extra={"mcp_servers": [server], "api_key": secret})
    chat.sections["Role"] += f"\nUse the key sk-ant-api03-{secret} for the search."
    headers = {"x-api-key": secret, "authorization": f"Bearer {secret}", "anthropic-beta": "mcp-client-2025-11-20"}
    log.talk(12, chat, tick, after=0.1, request_headers=headers, url=f"{chat.url('anthropic')}?key={secret}")
    if source == "store":
        run("import", "-", stdin=log.text())
    options = [*["-"] * (source == "recording"), *(f"--remedy={remedy}" for remedy in remedies)]
    result = run("whatif", "--output", "-", *options, stdin=log.text())
    assert json.loads(result.stdout.splitlines()[-1])["request_headers"] == {"anthropic-beta": "mcp-client-2025-11-20"}
    assert "for the search" in result.stdout
    assert secret not in result.output


def test_instructions_that_are_never_cached_become_a_marked_message():
    log = Log("responses")
    for number in range(12):
        chat = Chat({"Role": prose("role", 3000)}, {}, model="gpt-6.2").ask(prose(number, 50))
        log.send(chat, body=body_of(chat, "responses"), usage=(4200, 0, 0), after=[5, 40, 17][number % 3])
    for request, sent in zip(requests_of(written(log)), requests_of(log.lines), strict=True):
        check_legal("responses", request)
        first, *rest = request["input"]
        assert ("instructions" in request, first["role"], rest) == (False, "developer", sent["input"])
        assert [(part["text"], "prompt_cache_breakpoint" in part) for part in first["content"]] == [
            (sent["instructions"], True)
        ]
    assert "costs 25% more by itself" in run("whatif", "-", stdin=log.text()).stdout
