"""Planted secrets, looked for in the raw store, the logs and the telemetry."""

import base64
import json
import sqlite3
import stat
import zlib

import pytest

from breakwatch.storage.format import encodings as objects
from tests.support.chat import Chat, prose
from tests.support.log import Log, blame, clock_log, python, rows, run, stored, tick

KEY, TEXT, MEDIA = "sk-planted-0123456789", "plantedprose", base64.b64encode(b"planted picture " * 200).decode()
HOST = f"""
import logging, sys, httpx2, breakwatch
from tests.support.chat import Chat, prose

logging.basicConfig(level=logging.DEBUG)
for name in ("httpx2", "httpcore2"):  # their own logs quote URLs
    logging.getLogger(name).setLevel(logging.ERROR)
breakwatch.core.settings.update(dict(run_export=True))
headers = dict.fromkeys(["authorization", "x-api-key", "api-key", "x-goog-api-key", "cookie", "x-custom"], "{KEY}")
client = breakwatch.wrap(httpx2.Client(headers=headers))
url = sys.argv[1].replace("//", "//user:{KEY}@") + "/gateway/{KEY}/v1/messages?key={KEY}"
chat = Chat(extra={{"mcp_servers": [{{"name": "a", "url": "https://a/?k={KEY}", "authorization_token": "{KEY}"}}]}})
chat.tools["read"] += " {TEXT}"
chat.messages = ["## {TEXT}\\n<{TEXT}>" + prose(1), "Noted, {TEXT}."]
for turn in range(3):
    chat.sections["Rules"] += f" {TEXT} {{turn}}"
    chat.messages[0] += " {TEXT}"
    body = chat.ask("{TEXT}?").body()
    body["messages"][0]["content"].append({{"type": "image", "source": {{"type": "base64", "data": "{MEDIA}"}}}})
    chat.messages.append(client.post(url, json=body).json()["content"][0]["text"])
client.post(url, content=b'{{"{TEXT}": ')
assert breakwatch.flush(60)
"""


def raw(db):
    """The files, and whatever in them decompresses."""
    files = b"".join(file.read_bytes() for file in db.parent.glob("store.db*"))
    connection = sqlite3.connect(db)
    tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
    blobs = [cell for name in tables for row in connection.execute(f"SELECT * FROM {name}") for cell in row]
    connection.close()
    return files + b"".join(inflated(blob) for blob in blobs if isinstance(blob, bytes))


def inflated(blob):
    try:
        return objects.inflate(blob)
    except zlib.error:
        return b""


@pytest.mark.parametrize("content", ["text", "hashes", "opaque"])
def test_what_is_kept(provider, collector, db, content):
    done = python(HOST, provider.url, env={**collector.environment, "BREAKWATCH_CONTENT": content})
    assert (len(stored()), rows("info")[0]["unreadable"], len(collector.spans())) == (3, 1, 3)
    assert "cached tokens lost" in done.stderr
    kept = raw(db) + "".join(run(*command.split()).output for command in ("why", "show 3", "info", "prefixes")).encode()
    told = done.stderr.encode() + b"".join(each.body for each in collector.received)
    assert KEY.encode() not in kept + told
    assert MEDIA[:60].encode() not in kept + told
    assert TEXT.encode() not in told
    assert (TEXT.encode() in kept) == (content == "text")
    assert (Chat().sections["Role"][:40].encode() in raw(db)) == (content == "text")
    assert stat.S_IMODE(db.stat().st_mode) == 0o600


def pasted_log(heading):
    def paste(chat, turn):
        chat.sections["Rules"] = f"{prose('Rules')}\n<file>\n# {heading}\nretries={turn}\n</file>"

    log = Log()
    log.talk(2, change=paste)
    return log


@pytest.mark.parametrize(
    "heading",
    [
        "staging login: marmalade",
        "marmalade",
        "The password is marmalade",
        "API_KEY=marmalade",
        "Ask marmalade@example.com",
        "Use marmaladeXkQ here",
        "Remember that marmalade wants it done today",
        "Call marmalade on 5550123",
        "Marmalade owes us money.",
    ],
)
def test_a_comment_in_a_pasted_file_is_named_by_its_position(db, heading):
    run("import", "-", "--content", "hashes", stdin=pasted_log(heading).text())
    assert blame(stored()[1]) == [("system_changed", "counter", "system > section 4")]
    assert b"armalade" not in raw(db) + run("show", 2).stdout_bytes


@pytest.mark.parametrize("heading", ["Deploy settings", "2. Tone & Style", "Контекст задачи", "注意事项"])
def test_a_short_title_is_kept(heading):
    run("import", "-", "--content", "hashes", stdin=pasted_log(heading).text())
    assert stored()[1]["findings"][0]["section"] == f"system > file > {heading}"


def test_a_conversation_that_was_stored_with_text_tells_no_more_once_text_is_turned_off():
    log = pasted_log("staging login: marmalade")
    system = log.lines[1]["request"]["system"][0]
    system["text"] = system["text"].replace("# staging login: marmalade\nretries=1\n", "")
    for line, content in zip(log.lines, ("text", "hashes"), strict=True):
        run("import", "-", "--content", content, stdin=json.dumps(line))
    assert (stored()[1]["status"], "marmalade" in json.dumps(stored()[1])) == ("break", False)


def test_opaque_keeps_no_name_from_a_prompt_and_finds_the_same_faults(db):
    def change(chat, turn):
        tick(chat, turn)
        chat.tools["marmalade"] = f"Spreads it. Jars left: {turn}"

    log = Log()
    log.talk(3, change=change)
    run("import", "-", "--content", "opaque", stdin=log.text())
    assert sorted(blame(stored()[2])) == [
        ("system_changed", "timestamp", "system > section 3"),
        ("tools_changed", "counter", "tools > tool 4"),
    ]
    shown = b"".join(run(*each.split()).stdout_bytes for each in ("why", "show 3", "workloads", "prefixes", "whatif"))
    assert [name for name in (b"marmalade", b"Environment", b"Rules") if name in raw(db) + shown] == []
    assert b"#" not in shown
    assert rows("info")[0]["content"] == "opaque"


def test_keys_in_an_imported_log_are_not_kept(db):
    line = {
        "url": Chat().url("gemini").replace("//", f"//user:{KEY}@") + f"?key={KEY}",
        "request": Chat().ask().body("gemini"),
        "request_headers": {"X-Goog-Api-Key": KEY},
        "response_headers": {"Set-Cookie": KEY},
    }
    run("import", "-", stdin=json.dumps(line))
    assert len(stored()) == 1
    assert KEY.encode() not in raw(db) + run("export").stdout_bytes


def test_a_database_server_gets_hashes_unless_told_otherwise(postgres):
    run("import", "-", stdin=clock_log().text())
    assert rows("info")[0]["content"] == "hashes"
    assert stored()[-1]["findings"][0]["after"] is None
