"""What is remembered from turn to turn saves work, and changes nothing that is stored or shown."""

import gc
import json
import random
import weakref
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from breakwatch.core.exchange import Exchange
from breakwatch.core.settings import Settings
from breakwatch.detector import Turn
from breakwatch.detector.prompts.parse import checkpoints, setups, texts
from breakwatch.detector.prompts.parse.passages import Passage
from breakwatch.providers import wire
from breakwatch.runtime.pipeline import Pipeline
from breakwatch.storage.format import trees
from tests.support.chat import DIALECTS, Chat, prose
from tests.support.jobs import mended_grader
from tests.support.log import Log, rows, run, tick

CHANGES = {
    "clock": lambda chat, pick: tick(chat, pick.randrange(600)),
    "edit": lambda chat, pick: chat.messages.__setitem__(pick.randrange(len(chat.messages)), prose(pick.random(), 30)),
    "drop": lambda chat, pick: chat.messages.__delitem__(slice(0, 2 * (len(chat.messages) > 4))),
    "markers": lambda chat, pick: setattr(chat, "marked", not chat.marked),
    "tool": lambda chat, pick: chat.tools.update({f"tool{pick.randrange(99)}": prose("tool", 20)}),
}


def random_lines(seed):
    pick = random.Random(seed)
    log = Log(list(DIALECTS)[seed % len(DIALECTS)])
    chats = [log.talk(4) for _ in range(2)]
    for _ in range(26):
        chat, chance = pick.choice(chats), pick.random()
        if chance < 0.1:
            chats.append(chat := chat.copy())
        elif chance < 0.3:
            pick.choice(list(CHANGES.values()))(chat, pick)
        body = chat.ask().body(log.dialect) | ({"user": str(pick.random())} if chance > 0.9 else {})
        log.send(chat, body=body, after=pick.choice([5, 5, 5, 40, 400]))
        if chance > 0.8:
            mended_grader(count=1, log=log)
    return log.lines, pick


def turn_off_shortcuts(monkeypatch):
    def passage_of(self, blocks, estimates, cut=None):
        return Passage(blocks, estimates, self.pieces([each.item for each in blocks]))

    monkeypatch.setattr(checkpoints, "_MAX_CHECKPOINTS", 0)
    monkeypatch.setattr(setups, "_MAX_REMEMBERED", 0)
    monkeypatch.setattr(setups, "_remembered", type("Forgetful", (dict,), {"get": lambda *_: None})())
    monkeypatch.setattr(trees.Tree, "bytes_shared_with", lambda *_: 0)
    monkeypatch.setattr(Turn, "likely_read_to", 0)  # so every probe is made at once
    monkeypatch.setattr(texts.Texts, "passage_of", passage_of)


def all_that_is_shown(parts, db):
    for part in parts:  # each import starts with nothing in memory
        run("import", "-", "--db", db, stdin="".join(json.dumps(line) + "\n" for line in part))
    turns = rows("turns", "--db", db)
    shown = [run("show", each["turn"], "--db", db).stdout.replace(str(db), "") for each in turns[::6]]
    return turns, run("export", "--db", db).stdout, rows("workloads", "--db", db), rows("why", "--db", db), shown


@pytest.mark.parametrize("seed", range(len(DIALECTS)))
def test_all_is_the_same_with_the_shortcuts_off(seed, tmp_path, monkeypatch):
    lines, pick = random_lines(seed)
    late = [lines.pop(pick.randrange(10, len(lines))) for _ in range(2)]
    parts = lines[:20], lines[20:], late
    shortened, split = [], wire.split_request
    monkeypatch.setattr(wire, "split_request", lambda *args: shortened.append(args[1:]) or split(*args))
    with_them = all_that_is_shown(parts, tmp_path / "on.db")
    assert sum(map(bool, shortened)) >= 5
    shortened.clear()
    turn_off_shortcuts(monkeypatch)
    assert all_that_is_shown(parts, tmp_path / "no.db") == with_them
    assert not any(shortened)


@pytest.mark.parametrize("spelling", [{"indent": 1}, {"separators": (",", ":"), "sort_keys": True}])
def test_a_change_before_the_checkpoint_is_seen(spelling):
    log = Log()
    chat = log.talk(8)
    chat.messages[2] = chat.messages[2][:-3] + "xyz"  # the same length, so that all after it lies where it did
    log.talk(1, chat)
    for line in log.lines:
        line["request"] = json.dumps(line["request"], **spelling)
    assert [each["findings"][0]["path"] for each in log.verdicts() if each["findings"]] == ["messages[2].content"]


def test_a_broken_tail_is_reported_as_in_a_whole_body(tmp_path):
    log = Log()
    log.talk(8, Chat())
    log.lines[-1]["request"] = json.dumps(log.lines[-1]["request"])[:-40]
    assert ":8: the request is not valid JSON" in run("check", log.save(tmp_path / "log.jsonl"), status=2).stderr


KEYS = st.lists(st.sampled_from([bytes([first]) * 16 for first in (0, 41, 42, 200, 255)]), max_size=150)


@given(KEYS, KEYS, st.integers(0, 10))
def test_a_tree_that_is_resumed_is_the_tree_that_is_built_afresh(first, added, changed):
    earlier, old_nodes = trees.tree_of(b"".join(first))
    leaves = b"".join([*first[: max(0, len(first) - changed)], *added])
    (resumed, new_nodes), (afresh, nodes) = trees.tree_of(leaves, earlier), trees.tree_of(leaves)
    assert resumed == afresh
    assert nodes.items() <= (old_nodes | new_nodes).items()


def test_a_stored_request_is_freed_without_the_garbage_collector(store):
    chat = Chat().ask()
    exchange = Exchange(
        url=chat.url("anthropic"), dialect="anthropic", request=json.dumps(chat.body("anthropic")).encode()
    )
    pipeline = Pipeline(Settings(db=str(store)))
    requests = [pipeline.parse(exchange)]
    reference = weakref.ref(requests[0])
    gc.disable()
    try:
        with closing(pipeline.database):
            pipeline.record(requests)
        requests.clear()
        assert reference() is None
    finally:
        gc.enable()
