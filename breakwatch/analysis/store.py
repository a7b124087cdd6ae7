"""A store as the views see it."""

from collections.abc import Iterator
from contextlib import contextmanager

from breakwatch.detector.compare import Change
from breakwatch.detector.judge import differences
from breakwatch.detector.turn import Turn
from breakwatch.rulefile import Tables
from breakwatch.storage.archive import Archive
from breakwatch.storage.database import Database
from breakwatch.storage.queries import Queries
from breakwatch.storage.rows import Scope, StoredTurn
from breakwatch.verdict import Finding


class Store:
    def __init__(self, database: Database, tables: Tables, scope: Scope = Scope()) -> None:
        self.database, self.tables = database, tables
        self.queries = Queries(database, scope)
        self.archive = Archive(database, tables.rules)

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Everything read inside it is of one moment."""
        with self.database.transaction():
            self.archive.refresh()
            yield

    def with_basis(self, stored: StoredTurn) -> tuple[Turn | None, Turn | None]:
        """The turn and the one that it was compared with. Either may have been pruned."""
        basis = stored.verdict.parent or stored.sibling
        return self.archive.turn(stored.id), self.archive.turn(basis) if basis else None

    def findings_with_text(self, stored: StoredTurn) -> list[tuple[Finding, str | None, str | None]]:
        """Each finding with the whole of its old and new text, or failing that its excerpts."""
        changes: list[Change] = []
        if any(finding.pattern for finding in stored.verdict.findings):
            with self.snapshot():
                turn, basis = self.with_basis(stored)
                changes = differences(turn, basis, stored.horizon, self.archive) if turn and basis else []
        texts = {(c.cause, c.pattern, c.section): (c.old, c.new) for c in reversed(changes) if c.old is not None}
        return [
            (each, *texts.get((each.cause, each.pattern or "", each.section or ""), (each.before, each.after)))
            for each in stored.verdict.findings
        ]
