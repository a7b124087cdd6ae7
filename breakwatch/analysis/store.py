"""A store as the views see it."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy

from breakwatch.analysis.names import KnownNames
from breakwatch.detector import Change, Texts, Turn, differences
from breakwatch.providers.tables import Tables
from breakwatch.storage import Database, Queries, Scope, StoredHistory, StoredTurn


class Store:
    def __init__(self, database: Database, tables: Tables, scope: Scope = Scope()) -> None:
        self.database, self.tables = database, tables
        self.queries = Queries(database, scope)
        self.history = StoredHistory(database, tables.rules)
        self.texts = Texts(self.history)
        self.sections = self.texts.sections
        self.names = KnownNames()

    def within(self, scope: Scope) -> "Store":
        """The same store, with what it remembers, but another scope."""
        narrowed = copy(self)
        narrowed.queries = Queries(self.database, scope)
        return narrowed

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Everything read inside it is of one moment."""
        with self.database.transaction():
            self.history.refresh()
            yield

    def with_basis(self, stored: StoredTurn) -> tuple[Turn | None, Turn | None]:
        """The turn and the one that it was compared with. Either may have been pruned."""
        basis = stored.verdict.parent or stored.sibling
        return self.history.turn(stored.id), self.history.turn(basis) if basis else None

    def changes_of(self, stored: StoredTurn) -> list[Change]:
        """The changes of content that its findings are about."""
        causes = {finding.cause for finding in stored.verdict.findings if finding.pattern}
        if not causes:
            return []
        with self.snapshot():
            turn, basis = self.with_basis(stored)
            changes = differences(basis, turn, stored.parent_end, self.sections) if turn and basis else []
        return [change for change in changes if change.cause in causes]
