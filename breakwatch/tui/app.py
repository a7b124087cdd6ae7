"""The dashboard: keeps the user's place, and keeps the screen in step with it and with the store."""

import asyncio
import shlex
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen
from textual.widgets import Footer, Input, Static
from textual.worker import WorkerFailed

from breakwatch.analysis.source.search import Project
from breakwatch.analysis.store import Store
from breakwatch.core import words
from breakwatch.present.finding import markdown_of
from breakwatch.present.turn import BAR_KEY
from breakwatch.storage import NoStore, StoreError
from breakwatch.tui.feed import TABS, Feed, Place, Scene, Tab
from breakwatch.tui.header import Header, TabTitle
from breakwatch.tui.panes import Detail, palette_of
from breakwatch.tui.reporter import Reporter
from breakwatch.tui.timeline import columns_for, legend
from breakwatch.tui.views import Conversations, Moved, Narrowed, Overview, Prefixes, Problems, View

POLL_SECONDS = 0.15
CRASHED = "breakwatch: the dashboard stopped on a fault of its own"
KEYS = {
    "↑ ↓  j k": "move; g and G go to the ends",
    "← →  h l": "the turn before, the turn after",
    "n  N": "the next break, the one before, in any conversation",
    "Enter  Esc": "go into what is chosen; go back",
    "Tab  z": "the next pane; fill the screen with this one",
    "1 2 3 4": "overview, conversations, problems, static prefixes",
    "p": "the problems, each with its fix",
    "/": "filter by words, service:NAME, release:NAME, tag:NAME=VALUE",
    "f": "follow new turns, or pause",
    "c": "copy the finding as Markdown",
    "t": "light or dark",
    "?  q": "help, quit",
}


class Dashboard(App[None]):
    TITLE = "breakwatch"
    CSS_PATH = "dashboard.tcss"
    ENABLE_COMMAND_PALETTE = False
    ESCAPE_TO_MINIMIZE = False
    ALLOW_IN_MAXIMIZED_VIEW = "Header, Footer, Input"
    AUTO_FOCUS = None
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (140, "wide")]  # noqa: RUF012  # Textual declares it per instance
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("p", "tab('problems')", "Problems"),
        Binding("n", "jump(1)", "Next break"),
        Binding("N", "jump(-1)", show=False),
        Binding("slash", "filter", "Filter", priority=True),  # or what is typed right after it goes to the old pane
        Binding("f", "follow", "Follow"),
        Binding("c", "copy", "Copy"),
        Binding("question_mark", "help", "Help"),
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False),
        Binding("escape", "step_back", show=False),
        Binding("left,h", "step(-1)", show=False),
        Binding("right,l", "step(1)", show=False),
        *(Binding(str(number), f"tab('{tab}')", show=False) for number, tab in enumerate(TABS, 1)),
        Binding("z", "zoom", show=False),
        Binding("t", "toggle_dark", show=False),
    ]

    def __init__(
        self,
        store: Store,
        source: str,
        bad_lines: int = 0,
        *,
        start: Place | None = None,
        project: Project | None = None,
    ) -> None:
        super().__init__()
        # Textual's crash report prints local variables and messages, which hold prompts. `crash_report` replaces it.
        self.error_console = Console(quiet=True)
        self.crash_report: str | None = None
        self.place = start or Place()
        self.scene: Scene | None = None
        self._feed, self._source, self._wake = Feed(store, project), words.visible(source), asyncio.Event()
        self._project = project
        self._reporter: Reporter | None = None
        self._header, self._notice = Header(bad_lines), Static(id="notice")
        self._filter = Input(placeholder="any words, service:NAME, release:NAME, tag:NAME=VALUE", compact=True)
        self._overview, self._conversations = Overview(), Conversations()
        self._views = dict(zip(TABS, (self._overview, self._conversations, Problems(), Prefixes()), strict=True))

    def bell(self) -> None:
        """Textual rings it while it handles a crash, and has no other public way to tell of one."""
        if self.return_code and (error := sys.exception()):
            cause = error.error if isinstance(error, WorkerFailed) else error
            frames = "".join(traceback.format_tb(cause.__traceback__))
            self.crash_report = self.crash_report or f"{frames}{CRASHED} ({type(cause).__name__})."
        super().bell()

    def compose(self) -> ComposeResult:
        yield from (self._header, self._notice, *self._views.values(), self._filter, Footer(compact=True))

    def on_mount(self) -> None:
        self.theme_changed_signal.subscribe(self, lambda theme: self._draw())
        self.run_worker(self._keep_up())

    def on_unmount(self) -> None:
        if self._reporter:
            self._reporter.stop()

    async def _keep_up(self) -> None:
        """One read at a time. A scene that was read for a place the user has left is dropped."""
        shape = None
        while True:
            self._wake.clear()
            timeline = (self._overview if self.place.tab == "overview" else self._conversations).timeline
            place = self.place = replace(self.place, columns=columns_for(timeline.size.width or self.size.width // 2))
            report = self._reporter.report if self._reporter else None
            try:
                scene = await asyncio.to_thread(self._feed.read, place, report)
            except StoreError as error:
                self._say_unreadable(error)
                shape = None
            else:
                self._report_on(self._feed.store)
                if place is self.place and (scene is not self.scene or shape != self._shape()):
                    if scene.notice and scene is not self.scene:
                        self.notify(scene.notice, timeout=2)
                    self.place, self.scene, shape = scene.place, scene, self._shape()
                    self._draw()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), POLL_SECONDS)

    def _report_on(self, store: Store) -> None:
        if self._reporter and self._reporter.error:
            raise self._reporter.error
        if not self._reporter or self._reporter.subject != (store.queries.scope, store.database.connections):
            self.on_unmount()
            self._reporter = Reporter(store, self._project)

    def _shape(self) -> tuple[object, ...]:
        """All that the screen depends on, beside its scene."""
        status = self._reporter and (self._reporter.share_done, self._reporter.trouble)
        return status, *(pane.size for pane in self.query(".pane"))

    def _draw(self) -> None:
        if (scene := self.scene) is None or not (self._reporter and self.is_running):  # a read may end as the app does
            return
        with self.batch_update():
            self._header.display = True
            self._header.show(scene, self._reporter)
            if scene.requests:
                self._reveal(self._views[scene.place.tab]).show(scene)
            elif scene.place.filter or any(self._feed.store.queries.scope):
                self._say("No request matches yet." + (" Esc clears the filter." if scene.place.filter else ""))
            else:
                self._say(f"{self._source}: nothing has been recorded here yet.\n\n{words.HOW_TO_START}")

    def _reveal(self, view: View) -> View:
        if not view.display:
            self._hide_views()
            self._notice.display, view.display = False, True
            if not self._filter.has_focus:
                self._focus_first(view)
        return view

    def _focus_first(self, view: View) -> None:
        is_drilled = view is self._conversations and self.place.within_cause
        view.screen.set_focus(self._conversations.turns if is_drilled else view.first)

    def _hide_views(self) -> None:
        self._notice.screen.minimize()
        for view in self._views.values():
            view.display = False

    def _say(self, message: str) -> None:
        self._hide_views()
        self._notice.display = True
        self._notice.update(Text(message))

    def _say_unreadable(self, error: StoreError) -> None:
        message = words.visible(str(error))
        if not self.is_running:
            return
        if self.scene and not isinstance(error, NoStore):
            self._header.warn(f"Cannot read the store, still trying: {message}")
            return
        self.scene, self._header.display = None, False
        self._say(f"{message}.\n\n{words.HOW_TO_START if isinstance(error, NoStore) else 'Still trying. q quits.'}")

    def go(self, **changes: Any) -> None:
        self.place = replace(self.place, **changes)
        self._wake.set()

    def on_moved(self, event: Moved) -> None:
        self.go(**event.changes)

    def on_narrowed(self, event: Narrowed) -> None:
        wanted = shlex.quote("tag:{}={}".format(*event.tag))
        with self.prevent(Input.Changed):
            self._filter.value = words.visible(wanted)  # an Input would pass escape codes on to the terminal
        self.go(filter=wanted, thread=None, turn=None)

    def on_tab_title_chosen(self, event: TabTitle.Chosen) -> None:
        self.action_tab(event.tab)

    def on_resize(self, event: events.Resize) -> None:
        self.call_after_refresh(self._wake.set)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "filter" or self.focused is not self._filter

    def action_tab(self, tab: Tab) -> None:
        self.go(tab=tab, within_cause=None)

    def action_jump(self, by: int) -> None:
        self.go(tab="conversations", following=False, jump=self.place.jump + by)

    def action_step(self, by: int) -> None:
        if self.place.tab == "conversations":
            self._conversations.turns.action_move(by)

    def action_follow(self) -> None:
        self.go(following=not self.place.following)

    def action_zoom(self) -> None:
        if self.screen.maximized:
            self.screen.minimize()
        elif self.focused:
            self.screen.maximize(self.focused, container=False)

    def action_help(self) -> None:
        self.push_screen(Help())

    def action_filter(self) -> None:
        self._filter.display = True
        self.screen.set_focus(self._filter)

    def on_input_changed(self, event: Input.Changed) -> None:
        if event.value != self.place.filter:
            self.go(filter=event.value, thread=None, turn=None, within_cause=None)

    def on_input_submitted(self) -> None:
        self._filter.display = False
        self._focus_first(self._views[self.place.tab])

    def action_step_back(self) -> None:
        view = self._views[self.place.tab]
        if self._filter.display:
            self._filter.value = ""
            self.on_input_submitted()
        elif enlarged := self.screen.maximized:
            self.screen.minimize()
            if enlarged is self._conversations.finding:
                self._conversations.turns.focus()
        elif self.place.within_cause:
            self.action_tab(self.place.within_cause)
        elif view.display and self.focused is not view.first:
            self._focus_first(view)
        else:
            self._filter.value = ""

    def action_copy(self) -> None:
        if self.scene and self.scene.chosen:
            verdict = self.scene.chosen.verdict
            self.copy_to_clipboard(markdown_of(verdict, self.scene.found, has_plan=self.scene.may_have_plan))
            self.notify(f"Turn {self.scene.chosen.id} went to the terminal's clipboard, as Markdown.", timeout=3)


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q,enter", "dismiss")]

    def compose(self) -> ComposeResult:
        yield Detail("help")

    def on_mount(self) -> None:
        palette = palette_of(self.app)
        table = Table.grid(padding=(0, 2))
        for keys, action in KEYS.items():
            table.add_row(Text(keys, f"bold {palette.accent}"), Text(action))
        table.add_row()
        table.add_row("Timeline", legend(palette))
        table.add_row("", Text("lost: the same text, paid for again because of a change", palette.muted))
        table.add_row("Workloads", "✗ breaks its cache  ↓ could cost less  ~ other loss  ✓ sound")
        table.add_row("Bars", BAR_KEY)
        table.add_row("Verdicts", "✓ hit  ○ cold  ✗ break  ? miss  ∅ uncached  ! failed")
        table.add_row("", Text("~ before a loss: predicted, as no cache figures came back", palette.muted))
        pane = self.query_one(Detail)
        pane.border_title = "Help"
        pane.show(None, Group(table))

    def on_click(self) -> None:
        self.dismiss()
