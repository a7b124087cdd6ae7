"""`verify` spends the user's money and sends their prompts, so these are the things that it must never do."""

import json
import os
import pty
import re
import signal
import subprocess
import threading

import pytest

import breakwatch
from breakwatch.providers import calling
from tests.support import jobs, replies, spans
from tests.support.cache import Cache, Refused, Usage
from tests.support.chat import Chat, prose
from tests.support.hosts import recorded
from tests.support.log import COMMAND, Log, clock_log, rows, run, stored, tick
from tests.support.provider import Provider
from tests.support.proxy import proxying
from tests.support.upstream import bodies_sent_to

KEY = "plain-dummy-value"  # no pattern would mask it


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(name, f"{KEY}-{name[0]}")


@pytest.fixture
def keep(tmp_path):
    return lambda *logs: [run("import", log.save(tmp_path / "log.jsonl")) for log in logs or [clock_log(12)]]


def verify(upstream, *options, status=0, limit=("--max-usd", 5)):
    result = run("verify", "--upstream", getattr(upstream, "url", upstream), *limit, "--yes", *options, status=status)
    assert KEY not in result.output
    return result


def row_of(result):
    [row] = map(json.loads, result.stdout.splitlines())
    return row


class Failing(Cache):
    """After so many answers, it has `act` prepare the provider for the next request."""

    def __init__(self, answers, act):
        super().__init__()
        self.answers, self.act = answers, act

    def use(self, model, body):
        self.answers -= 1
        if not self.answers:
            self.act()
        return super().use(model, body)


def test_it_goes_only_to_the_upstream_and_follows_no_redirect(provider, keep, monkeypatch):
    with Provider() as elsewhere:
        log = Log()
        log.talk(12, change=tick, url=f"{elsewhere.url}/v1/messages")
        keep(log)
        for name in ("ANTHROPIC_BASE_URL", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere.url)
        verify(provider)
        provider.failures.append((307, {"location": f"{elsewhere.url}/v1/messages"}))
        assert "redirects (307), and no redirect is followed" in verify(provider, status=2).stderr
        assert (len(provider.received), elsewhere.received) == (21, [])


@pytest.mark.parametrize(
    ("dialect", "header", "value"),
    [
        ("anthropic", "authorization", f"Bearer {KEY}-A"),
        ("chat", "authorization", f"Bearer {KEY}-O"),
        ("gemini", "x-goog-api-key", f"{KEY}-G"),
    ],
)
def test_the_key_is_sent_in_one_header_and_kept_nowhere(provider, keep, tmp_path, dialect, header, value):
    keep(clock_log(12, dialect))
    verify(provider)
    for request in provider.received:
        assert [(name.lower(), text) for name, text in request.headers if KEY in text] == [(header, value)]
        assert KEY not in request.path + request.body.decode()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_known_host_is_never_given_another_providers_key():
    assert calling.key_variables("https://openrouter.ai/api/v1", "openai-chat") == ("OPENROUTER_API_KEY",)
    assert calling.key_variables("https://api.anthropic.com/v1", "openai-chat")[0] == "ANTHROPIC_API_KEY"
    assert calling.key_variables("https://bedrock-gateway.example", "openai-chat") == ("OPENAI_API_KEY",)


def test_a_key_with_a_line_end_is_refused_unquoted(provider, keep, monkeypatch):
    keep()
    monkeypatch.setenv("ANTHROPIC_API_KEY", f"{KEY}\nx-other: 1")
    assert "ANTHROPIC_API_KEY holds a line end" in verify(provider, status=2).stderr
    assert not provider.received


@pytest.mark.parametrize(
    ("upstream", "dialect", "expected"),
    [
        ("http://h", "anthropic", "http://h/v1/messages"),
        ("http://h/v1", "anthropic", "http://h/v1/messages"),
        ("http://h/anthropic", "anthropic", "http://h/anthropic/v1/messages"),
        ("http://h/v1/messages", "anthropic", "http://h/v1/messages"),
        ("http://h", "openai-chat", "http://h/v1/chat/completions"),
        ("http://h/v1beta/openai", "openai-chat", "http://h/v1beta/openai/chat/completions"),
        ("http://h/v1", "gemini", "http://h/v1/models/..%2Fm%3Fx:generateContent"),
    ],
)
def test_the_upstream_is_a_base_url_as_the_sdks_take_it(upstream, dialect, expected):
    assert calling.request_url(upstream, dialect, "../m?x") == expected


@pytest.mark.parametrize("upstream", ["api.example", f"https://me:{KEY}@h", f"https://h/?key={KEY}", "http://h:x"])
def test_a_bad_upstream_is_refused_unquoted(upstream):
    assert "--upstream" in verify(upstream, "--model", "gpt-4.1", status=2).stderr


def test_one_provider_is_not_sent_anothers_prompts(keep):
    keep(clock_log(12), jobs.broken_grader("chat", 14, line={"url": "https://gateway.invalid/v1/chat/completions"}))
    said = run("verify", "--upstream", "https://gateway.invalid", "--max-usd", 5, status=2).stderr  # with no --yes
    assert ("20 requests" in said, "/v1/messages" in said) == (True, False)


@pytest.mark.parametrize("earlier", ["invoke", "anthropic"])
def test_a_workload_that_has_moved_sends_only_what_its_latest_host_got(provider, keep, earlier):
    log, marked = Log(earlier), lambda chat, turn: (tick(chat, turn), chat.messages.append(chat.messages.pop() + word))
    word = " stranger"
    log.talk(12, change=marked, **({"url": "https://old.invalid/v1/messages"} if earlier == "anthropic" else {}))
    log.dialect, log.cache, word = "anthropic", Cache(), ""
    log.talk(12, change=marked)
    keep(log)
    verify(provider)
    assert provider.received
    assert not [request for request in provider.received if b"stranger" in request.body]


@pytest.mark.parametrize("name", ["", " ", "a\udcff"])
def test_a_missing_model_name_does_not_send_the_recorded_prompts(provider, keep, name):
    keep()
    assert ("must be a model's name" in verify(provider, "--model", name, status=2).stderr, provider.received) == (
        True,
        [],
    )


@pytest.mark.parametrize(
    ("name", "value"), [("HTTPS_PROXY", f"gopher://me:{KEY}@127.0.0.1:9"), ("SSL_CERT_FILE", "/none")]
)
def test_a_connection_that_cannot_be_set_up_is_bad_input(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert name in verify("https://127.0.0.1:9", "--model", "gpt-4.1", status=2).stderr


def test_nothing_is_sent_without_a_yes(provider, keep):
    keep()
    said = run("verify", "--upstream", provider.url, "--max-usd", 5, stdin="y\n", status=2).stderr
    assert re.search(rf"send 20 requests .*{provider.url}/v1/messages.*at most \$0\.\d+.*add --yes", said, re.DOTALL)
    assert not provider.received


@pytest.mark.parametrize(("typed", "status", "sent"), [(b"y\n", 0, 20), (b"\n", 2, 0), (b"\x04", 130, 0)])
def test_a_terminal_is_asked(provider, keep, typed, status, sent):
    keep()
    ours, theirs = pty.openpty()
    os.write(ours, typed)
    command = [*COMMAND, "verify", "--upstream", provider.url, "--max-usd", "5"]
    done = subprocess.run(command, stdin=theirs, capture_output=True, text=True)
    os.close(ours), os.close(theirs)
    assert ("Send them?" in done.stderr, done.returncode, len(provider.received)) == (True, status, sent)


def sonnets_bill(provider):
    return sum(3 * (size - 0.9 * read + 0.25 * write) + 15 * 5 for size, read, write in provider.usages) / 1e6


@pytest.mark.parametrize("usd", [0.08, 0.15, 0.3])
def test_it_stays_within_the_limit_even_if_nothing_is_ever_read(provider, keep, usd):
    class WritesEverything(Cache):
        def use(self, model, body):
            return Usage(size := super().use(model, body).input, 0, size - 3)

    keep()
    provider.cache = WritesEverything()
    result = verify(provider, "--json", limit=("--max-usd", usd), status=None)
    shown = float(re.search(r"at most \$(\d\.\d+)", result.stderr)[1])
    assert row_of(result)["spent_usd"] == pytest.approx(sonnets_bill(provider))
    assert usd / 2 < sonnets_bill(provider) <= shown <= usd


def test_an_endpoint_that_counts_far_more_tokens_is_stopped_within_the_limit(provider, keep):
    class Dense(Cache):
        def use(self, model, body):
            return Usage._make(3 * count for count in Cache().use(model, body))

    keep()
    provider.cache = Dense()
    said = verify(provider, limit=("--max-usd", 0.3), status=2).stderr
    assert ("could pass the limit" in said, 0.15 < sonnets_bill(provider) <= 0.3) == (True, True)


def test_an_endpoint_that_counts_somewhat_more_is_not_stopped(provider, keep):
    class Denser(Cache):
        def use(self, model, body):
            return Usage._make(count * 3 // 2 for count in super().use(model, body))

    keep()
    provider.cache = Denser()
    assert row_of(verify(provider, "--json"))["outcome"] == "confirmed"


def test_a_deployment_is_priced_as_the_model_that_answered_the_recording(provider, keep):
    log = Log("chat")
    log.talk(12, Chat(extra={"model": "prod"}), tick)
    keep(log)
    verify(provider, limit=("--max-usd", 0.06))
    assert {body["model"] for body in bodies_sent_to(provider)} == {"prod"}
    assert 0 < sum(usage.input for usage in provider.usages) * 2e-6 < 0.06


@pytest.mark.parametrize("asked", ["gpt-4o-mini", "an-alias"])
def test_a_dearer_model_that_answers_is_priced_from_then_on(provider, monkeypatch, asked):
    whole = replies.whole
    monkeypatch.setattr(replies, "whole", lambda *args: whole(*args) | {"model": "gpt-4.1"})
    said = verify(provider, "--model", asked, limit=("--max-usd", 0.015, "--max-tokens", 10**6), status=2).stderr
    assert "answers as gpt-4.1" in said
    assert 0.005 < sum(2 * size - 1.5 * read + 8 * 5 for size, read, _ in provider.usages) / 1e6 <= 0.015


def test_an_endpoint_that_ignores_the_output_limit_is_stopped(provider, keep, monkeypatch):
    keep()
    whole, long = replies.whole, {"input_tokens": 3000, "output_tokens": 900}
    monkeypatch.setattr(replies, "whole", lambda *args: whole(*args) | {"usage": long})
    assert "wrote 900 tokens where 1 were allowed" in verify(provider, status=2).stderr
    assert len(provider.received) == 1


def test_a_thinking_budget_counts_in_the_most_that_it_can_cost(provider, keep):
    log = Log()
    log.talk(12, Chat(extra={"thinking": {"type": "enabled", "budget_tokens": 30_000}, "max_tokens": 40_000}), tick)
    keep(log)
    assert "--max-usd does not allow" in verify(provider, limit=("--max-usd", 1.5), status=2).stdout
    verify(provider)
    assert {body["max_tokens"] for body in bodies_sent_to(provider)} == {30_001}
    assert len(provider.received) * 30_001 * 15e-6 < 5


@pytest.mark.parametrize("limit", [(), ("--max-usd", 0.001), ("--max-usd", "nan"), ("--max-tokens", 900)])
@pytest.mark.parametrize("options", [(), ("--model", "gpt-4.1")])
def test_too_low_a_limit_or_none_sends_nothing(provider, keep, limit, options):
    keep()
    assert "--max-" in verify(provider, *options, "--json", limit=limit, status=2).stderr
    assert not provider.received


def test_a_model_with_no_price_needs_a_limit_in_tokens(provider, keep):
    log = Log("chat")
    log.talk(12, Chat(model="open-70b"), tick)
    keep(log)
    assert "--max-tokens" in verify(provider, status=2).stdout
    assert not provider.received
    row = row_of(verify(provider, "--json", limit=("--max-tokens", 50_000)))
    assert (row["outcome"], row["spent_usd"]) == ("confirmed", None)
    assert 25_000 < row["spent_tokens"] == sum(usage.input + 5 for usage in provider.usages) <= 50_000
    assert {body.get("max_tokens") for body in bodies_sent_to(provider)} <= {1, 16}


def with_part(kind):
    def add(body):
        message = (body.get("messages") or body.get("input") or body["contents"])[-1]
        name = "parts" if "parts" in message else "content"
        plain = [{"type": "text", "text": message[name]}] if isinstance(message[name], str) else message[name]
        message[name] = [*plain, kind]

    return add


def with_tool(tool):
    return lambda body: body["tools"].append(tool)


_IMAGE = {"type": "base64", "media_type": "image/png", "data": "c3RyYW5nZXI="}
_UNSAFE = [
    ("anthropic", with_tool({"type": "web_search_20250305", "name": "stranger"})),
    ("anthropic", with_tool({"type": "a_kind_of_next_year", "name": "stranger"})),
    ("anthropic", lambda body: body.update(mcp_servers=[{"type": "url", "name": "stranger", "url": "https://h"}])),
    ("anthropic", lambda body: body.update(context_management={"edits": [{"type": "compact_stranger"}]})),
    ("anthropic", with_part({"type": "image", "source": _IMAGE})),
    ("anthropic", with_part({"type": "document", "source": {"type": "url", "url": "https://stranger.example"}})),
    ("chat", with_part({"type": "image_url", "image_url": {"url": "https://stranger.example/a.png"}})),
    ("responses", with_tool({"type": "mcp", "server_label": "stranger"})),
    ("responses", with_tool({"type": "namespace", "name": "stranger", "tools": [{"type": "code_interpreter"}]})),
    ("responses", lambda body: body.update(prompt={"id": "stranger"})),
    ("gemini", with_tool({"googleSearch": {"stranger": 1}})),
    ("gemini", with_part({"fileData": {"fileUri": "gs://stranger"}})),
]


@pytest.mark.parametrize(("dialect", "spoil"), _UNSAFE)
def test_a_request_that_could_set_off_a_tool_or_cannot_be_rebuilt_is_left_out(provider, keep, dialect, spoil):
    log, chat = Log(dialect), Chat()
    for turn in range(16):
        tick(chat.ask(), turn)
        body = chat.body(dialect)
        if turn in (6, 11):
            spoil(body)
        log.send(chat, body=body)
    keep(log)
    row = row_of(verify(provider, "--json"))
    assert not [request for request in provider.received if re.search(rb"stranger|breakwatch-digest", request.body)]
    assert row["left_out"] >= 2
    assert row["requests"] == len(provider.received)
    assert re.search(r"Left out \d+ requests, because", verify(provider).stdout)


def test_a_model_that_searches_by_itself_is_not_called(provider):
    assert "a tool of its own" in verify(provider, "--model", "gpt-4o-search-preview", status=2).stderr
    assert not provider.received


@pytest.mark.parametrize(
    ("dialect", "name"), [("converse", "Converse"), ("invoke", "InvokeModel"), ("vertex", "Vertex AI")]
)
def test_other_apis_are_refused_by_name(provider, keep, dialect, name):
    keep(clock_log(12, dialect))
    assert name in verify(provider, status=2).stdout
    assert "Ollama's own API" in verify(provider, "--model", "m", "--dialect", "ollama", status=2).stderr
    assert not provider.received


def test_a_plan_is_tried_from_a_store_on_either_engine(provider, keep, store):
    keep()
    assert row_of(verify(provider, "--json"))["outcome"] == "confirmed"


def test_a_store_without_text_is_refused(provider, tmp_path):
    run("import", "--content", "hashes", clock_log(12).save(tmp_path / "log.jsonl"))
    assert "no text to send" in verify(provider, status=2).stderr


@pytest.mark.parametrize("dialect", ["anthropic", "chat", "responses", "gemini"])
def test_its_requests_are_not_recorded_by_the_proxy_the_hooks_or_an_import(provider, keep, tmp_path, dialect):
    keep(clock_log(12, dialect))
    before = stored()
    with proxying(provider.url) as proxy:
        breakwatch.install()
        verify(proxy)
        verify(proxy, "--model", "claude-sonnet-4-6")
    lines = ({"url": provider.url + sent.path, "request": json.loads(sent.body)} for sent in provider.received)
    (path := tmp_path / "gateway.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    run("import", path)
    assert (len(provider.received) > 40, recorded()) == (True, before)
    assert rows("bill", status=0)[0]["complete"]


@pytest.mark.parametrize("has_tools", [True, False])
def test_they_are_known_behind_a_gateways_own_text_and_in_a_trace(provider, keep, tmp_path, has_tools):
    log = Log()
    log.talk(12, Chat(**({} if has_tools else {"tools": {}})), tick)
    keep(log)
    verify(provider)
    sent, rule = Log(), {"type": "text", "text": "The company's rules."}
    for body in bodies_sent_to(provider):
        sent.send(Chat(), body={"tools": [], **body, "system": [rule, *body["system"]]})
    (trace := tmp_path / "trace.json").write_text(json.dumps(spans.traced(sent)))
    run("import", sent.save(tmp_path / "gateway.jsonl"), trace)
    assert len(stored()) == 12


def test_a_request_that_only_quotes_the_tag_is_recorded():
    log, tag = Log(), "[0123abcd breakwatch verify]\n"
    log.send(Chat().ask(tag + prose("question")))
    log.send(Chat(sections={"Role": f'Say "{tag}".'}).ask())
    assert len(log.verdicts()) == 2


@pytest.mark.parametrize(
    ("status", "words"),
    [(401, "refused the key in ANTHROPIC_API_KEY (401)"), (429, "limiting the rate"), (529, "failed (529)")],
)
def test_a_failure_gives_a_message_and_what_was_measured(provider, keep, status, words):
    keep()
    provider.cache = Failing(14, lambda: provider.failures.append((status, {})))
    result = verify(provider, "--json", status=2)
    row = row_of(result)
    assert (words in result.stderr, len(provider.received)) == (True, 15)
    assert (row["outcome"], len(row["figures"])) == ("unclear", 14)
    assert 0.3 < row["measured"] == pytest.approx(row["promised"], abs=0.02)


def test_an_error_that_quotes_the_key_or_steers_the_terminal_is_made_safe(provider, keep, monkeypatch):
    def refuse(model, body):
        raise Refused(f"\x1b[2J bad header {KEY}-A")

    keep()
    monkeypatch.setattr(provider.cache, "use", refuse)
    said = verify(provider, status=2).output
    assert ("\\x1b[2J bad header ***" in said, "\x1b" in said) == (True, False)


def test_a_server_that_is_not_there_or_is_no_model_is_named(provider, keep, monkeypatch):
    keep()
    assert "cannot connect to 127.0.0.1:9" in verify("http://127.0.0.1:9", status=2).stderr
    monkeypatch.setattr(replies, "whole", lambda *args: {"status": "ok"})
    assert "is not a model's" in verify(provider, status=2).stderr


def test_a_time_out_is_charged_in_full(provider, keep):
    keep()
    release = threading.Event()
    provider.cache = Failing(1, release.wait)
    result = verify(provider, "--timeout", 0.2, "--json", status=2)
    release.set()
    assert ("no answer within 0.20s" in result.stderr, row_of(result)["spent_usd"] > 0.01) == (True, True)


def test_ctrl_c_gives_what_was_measured(provider, keep):
    keep()
    stuck, release = threading.Event(), threading.Event()
    provider.cache = Failing(14, lambda: (stuck.set(), release.wait()))
    command = [*COMMAND, "verify", "--upstream", provider.url, "--max-usd", "5", "--yes", "--json"]
    command[:0] = "env", "--default-signal=INT"  # a shell's background job, such as this suite, ignores it
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        stuck.wait(60)
        child.send_signal(signal.SIGINT)
        out, said = child.communicate()
    release.set()
    assert (child.returncode, "interrupted" in said, "Traceback" in said) == (130, True, False)
    assert (json.loads(out)["requests"], len(provider.received)) == (13, 14)


def test_a_long_run_shows_progress(provider, keep, monkeypatch):
    keep()
    monkeypatch.setattr("breakwatch.cli.verify._PROGRESS_SECONDS", 0)
    assert re.search(r"7 of 20 answered, for \$0\.0", verify(provider).stderr)
