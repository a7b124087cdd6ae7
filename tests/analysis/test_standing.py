"""A cause is gone only if later traffic would have shown it."""

import pytest

from tests.support.chat import Chat
from tests.support.jobs import broken_grader, mended_grader
from tests.support.log import Log, rows, run, tick

UNREAD = {"usage": (2600, 0, 0)}
ELSEWHERE = {"url": "https://llm.example.test/v1/messages"}
with_and_without_releases = pytest.mark.parametrize("has_releases", [True, False], ids=["releases", "no releases"])


def release(name, has_releases):
    return {"breakwatch": {"release": name}} if has_releases else {}


def is_live(log, cause):
    run("import", "-", stdin=log.text())
    return next(row["live"] for row in rows("why") if row["cause"] == cause)


@with_and_without_releases
def test_a_model_with_a_higher_minimum_mends_nothing(has_releases):
    log = broken_grader(line=release("1", has_releases))
    broken_grader(count=14, log=log, model="claude-haiku-4-5", line=UNREAD | release("2", has_releases))
    assert is_live(log, "out_of_order")


@with_and_without_releases
@pytest.mark.parametrize(
    ("model", "line"),
    [("claude-haiku-4-5", UNREAD), (None, UNREAD | ELSEWHERE)],
    ids=["under the minimum", "an endpoint that caches nothing"],
)
def test_a_clock_in_a_conversation_is_live_where_nothing_is_read(model, line, has_releases):
    log = Log()
    log.talk(8, change=tick, **release("1", has_releases))
    log.talk(14, Chat(model=model), lambda chat, turn: tick(chat, turn + 8), **line, **release("2", has_releases))
    assert is_live(log, "system_changed")


@with_and_without_releases
def test_traffic_with_no_cache_figures_proves_no_fix(has_releases):
    log = broken_grader(line=release("1", has_releases))
    log.usage = False
    assert is_live(mended_grader(count=14, log=log, line=release("2", has_releases)), "out_of_order")


@with_and_without_releases
def test_a_few_reads_do_not_vouch_for_the_requests_that_read_nothing(has_releases):
    log = mended_grader(count=2, log=broken_grader(line=release("1", has_releases)), line=release("2", has_releases))
    broken_grader(count=14, log=log, model="claude-haiku-4-5", line=UNREAD | release("2", has_releases))
    assert is_live(log, "out_of_order")


@with_and_without_releases
def test_a_fix_that_comes_with_another_model_is_seen(has_releases):
    log = broken_grader(line=release("1", has_releases))
    mended_grader(count=14, log=log, model="claude-opus-4-1", line=release("2", has_releases))
    assert not is_live(log, "out_of_order")
