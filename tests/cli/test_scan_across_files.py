"""What `scan` concludes about one file's calls from those in the others."""

import os

import pytest

from breakwatch.cli import scan
from breakwatch.runtime.pipeline import Pipeline
from breakwatch.sources.files import GrowingFile
from tests.support.chat import Chat
from tests.support.log import Log, blame, run, stored, tick
from tests.support.transcripts import claude_rows, gemini_rows, saved


@pytest.fixture
def folder(tmp_path):
    return tmp_path / ".claude/projects/p"


def part(log, start, stop=None):
    other = Log(log.dialect)
    other.lines = log.lines[start:stop]
    return other


def written_at(seconds, path):
    os.utime(path, (seconds, seconds))


def sessions(count, folder):
    """Each begins five minutes after the one before it, and has an older file."""
    log = Log()
    for number in range(count):
        log.now = number * 300
        log.talk(4, Chat(messages=[f"Task {number}", "Done."]))
        rows = claude_rows(part(log, -4), session=f"session-{number:06}", with_requests=False)
        written_at(10**9 - number, saved(folder / f"{count - number}.jsonl", rows))


def test_small_files_share_a_transaction_and_are_read_in_the_order_in_which_they_began(store, folder, monkeypatch):
    sessions(5, folder)
    batches, record = [], Pipeline.record
    monkeypatch.setattr(Pipeline, "record", lambda *args, **more: batches.append(args[1]) or record(*args, **more))
    run("scan")
    assert list(map(len, batches)) == [20]
    in_order_of_ids = sorted(stored(), key=lambda verdict: verdict["turn"])
    assert [verdict["response_id"] for verdict in in_order_of_ids] == [f"msg_{number}" for number in range(20)]
    assert [verdict["parent"] is None for verdict in in_order_of_ids] == [True, False, False, False] * 5


@pytest.mark.parametrize("group_bytes", [0, 2**20])
@pytest.mark.parametrize("with_requests", [True, False])
def test_a_copied_session_owns_only_the_calls_that_it_adds(with_requests, group_bytes, store, folder, monkeypatch):
    monkeypatch.setattr(scan, "_GROUP_BYTES", group_bytes)
    log = Log()
    log.talk(9)
    original = claude_rows(part(log, 0, 6), session="session-origin", with_requests=with_requests)
    written_at(10**9, saved(folder / "b.jsonl", original))
    copy = claude_rows(log, session="session-copied", version="2.2.0", with_requests=with_requests)
    saved(folder / "a.jsonl", copy)
    assert "9 new requests" in run("scan").stdout
    verdicts = stored()
    assert [verdict["release"] for verdict in verdicts] == ["2.1.400"] * 6 + ["2.2.0"] * 3
    assert [verdict["parent"] for verdict in verdicts[1:]] == [verdict["turn"] for verdict in verdicts[:-1]]


def test_a_bad_line_is_named_with_its_own_file(folder):
    sessions(3, folder)
    path = folder / "2.jsonl"
    path.write_text(path.read_text().replace("\n", "\n{\n", 1))
    assert run("scan", status=2).stderr.startswith(f"{path}:2: not valid JSON")
    assert len(stored()) == 12


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ('{"type":"summary"}\n{"timestamp": "1970-01-01T00:01:00Z"}\n{"timestamp":"1970-01-01T00:00:01Z"}', 60),
        pytest.param('{"message":"%s","timestamp":"1970-01-01T00:02:00Z"}' % ("long " * 10_000), 120, id="long row"),
        ('{"timestamp":"soon"}', None),
        ("", None),
    ],
)
def test_a_file_began_at_the_first_time_that_it_states(text, seconds, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(text)
    assert GrowingFile(str(path)).began_at() == seconds


def test_hits_that_are_scanned_late_become_the_parent_of_a_stored_call(store, tmp_path):
    log = Log("gemini")
    log.talk(12)
    head, *rows = gemini_rows(log)
    chats = tmp_path / ".gemini/tmp/shop/chats"
    for start in (0, 32, 16):  # four rows to a call
        saved(chats / f"session-{start}.jsonl", [head, *rows[start : start + 16]])
        run("scan")
    verdicts = stored()
    assert [verdict["parent"] for verdict in verdicts] == [None, *(verdict["turn"] for verdict in verdicts[:-1])]


def test_a_miss_that_its_setup_does_not_explain_brings_its_messages_to_an_earlier_record(store, folder):
    def change(chat, turn):
        if turn == 5:
            tick(chat, turn)
            chat.extra["tool_choice"] = {"type": "any"}

    log = Log()
    log.talk(6, change=change)
    for line in log.lines:
        line["response"]["id"] += "_0123456789abcdef"
    for name, with_requests in (("usage", False), ("requests", True)):
        saved(folder / f"{name}.jsonl", claude_rows(log, with_requests=with_requests))
        run("scan")
    assert len(stored()) == 6
    assert [cause for cause, _, _ in blame(stored()[5])] == ["system_changed", "setting_changed"]
