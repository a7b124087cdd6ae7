"""Turns, their content and their totals, in SQLite or PostgreSQL through SQLAlchemy Core."""

from breakwatch.storage.batch import Batch, HistoryBefore, Judged
from breakwatch.storage.corrections import Corrections
from breakwatch.storage.database import LOCK_WAIT_SECONDS, Database, despite_conflicts, load_libraries_for
from breakwatch.storage.errors import NoStore, RowRefused, StoreBusy, StoreError, StoreUnreachable
from breakwatch.storage.export import Exporter
from breakwatch.storage.format import fingerprint_of, repeat_fingerprint, view_fingerprint
from breakwatch.storage.history import StoredHistory
from breakwatch.storage.presence import Presence, interruptions
from breakwatch.storage.queries import PAGE, Queries
from breakwatch.storage.retention import DEFAULT_CAP_MB, Pruning, cap_of, set_cap
from breakwatch.storage.rows import CauseKey, CauseRow, Gap, Point, PrefixRow, Scope, StoredTurn, ThreadRow, Totals
from breakwatch.storage.scanned import not_scanned, note_scanned
from breakwatch.storage.schema import REVISION
from breakwatch.storage.writer import Writer

__all__ = [
    "DEFAULT_CAP_MB",
    "LOCK_WAIT_SECONDS",
    "PAGE",
    "REVISION",
    "Batch",
    "CauseKey",
    "CauseRow",
    "Corrections",
    "Database",
    "Exporter",
    "Gap",
    "HistoryBefore",
    "Judged",
    "NoStore",
    "Point",
    "PrefixRow",
    "Presence",
    "Pruning",
    "Queries",
    "RowRefused",
    "Scope",
    "StoreBusy",
    "StoreError",
    "StoreUnreachable",
    "StoredHistory",
    "StoredTurn",
    "ThreadRow",
    "Totals",
    "Writer",
    "cap_of",
    "despite_conflicts",
    "fingerprint_of",
    "interruptions",
    "load_libraries_for",
    "not_scanned",
    "note_scanned",
    "repeat_fingerprint",
    "set_cap",
    "view_fingerprint",
]
