"""The tables. A change here needs a migration, and a new `REVISION`."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, MetaData, String, Table, Text

REVISION = "0001"

metadata = MetaData()
Id = BigInteger().with_variant(Integer(), "sqlite")  # SQLite uses only INTEGER as its row id


def _keys(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind, primary_key=True, autoincrement=False) for name in names.split()]


def _required(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names.split()]


def _optional(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names.split()]


version = Table("alembic_version", MetaData(), Column("version_num", String(32), primary_key=True))

# One row. `sweeps` and `corrections` count events that make what other processes remember stale.
state = Table(
    "state",
    metadata,
    *_keys(Id, "id"),
    *_required(BigInteger, "last_turn sweeps corrections"),
    *_required(Double, "pruning_until"),
)

# Content, stored once. `refs` is the hashes of the objects that this one needs, end to end.
objects = Table(
    "objects",
    metadata,
    Column("id", Id, primary_key=True),
    *_required(LargeBinary, "hash refs data"),
    Index("objects_by_hash", "hash", unique=True),
    sqlite_autoincrement=True,
)

turns = Table(
    "turns",
    metadata,
    *_keys(Id, "id"),
    *_required(BigInteger, "fingerprint thread hour"),
    *_required(Double, "at"),  # `time`, or when it was stored if the log gave none
    *_optional(Double, "time first_byte duration"),
    *_optional(BigInteger, "parent sibling horizon run_id"),
    *_optional(Text, "label model response_id traceparent service release static_hash provider_reason"),
    *_required(Text, "provider status evidence"),
    *_optional(BigInteger, "input read write reusable lost"),
    *_optional(Double, "lost_usd input_usd"),
    *_optional(Boolean, "provider_agrees"),
    *_required(Boolean, "alarm has_text"),
    *_required(BigInteger, "family sub_agent tools"),  # what tells a sub-agent or a side request from its owner
    *_required(LargeBinary, "refs record"),
    Index("turns_by_fingerprint", "fingerprint"),
    Index("turns_by_thread", "thread", "id"),
    Index("turns_by_time", "at"),
)

findings = Table(
    "findings",
    metadata,
    *_keys(BigInteger, "turn rank"),
    *_required(Text, "cause place fix"),
    *_optional(Text, "pattern section path zone before after"),
    *_optional(BigInteger, "offset"),
    *_required(Boolean, "avoidable"),
    Index("findings_by_cause", "cause", "place", "turn"),
    sqlite_with_rowid=False,
)

# The detector's own indexes: the newest turn under each key, the provider's cache, and turns that lack a parent.
anchors = Table("anchors", metadata, *_keys(Id, "key"), *_required(BigInteger, "turn"))
entries = Table(
    "entries",
    metadata,
    *_keys(Id, "key"),
    *_required(BigInteger, "turn tokens"),
    *_optional(Double, "written readable used"),
    *_required(Double, "lifetime"),
)
orphans = Table("orphans", metadata, *_keys(Id, "key"), *_required(BigInteger, "turn"))

# Requests that have no turn: dropped, or unreadable.
gaps = Table(
    "gaps",
    metadata,
    *_keys(BigInteger, "minute"),
    *_keys(Text, "kind reason"),
    *_required(BigInteger, "requests"),
    *_required(Double, "first_at last_at"),
)

# Running totals, so that a view never scans the turns. `rollups` defines each column.
_TOTALS = "turns alarms input read reusable lost unpriced"
hours = Table(
    "hours",
    metadata,
    *_keys(BigInteger, "hour"),
    *_keys(Text, "service release model status"),
    *_required(BigInteger, f"{_TOTALS} predicted"),
    *_required(Double, "lost_usd input_usd first_at last_at"),
    sqlite_with_rowid=False,
)
causes = Table(
    "causes",
    metadata,
    *_keys(Text, "cause pattern place service release"),
    *_keys(BigInteger, "hour"),
    *_required(BigInteger, "turns leading predicted lost unpriced last_turn"),
    *_required(Double, "lost_usd first_at last_at"),
    sqlite_with_rowid=False,
)
threads = Table(
    "threads",
    metadata,
    *_keys(Id, "thread"),
    *_required(Text, "label model service release static_hash"),
    *_required(BigInteger, f"{_TOTALS} last_turn family sub_agent tools"),
    *_required(Double, "lost_usd first_at last_at"),
    Index("threads_by_turn", "last_turn"),
)
prefixes = Table(
    "prefixes",
    metadata,
    *_keys(Text, "static_hash model service release"),
    *_required(BigInteger, "turns input read last_turn"),
    Index("prefixes_by_turn", "last_turn"),
    Index("prefixes_by_traffic", "turns"),
    sqlite_with_rowid=False,
)
