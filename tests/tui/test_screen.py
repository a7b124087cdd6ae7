import os
import sqlite3
from contextlib import closing

import pytest
from rich.cells import cell_len

from breakwatch.tui import views
from tests.support.chat import Chat, prose
from tests.support.log import Log, clock_log, run, tick
from tests.tui.driving import dashboard, in_loop


def row(user, label):
    return next(line for line in user.pane("timeline").splitlines() if label in line).partition(label)[2]


@pytest.mark.parametrize("size", [(80, 24), (200, 60)])
@in_loop
async def test_the_first_screen_has_the_place_the_cause_the_cost_and_the_fix(store, size):
    run("import", "-", stdin=clock_log().text())
    async with dashboard(size, tab="overview") as user:
        await user.sees(
            " 0% of reusable tokens read",
            "Costliest: A timestamp in system > Environment · lost $0.0",
            "- Time: 2026-11-03 09:00:02",
            "+ Time: 2026-11-03 09:00:03",
            "Fix: Move the clock",
        )
        assert user.screen.startswith(" ✗ ")


@in_loop
async def test_a_clock_is_one_bright_row_with_a_shadow_beneath():
    run("import", "-", stdin=clock_log().text())
    async with dashboard((120, 50)) as user:
        await user.sees("boundary", pane="timeline")
        assert "██" in row(user, "system > Environment")
        assert "◆" in row(user, "system > Environment")
        assert "█" not in row(user, "system > Rules")
        assert "░" in user.pane("timeline").partition("boundary")[2]


@in_loop
async def test_a_healthy_store_says_so():
    log = Log()
    log.talk(3)
    run("import", "-", stdin=log.text())
    async with dashboard() as user:
        await user.sees("100% of reusable tokens read", "✓ The cache is healthy")
        assert "·" in row(user, "system > Rules")


@in_loop
async def test_a_long_tool_list_is_a_group_that_opens():
    log = Log()
    log.talk(2, Chat(tools={f"tool_{number}": prose(number, 20) for number in range(30)}))
    run("import", "-", stdin=log.text())
    async with dashboard() as user:
        await user.sees("⊞", pane="timeline")
        assert "tool_2" not in user.screen
        await user.press("tab", "tab", "g", "enter")
        await user.sees("⊟", "tool_2", pane="timeline")


@in_loop
async def test_the_diff_scrolls_to_the_change_and_shows_blanks():
    blanks = " \u200b"

    def change(chat, turn):
        chat.sections["Rules"] = f"{prose('a', 4000)}\nBe brief.{blanks * turn}\n{prose('b', 4000)}"

    log = Log()
    log.talk(2, change=change)
    run("import", "-", stdin=log.text())
    async with dashboard((80, 24)) as user:
        await user.sees("Be brief.", "\\u200b")
        await user.press("enter", "enter")
        await user.waits_until(lambda: "Timeline" not in user.screen and "\\u200b" in user.screen)


@pytest.mark.parametrize("tab", "1234")
@in_loop
async def test_prompt_text_is_shown_as_text(tab):
    name = "[/INST][b]\x1b[31m\u202e日本語"

    def change(chat, turn):
        chat.sections[name] = f"[/] {turn} \x1b]0;x\x07"

    log = Log()
    log.talk(3, change=change, breakwatch={"conversation": "[/x]\x1b"})
    run("import", "-", stdin=log.text())
    async with dashboard((160, 50)) as user:
        await user.press(tab)
        await user.sees("[/INST][b]\\x1b[31m\\u202e日本語")
        assert not set(user.screen) & set("\x1b\x07\u202e")
        assert set(map(cell_len, user.screen.splitlines())) == {160}


@in_loop
async def test_hashes_mode_names_the_section_and_says_why_there_is_no_diff():
    run("import", "-", "--content", "hashes", stdin=clock_log().text())
    async with dashboard() as user:
        await user.sees("A timestamp in system > Environment", "The text was not kept", pane="finding")
        assert "09:00:03" not in user.screen


@in_loop
async def test_sub_agents_and_side_requests_are_told_apart():
    log, named = Log(), {"breakwatch": {"conversation": "ticket"}}
    main = log.talk(2, **named)
    log.talk(1, Chat(sections={"Title": "Write a title."}, tools={}, messages=["Name it.", "Sure."]), **named)
    log.talk(2, Chat(sections={"Scout": prose("scout", 1300)}, messages=["Look.", "Where?"]), **named)
    log.talk(1, main, **named)
    run("import", "-", stdin=log.text())
    async with dashboard((200, 60)) as user:
        await user.sees("sub-agent", "side", pane="threads")


@in_loop
async def test_a_missing_store_explains_how_to_start_and_is_picked_up_later(db):
    async with dashboard() as user:
        await user.sees("nothing has been recorded", "breakwatch.wrap(")
        await user.press(*"jnNc1z3w4z2", "enter", "escape")
        assert not db.exists()
        run("import", "-", stdin=clock_log().text())
        await user.is_on_turn(4)


@in_loop
async def test_a_newer_store_gives_a_message(db):
    run("import", "-", stdin=clock_log().text())
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    async with dashboard((200, 30)) as user:
        await user.sees("written by a newer breakwatch")


@in_loop
async def test_a_locked_store_gives_a_message_until_it_is_free(db):
    run("import", "-", stdin=clock_log().text())
    holder = sqlite3.connect(db, isolation_level=None)
    holder.executescript("PRAGMA locking_mode=EXCLUSIVE; BEGIN EXCLUSIVE")
    async with dashboard((200, 30)) as user:
        await user.sees("locked")
        holder.close()
        await user.is_on_turn(4)


@in_loop
async def test_a_crash_report_holds_no_prompt(monkeypatch, capfd):
    secret = os.urandom(8).hex()
    log = Log()
    log.talk(2, Chat(sections={"Rules": prose(1, 1300), "Environment": secret}), change=tick)
    run("import", "-", stdin=log.text())

    def crash(*prompts, **options):
        raise KeyError(secret, prompts)

    with pytest.raises(Exception, match="KeyError"):
        async with dashboard() as user:
            monkeypatch.setattr(views, "problem_body", crash)
            await user.pilot.press("3")
            await user.waits_until(lambda: user.app.return_code)
    report = "".join(capfd.readouterr()) + user.app.crash_report
    assert "(KeyError)" in report
    assert secret not in report
    assert "09:00:01" not in report
