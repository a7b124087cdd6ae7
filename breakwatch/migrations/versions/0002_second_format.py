"""The store keeps its own size cap, knows who is writing to it, and stamps content against a sweep."""

import math

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_DEFAULT_CAP_BYTES = 500 * 2**20


def upgrade() -> None:
    op.add_column("state", sa.Column("max_mb", sa.Double()))
    op.add_column("objects", sa.Column("sweep", sa.BigInteger(), nullable=False, server_default="0"))
    op.create_table(
        "writers",
        sa.Column("id", Id, primary_key=True, autoincrement=False),
        sa.Column("since", sa.Double(), nullable=False),
        sa.Column("expires", sa.Double(), nullable=False),
    )
    # Format 0001 did not record its cap. A store past the default had a larger one, so nothing is pruned until a
    # process says what it is.
    if _size() > _DEFAULT_CAP_BYTES:
        op.get_bind().execute(sa.text("UPDATE state SET max_mb = :cap"), {"cap": math.inf})


def _size() -> int:
    """As format 0001 measured it."""
    if op.get_bind().dialect.name == "sqlite":
        query = """SELECT (page_count - freelist_count) * page_size
                   FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
    else:
        query = """SELECT coalesce(sum(length(data) + length(refs) + 80), 0) + (SELECT count(*) * 2000 FROM turns)
                   FROM objects"""
    return int(op.get_bind().exec_driver_sql(query).scalar_one())
