"""Brings stored verdicts up to date when a turn is stored after others that started later, or beside them.

Workers finish their requests in any order, and a verdict must not depend on that. So the turns that would have seen a
new one are judged again: those that were waiting for it as their parent, and the next one under each of its keys. If
that changes a verdict, the same is done for that turn in its turn, until nothing changes.

Where writers work in parallel, two can each judge without seeing the other's turn. So after its commit each also asks
whether what it read has changed. Whichever commits last sees both turns, and corrects the later one.

A busy workload's openings all overlap, and would correct each other without end for nothing but the neighbour that each
quotes. So a judgement that is *settled* sets off no correction, and asks only whether its parent has come.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from breakwatch.core.verdict import Verdict
from breakwatch.detector import RECENT_OPENINGS, Entry, Judgement, Parsed, Turn, members_key, session_key
from breakwatch.storage.engines.database import despite_conflicts
from breakwatch.storage.engines.statements import Question
from breakwatch.storage.errors import StoreError
from breakwatch.storage.tables import indexes, state
from breakwatch.storage.tables.indexes import Moment, Use
from breakwatch.storage.writing import replacing
from breakwatch.storage.writing.batch import Batch, Judged, questions_about
from breakwatch.storage.writing.writer import Writer

_MAX_JUDGED_AGAIN = 500  # after one batch

Judge = Callable[[Turn, Batch, Parsed | None], Judged]
Check = Question[list[Moment]]  # gives the turns to judge again


class Corrections:
    """Use it inside the writer's transaction. What a fault of the store leaves undone is done in the next."""

    def __init__(self, writer: Writer, judge: Judge) -> None:
        self._writer, self._judge = writer, judge
        self._history, self._database = writer.history, writer.history.database
        self._has_rivals = self._database.engine.has_parallel_writers
        self._due: list[Moment] = []  # a heap
        self._awaited: dict[int, list[int]] = defaultdict(list)  # by a turn that is due: keys that a turn now has

    def publish(self, batch: Batch) -> None:
        """Once the writer has added it."""
        checks = [self._waiting_for(batch.indexes.filed)] if batch.indexes.filed else []
        for turn_id, (_, judged, _) in batch.turns.items():
            self._adopt(judged.judgement)
            if self._has_rivals or turn_id in batch.late:
                unaware = partial(_without, batch, turn_id)
                checks += [each.then(unaware) for each in (*_followers(judged.judgement), *self._doubts(judged))]
        for streak in batch.streaks:
            if self._has_rivals or streak.first.turn.id in batch.late:
                last = streak.turn(max(streak.turns))
                following = indexes.filed_under([session_key(last) or 0], Moment.of(last), later=True)
                checks.append(
                    following.then(lambda found: list(found.values())).then(partial(_without, batch, last.id))
                )
        self._publish(checks)

    def complete(self, find: Callable[[], Turn | None], parsed: Parsed | None = None) -> Verdict | None:
        """For a stored turn of which more has become known: its reply, or with `parsed` all of it."""

        def attempt() -> Verdict | None:
            with self._writer.forgetting_on_failure():
                batch = self._writer.empty_batch()
                turn = find()
                return self._replace(self._judge(turn, batch, parsed), parsed, is_completed=True) if turn else None

        return despite_conflicts(attempt)

    def make(self) -> dict[int, Verdict]:
        """Gives the verdicts that it replaced."""
        replaced = {}
        for _ in range(_MAX_JUDGED_AGAIN):
            if not self._due:
                break
            moment = heapq.heappop(self._due)
            while self._due and self._due[0] == moment:
                heapq.heappop(self._due)
            try:
                if verdict := despite_conflicts(partial(self._judge_again, moment)):
                    replaced[moment.turn] = verdict
            except StoreError:
                heapq.heappush(self._due, moment)
                raise
        self._due.clear()
        self._awaited.clear()
        return replaced

    def judge_anew(self, turn_id: int) -> None:
        """For a caller that does so to every turn in order, so that none has to be found by the one before it."""
        if turn := self._history.turn(turn_id):
            replacing.replace(
                self._writer, self._judge(turn, self._writer.empty_batch(), None).judgement, None, is_completed=False
            )

    def _judge_again(self, moment: Moment) -> Verdict | None:
        with self._writer.forgetting_on_failure():
            self._database.expect(self._first_questions(moment))
            batch = self._writer.empty_batch()
            if (turn := self._history.turn(moment.turn)) is None:
                return None
            if keys := self._awaited.get(turn.id):
                indexes.stop_waiting(self._database, turn.id, keys)
            return self._replace(self._judge(turn, batch, None))

    def _first_questions(self, moment: Moment) -> Iterator[Question[Any]]:
        yield state.STATE
        yield from replacing.questions_about(moment.turn)
        if turn := self._history.remembered(moment.turn):
            yield from questions_about(turn, moment)

    def _replace(self, judged: Judged, parsed: Parsed | None = None, *, is_completed: bool = False) -> Verdict | None:
        """None if the stored verdict stands."""
        judgement = judged.judgement
        change = replacing.replace(self._writer, judgement, parsed, is_completed=is_completed)
        checks = list(self._doubts(judged)) if change.is_written else []
        if change.affects_others:
            checks += _followers(judgement)
            self._adopt(judgement)
        if change.left_workload:
            checks.append(_next_openings(change.left_workload, Moment.of(judgement.turn)))
        if change.left_behind and self._has_rivals:
            checks.append(change.left_behind)
        self._publish(checks)
        return judgement.verdict if change.affects_others else None

    def _adopt(self, judgement: Judgement) -> None:
        for opening in judgement.adopted:
            heapq.heappush(self._due, Moment.of(opening))

    def _publish(self, checks: list[Check]) -> None:
        self._database.publish(checks)
        for check in checks:
            for moment in self._database.answer(check):
                heapq.heappush(self._due, moment)

    def _waiting_for(self, keys: Iterable[int]) -> Check:
        def noted(waiting: list[tuple[int, Moment]]) -> list[Moment]:
            for key, moment in waiting:
                self._awaited[moment.turn].append(key)
            return [moment for _, moment in waiting]

        return indexes.waiting_for(list(keys)).then(noted)

    def _doubts(self, judged: Judged) -> Iterator[Check]:
        if not self._has_rivals:
            return
        (judgement, history), own = judged, [Moment.of(judged.judgement.turn)]
        about_parent = [history.doubt_about(judgement.missing_parent_keys)]
        for doubt in about_parent if judgement.is_settled else history.doubts(judgement.verdict):
            yield doubt.then(lambda has_changed: own if has_changed else [])


def _without(batch: Batch, turn_id: int, moments: list[Moment]) -> list[Moment]:
    """Leaves out the batch's turns that came after this one, and so have seen it."""
    return [at for at in moments if at.turn <= turn_id or not (at.turn in batch.turns or at.turn in batch.steady)]


def _followers(judgement: Judgement) -> Iterator[Check]:
    if judgement.is_settled:
        return
    moment, entries = Moment.of(judgement.turn), judgement.entries
    yield indexes.filed_under(judgement.keys, moment, later=True).then(lambda found: list(found.values()))
    if (workload := judgement.turn.workload) and judgement.turn.thread == moment.turn:
        yield _next_openings(workload, moment)
    if entries:
        uses = indexes.next_uses(list(entries), moment)
        yield uses.then(lambda found: [use.moment for key, use in found.items() if _rests_on(use, entries[key])])


def _next_openings(workload: str, moment: Moment) -> Check:
    """Each is judged against the few before it."""
    return indexes.next_under(members_key(workload), RECENT_OPENINGS, moment)


def _rests_on(use: Use, earlier: Entry) -> bool:
    """A turn whose usage shows that it lost nothing owes nothing to the model of the cache. But if it believed that
    it wrote the entry, or had to wait for it, those after it would believe that too."""
    if use.entry._replace(used=None) == earlier._replace(used=None):  # it knew of the entry, if not of this renewal
        return use.has_expired
    return use.is_unsure or use.entry.written == use.moment.at or use.entry.pending(use.moment.at)
