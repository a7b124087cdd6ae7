"""What the first screen answers at a glance."""

import re

import pytest
from rich.cells import cell_len

from tests.support.chat import Chat, prose
from tests.support.jobs import RUBRIC, add, broken_grader, payload
from tests.support.log import Log, clock_log, run, tick
from tests.tui.driving import dashboard, in_loop

SMALL = 80, 24
NAMES = "Audit Brief Count Draft Edit File Grade Hire Index Judge Label".split()


def flooded_log(tenant="globex"):
    """Four days of 8 requests. On the last, one tenant also sends one request 40 times."""
    log = Log()
    for day in range(4):
        log.now = day * 86400
        for number in range(8):
            line = {"tags": {"tenant": ["acme", tenant][number % 2]}}
            add(log, [RUBRIC, payload((day, number), 600)], marked=0, line=line)
    for _ in range(40):
        add(log, [RUBRIC, payload("again", 600)], marked=0, line={"tags": {"tenant": tenant}})
    return log


@in_loop
async def test_it_opens_with_the_rise_the_spend_of_each_day_and_the_bill_of_each_tag():
    run("import", "-", stdin=flooded_log().text())
    async with dashboard(SMALL, tab="overview") as user:
        await user.sees("tenant=globex", pane="tags")
        headline, behind = (line.strip() for line in user.screen.splitlines()[:2])
        assert headline.startswith("↑ Spend rose from $")
        assert headline[2:] in run("why").stdout
        assert "duplicates (tenant=globex)" in behind
        assert re.search(r"tenant=globex +\$\S+\n +tenant=acme +\$", user.pane("tags"))

        await user.sees("Spend per ", pane="spend")
        bars = [line for line in user.pane("spend").splitlines()[1:] if re.search("[▁-█]", line)]
        assert len(bars[-1].split()) == 4
        assert len(bars[0].split()) == 1
        assert len(bars[0].rstrip()) == len(bars[-1].rstrip())  # the tallest bar is the last


@pytest.mark.parametrize("tenant", ["globex", "[/b] it's\x1b[31m\u202e日本"], ids=["plain", "markup and escapes"])
@in_loop
async def test_a_tag_is_shown_as_text_and_narrows_every_figure(tenant):
    shown = tenant.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")
    run("import", "-", stdin=flooded_log(tenant).text())
    async with dashboard((200, 45), tab="overview") as user:

        def check_screen():
            assert not set(user.screen) & set("\x1b\u202e")
            assert set(map(cell_len, user.screen.splitlines())) == {200}

        for pane in ("behind", "tags", "job"):
            await user.sees(f"tenant={shown}", pane=pane)
        check_screen()
        await user.press("tab", "enter")
        await user.sees("56 requests", "By tag (1)")
        await user.press("slash")
        await user.waits_until(lambda: user.screen.count("tag:tenant=") == 2)  # beside the tabs, and to be edited
        check_screen()
        await user.press("escape")
        await user.sees("72 requests", "By tag (2)")


@in_loop
async def test_the_names_of_a_job_and_a_release_are_shown_as_text():
    log = broken_grader(line={"breakwatch": {"release": "[b]\x1b[0m"}, "tags": {"workload": "[/]\x1b[2Jjob"}})
    run("import", "-", stdin=log.text())
    async with dashboard((160, 45), tab="overview") as user:
        await user.sees("▲[b]\\x1b[0m", pane="spend")
        for key, panes in (("1", ["jobs", "job"]), ("p", ["ranking", "problem"])):
            await user.press(key)
            for pane in panes:
                await user.sees("[/]\\x1b[2Jjob", pane=pane)
            assert "\x1b" not in user.screen


@in_loop
async def test_each_problem_names_its_job():
    log = broken_grader(line={"tags": {"workload": "marking"}})
    log.talk(4, change=tick, tags={"workload": "helpdesk"})
    run("import", "-", stdin=log.text())
    async with dashboard(SMALL, tab="problems") as user:
        await user.sees("Problems 1/2")
        assert re.search("Fixed text comes after.*“marking”", user.pane("ranking"))
        assert re.search("A timestamp in.*“helpdesk”", user.pane("ranking"))


@in_loop
async def test_the_header_does_not_call_a_cause_that_is_gone_the_costliest():
    log = Log()
    for release, change in (("1", tick), ("2", None)):
        for number in range(3):
            chat = Chat(messages=[f"Question {release}.{number}", "Answer."])
            log.talk(8, chat, change, breakwatch={"release": release})
    run("import", "-", stdin=log.text())
    async with dashboard(tab="problems") as user:
        await user.sees("A timestamp in system > Environment (gone since 2)", pane="ranking")
        assert "Costliest" not in user.screen
        run("import", "-", stdin=broken_grader(count=5, log=log).text())
        await user.sees("Costliest: Fixed text comes after")
        live, gone = user.app.scene.report.problems
        assert gone.usd > live.usd


@in_loop
async def test_a_small_screen_has_eleven_jobs_beside_the_chart_the_tags_and_the_timeline():
    log = Log()
    for number, name in enumerate(NAMES * 2):
        line = {"tags": {"tenant": f"t{number % 5}", "workload": name}}
        add(log, [f"{name}.\n{prose(name, 900)}", payload(number)], marked=0, system=name, line=line)
    run("import", "-", stdin=log.text())
    async with dashboard(SMALL, tab="overview") as user:
        await user.sees(*NAMES, pane="jobs")
        await user.sees("Spend", "tenant=t", "─ boundary")
        assert re.search("[▁-█]", user.pane("spend").partition("\n")[2])


@in_loop
async def test_the_timeline_of_the_costliest_problem_is_on_the_first_screen_and_opens_its_turn():
    log = clock_log()
    log.talk(2, Chat(sections={"Scout": prose("scout", 1300)}, messages=["Look.", "Where?"]))
    run("import", "-", stdin=log.text())
    async with dashboard(SMALL, tab="overview") as user:
        await user.waits_until(lambda: re.search("Environment +.*██", user.pane("latest")))
        await user.pilot.click("#latest", offset=(user.pane("latest").splitlines()[1].index("✗"), 1))
        await user.is_on_turn(2)
