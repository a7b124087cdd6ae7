"""The tabs. Each draws a scene, and turns what the user does into a change of place."""

from dataclasses import dataclass
from typing import Any

from rich.console import Group
from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.containers import Container
from textual.message import Message

from breakwatch.analysis.advising import Advised
from breakwatch.analysis.prefixes import PrefixGroup
from breakwatch.core import words
from breakwatch.present.plan import cheapest_bill, step_text
from breakwatch.present.prefixes import agent_text
from breakwatch.present.turn import BAR_KEY
from breakwatch.present.workloads import template_text
from breakwatch.storage import Scope
from breakwatch.tui import lines
from breakwatch.tui.colours import palette_of
from breakwatch.tui.cursor import Picker
from breakwatch.tui.detail import Detail, cause_detail, turn_detail, workload_detail
from breakwatch.tui.feed import parse_filter
from breakwatch.tui.scene import OLDEST, Scene
from breakwatch.tui.timeline import Timeline, legend

_NO_MATCH = "Nothing matches. Esc clears the filter."
_TALL = 36  # lines
_DETAIL_MARGINS = 3  # its padding and its scroll bar


@dataclass
class Moved(Message):
    changes: dict[str, Any]  # to the fields of the place


class View(Container):
    def show(self, scene: Scene) -> None:
        raise NotImplementedError

    def move(self, **changes: Any) -> None:
        self.post_message(Moved(changes))

    def enlarge(self, pane: Detail) -> None:
        pane.focus()
        self.screen.maximize(pane, container=False)


class Workloads(View):
    def __init__(self) -> None:
        super().__init__(id="workloads")
        self.jobs = Picker("jobs", lambda each: each.id, lines.workload_line)
        self.jobs.if_empty = _NO_MATCH
        self.detail = Detail("workload")

    def compose(self) -> ComposeResult:
        yield from (self.jobs, self.detail)

    def show(self, scene: Scene) -> None:
        story, jobs, detail = scene.story, self.jobs, self.detail
        jobs.show(scene.workloads, story and story.workload.id)
        jobs.styles.height = 1 + max(1, min(jobs.count, self.app.size.height // 5))
        jobs.border_title = f"Workloads {jobs.cursor + 1}/{jobs.count}, costliest loss first" if story else ""
        facts = [story.workload.name, story.workload.id, story.workload.model] if story else []
        detail.border_title = Text(words.visible(" · ".join(filter(None, facts))))
        width, is_short = self.app.size.width - _DETAIL_MARGINS, self.app.size.height < _TALL
        body = workload_detail(story, scene.advice, width, palette_of(self.app), is_short=is_short) if story else ""
        detail.show(story and story.workload.id, body)

    def on_picker_picked(self, event: Picker.Picked) -> None:
        self.move(workload=event.item.id)

    def on_picker_opened(self) -> None:
        if (listed := self.jobs.current) and listed.causes:
            cause = listed.causes[0].row.key
            self.move(tab="conversations", cause=cause, within_cause="workloads", following=False, turn=None)
        else:
            self.enlarge(self.detail)


class Conversations(View):
    def __init__(self) -> None:
        super().__init__(id="conversations")
        self.threads = Picker("threads", lambda each: each.row.thread, lines.conversation_line)
        self.turns = Picker("turns", lambda stored: stored.id, lines.turn_line)
        self.timeline, self.finding = Timeline(), Detail("finding")
        self.template = Detail("template")
        self.threads.if_empty = "Nothing matches."

    def compose(self) -> ComposeResult:
        yield from (self.threads, self.turns, self.timeline, self.template, self.finding)

    def show(self, scene: Scene) -> None:
        place, chosen, palette = scene.place, scene.chosen, palette_of(self.app)
        self.threads.show(scene.conversations, place.thread)
        self.turns.show(scene.turns, place.turn)
        job = scene.one_shot
        self.set_class(job is not None, "one-shot")
        self.template.show(job and job.id, template_text(job.template, palette) if job and job.template else "")
        self.template.border_title = Text(f"Template of {words.visible(job.name)}" if job else "")
        self.timeline.show(scene.columns, place.turn)
        body = (
            turn_detail(chosen, scene.found, scene.advice, palette, self.finding.context) if chosen else Text(_NO_MATCH)
        )
        self.finding.show(place.turn, body)
        name = words.visible(chosen.verdict.conversation or "") if chosen else ""
        whose = f"with: {place.cause.headline}" if place.within_cause and place.cause else name and f"of {name}"
        self.threads.border_title = f"Conversations {self.threads.cursor + 1}/{self.threads.count}" if chosen else ""
        self.turns.border_title = Text.assemble(
            f"{'Requests' if job else 'Turns'} {whose}   ", (BAR_KEY, f"not bold {palette.muted}")
        )
        self.timeline.border_title = Text.assemble("Timeline   ", Text.assemble(legend(palette), style="not bold"))
        self.finding.border_title = Text("Finding" + (f" · turn {chosen.id} of {name}" if chosen else ""))

    @on(Picker.Picked, "#threads")
    def _pick_thread(self, event: Picker.Picked) -> None:
        self.move(following=False, within_cause=None, thread=event.item.row.thread, turn=None)

    @on(Picker.Picked, "#turns")
    def _pick_turn(self, event: Picker.Picked) -> None:
        turn = {"first": OLDEST, "last": None}[event.end] if event.end else event.item.id
        self.move(following=False, thread=event.item.thread, turn=turn)

    def on_timeline_touched(self, event: Timeline.Touched) -> None:
        self.move(following=False, **({"turn": event.turn.id, "within_cause": None} if event.turn else {}))

    def on_picker_opened(self, event: Picker.Opened) -> None:
        self.move(following=False)
        if event.picker is self.threads:
            self.screen.minimize()
            self.turns.focus()
        else:
            self.enlarge(self.finding)


class Causes(View):
    def __init__(self) -> None:
        super().__init__(id="causes")
        self.ranking = Picker("ranking", lambda each: each.row.key, lines.cause_line)
        self.ranking.border_title = "Causes, costliest first"
        self.detail = Detail("cause")

    def compose(self) -> ComposeResult:
        yield from (self.ranking, self.detail)

    def show(self, scene: Scene) -> None:
        self.ranking.if_empty = _NO_MATCH if scene.overview.causes else "Nothing has broken the cache."
        self.ranking.show(scene.causes, scene.place.cause)
        standing, body = self.ranking.current, None
        if standing and scene.chosen:
            body = cause_detail(
                standing, scene.chosen, scene.found, scene.advice, palette_of(self.app), self.detail.context
            )
        self.detail.border_title = Text(standing.row.key.headline if standing else "")
        self.detail.show(scene.place.cause, body or "")

    def on_picker_picked(self, event: Picker.Picked) -> None:
        self.move(cause=event.item.row.key)

    def on_picker_opened(self) -> None:
        self.move(tab="conversations", within_cause="causes", following=False, turn=None)


class Prefixes(View):
    def __init__(self) -> None:
        super().__init__(id="prefixes")
        self.agents = Picker("agents", _key_of, lines.agent_line)
        self.agents.border_title = "Static prefixes, by workload"
        self.detail = Detail("agent")
        self.detail.border_title = "Its prefixes, and what splits them"

    def compose(self) -> ComposeResult:
        yield from (self.agents, self.detail)

    def show(self, scene: Scene) -> None:
        self.agents.if_empty = _NO_MATCH if scene.place.filter else "No request had tools or a system prompt."
        self.agents.show(scene.agents, self.agents.current and _key_of(self.agents.current))
        self.on_picker_picked()

    def on_picker_picked(self) -> None:
        agent = self.agents.current
        self.detail.show(agent and _key_of(agent), agent_text(agent, palette_of(self.app)) if agent else "")

    def on_picker_opened(self) -> None:
        self.enlarge(self.detail)


class Steps(View):
    def __init__(self) -> None:
        super().__init__(id="plan")
        self.steps = Picker("steps", _step_key, lines.step_line)
        self.detail = Detail("step")
        self._summary = ""

    def compose(self) -> ComposeResult:
        yield from (self.steps, self.detail)

    def show(self, scene: Scene) -> None:
        advice, steps, wanted = scene.advice, self.steps, parse_filter(scene.place.filter, Scope())[1].lower()
        listed = [(number, each) for number, each in enumerate(advice.steps, 1) if wanted in _about(each)]
        none = "The plan is not ready yet." if advice.is_pending else "No known change would lower this bill."
        steps.if_empty = _NO_MATCH if advice.steps else none
        steps.show(listed, steps.current and _step_key(steps.current))
        steps.styles.height = 1 + max(1, min(steps.count, self.app.size.height // 4))
        steps.border_title = "Steps to the cheapest bill, largest saving first"
        self._summary = cheapest_bill(advice.totals, advice.steps) if advice.totals and advice.steps else ""
        self.on_picker_picked()

    def on_picker_picked(self) -> None:
        if (current := self.steps.current) is None:
            self.detail.border_title = ""
            self.detail.show(None, "")
            return
        (number, advised), palette = current, palette_of(self.app)
        self.detail.border_title = Text(words.visible(advised.workload.name))
        body = Group(*step_text(advised, number, palette), Text(), Text(self._summary, palette.muted))
        self.detail.show(_step_key(current), body)

    def on_picker_opened(self) -> None:
        self.enlarge(self.detail)


def _step_key(numbered: tuple[int, Advised]) -> tuple[str | None, ...]:
    """It outlasts a remaking of the plans, which may change the step's number."""
    advised = numbered[1]
    return advised.workload.id, advised.step.remedy, advised.step.section


def _about(advised: Advised) -> str:
    return f"{advised.workload.id} {advised.workload.name} {advised.step.title}".lower()


def _key_of(agent: PrefixGroup) -> tuple[str, str]:
    return agent.variants[0].row.static_hash, agent.variants[0].row.model
