"""The first store format, frozen, so that later migrations can be tested from it on either engine."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "anchors",
        sa.Column("key", Id, autoincrement=False, nullable=False),
        sa.Column("turn", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_table(
        "causes",
        sa.Column("cause", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("pattern", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("place", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("service", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("release", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("hour", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("turns", sa.BigInteger(), nullable=False),
        sa.Column("leading", sa.BigInteger(), nullable=False),
        sa.Column("predicted", sa.BigInteger(), nullable=False),
        sa.Column("lost", sa.BigInteger(), nullable=False),
        sa.Column("unpriced", sa.BigInteger(), nullable=False),
        sa.Column("last_turn", sa.BigInteger(), nullable=False),
        sa.Column("lost_usd", sa.Double(), nullable=False),
        sa.Column("first_at", sa.Double(), nullable=False),
        sa.Column("last_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("cause", "pattern", "place", "service", "release", "hour"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "entries",
        sa.Column("key", Id, autoincrement=False, nullable=False),
        sa.Column("turn", sa.BigInteger(), nullable=False),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.Column("written", sa.Double()),
        sa.Column("readable", sa.Double()),
        sa.Column("used", sa.Double()),
        sa.Column("lifetime", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_table(
        "findings",
        sa.Column("turn", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("rank", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("place", sa.Text(), nullable=False),
        sa.Column("fix", sa.Text(), nullable=False),
        sa.Column("pattern", sa.Text()),
        sa.Column("section", sa.Text()),
        sa.Column("path", sa.Text()),
        sa.Column("zone", sa.Text()),
        sa.Column("before", sa.Text()),
        sa.Column("after", sa.Text()),
        sa.Column("offset", sa.BigInteger()),
        sa.Column("avoidable", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("turn", "rank"),
        sqlite_with_rowid=False,
    )
    op.create_index("findings_by_cause", "findings", ["cause", "place", "turn"], unique=False)
    op.create_table(
        "gaps",
        sa.Column("minute", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("kind", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("reason", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("requests", sa.BigInteger(), nullable=False),
        sa.Column("first_at", sa.Double(), nullable=False),
        sa.Column("last_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("minute", "kind", "reason"),
    )
    op.create_table(
        "hours",
        sa.Column("hour", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("service", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("release", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("model", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("status", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("turns", sa.BigInteger(), nullable=False),
        sa.Column("alarms", sa.BigInteger(), nullable=False),
        sa.Column("input", sa.BigInteger(), nullable=False),
        sa.Column("read", sa.BigInteger(), nullable=False),
        sa.Column("reusable", sa.BigInteger(), nullable=False),
        sa.Column("lost", sa.BigInteger(), nullable=False),
        sa.Column("unpriced", sa.BigInteger(), nullable=False),
        sa.Column("predicted", sa.BigInteger(), nullable=False),
        sa.Column("lost_usd", sa.Double(), nullable=False),
        sa.Column("input_usd", sa.Double(), nullable=False),
        sa.Column("first_at", sa.Double(), nullable=False),
        sa.Column("last_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("hour", "service", "release", "model", "status"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "objects",
        sa.Column("id", Id, nullable=False),
        sa.Column("hash", sa.LargeBinary(), nullable=False),
        sa.Column("refs", sa.LargeBinary(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("objects_by_hash", "objects", ["hash"], unique=True)
    op.create_table(
        "orphans",
        sa.Column("key", Id, autoincrement=False, nullable=False),
        sa.Column("turn", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_table(
        "prefixes",
        sa.Column("static_hash", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("model", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("service", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("release", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("turns", sa.BigInteger(), nullable=False),
        sa.Column("input", sa.BigInteger(), nullable=False),
        sa.Column("read", sa.BigInteger(), nullable=False),
        sa.Column("last_turn", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("static_hash", "model", "service", "release"),
        sqlite_with_rowid=False,
    )
    op.create_index("prefixes_by_traffic", "prefixes", ["turns"], unique=False)
    op.create_index("prefixes_by_turn", "prefixes", ["last_turn"], unique=False)
    op.create_table(
        "state",
        sa.Column("id", Id, autoincrement=False, nullable=False),
        sa.Column("last_turn", sa.BigInteger(), nullable=False),
        sa.Column("sweeps", sa.BigInteger(), nullable=False),
        sa.Column("corrections", sa.BigInteger(), nullable=False),
        sa.Column("pruning_until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "threads",
        sa.Column("thread", Id, autoincrement=False, nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("service", sa.Text(), nullable=False),
        sa.Column("release", sa.Text(), nullable=False),
        sa.Column("static_hash", sa.Text(), nullable=False),
        sa.Column("turns", sa.BigInteger(), nullable=False),
        sa.Column("alarms", sa.BigInteger(), nullable=False),
        sa.Column("input", sa.BigInteger(), nullable=False),
        sa.Column("read", sa.BigInteger(), nullable=False),
        sa.Column("reusable", sa.BigInteger(), nullable=False),
        sa.Column("lost", sa.BigInteger(), nullable=False),
        sa.Column("unpriced", sa.BigInteger(), nullable=False),
        sa.Column("last_turn", sa.BigInteger(), nullable=False),
        sa.Column("family", sa.BigInteger(), nullable=False),
        sa.Column("sub_agent", sa.BigInteger(), nullable=False),
        sa.Column("tools", sa.BigInteger(), nullable=False),
        sa.Column("lost_usd", sa.Double(), nullable=False),
        sa.Column("first_at", sa.Double(), nullable=False),
        sa.Column("last_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("thread"),
    )
    op.create_index("threads_by_turn", "threads", ["last_turn"], unique=False)
    op.create_table(
        "turns",
        sa.Column("id", Id, autoincrement=False, nullable=False),
        sa.Column("fingerprint", sa.BigInteger(), nullable=False),
        sa.Column("thread", sa.BigInteger(), nullable=False),
        sa.Column("hour", sa.BigInteger(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("time", sa.Double()),
        sa.Column("first_byte", sa.Double()),
        sa.Column("duration", sa.Double()),
        sa.Column("parent", sa.BigInteger()),
        sa.Column("sibling", sa.BigInteger()),
        sa.Column("horizon", sa.BigInteger()),
        sa.Column("run_id", sa.BigInteger()),
        sa.Column("label", sa.Text()),
        sa.Column("model", sa.Text()),
        sa.Column("response_id", sa.Text()),
        sa.Column("traceparent", sa.Text()),
        sa.Column("service", sa.Text()),
        sa.Column("release", sa.Text()),
        sa.Column("static_hash", sa.Text()),
        sa.Column("provider_reason", sa.Text()),
        sa.Column("provider", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("evidence", sa.Text(), nullable=False),
        sa.Column("input", sa.BigInteger()),
        sa.Column("read", sa.BigInteger()),
        sa.Column("write", sa.BigInteger()),
        sa.Column("reusable", sa.BigInteger()),
        sa.Column("lost", sa.BigInteger()),
        sa.Column("lost_usd", sa.Double()),
        sa.Column("input_usd", sa.Double()),
        sa.Column("provider_agrees", sa.Boolean()),
        sa.Column("alarm", sa.Boolean(), nullable=False),
        sa.Column("has_text", sa.Boolean(), nullable=False),
        sa.Column("family", sa.BigInteger(), nullable=False),
        sa.Column("sub_agent", sa.BigInteger(), nullable=False),
        sa.Column("tools", sa.BigInteger(), nullable=False),
        sa.Column("refs", sa.LargeBinary(), nullable=False),
        sa.Column("record", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("turns_by_fingerprint", "turns", ["fingerprint"], unique=False)
    op.create_index("turns_by_thread", "turns", ["thread", "id"], unique=False)
    op.create_index("turns_by_time", "turns", ["at"], unique=False)
    op.execute("INSERT INTO state VALUES (0, 0, 0, 0, 0)")
