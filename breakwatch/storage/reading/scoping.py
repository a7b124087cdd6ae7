"""A `Scope` as SQL: which turns it holds, and which running totals can stand in for them."""

import json
import math
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from breakwatch.core.agents import AGENTS
from breakwatch.storage.engines.database import Database
from breakwatch.storage.format import schema
from breakwatch.storage.rows import Scope
from breakwatch.storage.tables import totals

Condition = sa.ColumnElement[bool]
REMOVED = "removed"

_turn, _finding, _basis = schema.turns.c, schema.findings.c, schema.turns.alias("basis")
_UNNAMED = {"tools_changed": "tools > a tool", "system_changed": "system > a section"}


class Scoped:
    def __init__(self, database: Database, scope: Scope = Scope()) -> None:
        self.database, self.scope = database, scope

    def _all(self, query: sa.Select[Any]) -> Sequence[Any]:
        with self.database.transaction() as connection:
            return connection.execute(query).all()

    def _labels(self, columns: Any) -> list[Condition]:
        wanted = {name: getattr(self.scope, name) for name in ("service", "release", "workload", "folder")}
        return [columns[name] == value for name, value in wanted.items() if value is not None]

    def _without_totals(self, turn: Any = _turn) -> list[Condition]:
        """What no running total is kept by, so that the turns themselves must be read."""
        scope = self.scope
        wanted = [*_named(turn, scope.conversation), *(_has_tag(turn, *tag) for tag in scope.tags or ())]
        wanted += [] if scope.run_id is None else [turn.run_id == scope.run_id]
        return wanted + ([] if scope.until is None else [turn.at < scope.until])

    def _turn_labels(self, turn: Any = _turn) -> list[Condition]:
        labels = {"service": turn.service, "release": turn.release, "workload": unindexed(turn.workload)}
        return [*self._labels({**labels, "folder": turn.folder}), *self._without_totals(turn)]

    def _in_scope(self, turn: Any = _turn) -> list[Condition]:
        return [*self._turn_labels(turn), *([] if self.scope.since is None else [turn.at >= self.scope.since])]

    def _basis_is_outside(self) -> Condition:
        """Whether the earlier request that a turn was compared with is out of scope."""
        if not (wanted := self._in_scope(_basis.c)):
            return sa.false()
        basis = sa.func.coalesce(_turn.parent, _turn.sibling)
        return basis.is_not(None) & ~sa.exists().where(_basis.c.id == basis, *wanted).correlate(schema.turns)

    def _shown_in_scope(self, section: sa.ColumnElement[str]) -> sa.ColumnElement[str]:
        """The name of a section that was removed comes from the earlier request, so that one must be in scope."""
        is_hidden = (_finding.pattern == REMOVED) & section.like("% > %") & self._basis_is_outside()
        unnamed = sa.case(_UNNAMED, value=_finding.cause, else_="messages > a part")
        return sa.case((is_hidden, unnamed), else_=section)

    def _while_labelled(self, start: Any, end: Any) -> list[Condition]:
        """Labels have no index. Without these bounds, a search for an old release would read every later turn."""
        hours = schema.hours.c
        if not (labels := self._labels(hours)):
            return []
        first, last = (
            sa.select(totals.combined(name, hours[name])).where(*labels).scalar_subquery()
            for name in ("first_at", "last_at")
        )
        return [end >= first, start <= last]

    def _newest(self, query: sa.Select[Any], limit: int) -> sa.Select[Any]:
        in_scope = query.where(*self._in_scope(), *self._while_labelled(_turn.at, _turn.at))
        return in_scope.order_by(_turn.at.desc(), _turn.id.desc()).limit(limit)

    def _rows_of(self, rollup: totals.Rollup) -> sa.Subquery:
        """The rollup's rows within the scope."""
        rows = self._totals_of(rollup)
        if rollup is not totals.CAUSES or not self._in_scope():
            return rows
        parts = rollup.parts | {"place": self._shown_in_scope(_finding.place)}
        removals = sa.select(*(parts[column.name].label(column.name) for column in rows.c)).select_from(rollup.source)
        removals = removals.where(_finding.pattern == REMOVED, *self._in_scope())
        return sa.select(rows).where(rows.c.pattern != REMOVED).union_all(removals).subquery()

    def _totals_of(self, rollup: totals.Rollup) -> sa.Subquery:
        """An hour that the scope only touches is counted from its turns."""
        table, since = rollup.table, self.scope.since
        stored = sa.select(table).where(*self._labels(table.c))
        if self._without_totals() or (since is not None and "hour" not in table.c):
            return rollup.query(*self._in_scope()).subquery()
        if since is None:
            return stored.subquery()
        whole = math.ceil(since / 3600)
        return (
            stored.where(table.c.hour >= whole)
            .union_all(rollup.query(*self._in_scope(), _turn.at < whole * 3600))
            .subquery()
        )

    def _grouped(self, rollup: totals.Rollup, keys: Sequence[str], values: Sequence[str]) -> sa.Select[Any]:
        rows = self._rows_of(rollup).c
        sums = [totals.combined(name, rows[name]).label(name) for name in values]
        return sa.select(*(rows[key] for key in keys), *sums).group_by(*(rows[key] for key in keys))


def unindexed(workload: sa.ColumnElement[str]) -> sa.ColumnElement[str]:
    """For a query in any order but that of ids. Given the workload's index, SQLite would sort all its turns."""
    return sa.func.coalesce(workload, "")


def _named(turn: Any, conversation: str | None) -> list[Condition]:
    if conversation is None:
        return []
    number = conversation.removeprefix("c")
    is_thread = conversation.startswith("c") and number.isdecimal() and len(number) < 19
    # A coding agent's session is named `project: title [id]`, or `project [id]`.
    starts = [sa.func.substr(turn.label, 1, len(conversation) + 2) == conversation + end for end in (": ", " [")]
    has_title = sa.func.replace(turn.label, f": {conversation}", "") != turn.label
    is_session = turn.service.in_(list(AGENTS)) & sa.or_(*starts, has_title)
    return [(turn.label == conversation) | is_session | (turn.thread == int(number) if is_thread else sa.false())]


def _has_tag(turn: Any, name: str, value: str) -> Condition:
    """LIKE would ignore case on SQLite, and the two engines name their other searches differently."""
    tags: sa.ColumnElement[str] = turn.tags
    return sa.func.replace(tags, json.dumps({name: value})[1:-1], "") != tags
