"""The statements of the write path, which `Database` compiles once for each engine."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import sqlalchemy as sa

from breakwatch.storage.engines.channel import Parameters, Rows
from breakwatch.storage.engines.choice import Engine

Statement = Callable[[Engine], sa.ClauseElement]
Answer = TypeVar("Answer")
_Other = TypeVar("_Other")


@dataclass(slots=True)
class Question(Generic[Answer]):
    """A read that has not been made yet, so that several can share a round trip."""

    statement: Statement
    parameters: Parameters  # one called `keys` is a list of integers, for `Engine.among`
    answer_of: Callable[[Rows], Answer]

    def then(self, change: Callable[[Answer], _Other]) -> "Question[_Other]":
        return Question(self.statement, self.parameters, lambda rows: change(self.answer_of(rows)))


def parameters(names: Iterable[str]) -> dict[str, Any]:
    return {name: sa.bindparam(name, None) for name in names}


def number(name: str) -> sa.BindParameter[int]:
    return sa.bindparam(name, 0, sa.BigInteger)


def insert_into(table: sa.Table) -> Statement:
    return lambda engine: table.insert().values(parameters(table.c.keys())).inline()


def insert_or_replace_in(table: sa.Table) -> Statement:
    def statement(engine: Engine) -> Any:
        insert = engine.insert(table).values(parameters(table.c.keys())).inline()
        keys = table.primary_key.columns.keys()
        others = {column.name: column for column in insert.excluded if column.name not in keys}
        if not others:
            return insert.on_conflict_do_nothing()
        return insert.on_conflict_do_update(index_elements=keys, set_=others)

    return statement
