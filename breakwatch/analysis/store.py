"""A store as the views see it."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy

from breakwatch.analysis.names import KnownNames
from breakwatch.detector import Change, OwnText, Texts, Turn, differences
from breakwatch.providers.tables import Tables
from breakwatch.storage import Database, Queries, Scope, StoredHistory, StoredTurn


class Store:
    def __init__(
        self, database: Database, tables: Tables, scope: Scope = Scope(), ignore: frozenset[str] = frozenset()
    ) -> None:
        self.database, self.tables = database, tables
        self.ignore = ignore  # what the user has called deliberate, so that no plan changes it
        self.queries = Queries(database, scope)
        self.history = StoredHistory(database, tables.rules)
        self.texts = Texts(self.history)
        self.sections = self.texts.sections
        self.names: dict[Scope, KnownNames] = {}
        self.is_for_sending = False  # names and comparisons then quote the program's own text alone
        self._own_texts: dict[str, OwnText] = {}

    def for_sending(self) -> "Store":
        public = copy(self)
        public.names, public.is_for_sending = {}, True
        return public

    def own_text(self, workload: str) -> OwnText:
        """By the evidence of the whole store, since a narrow scope may hold only one tenant."""
        if workload not in self._own_texts:
            with self.snapshot():
                self._own_texts[workload] = OwnText(self.history.witnesses(workload), self.sections)
        return self._own_texts[workload]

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
        """The turn and the one that it was compared with. Either may have been pruned, or be out of scope."""
        turn, basis = self.history.turn(stored.id), self.turn_in_scope(stored.verdict.parent or stored.sibling)
        return turn, basis.as_parent_of(turn) if turn and basis and stored.verdict.parent else basis

    def turn_in_scope(self, turn_id: int | None) -> Turn | None:
        return self.history.turn(turn_id) if turn_id and self.queries.holds(turn_id) else None

    def changes_of(self, stored: StoredTurn) -> list[Change]:
        """The changes of content that its findings are about."""
        causes = {finding.cause for finding in stored.verdict.findings if finding.pattern}
        if not causes:
            return []
        with self.snapshot():
            turn, basis = self.with_basis(stored)
            changes = differences(basis, turn, stored.parent_end, self.sections) if turn and basis else []
        return [change for change in changes if change.cause in causes]
