"""The view that the dashboard opens on."""

import pytest

from tests.support.log import Log, run
from tests.support.quirks import LOCAL, Server, chats_with
from tests.support.service_log import service_log
from tests.tui.driving import dashboard, in_loop


@pytest.fixture
def service():
    run("import", "-", stdin=service_log().text())


@in_loop
async def test_a_small_screen_opens_on_the_cause_and_the_code_and_p_shows_the_whole_fix(service):
    async with dashboard((80, 24), tab="overview") as user:
        await user.sees("Workloads 1/6", "Grade the essay", "▲1.9.0", "▲1.10.0", "▲1.11.0")
        await user.sees("✓ A fix worked", "Costliest: Fixed text comes after")
        await user.reads("new in 1.10.0", "Called from app/jobs.py:7 in run", "Fix:", pane="job")
        await user.press("p")
        await user.reads("Fix:", "may change its answers, so check them.", pane="problem")


@in_loop
async def test_a_workload_opens_its_turns_and_escape_comes_back(service):
    async with dashboard((120, 60), tab="overview") as user:
        await user.sees("varies", "fixed", "◆ marker", "paid again")
        await user.press("enter")
        await user.sees("Requests with: Fixed text comes after", "Template of Grade the essay", "varies")
        await user.press("escape", "slash", *"timestamp")
        await user.sees("Workloads 1/1", "gone since 1.11.0")


@in_loop
async def test_a_conversation_shows_its_latest_model():
    log = Log()
    chat = log.talk(2)
    chat.model = "claude-opus-4-1"
    log.talk(1, chat)
    run("import", "-", stdin=log.text())
    async with dashboard((240, 40)) as user:
        await user.sees("claude-opus-4-1", pane="threads")


@pytest.mark.parametrize(
    ("server", "glyph"),
    [(Server(bypass="logit_mode"), "✗"), (Server(figures="none", misses=1), "~"), (Server(figures="zero"), "✓")],
)
@in_loop
async def test_a_workloads_mark_allows_for_its_endpoints_traits(server, glyph):
    run("import", "-", stdin=chats_with(server, LOCAL).text())
    async with dashboard((160, 40), tab="overview") as user:
        await user.sees(f"▸{glyph} ")
