import json

import pytest

from breakwatch.core.exchange import MAX_BODY_BYTES
from breakwatch.providers.scrub import MAX_DEPTH
from tests.support.chat import Chat
from tests.support.log import Log, run, statuses


def nested(depth):
    log, chat = Log(), Chat().ask()
    log.send(chat)
    log.lines[0]["request"]["tools"][0]["input_schema"] = "HERE"
    return log.text().replace('"HERE"', '{"a":' * depth + "1" + "}" * depth)


def test_nesting_below_the_limit_is_read():
    assert json.loads(run("check", "-", "--json", stdin=nested(MAX_DEPTH - 10), status=2).stdout)["status"] == "cold"


@pytest.mark.parametrize("depth", [MAX_DEPTH + 10, 100_000])
def test_nesting_past_the_limit_is_refused_by_name(depth):
    assert "nest" in run("check", "-", stdin=nested(depth), status=2).stderr


def test_a_body_past_the_limit_is_refused_and_the_next_line_is_read():
    log = Log(usage=False)
    log.talk(2)
    log.lines[0]["request"]["system"] = "x" * MAX_BODY_BYTES
    result = run("check", "-", "--json", stdin=log.text(), status=2)
    assert ":1: the request is larger than 64 MB" in result.stderr
    assert statuses(map(json.loads, result.stdout.splitlines())) == ["cold"]


@pytest.mark.parametrize("odd", [None, 3, "text", [], {}, [None], [[]], [{"type": 3, "text": {}}], [{"role": []}]])
@pytest.mark.parametrize("dialect", ["anthropic", "chat", "responses", "converse", "gemini"])
def test_any_field_of_any_type_gives_a_verdict_or_a_message(dialect, odd):
    log = Log(dialect)
    log.talk(1)
    [line] = log.lines
    log.lines += [{**line, side: {**line[side], key: odd}} for side in ("request", "response") for key in line[side]]
    result = run("check", "-", "--json", stdin=log.text(), status=None)
    assert len(result.stdout.splitlines()) + len(result.stderr.splitlines()) == len(log.lines)
