"""A `Scope` as SQL: which turns it holds, and which running totals can stand in for them."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from breakwatch.core.agents import AGENTS
from breakwatch.storage.engines.database import Database
from breakwatch.storage.format import schema
from breakwatch.storage.rows import Scope
from breakwatch.storage.tables import totals

Condition = sa.ColumnElement[bool]
Query = sa.Select[Any]
REMOVED = "removed"
_HOUR = 3600

_turn, _finding, _basis = schema.turns.c, schema.findings.c, schema.turns.alias("basis")
_UNNAMED = {"tools_changed": "tools > a tool", "system_changed": "system > a section"}


class Scoped:
    def __init__(self, database: Database, scope: Scope = Scope()) -> None:
        self.database, self.scope = database, scope

    def _all(self, query: Query) -> Sequence[Any]:
        with self.database.transaction() as connection:
            return connection.execute(query).all()

    def _labels(self, columns: Any) -> list[Condition]:
        wanted = {name: getattr(self.scope, name) for name in ("service", "release", "workload", "folder")}
        return [columns[name] == value for name, value in wanted.items() if value is not None]

    def _without_totals(self, turn: Any = _turn) -> list[Condition]:
        """What no running total is kept by, so that the turns themselves must be read."""
        scope = self.scope
        wanted = [*_named(turn, scope.conversation), *(_has_tag(turn, *tag) for tag in scope.tags or ())]
        return wanted + ([] if scope.run_id is None else [turn.run_id == scope.run_id])

    def _turn_labels(self, turn: Any = _turn) -> list[Condition]:
        labels = {"service": turn.service, "release": turn.release, "workload": unindexed(turn.workload)}
        wanted = [*self._labels({**labels, "folder": turn.folder}), *self._without_totals(turn)]
        return wanted + ([] if self.scope.until is None else [turn.at < self.scope.until])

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

    def _newest(self, query: Query, limit: int) -> Query:
        in_scope = query.where(*self._in_scope(), *self._while_labelled(_turn.at, _turn.at))
        return in_scope.order_by(_turn.at.desc(), _turn.id.desc()).limit(limit)

    def _grouped(self, rollup: totals.Rollup, keys: Sequence[str], values: Sequence[str], one_in: int = 1) -> Query:
        names = list(dict.fromkeys([*keys, *values]))
        sources = list(self._sources(rollup, names, one_in))
        if rollup is totals.CAUSES and self._in_scope():
            shown = replace(rollup, parts=rollup.parts | {"place": self._shown_in_scope(_finding.place)})
            sources = [source.where(source.selected_columns.pattern != REMOVED) for source in sources]
            sources.append(self._from_turns(shown, names).where(_finding.pattern == REMOVED))
        rows = sa.union_all(*sources).subquery().c
        sums = [totals.combined(name, rows[name]).label(name) for name in values]
        return sa.select(*(rows[key] for key in keys), *sums).group_by(*(rows[key] for key in keys))

    def _sources(self, rollup: totals.Rollup, names: Sequence[str], one_in: int) -> Iterator[Query]:
        """Together they cover the scope once. An hour that the scope only touches is counted from its turns."""
        table, since, until = rollup.table.c, self.scope.since, self.scope.until
        first = -math.inf if since is None else math.ceil(since / _HOUR)
        end = math.inf if until is None else math.floor(until / _HOUR)
        if self._without_totals() or first >= end or any(name not in table for name in names):
            yield self._from_turns(rollup, names).where(*[_turn.id % one_in == 0] * (one_in > 1))
            return
        hours = [table.hour >= first] * (since is not None) + [table.hour < end] * (until is not None)
        yield sa.select(*(table[name] for name in names)).where(*self._labels(table), *hours)
        for start, stop in ((since, first * _HOUR), (end * _HOUR, until)):
            if start is not None and stop is not None and start < stop:
                yield Scoped(self.database, self.scope._replace(since=start, until=stop))._from_turns(rollup, names)

    def _from_turns(self, rollup: totals.Rollup, names: Sequence[str]) -> Query:
        columns = (rollup.parts[name].label(name) for name in names)
        return sa.select(*columns).select_from(rollup.source).where(*self._in_scope())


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
