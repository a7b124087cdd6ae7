"""Brings stored verdicts up to date when a turn is stored after others that started later.

Workers finish their requests in any order, and a verdict must not depend on that. So the turns that would have seen the
late one are judged again: those that were waiting for it as their parent, and the next one under each of its keys. If
that changes a verdict, the same is done for that turn in its turn, until nothing changes.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator

import sqlalchemy as sa

from breakwatch.detector import Judgement, Parsed, Turn, members_key
from breakwatch.storage import format, indexes, schema, totals
from breakwatch.storage.batch import Batch
from breakwatch.storage.columns import INSERT_FINDINGS, content_columns, finding_rows, request_columns, verdict_columns
from breakwatch.storage.contents import ContentWriter, decode
from breakwatch.storage.format import TurnRecord
from breakwatch.storage.indexes import IndexChanges, Moment

_MAX_JUDGED_AGAIN = 500  # for one batch, during which other writers wait
_turn, _finding = schema.turns.c, schema.findings.c


class Corrections:
    """Use it in the transaction that has just written `batch`."""

    def __init__(self, batch: Batch, contents: ContentWriter) -> None:
        self._batch, self._contents = batch, contents
        self._history, self._database = batch.stored, batch.stored.database

    def complete(self, judgement: Judgement, parsed: Parsed | None = None) -> None:
        """For a stored turn of which more has become known: its reply, or with `parsed` all of it."""
        if old := self._history.turn(judgement.turn.id):
            self._replace(old, judgement, parsed, is_completed=True)
            self._batch.late.append(judgement)

    def make(self, judge_again: Callable[[Turn], Judgement]) -> None:
        orphans = indexes.take_waiting_for(self._database, list(self._batch.indexes.filed)) if self._batch.turns else []
        due = self._moments_of(orphans) + [each for late in self._batch.late for each in self._affected_by(late)]
        heapq.heapify(due)
        previous = None
        for _ in range(_MAX_JUDGED_AGAIN):
            while due and due[0] == previous:
                heapq.heappop(due)
            if not due:
                return
            previous = heapq.heappop(due)
            if (turn := self._history.turn(previous.turn)) and self._replace(turn, judgement := judge_again(turn)):
                for each in self._affected_by(judgement):
                    heapq.heappush(due, each)

    def _moments_of(self, turn_ids: Iterable[int], *where: sa.ColumnElement[bool]) -> list[Moment]:
        if not (wanted := list(turn_ids)):
            return []
        query = sa.select(_turn.filed_at, _turn.id).where(_turn.id.in_(wanted), *where)
        return [Moment(*row) for row in self._database.connection.execute(query)]

    def _affected_by(self, judgement: Judgement) -> Iterator[Moment]:
        moment = Moment.of(judgement.turn)
        yield from indexes.filed_under(self._database, judgement.keys, moment, later=True).values()
        # A turn whose usage shows that it lost nothing owes nothing to the model of the cache. But if it believed
        # that it wrote the entry, or had to wait for it, those after it would believe that too.
        users = indexes.entries(self._database, list(judgement.entries), moment, later=True).values()
        yield from (user for user, entry in users if entry.written == user.at or entry.pending(user.at))
        yield from self._moments_of(
            (user.turn for user, _ in users), (_turn.evidence == "predicted") | (_turn.lost > 0)
        )

    def _replace(
        self, old: Turn, judgement: Judgement, parsed: Parsed | None = None, *, is_completed: bool = False
    ) -> bool:
        """False if the stored verdict stands."""
        turn, run = judgement.turn, self._database.connection.execute
        stored = run(sa.select(schema.turns).where(_turn.id == turn.id)).one()
        has_new_parent = judgement.verdict.parent not in (None, stored.parent)
        is_of_first_format = stored.fresh is None
        has_lost_its_parent = stored.parent is not None and judgement.verdict.parent is None  # to pruning
        if not is_completed and (has_lost_its_parent or (is_of_first_format and not has_new_parent)):
            return False
        columns, findings = verdict_columns(judgement), finding_rows(judgement)
        old_findings = run(sa.select(schema.findings).where(_finding.turn == turn.id).order_by(_finding.rank))
        old_entries = indexes.entries(self._database, list(judgement.entries), Moment(turn.filed_at, turn.id + 1))
        has_new_entries = {key: entry for key, (_, entry) in old_entries.items()} != judgement.entries
        if old.workload and (old.workload, old.thread) != (turn.workload, turn.thread):
            indexes.unfile(self._database, members_key(old.workload), Moment.of(turn))
        IndexChanges([judgement]).send(self._database)
        is_same = columns.items() <= stored._asdict().items() and findings == [row._asdict() for row in old_findings]
        if is_same and not is_completed:
            return has_new_entries

        record, envelope = decode(stored.record, TurnRecord), format.split(stored.refs)[0]
        if parsed:
            columns |= request_columns(self._contents, judgement, parsed)
            columns["fingerprint"] = format.fingerprint_of(parsed.turn)
            self._contents.send()
        elif has_new_parent or is_completed:  # with a new parent, the server may hold history for it
            self._contents.keep(envelope)
            columns |= content_columns(self._contents, judgement, None, envelope, record.status, record.error)
            self._contents.send()
        has_moved = (turn.thread, turn.workload) != (stored.thread, stored.workload)
        moved = self._with_descendants(turn.id, stored.thread) if has_moved else [turn.id]
        is_moved = _turn.id.in_(sa.bindparam("moved", moved, expanding=True, literal_execute=True))
        totals.subtract(self._database, is_moved)
        run(schema.turns.update().where(is_moved).values(thread=turn.thread, workload=turn.workload))
        run(schema.turns.update().where(_turn.id == turn.id).values(columns))
        run(schema.findings.delete().where(_finding.turn == turn.id))
        self._database.each(INSERT_FINDINGS, findings)
        totals.add(self._database, is_moved)
        self._history.note_correction(moved)
        return True

    def _with_descendants(self, turn_id: int, thread: int) -> list[int]:
        in_thread = sa.select(_turn.id, _turn.parent).where(_turn.thread == thread).order_by(_turn.at, _turn.id)
        found = {turn_id}
        for child, parent in self._database.connection.execute(in_thread):
            if parent in found or thread == turn_id:
                found.add(child)
        return sorted(found)
