"""The mixed log: turns 1, 3, 5 and 7 have a clock; 2 to 10 are another agent's; 11 to 13 lose a tool."""

import pytest

from breakwatch.tui.app import KEYS
from tests.support.chat import Chat
from tests.support.log import Log, run, tick
from tests.support.mixed import mixed_log
from tests.tui.driving import dashboard, in_loop


@pytest.fixture(autouse=True)
def recorded():
    run("import", "-", stdin=mixed_log().text())


@pytest.mark.parametrize(("up", "down"), [("up", "down"), ("k", "j")])
@in_loop
async def test_moving_through_conversations_and_turns(up, down):
    async with dashboard() as user:
        await user.is_on_turn(13)
        await user.press(down, down)
        await user.is_on_turn(7)
        await user.press("enter", up)
        await user.is_on_turn(5)
        await user.press("g")
        await user.is_on_turn(1)
        await user.press("G")
        await user.is_on_turn(7)
        await user.press("escape", up)
        await user.is_on_turn(10)


@pytest.mark.parametrize(("back", "forward"), [("left", "right"), ("h", "l")])
@in_loop
async def test_stepping_along_the_timeline(back, forward):
    async with dashboard() as user:
        await user.press(back, back)
        await user.is_on_turn(11)
        await user.press(forward)
        await user.is_on_turn(12)


@in_loop
async def test_jumping_between_breaks():
    async with dashboard() as user:
        await user.press("N")
        await user.is_on_turn(9)
        await user.press("N")
        await user.is_on_turn(7)
        await user.press("n", "n", "n")
        await user.is_on_turn(3)
        await user.sees("Back at the first break")


@in_loop
async def test_a_problem_opens_its_turns():
    async with dashboard() as user:
        await user.press("3")
        await user.sees("Problems 1/", "3 turns in 1 conversation", "Fix: Move")
        await user.press("enter")
        await user.sees("Turns with: A timestamp in system > Environment")
        assert [each.id for each in user.app.scene.turns] == [3, 5, 7]
        await user.press("escape", "j")
        await user.waits_until(lambda: "Problems 2/" in user.screen and "Fix: Move" not in user.pane("problem"))
        await user.press("2")
        await user.sees("Timeline")


@in_loop
async def test_the_prefixes_tab_names_what_splits_them():
    async with dashboard() as user:
        await user.press("4")
        await user.sees("4 prefixes")
        while "4 prefixes" not in next(line for line in user.pane("agents").splitlines() if "▸" in line):
            await user.press("j")
        await user.sees("Split by: system > Environment", pane="agent")


@in_loop
async def test_filtering():
    async with dashboard() as user:
        await user.press("slash", *"gpt", "enter")
        await user.sees("Conversations 1/1", "/gpt")
        await user.press("escape")
        await user.sees("/3")
        await user.press("slash", *"a/b")
        await user.sees("/a/b", "Nothing matches")


@in_loop
async def test_a_release_filter_narrows_every_figure():
    log = Log()
    log.now = 9000
    log.talk(3, Chat(model="claude-sonnet-4-5", messages=["Another question.", "Another answer."]))
    run("import", "-", "--release", "2.0", stdin=log.text())
    async with dashboard() as user:
        await user.sees("Costliest")
        await user.press("slash", *"release:2.0", "enter")
        await user.sees("100% of reusable tokens read", "The cache is healthy", "3 requests")


@in_loop
async def test_following_stops_when_the_user_moves_and_counts_what_is_new():
    log = Log()
    log.now = 9000
    chat = log.talk(1, Chat(messages=["Another question.", "Another answer."]))
    async with dashboard() as user:
        run("import", "-", stdin=log.text())
        await user.is_on_turn(14)
        await user.press("j")
        log.talk(2, chat, change=tick)
        run("import", "-", stdin=log.text())
        await user.sees("paused, 2 new")
        await user.is_on_turn(13)
        await user.press("f")
        await user.sees("following")
        await user.is_on_turn(16)


@in_loop
async def test_copying_the_finding():
    async with dashboard(following=False) as user:
        await user.press("c")
        assert "system > Environment" in user.app.clipboard
        assert "```diff\n" in user.app.clipboard
        assert "- Time: 2026-11-03 09:00:02\n+ Time: 2026-11-03 09:00:03" in user.app.clipboard


@in_loop
async def test_zoom_and_tab():
    async with dashboard() as user:
        await user.press("tab", "tab", "z")
        await user.waits_until(lambda: "Timeline" in user.screen and "Finding" not in user.screen)
        await user.press("escape")
        await user.sees("Timeline", "Finding")
        await user.press("shift+tab", "enter")
        await user.waits_until(lambda: "Finding" in user.screen and "Timeline" not in user.screen)


@in_loop
async def test_help_theme_and_quit():
    async with dashboard((80, 24)) as user:
        await user.press("question_mark")
        await user.sees(*KEYS.values())
        await user.press("q", "t")
        assert not user.app.current_theme.dark
        await user.sees("Timeline")
        await user.pilot.press("q")
    assert user.app.return_code == 0


@in_loop
async def test_the_mouse():
    async with dashboard() as user:
        await user.pilot.click("#threads", offset=(5, 3))
        await user.is_on_turn(7)
        await user.pilot.click("#turns", offset=(5, 2))
        await user.is_on_turn(3)
        verdicts = user.pane("timeline").splitlines()[1]
        await user.pilot.click("#timeline", offset=(verdicts.index("○"), 1))
        await user.is_on_turn(1)
        await user.pilot.click("#title-problems")
        await user.sees("Problems 1/", pane="ranking")
