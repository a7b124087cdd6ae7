"""Drives the dashboard with Textual's Pilot, and reads its screen as text."""

import asyncio
import functools
import inspect
import os
import time
from contextlib import asynccontextmanager

from breakwatch.analysis.store import Store
from breakwatch.providers import tables
from breakwatch.storage.engines.database import Database
from breakwatch.tui.app import Dashboard
from breakwatch.tui.feed import Place

PATIENCE = 60  # seconds, after which a wait fails rather than hangs


def in_loop(test):
    @functools.wraps(test)
    def running(*args, **kwargs):
        assert inspect.iscoroutinefunction(test)
        asyncio.run(test(*args, **kwargs))

    return running


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    def pane(self, name):
        region = self.app.screen.query_one(f"#{name}").region
        return "\n".join(line[region.x : region.right] for line in self.screen.splitlines()[region.y : region.bottom])

    async def waits_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.screen
            await self.pilot.pause(0.02)

    async def sees(self, *texts, pane=None):
        await self.waits_until(lambda: all(text in (self.pane(pane) if pane else self.screen) for text in texts))

    async def reads(self, *sentences, pane):
        """Wherever their lines wrap. The pane's right edge is left out, as it may hold a scroll bar."""

        def unwrapped():
            return " ".join(word for line in self.pane(pane).splitlines() for word in line[:-2].split())

        await self.waits_until(lambda: all(sentence in unwrapped() for sentence in sentences))

    async def press(self, *keys):
        for key in keys:
            await self.pilot.press(key)
            await self.waits_until(lambda: not self.app.scene or self.app.scene.place == self.app.place)
            await self.pilot.pause()

    async def is_on_turn(self, turn):
        await self.sees(f"Finding · turn {turn} of")


@asynccontextmanager
async def dashboard(size=(120, 40), tab="conversations", following=True, planned=True, **options):
    """The report arrives in the background and moves what is on the screen, so by default it waits for that."""
    database = Database(os.environ["BREAKWATCH_DB"], create=False)
    app = Dashboard(Store(database, tables.load(None)), "the store", start=Place(tab, following), **options)
    try:
        async with app.run_test(size=size, notifications=True) as pilot:
            user = User(pilot)
            await user.waits_until(lambda: app.scene or user.screen.count(":"))
            if planned and app.scene and app.scene.requests:
                await user.waits_until(lambda: app.scene.report and app.scene.report.has_plans)
            await pilot.pause()
            yield user
    finally:
        database.close()
