"""Credentials are masked before anything is stored or shown, and a rotating one is still named."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from breakwatch.core.credentials import masked, masked_excerpt, masked_json
from breakwatch.core.words import safe_name
from breakwatch.runtime.pipeline import MAX_BATCH
from tests.support.chat import Chat, prose
from tests.support.log import Log, blame, rows, run, stored
from tests.test_privacy import raw


def secret(seed, length=40):
    return "7" + "".join(
        random.Random(seed).choices("abcdefghjkmnpqrstuvwxyzABCDEFGHJKMNPQRSTUVWXYZ23456789", k=length - 1)
    )


KEY, LINE = secret("key"), secret("line", 64)
PEM = "-----BEGIN RSA " + f"PRIVATE KEY-----\n{LINE}\n{LINE[::-1]}\n{KEY[:12]}==\n-----END RSA " + "PRIVATE KEY-----"
SECRETS = [
    *(
        (f"use {prefix}{{}} here", KEY)
        for prefix in ("sk-", "sk-ant-api03-", "ghp_", "xoxb-", "AIza", "hf_", "sk_live_")
    ),
    ("id AKIA{} ", "Q7W2E3R4T5Y6U7I2"),
    ("eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{}", KEY),
    ("Authorization: Bearer {}", KEY),
    ('{{"authorization": "Basic {}"}}', "YW5uOm9wZW5zZXNhbWU="),
    ("Cookie: session={}; theme=dark", KEY),
    ("postgres://app:{}@db/prod", "p@ss:w0rd"),
    ("redis://:{}@cache:6379", "plainword"),
    ("amqp://app:{}@broker", "a/b+c9"),
    ("curl -u ann:{} https://example.com", "plainword"),
    ("https://example.com/blob?sv=1&sig={}", KEY),
    ("https://hooks.slack.com/services/T0/B0/{}", KEY),
    ("AWS_SECRET_ACCESS_KEY={}", KEY[:20] + "/" + KEY[20:]),
    ("SESSION_TOKEN = '{}'", "0123456789abcdef0123456789abcdef"),
    ('{{\\"api_key\\": \\"{}\\"}}', KEY),
    ("first\\nsk-{}", KEY),
    ("DB_PASS={}\n", "plainword"),
    ("password: {}\n", "plainword"),
    ('"password": "{}",', "two words"),
    ("Server=db;Password={};Database=shop", "plainword"),
    ("the password is {} for now", "hunter22"),
    ("<password>{}</password>", "plainword"),
    ("OPENAI_API_KEY_PROD={}", KEY.lower()),
    ("Authorization: {}", "0123456789abcdef0123456789abcdef"),
    ("Authorization: Bearer 12|{}", KEY),
    ("The API key for staging is {}.", KEY),
    ("| api key | {} |", KEY),
    ("- name: DB_PASSWORD\n  value: {}", KEY),
    ("Key ID,Value\n" + "AKIA" + "Q7W2E3R4T5Y6U7I2,{}", KEY),
    ("**Password:** {}", "plainword"),
    ("The password is: {}", "plainword"),
    ("DB_PASSWORD={}", "$ecr3t!pw"),
    ("smtp://ann@example.com:{}@mail", "plainword"),
    ("https://{}@example.com/repo.git", KEY),
    ("mysql -u root -p{} shop", "plainword"),
    ("next=%2Fa%3Fk%3Dsk-{}", KEY),
    ("größer 表 token={}", KEY),
]


@pytest.mark.parametrize(("form", "value"), SECRETS)
def test_a_credential_is_masked_in_place(form, value):
    result = masked(text := form.format(value))
    assert (value[-6:] in result, len(result), masked(result)) == (False, len(text), result)
    assert result[:3] == text[:3]


@pytest.mark.parametrize(
    "text",
    [
        prose("plain"),
        "max_tokens: 4096, input_tokens=123456789012",
        "def login(user: str, password: str) -> None: check(password=password)",
        "password = os.environ['DB_PASSWORD']; api_key = settings.openai_api_key",
        "PASSWORD=${DB_PASSWORD}",
        "Reset your password within ten minutes. The secret is patience.",
        "pip install sk-learn-compatible-estimators; from huggingface_hub import hf_hub_download_with_retries",
        "http://localhost:8080/login?next=ann@example.com",
        "trace fb5e721c-1912-4f8b-913a-525bfb7cc0b1 at 2026-11-03T09:00:00, call toolu_01A09q90qw90lq917835lq9",
        '"prompt_cache_key": "4f8b913a525bfb7cc0b1fb5e721c1912"',
        "A key starts with -----BEGIN " + "PRIVATE KEY----- and must never be shared.",
    ],
)
def test_other_text_is_left_alone(text):
    assert masked(text) == text


@pytest.mark.parametrize("text", [PEM, PEM[:150], json.dumps({"private_key": PEM})], ids=["whole", "cut", "in JSON"])
def test_a_private_key_is_masked_line_by_line(text):
    result = masked(text)
    assert [part for part in (LINE[:8], LINE[-8:], KEY[:8]) if part in result] == []
    assert (len(result), result.count("\n"), result.count("\\n")) == (len(text), text.count("\n"), text.count("\\n"))


def test_a_members_name_gives_its_value_away_and_a_schema_is_kept():
    value = {"input": {"apiKey": KEY, "user": "ann"}, "properties": {"password": {"type": "string"}}}
    assert masked_json(value) == {**value, "input": {"apiKey": masked(f"key={KEY}")[4:], "user": "ann"}}
    listed = {"api_keys": [KEY], "env": [{"name": "DB_PASSWORD", "value": "plainword"}]}
    assert [part for part in (KEY[:8], "plainword") if part in json.dumps(masked_json([value, listed]))] == []


@pytest.mark.parametrize(
    "cut", [f"-ant-{KEY[:30]} at 09:00", f"x\n{LINE}", f"at db://app:{KEY[:9]}", f"pp:{KEY[:9]}@db"]
)
def test_an_excerpt_that_was_cut_through_a_credential(cut):
    assert [part for part in (KEY[:9], LINE[:9]) if part in masked_excerpt(cut)] == []


@given(st.lists(st.sampled_from([form.format(value) for form, value in SECRETS]) | st.text(max_size=8), max_size=6))
def test_any_text_keeps_its_length(parts):
    assert len(masked(text := "".join(parts))) == len(text)


def leaky_log():
    def change(chat, turn):
        chat.sections[f"old sk-{KEY}"] = f"Authorization: Bearer {secret(turn)}\n{prose('Access')}"

    log = Log()
    chat = Chat(messages=[f"Connect to postgres://app:{KEY}@db/prod", f"Your key is:\n{PEM}"])
    chat.tools["read"] += f" Pass token={KEY}."
    chat.extra = {"tool_choice": {"type": "auto", "api_key": KEY}}
    log.talk(3, chat, change, tags={"api_key": KEY, "by": f"ghp_{KEY}"}, breakwatch={"conversation": f"sk-{KEY}"})
    return log


@pytest.mark.parametrize("content", ["text", "hashes"])
def test_none_is_stored_or_shown_and_a_rotating_one_is_the_cause(db, tmp_path, content):
    file = leaky_log().save(tmp_path / "log.jsonl")
    run("import", file, "--content", content)
    run("report", "--text", "--output", tmp_path / "r.html")
    commands = ["why", "show 3", "turns --json", "workloads", "whatif", "prefixes", *["export"] * (content == "text")]
    shown = "".join(run(*command.split()).output for command in commands) + (tmp_path / "r.html").read_text()
    shown += "".join(run("check", file, "--format", style, status=1).output for style in ("text", "json", "github"))
    everything = raw(db) + shown.encode()
    assert [part for part in (KEY, LINE, secret(1), secret(2)) if part[:10].encode() in everything] == []
    [(cause, pattern, _)] = blame(stored()[2])
    assert (cause, pattern) == ("system_changed", "identifier")
    assert len(stored("--tag", f"api_key={KEY}")) == 3


def test_a_steady_credential_is_no_change_and_an_export_gives_the_same_verdicts(tmp_path):
    def change(chat, turn):
        chat.sections["Role"] = f"API_KEY=sk-{KEY}\n{prose('Role')}"
        chat.sections["Rules"] = f"{prose('Rules')}\nRetries: {turn}"

    log = Log()
    log.talk(3, change=change)
    for line in log.lines:  # one at a time, so that each is compared with the store's masked copy
        run("import", "-", stdin=json.dumps(line))
    assert blame(stored()[2]) == [("system_changed", "counter", "system > Rules")]
    offset = stored()[2]["findings"][0]["offset"]
    assert log.lines[2]["request"]["system"][0]["text"][:offset].endswith("Retries: ")
    run("export", tmp_path / "out.jsonl")
    assert list(map(blame, rows("check", tmp_path / "out.jsonl"))) == list(map(blame, stored()))


def keyed_log(count):
    log = Log()
    for number in range(count):
        log.send(Chat({"Role": f"API_KEY=sk-{KEY}\n{prose('Role')}"}, {}).ask(f"Parcel {number:04}"))
    return log


def test_a_masked_export_adds_nothing_to_its_own_store(store, tmp_path):
    run("import", "-", stdin=keyed_log(3).text())
    run("export", tmp_path / "out.jsonl")
    run("import", tmp_path / "out.jsonl")
    assert len(stored()) == 3


def test_a_masked_export_of_lookalike_turns_is_added_whole_to_another_store(tmp_path):
    log = keyed_log(count := MAX_BATCH + 3)
    for line in log.lines:
        line["time"], line["response"] = log.lines[0]["time"], {**log.lines[0]["response"], "id": None}
    run("import", "-", stdin=log.text())
    run("export", tmp_path / "out.jsonl")
    other = "--db", tmp_path / "other.db"
    run("import", "-", *other, stdin=keyed_log(2).text())
    for _ in range(2):
        run("import", tmp_path / "out.jsonl", *other)
        assert sum(row["requests"] for row in rows("bill", *other)) == 2 + count


@pytest.mark.parametrize("tail", ["AKIA" + "Z7Q2M4XW9T3LP6RB", "AIza" + "Zq8x1Lm4" * 4, "ABSK" + "Zq8x1Lm4" * 14])
def test_no_mask_applies_to_a_response_id_so_names_need_not_search_one(tail):
    assert masked(tail) != tail
    assert masked(f"msg_{tail}") == safe_name(f"msg_{tail}") == f"msg_{tail}"
