"""The dashboard speaks from the plan."""

import re
import threading

import pytest

from breakwatch.storage import StoreError
from breakwatch.tui import planning
from tests.support.log import Log, run
from tests.tui.driving import dashboard, in_loop


def chat_log(turns, after):
    log = Log()
    log.talk(turns, after=after)
    return log


def bills_of_why():
    text = " ".join(run("why").stdout.split())
    return "Input bill {} → {} at best".format(*re.search(r"bill was (\S+)\. With .*? been (\S+),", text).groups())


@pytest.fixture
def slow_chat():
    """Every entry has expired by the next turn, which a longer lifetime would mend."""
    run("import", "-", stdin=chat_log(24, after=600).text())


@pytest.fixture
def held(monkeypatch):
    """Planning stops half way until this is set."""
    release, plans_of = threading.Event(), planning.plans_of

    def slowly(store, progress):
        with store.snapshot():  # which would block the screen's reads, were the connection shared
            progress(1, 2)
            release.wait(60)
        return plans_of(store, progress)

    monkeypatch.setattr(planning, "plans_of", slowly)
    yield release
    release.set()


@in_loop
async def test_a_small_screen_has_the_bills_of_why_and_the_steps(slow_chat):
    async with dashboard((80, 24), tab="workloads") as user:
        await user.sees(bills_of_why(), "First step:", "p Plan", "q Quit")
        await user.sees("Step 1.", pane="workload")
        await user.press("p")
        await user.sees("Step 1.", "Because:", "Change:", "1h", pane="step")
        await user.press("slash", *"qqq")
        await user.sees("Nothing matches", pane="steps")


@in_loop
async def test_a_loss_that_a_plan_mends_gets_its_fix_and_is_never_called_unavoidable(slow_chat, held):
    async with dashboard((400, 40), tab="causes", planned=False) as user:
        await user.sees("planning… 50%", "Fix:")
        assert "avoidable" not in user.screen
        held.set()
        await user.sees("Step 1: saves", pane="cause")
        assert f"Fix: {user.app.scene.advice.steps[0].step.fix[:300]}" in user.pane("cause")
        assert "avoidable" not in user.screen


@in_loop
async def test_nothing_is_healthy_until_the_plans_are_ready(held):
    run("import", "-", stdin=chat_log(3, after=10).text())
    async with dashboard(tab="workloads", planned=False) as user:
        await user.sees("planning… 50%", "Workloads 1/1")
        assert not re.search("healthy|✓|No loss", user.screen)
        await user.press("p")
        await user.sees("not ready yet", pane="steps")
        held.set()
        await user.sees("The cache is healthy", "No known change would lower this bill.")


@in_loop
async def test_quitting_does_not_wait_for_the_plans(slow_chat, held):
    async with dashboard(planned=False) as user:
        await user.sees("planning… 50%")
        await user.pilot.press("q")
    waiting = [each for each in threading.enumerate() if each.name == "breakwatch-plans"]
    assert waiting
    assert all(each.daemon for each in waiting)


@in_loop
async def test_plans_are_made_again_once_the_traffic_has_changed_enough(monkeypatch):
    monkeypatch.setattr(planning, "CATCH_UP_SECONDS", 3600)
    monkeypatch.setattr(planning, "_REST", 0)
    lines = chat_log(28, after=600).text().splitlines(keepends=True)
    run("import", "-", stdin="".join(lines[:22]))
    async with dashboard(tab="workloads") as user:
        await user.sees(first := bills_of_why())
        run("import", "-", stdin=lines[22])
        await user.sees("23 requests")
        await user.pilot.pause(0.5)
        assert first in user.screen
        run("import", "-", stdin="".join(lines[23:27]))
        await user.sees(bills_of_why())
        monkeypatch.setattr(planning, "CATCH_UP_SECONDS", 0)
        run("import", "-", stdin=lines[27])
        await user.sees(bills_of_why())


@in_loop
async def test_plans_that_cannot_be_made_are_reported_and_tried_again(slow_chat, monkeypatch):
    def fail(store, progress):
        raise StoreError("the disk is away")

    async with dashboard() as user:
        with monkeypatch.context() as patch:
            await user.sees("at best")
            patch.setattr(planning, "plans_of", fail)
            run("import", "-", stdin=chat_log(30, after=600).text())
            await user.sees("no plan could be made, still trying: the disk is away")
            assert "avoidable" not in user.screen
        monkeypatch.setattr(planning, "CATCH_UP_SECONDS", 0)
        await user.sees(bills_of_why())
