"""The tabs. Each draws a scene, and turns what the user does into a change of place."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.containers import Container, Vertical
from textual.message import Message
from textual.widget import Widget

from breakwatch.analysis.prefixes import PrefixGroup
from breakwatch.analysis.problems import Problem
from breakwatch.analysis.report import Health, Job, Report
from breakwatch.core import words
from breakwatch.present.bill import account_table
from breakwatch.present.finding import explanation, labelled
from breakwatch.present.plan import outline_text, reason_for
from breakwatch.present.report import delivery_facts, news_line, problem_body, problem_title, rest_line, verdict_line
from breakwatch.present.style import Palette
from breakwatch.present.turn import BAR_KEY, title_of
from breakwatch.present.workloads import agent_text, models_of, template_text
from breakwatch.tui import lines
from breakwatch.tui.chart import Chart
from breakwatch.tui.feed import OLDEST, Scene, Tab, key_of
from breakwatch.tui.panes import Detail, Picker, palette_of
from breakwatch.tui.timeline import Timeline

_NO_MATCH = "Nothing matches. Esc clears the filter."
_TALL = 36  # lines
_WITHOUT_PROBLEMS = {Health.PENDING: "Its plan is not ready yet.", Health.DOUBTFUL: "Too much could not be judged."}


@dataclass
class Moved(Message):
    changes: dict[str, Any]  # to the fields of the place


@dataclass
class Narrowed(Message):
    tag: tuple[str, str]


class View(Container):
    @property
    def first(self) -> Widget:
        """The pane that has the focus when the tab is opened."""
        return self.query(Picker).first()

    def show(self, scene: Scene) -> None:
        raise NotImplementedError

    def move(self, **changes: Any) -> None:
        self.post_message(Moved(changes))

    def enlarge(self, pane: Detail) -> None:
        pane.focus()
        self.screen.maximize(pane, container=False)

    def open(self, problems: Sequence[Problem], tab: Tab, otherwise: Detail) -> None:
        """Lists the turns of the first problem that struck any."""
        if cause := next((cause for problem in problems for cause in problem.causes), None):
            self.move(tab="conversations", cause=cause.row.key, within_cause=tab, following=False, turn=None)
        else:
            self.enlarge(otherwise)


class Overview(View):
    def __init__(self) -> None:
        super().__init__(id="overview")
        self.chart, self.detail, self.timeline = Chart(), Detail("job"), Timeline("latest")
        self.jobs = Picker("jobs", lambda job: job.workload.id, lines.job_line)
        self.tags = Picker("tags", lambda row: row[0], lines.tag_line)
        self.jobs.if_empty, self.tags.always_points = "Nothing matches.", False
        self._problems: Sequence[Problem] = ()

    def compose(self) -> ComposeResult:
        yield from (Vertical(self.chart, self.jobs, self.tags, id="left"), Vertical(self.detail, self.timeline))

    def show(self, scene: Scene) -> None:
        if (report := scene.report) is None:
            return
        job, jobs, tags, height = scene.job, self.jobs, self.tags, self.app.size.height
        self.chart.show(report)
        jobs.show(scene.jobs, job and job.workload.id)
        jobs.styles.height = 1 + max(1, min(jobs.count, height // 2 - 1))
        jobs.border_title = f"Workloads {jobs.cursor + 1}/{jobs.count}" if job else "Workloads"
        tags.show(report.tags.values, tags.current and tags.current[0])
        tags.display, tags.styles.height = bool(tags.count), 1 + min(tags.count, max(2, (height - jobs.count) // 4 - 1))
        tags.border_title = f"By tag ({tags.count})" + ", from a sample" * report.tags.is_sampled
        self._problems, self.detail.border_title = scene.problems, Text(words.visible(job.workload.name if job else ""))
        self.detail.show(job and job.workload.id, Group(*self._about(job, report)) if job else "")
        self.timeline.show(scene.columns, scene.chosen and scene.chosen.id)
        self.timeline.styles.height = 2 + self.timeline.count

    def _about(self, job: Job, report: Report) -> Iterator[RenderableType]:
        """What is still wrong comes first, so that a small screen shows it."""
        workload, palette, parts = job.workload, palette_of(self.app), list[list[RenderableType]]()
        for problem in self._problems[:1]:
            body = problem_body(problem, palette, names_job=False, width=_brief_width(self.detail))
            parts.append([problem_title(problem, report, palette), *body])
        if others := self._problems[1:]:
            parts.append([Text("Its other problems", palette.muted)])
            parts[-1] += (lines.problem_line(problem, 0, palette) for problem in others)
        at = len(parts) * any(problem.is_live for problem in self._problems)
        for delivery in (delivery for delivery in report.deliveries if workload.id in delivery.workloads):
            parts.insert(at, [Text(news_line(delivery), "bold"), *map(Text, delivery_facts(delivery))])
        parts = parts or [[Text(_WITHOUT_PROBLEMS.get(job.state, "No loss was found."))]]
        about = Text(
            f"{words.visible(workload.id)} · {models_of(workload)} · {words.counted(workload.totals.turns, 'request')}",
            palette.muted,
        )
        parts += [
            [
                about,
                *(Text(words.visible(note)) for note in workload.plan.effects.notes),
                account_table(workload.totals, palette),
            ]
        ]
        parts += [[template_text(workload.template, palette)]] if workload.template else []
        return (part for group in parts for part in (*group, Text()))

    @on(Picker.Picked, "#jobs")
    def _pick_job(self, event: Picker.Picked) -> None:
        self.move(workload=event.item.workload.id)

    def on_picker_opened(self, event: Picker.Opened) -> None:
        if event.picker is self.jobs:
            self.open(self._problems, "overview", self.detail)
        elif self.tags.current:
            self.post_message(Narrowed(self.tags.current[0]))

    def on_timeline_touched(self, event: Timeline.Touched) -> None:
        if turn := event.turn:
            self.move(tab="conversations", following=False, within_cause=None, thread=turn.thread, turn=turn.id)


class Conversations(View):
    def __init__(self) -> None:
        super().__init__(id="conversations")
        self.threads = Picker("threads", lambda each: each.row.thread, lines.conversation_line)
        self.turns = Picker("turns", lambda stored: stored.id, lines.turn_line)
        self.timeline, self.finding = Timeline("timeline"), Detail("finding")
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
        body: RenderableType = Text(_NO_MATCH)
        if chosen:
            context = self.finding.context
            body = explanation(chosen.verdict, scene.found, palette, context=context, has_plan=scene.may_have_plan)
            body = Group(title_of(chosen, palette), body) if context or not scene.found else body
        self.finding.show(place.turn, body)
        name = words.visible(chosen.verdict.conversation or "") if chosen else ""
        whose = f"with: {place.cause.headline}" if place.within_cause and place.cause else name and f"of {name}"
        self.threads.border_title = f"Conversations {self.threads.cursor + 1}/{self.threads.count}" if chosen else ""
        self.turns.border_title = Text.assemble(
            f"{'Requests' if job else 'Turns'} {whose}   ", (BAR_KEY, f"not bold {palette.muted}")
        )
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


class Problems(View):
    def __init__(self) -> None:
        super().__init__(id="problems")
        self.ranking, self.detail = Picker("ranking", key_of, lines.problem_line), Detail("problem")

    def compose(self) -> ComposeResult:
        yield from (self.ranking, self.detail)

    def show(self, scene: Scene) -> None:
        if (report := scene.report) is None:
            return
        ranking, palette = self.ranking, palette_of(self.app)
        ranking.if_empty = _NO_MATCH if report.problems else verdict_line(report)
        ranking.show(scene.problems, scene.place.problem)
        height, key = self.app.size.height, ("   $: what the fix saves, or else what was lost", "not bold")
        ranking.styles.height = 1 + max(1, min(ranking.count, height // (5 if height < _TALL else 3)))
        ranking.border_title = (
            Text.assemble(f"Problems {ranking.cursor + 1}/{ranking.count}", key) if ranking.count else "Problems"
        )
        problem = ranking.current
        self.detail.border_title = problem_title(problem, report, palette) if problem else ""
        width = _brief_width(self.detail)
        parts = [*problem_body(problem, palette, width=width), *_replays(problem, palette)] if problem else []
        self.detail.show(scene.place.problem, Group(*parts, Text(rest_line(report) or "", palette.muted)))

    def on_picker_picked(self, event: Picker.Picked) -> None:
        self.move(problem=key_of(event.item))

    def on_picker_opened(self) -> None:
        self.open([self.ranking.current] if self.ranking.current else [], "problems", self.detail)


def _brief_width(pane: Detail) -> int | None:
    """On a small screen a problem is cut short, so that its fix is in view. None if there is room for all of it."""
    is_small = pane.app.size.height < _TALL and not pane.is_maximized
    return (pane.size.width or pane.app.size.width // 2) - 1 if is_small else None


def _replays(problem: Problem, palette: Palette) -> Iterator[RenderableType]:
    for step in problem.own_steps:
        yield Text()
        yield labelled("Because:", reason_for(step.planned), "bold")
        yield from outline_text(step.planned, palette)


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


def _key_of(agent: PrefixGroup) -> tuple[str, str]:
    return agent.variants[0].row.static_hash, agent.variants[0].row.model
