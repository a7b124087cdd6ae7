"""The dashboard speaks from the report, which a thread of its own makes: first a draft, and then with the plans."""

import os
import re
import threading

import pytest

from breakwatch.analysis import report
from breakwatch.storage import StoreError
from tests.support.chat import Chat
from tests.support.log import Log, clock_log, run
from tests.tui.driving import PATIENCE, dashboard, in_loop


def chat_log(turns, after):
    log = Log()
    log.talk(turns, after=after)
    return log


def bills_of_why():
    text = " ".join(run("why").stdout.split())
    return "Bill {} → {} at best".format(*re.search(r"bill was (\$[\d.]+\d).*? With .*?(\$[\d.]+\d)", text).groups())


def reporters():
    return {thread for thread in threading.enumerate() if thread.name == "breakwatch-reports"}


@pytest.fixture
def slow_chat():
    """Every entry has expired by the next turn, which a longer lifetime would mend."""
    run("import", "-", stdin=chat_log(24, after=600).text())


@pytest.fixture
def held(monkeypatch):
    """Planning stops half way until this is set."""
    release, plans_of = threading.Event(), report.plans_of

    def slowly(store, progress):
        with store.snapshot():  # which would block the screen's reads, were the connection shared
            progress(1, 2)
            release.wait()
        return plans_of(store, progress)

    monkeypatch.setattr(report, "plans_of", slowly)
    yield release
    release.set()


@in_loop
async def test_a_small_screen_has_the_bills_of_why_and_the_steps(slow_chat):
    async with dashboard((80, 24), tab="overview") as user:
        await user.sees(bills_of_why(), "Costliest: The cache expired", "p Problems", "q Quit")
        await user.reads("the fix saves $", "Fix:", pane="job")
        await user.press("p")
        await user.reads("Fix:", "1h", "That saves $", "Because:", pane="problem")
        await user.press("slash", *"qqq")
        await user.sees("Nothing matches", pane="ranking")


@in_loop
async def test_a_loss_that_a_plan_mends_gets_its_fix_and_is_never_called_unavoidable(slow_chat, held):
    async with dashboard((400, 40), tab="problems", planned=False) as user:
        await user.sees("planning… 50%", "Fix:")
        assert "avoidable" not in user.screen
        held.set()
        await user.sees("That saves $", pane="problem")
        assert f"Fix: {user.app.scene.report.steps[0].planned.fix[:300]}" in user.pane("problem")
        assert "avoidable" not in user.screen


@in_loop
async def test_nothing_is_healthy_until_the_plans_are_ready(held):
    run("import", "-", stdin=chat_log(3, after=10).text())
    async with dashboard(tab="overview", planned=False) as user:
        await user.sees("planning… 50%", "Workloads 1/1")
        assert not re.search("healthy|✓|No loss", user.screen.replace(user.pane("latest").splitlines()[1], ""))
        await user.press("p")
        await user.sees("not known yet", pane="ranking")
        held.set()
        await user.sees("The cache is healthy", pane="ranking")


@in_loop
async def test_quitting_does_not_wait_for_the_plans_and_they_are_then_given_up(slow_chat, held):
    earlier = reporters()
    async with dashboard(planned=False) as user:
        await user.sees("planning… 50%")
        await user.pilot.press("q")
    (waiting,) = reporters() - earlier
    assert waiting.daemon
    held.set()
    waiting.join(PATIENCE)
    assert not waiting.is_alive()


@in_loop
async def test_the_report_is_made_again_as_traffic_comes():
    lines = chat_log(28, after=600).text().splitlines(keepends=True)
    run("import", "-", stdin="".join(lines[:22]))
    async with dashboard(tab="overview") as user:
        await user.sees(first := bills_of_why())
        run("import", "-", stdin="".join(lines[22:]))
        await user.sees(bills_of_why(), "28 requests")
        assert first not in user.screen


@in_loop
async def test_a_report_that_cannot_be_made_is_told_of_and_tried_again(slow_chat, monkeypatch):
    def fail(store, progress):
        raise StoreError("the disk is [b]away")

    async with dashboard() as user:
        with monkeypatch.context() as patch:
            patch.setattr(report, "plans_of", fail)
            run("import", "-", stdin=chat_log(30, after=600).text())
            await user.sees("no report could be made, still trying: the disk is [b]away", "at best")
        await user.sees(bills_of_why())
        await user.waits_until(lambda: "still trying" not in user.screen)


@in_loop
async def test_a_fault_in_making_the_report_ends_the_dashboard_and_shows_no_prompt(slow_chat, monkeypatch):
    secret, has_opened = os.urandom(8).hex(), threading.Event()

    def fail(store, progress):
        has_opened.wait(PATIENCE)
        raise KeyError(secret)

    monkeypatch.setattr(report, "plans_of", fail)
    with pytest.raises(Exception, match="KeyError"):
        async with dashboard(planned=False) as user:
            has_opened.set()
            await user.waits_until(lambda: user.app.return_code)
    assert "in fail" in user.app.crash_report
    assert "(KeyError)" in user.app.crash_report
    assert secret not in user.app.crash_report


@pytest.mark.parametrize("tab", ["overview", "problems"])
@in_loop
async def test_a_store_that_vanishes_is_told_of_and_its_successor_is_shown(db, tab):
    run("import", "-", stdin=clock_log(8).text())
    log = Log()
    log.talk(2, Chat(messages=["Another question.", "Another answer."]))
    async with dashboard(tab=tab) as user:
        await user.sees("A timestamp in")
        for path in db.parent.glob(f"{db.name}*"):
            path.unlink()
        await user.sees("nothing has been recorded")
        run("import", "-", stdin=log.text())
        await user.sees("The cache is healthy", "2 requests")
        assert "timestamp" not in user.screen
        await user.pilot.press("q")
    assert user.app.return_code == 0
