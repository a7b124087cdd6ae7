import threading

import pytest

import breakwatch
from tests.support.hosts import claude, converse, recorded
from tests.support.log import statuses, tick


def test_a_callback_gets_each_break_once(provider):
    breakwatch.configure(on_break=(seen := []).append)
    converse(breakwatch.wrap(claude(provider)), 3, tick)
    verdicts = recorded()
    assert all(isinstance(each, breakwatch.Verdict) for each in seen)
    assert [each.as_dict() for each in seen] == verdicts[1:]
    tokens = seen[-1].tokens
    uncached = tokens.input - tokens.read - tokens.write
    assert seen[-1].input_usd == pytest.approx((3 * uncached + 0.3 * tokens.read + 3.75 * tokens.write) / 1e6)


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_one_that_raises_stops_nothing(provider, caplog, error):
    seen = []

    def callback(verdict):
        seen.append(verdict)
        raise error(verdict.findings[0].after)

    breakwatch.configure(on_break=callback)
    converse(breakwatch.wrap(claude(provider)), 3, tick)
    assert (len(recorded()), len(seen)) == (3, 2)
    assert caplog.text.count(f"on_break raised {error.__name__}") == 1
    assert "Time:" not in caplog.text


def test_one_that_hangs_does_not_stop_recording(provider):
    release = threading.Event()
    breakwatch.configure(on_break=lambda verdict: release.wait())
    client = breakwatch.wrap(claude(provider))
    try:
        chat = converse(client, 2, tick)
        assert len(recorded()) == 2
        converse(client, 2, tick, chat)
        assert len(recorded()) == 4
    finally:
        release.set()


@pytest.mark.parametrize("name", ["system_changed", "Environment", "system > Environment"])
def test_an_ignored_break_is_stored_and_raises_no_alarm(provider, caplog, name):
    breakwatch.configure(on_break=(seen := []).append, ignore=[name])
    converse(breakwatch.wrap(claude(provider)), 2, tick)
    assert statuses(recorded()) == ["cold", "break"]
    assert (seen, caplog.text) == ([], "")


def test_the_warning_names_the_store_that_has_the_turn(provider, caplog, db):
    converse(breakwatch.wrap(claude(provider)), 2, tick)
    recorded()
    assert f"`breakwatch show 2 --db {db}`" in caplog.text
