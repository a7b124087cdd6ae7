"""Where the user is, and what there is to see from there. It is read off the UI thread, and knows of no screen."""

import shlex
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Literal

from breakwatch.analysis.causes import Evidence, evidence_of
from breakwatch.analysis.conversations import Conversation, conversations_of, title_of
from breakwatch.analysis.prefixes import PrefixGroup, prefix_groups_of
from breakwatch.analysis.problems import Problem
from breakwatch.analysis.report import Job, Report
from breakwatch.analysis.source.search import Project
from breakwatch.analysis.steps import with_plans_fix
from breakwatch.analysis.store import Store, projects_note
from breakwatch.analysis.timeline import Column, column_of, turns_to_draw
from breakwatch.analysis.workloads import Workload, is_one_shot, workload_of
from breakwatch.storage import PAGE, CauseKey, Scope, StoredTurn, ThreadRow

Tab = Literal["overview", "conversations", "problems", "prefixes"]
TABS: tuple[Tab, ...] = ("overview", "conversations", "problems", "prefixes")
OLDEST = 0  # as a turn: no id is lower
MAX_COLUMNS = 100
_REACH = 100  # turns read on each side of the chosen one
_TITLED_ROWS = 60  # on each side of the chosen one


@dataclass(frozen=True, slots=True)
class Place:
    """What is None is the feed's to choose."""

    tab: Tab = "overview"
    following: bool = True
    filter: str = ""
    workload: str | None = None
    problem: tuple[str, str] | None = None  # as `key_of` gives it
    thread: int | None = None
    turn: int | None = None
    cause: CauseKey | None = None
    within_cause: Tab | None = None  # if the turns listed are the cause's: the tab from which it was opened
    jump: int = 0  # breaks to move by, which only the store can find
    columns: int = 24  # how many turns the timeline has room for


@dataclass(frozen=True, slots=True)
class Scene:
    place: Place
    report: Report | None  # the latest, which may be a few requests behind
    requests: int
    new_requests: int = 0
    projects: str | None = None  # says which of the store's projects it covers
    jobs: Sequence[Job] = ()
    job: Job | None = None
    problems: Sequence[Problem] = ()  # in the overview, the chosen job's
    conversations: Sequence[Conversation] = ()
    turns: Sequence[StoredTurn] = ()
    columns: Sequence[Column] = ()
    agents: Sequence[PrefixGroup] = ()
    chosen: StoredTurn | None = None
    found: Sequence[Evidence] = ()
    one_shot: Workload | None = None  # the chosen turn's, if it was opened by a cause and has no conversations
    notice: str = ""

    @property
    def may_have_plan(self) -> bool:
        """True unless the chosen turn's workload is known to have no step."""
        workload = self.chosen.verdict.workload if self.chosen else None
        report = self.report
        return not (report and report.has_plans) or any(workload in step.workloads for step in report.steps)


def key_of(problem: Problem) -> tuple[str, str]:
    """It outlasts a new report, which may rank the problem otherwise."""
    return problem.title, problem.workload.id


class Feed:
    def __init__(self, store: Store, project: Project | None = None) -> None:
        self.store, self._outer_scope = store, store.queries.scope
        self._version: Hashable = None
        self._era: Hashable = None  # within one, what was read about a turn stays true
        self._listed: dict[int, ThreadRow] = {}
        self._listed_for = ""
        self._corrections = 0
        self._seen: int | None = None
        self._last: Scene | None = None
        self._column = lru_cache(2 * MAX_COLUMNS)(lambda stored: column_of(self.store, stored))
        self._found = lru_cache(16)(lambda stored: evidence_of(self.store, stored, project))
        self._title = lru_cache(4 * PAGE)(lambda thread: title_of(self.store, thread))

    def read(self, place: Place, report: Report | None = None) -> Scene:
        """The very same scene as last time, if neither the store, the place nor the report has changed."""
        scope, text = parse_filter(place.filter, self._outer_scope)
        store = self.store = self.store.within(scope)
        report = report if report and report.scope == scope else None
        with store.snapshot():
            state = store.queries.state()
            era = scope, store.database.connections, state.sweeps
            if (last := self._last) and (era, state) == self._version and place == last.place and report is last.report:
                return last
            if era != self._era:
                self._listed, self._seen = {}, None
                self._title.cache_clear()
            if (era, state.corrections) != (self._era, self._corrections):
                self._column.cache_clear()
                self._found.cache_clear()
            self._version, self._era, self._corrections, self._last = (era, state), era, state.corrections, None
            requests = store.remembered("requests", lambda: store.queries.totals(["turns"]).turns)
            self._seen = requests if place.following or self._seen is None else self._seen
            scene = Scene(
                place,
                report,
                requests,
                requests - self._seen,
                store.remembered("projects", partial(projects_note, store)),
            )
            fill = {"overview": self._overview, "conversations": self._conversations, "problems": _problems}
            scene = fill.get(place.tab, self._prefixes)(scene, text) if requests else scene
            if turn := scene.chosen:
                plans = report.plans if report else {}
                scene = replace(
                    scene, found=[with_plans_fix(found, turn.verdict, plans) for found in self._found(turn)]
                )
            self._last = scene
            return scene

    def _overview(self, scene: Scene, text: str) -> Scene:
        if (report := scene.report) is None:
            return scene

        def problems_in(job: Job) -> list[Problem]:
            return [problem for problem in report.problems if job.workload.id in problem.workloads]

        def about(job: Job) -> str:
            return " ".join([job.workload.id, job.workload.name, *map(_about, problems_in(job))]).lower()

        jobs = {job.workload.id: job for job in report.jobs if text.lower() in about(job)}
        wanted = scene.place.workload, *(problem.workload.id for problem in report.problems if problem.is_live), *jobs
        if (job := next((jobs[name] for name in wanted if name in jobs), None)) is None:
            return scene
        own = [
            problem for problem in problems_in(job)[:1] if problem.is_live and problem.workload.id == job.workload.id
        ]
        example = next((example.turn for problem in own for example in problem.examples), None)
        columns = list(map(self._column, turns_to_draw(self.store, job.workload, example, scene.place.columns)))
        chosen = example or next((column.stored for column in reversed(columns)), None)
        return replace(
            scene, jobs=list(jobs.values()), job=job, problems=problems_in(job), columns=columns, chosen=chosen
        )

    def _titled(self, listed: list[Conversation], chosen: int) -> list[Conversation]:
        """Only those that can be on the screen, since a title takes the conversation's content to find."""
        at = next(index for index, each in enumerate(listed) if each.row.thread == chosen)
        return [
            each._replace(title=self._title(each.row.thread)) if abs(index - at) < _TITLED_ROWS else each
            for index, each in enumerate(listed)
        ]

    def _conversations(self, scene: Scene, text: str) -> Scene:
        place, notice = self._after_jumps(scene.place)
        listed = self._list(place, text)
        queries = self.store.queries
        if place.within_cause and place.cause:
            turns = queries.turns_with(place.cause, None if place.following else place.turn, _REACH)
        else:
            place = self._with_thread(place, listed, is_filtered=bool(text))
            turns = queries.turns_of(place.thread, place.turn, _REACH) if place.thread else []
        if not turns:
            return replace(scene, place=place, conversations=listed)
        chosen = turns[_index(turns, None if place.following else place.turn)]
        if all(each.row.thread != chosen.thread for each in listed):
            listed = [*listed, *conversations_of(queries.thread(chosen.thread))]
        beside = queries.turns_of(chosen.thread, chosen.id, _REACH) if place.within_cause else turns
        return replace(
            scene,
            place=replace(place, thread=chosen.thread, turn=chosen.id),
            conversations=self._titled(listed, chosen.thread),
            turns=turns,
            columns=self._columns(beside, chosen, place.columns),
            chosen=chosen,
            notice=notice,
            one_shot=self._one_shot(chosen) if place.within_cause else None,
        )

    def _after_jumps(self, place: Place) -> tuple[Place, str]:
        steps, place, notice = place.jump, replace(place, jump=0), ""
        next_alarm = partial(self.store.queries.next_alarm, forward=steps > 0)
        for _ in range(abs(steps)):
            if (alarm := next_alarm(place.turn or 0)) is None:
                if (alarm := next_alarm(0 if steps > 0 else self.store.queries.state().last_turn + 1)) is None:
                    return place, "There is no break."
                notice = f"Back at the {'first' if steps > 0 else 'last'} break."
            place = replace(place, thread=alarm.thread, turn=alarm.id, within_cause=None)
        return place, notice

    def _list(self, place: Place, text: str) -> list[Conversation]:
        """While the user browses, the rows keep their order, and new ones come in on top."""
        fresh = {
            row.thread: row
            for row in self.store.remembered(("threads", text), lambda: self.store.queries.threads(text))
        }
        if not place.following and text == self._listed_for:
            room = 2 * PAGE - len(self._listed)
            new = [thread for thread in fresh if thread not in self._listed][:room]
            fresh = {thread: fresh.get(thread) or self._listed[thread] for thread in (*new, *self._listed)}
        self._listed, self._listed_for = fresh, text
        return conversations_of(list(fresh.values()))

    def _columns(self, turns: Sequence[StoredTurn], chosen: StoredTurn, room: int) -> list[Column]:
        start = max(0, min(_index(turns, chosen.id) - room // 2, len(turns) - room))
        return [self._column(stored) for stored in turns[start : start + room]]

    def _one_shot(self, chosen: StoredTurn) -> Workload | None:
        store, name = self.store, chosen.verdict.workload or ""
        if name in store.workloads and store.remembered(("one-shot", name), lambda: is_one_shot(store, name)):
            return workload_of(store, name)
        return None

    def _with_thread(self, place: Place, listed: Sequence[Conversation], *, is_filtered: bool) -> Place:
        queries = self.store.queries
        if place.thread and not place.following and queries.thread(place.thread):
            return place
        for cause in () if place.following or is_filtered else queries.causes(1):
            if worst := queries.turn(cause.last_turn):
                return replace(place, thread=worst.thread, turn=worst.id)
        newest = max(listed, key=lambda listed: (listed.kind != "side", listed.row.last_turn), default=None)
        return replace(place, thread=newest.row.thread if newest else None, turn=None)

    def _prefixes(self, scene: Scene, text: str) -> Scene:
        def about(agent: PrefixGroup) -> str:
            return " ".join(f"{v.row.model} {v.row.static_hash} {' '.join(v.sections)}" for v in agent.variants).lower()

        agents = self.store.remembered("prefixes", partial(prefix_groups_of, self.store))
        return replace(scene, agents=[agent for agent in agents if text.lower() in about(agent)])


def _problems(scene: Scene, text: str) -> Scene:
    listed = [problem for problem in (scene.report.problems if scene.report else ()) if text.lower() in _about(problem)]
    problem = next(
        (problem for problem in listed if key_of(problem) == scene.place.problem), listed[0] if listed else None
    )
    chosen = problem.examples[0].turn if problem and problem.examples else None
    return replace(
        scene, place=replace(scene.place, problem=key_of(problem) if problem else None), problems=listed, chosen=chosen
    )


def _about(problem: Problem) -> str:
    names = (name for cause in problem.causes for name in cause.row.key)
    return " ".join([problem.title, problem.workload.name, *problem.workloads, *names]).lower()


def parse_filter(typed: str, scope: Scope) -> tuple[Scope, str]:
    """`service:`, `release:` and `tag:` narrow every figure. The other words narrow the lists."""
    try:
        given, words = shlex.split(typed), list[str]()
    except ValueError:  # a quote that is still open
        given, words = typed.split(), []
    for word in given:
        name, _, value = word.partition(":")
        if name == "service" and value:
            scope = scope._replace(service=value)
        elif name == "release" and value:
            scope = scope._replace(release=value)
        elif name == "tag" and all(value.partition("=")):
            scope = scope._replace(tags=(*(scope.tags or ()), value.partition("=")[::2]))
        else:
            words.append(word)
    return scope, " ".join(words)


def _index(turns: Sequence[StoredTurn], wanted: int | None) -> int:
    """Of the wanted turn, or the nearest that is still stored."""
    last = len(turns) - 1
    return last if wanted is None else min(last, bisect_left(turns, wanted, key=lambda stored: stored.id))
