"""Reads scenes from a store. It knows nothing of the screen, and runs off the UI thread."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeVar

from breakwatch.analysis.column import Column, column_of
from breakwatch.analysis.conversations import Conversation, conversations_of, title_of
from breakwatch.analysis.evidence import evidence_of
from breakwatch.analysis.prefixes import PrefixGroup, prefix_groups_of
from breakwatch.analysis.report import example_of
from breakwatch.analysis.source.search import Project
from breakwatch.analysis.standing import Standing, ranked_causes
from breakwatch.analysis.store import Store
from breakwatch.analysis.workloads import Workload, is_one_shot, name_of, workload_of
from breakwatch.present.coverage import projects_note
from breakwatch.storage import PAGE, CauseKey, Scope, StoredTurn, ThreadRow, Totals
from breakwatch.tui.scene import ListedWorkload, Overview, Place, Scene, Story

T = TypeVar("T")
MAX_COLUMNS = 100
_REACH = 100  # turns read on each side of the chosen one
_SPARKLINE_TURNS = 200
_MAX_CAUSES = 200
_MAX_WORKLOADS = 100
_TITLED_ROWS = 60  # on each side of the chosen one


class Feed:
    def __init__(self, store: Store, project: Project | None = None) -> None:
        self._project = project
        self.store, self._outer_scope = store, store.queries.scope
        self._version: Hashable = None
        self._era: Hashable = None  # within one, what was read about a turn stays true
        self._answers: dict[str, tuple[Hashable, Any]] = {}
        self._listed: dict[int, ThreadRow] = {}
        self._listed_for = ""
        self._corrections = 0
        self._seen: int | None = None
        self._last: Scene | None = None
        self._column = lru_cache(2 * MAX_COLUMNS)(lambda stored: column_of(self.store, stored))
        self._found = lru_cache(16)(lambda stored: evidence_of(self.store, stored, project))
        self._title = lru_cache(4 * PAGE)(lambda thread: title_of(self.store, thread))

    def read(self, place: Place) -> Scene:
        """The very same scene as last time, if neither the store nor the place has changed."""
        scope, text = parse_filter(place.filter, self._outer_scope)
        if scope != self.store.queries.scope:
            self.store = self.store.within(scope)
        queries = self.store.queries
        with self.store.snapshot():
            state, gaps = queries.state(), queries.gaps()
            era = scope, self.store.database.connections, state.sweeps
            version = era, state, tuple(gaps)
            if self._last and version == self._version and place == self._last.place:
                return self._last
            if era != self._era:
                self._listed, self._seen = {}, None
                self._title.cache_clear()
            if (era, state.corrections) != (self._era, self._corrections):
                self._column.cache_clear()
                self._found.cache_clear()
            self._version, self._era, self._corrections, self._last = version, era, state.corrections, None
            overview = self._ask("overview", self._overview)
            if place.following or self._seen is None:
                self._seen = overview.totals.turns
            scene = Scene(place, overview, overview.totals.turns - self._seen)
            fill = {
                "workloads": self._workloads,
                "conversations": self._conversations,
                "causes": self._causes,
                "prefixes": self._prefixes,
            }.get(place.tab)  # the plan is not read here, because it takes too long
            scene = fill(scene, text) if fill and overview.totals.turns else scene
            self._last = replace(scene, found=self._found(scene.chosen)) if scene.chosen else scene
            return self._last

    def _ask(self, name: str, question: Callable[..., T], *arguments: Hashable) -> T:
        """Keeps the latest answer to each question, so that moving the cursor reads only what it must."""
        key = self._version, arguments
        if name not in self._answers or self._answers[name][0] != key:
            self._answers[name] = key, question(*arguments)
        answer: T = self._answers[name][1]
        return answer

    def _overview(self) -> Overview:
        queries = self.store.queries
        totals = Totals.of(queries.totals_by("status").values())
        causes, losses = ranked_causes(self.store, _MAX_CAUSES), queries.recent_losses(_SPARKLINE_TURNS)
        return Overview(totals, causes, queries.gaps(), losses, projects_note(self.store))

    def _workloads(self, scene: Scene, text: str) -> Scene:
        listed = [
            each for each in self._ask("workloads", self._list_workloads) if text.lower() in _about_workload(each)
        ]
        chosen = next((each for each in listed if each.id == scene.place.workload), listed[0] if listed else None)
        story = self._ask("story", lambda _: self._story(chosen), chosen.id) if chosen else None
        return replace(scene, workloads=listed, story=story)

    def _list_workloads(self) -> list[ListedWorkload]:
        causes = defaultdict(list)
        for each in self._ask("overview", self._overview).causes:
            causes[each.row.key.workload].append(each)
        every = self.store.queries.totals_by("workload").items()
        listed = [ListedWorkload(workload, "", totals, causes[workload]) for (workload,), totals in every]
        listed.sort(
            key=lambda each: (each.totals.lost_usd, each.totals.lost, each.totals.input_usd, each.totals.input),
            reverse=True,
        )
        return [each._replace(name=name_of(self.store, each.id)) for each in listed[:_MAX_WORKLOADS]]

    def _story(self, listed: ListedWorkload) -> Story:
        store, causes = self.store, listed.causes
        example = example_of(store, causes[0].row.key, self._project) if causes else None
        points = store.queries.points(listed.id, listed.totals)
        return Story(workload_of(store, listed.id, listed.totals), points, causes, example)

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
            place = self._with_thread(place, listed, [] if text else scene.overview.causes)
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

    def _one_shot(self, chosen: StoredTurn) -> Workload | None:
        workload = chosen.verdict.workload or ""
        totals = self._ask("totals", self.store.queries.totals_by, "workload").get((workload,))
        if totals is None or not self._ask("is one-shot", partial(is_one_shot, self.store), workload, totals):
            return None
        return self._ask("one-shot", partial(workload_of, self.store), workload, totals)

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
        fresh = {row.thread: row for row in self._ask("threads", self.store.queries.threads, text)}
        if not place.following and text == self._listed_for:
            room = 2 * PAGE - len(self._listed)
            new = [thread for thread in fresh if thread not in self._listed][:room]
            fresh = {thread: fresh.get(thread) or self._listed[thread] for thread in (*new, *self._listed)}
        self._listed, self._listed_for = fresh, text
        return conversations_of(list(fresh.values()))

    def _with_thread(self, place: Place, listed: Sequence[Conversation], causes: Sequence[Standing]) -> Place:
        if place.thread and not place.following and self.store.queries.thread(place.thread):
            return place
        if not place.following and causes and (worst := self.store.queries.turn(causes[0].row.last_turn)):
            return replace(place, thread=worst.thread, turn=worst.id)
        newest = max(listed, key=lambda each: (each.kind != "side", each.row.last_turn), default=None)
        return replace(place, thread=newest.row.thread if newest else None, turn=None)

    def _columns(self, turns: Sequence[StoredTurn], chosen: StoredTurn, room: int) -> list[Column]:
        start = max(0, min(_index(turns, chosen.id) - room // 2, len(turns) - room))
        return [self._column(stored) for stored in turns[start : start + room]]

    def _causes(self, scene: Scene, text: str) -> Scene:
        rows = [each for each in scene.overview.causes if text.lower() in _about(each.row.key).lower()]
        keys = [each.row.key for each in rows]
        key = scene.place.cause if scene.place.cause in keys else next(iter(keys), None)
        example = self._ask("example", partial(example_of, self.store), key, None) if key else None
        return replace(scene, place=replace(scene.place, cause=key), causes=rows, chosen=example and example[0])

    def _prefixes(self, scene: Scene, text: str) -> Scene:
        def about(agent: PrefixGroup) -> str:
            return " ".join(f"{v.row.model} {v.row.static_hash} {' '.join(v.sections)}" for v in agent.variants).lower()

        agents = self._ask("agents", partial(prefix_groups_of, self.store))
        return replace(scene, agents=[agent for agent in agents if text.lower() in about(agent)])


def parse_filter(typed: str, scope: Scope) -> tuple[Scope, str]:
    """`service:`, `release:` and `tag:` narrow every figure. The other words narrow the lists."""
    words = []
    for word in typed.split():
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


def _about_workload(listed: ListedWorkload) -> str:
    return " ".join([listed.id, listed.name, *(_about(each.row.key) for each in listed.causes)]).lower()


def _about(key: CauseKey) -> str:
    return f"{' '.join(key)} {key.headline}"


def _index(turns: Sequence[StoredTurn], wanted: int | None) -> int:
    """Of the wanted turn, or the nearest that is still stored."""
    last = len(turns) - 1
    return last if wanted is None else min(last, bisect_left(turns, wanted, key=lambda stored: stored.id))
