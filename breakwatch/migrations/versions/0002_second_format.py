"""Turns belong to workloads, and the indexes keep every turn in the order of time. The store keeps its own size cap,
knows who is writing to it, and stamps content against a sweep. Writers share no counter and no running total."""

import math
from hashlib import sha256
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_DEFAULT_CAP_BYTES = 500 * 2**20
_LOST = "coalesce(t.lost, 0)"
_UNPRICED = f"CASE WHEN t.lost_usd IS NULL THEN {_LOST} ELSE 0 END"
_LEADS = "CASE WHEN f.rank = 0 THEN 1 ELSE 0 END"


def upgrade() -> None:
    _add_upkeep()
    _count_by_slot()
    _add_turn_columns()
    _group_into_workloads()
    _keep_indexes_in_time_order()
    _total_by_workload()


def _add_upkeep() -> None:
    op.add_column("state", sa.Column("max_mb", sa.Double()))
    op.add_column("objects", sa.Column("sweep", sa.BigInteger(), nullable=False, server_default="0"))
    op.create_table(
        "writers",
        sa.Column("id", Id, primary_key=True, autoincrement=False),
        sa.Column("since", sa.Double(), nullable=False),
        sa.Column("expires", sa.Double(), nullable=False),
    )
    op.create_table("scanned", _key("file", Id), sa.Column("version", sa.BigInteger(), nullable=False))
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


def _count_by_slot() -> None:
    counters = [sa.Column(name, sa.BigInteger(), nullable=False) for name in ("commits", "corrections", "last_turn")]
    op.create_table("slots", _key("slot", Id), *counters, sa.Column("latest_time", sa.Double(), nullable=False))
    op.execute("INSERT INTO slots SELECT 0, 0, 0, last_turn, (SELECT coalesce(max(time), 0) FROM turns) FROM state")
    if op.get_bind().dialect.name == "postgresql":
        op.execute("CREATE SEQUENCE turn_ids")
        op.execute("SELECT setval('turn_ids', last_turn + 1, false) FROM state")
    for name in ("last_turn", "corrections"):
        op.execute(f"ALTER TABLE state DROP COLUMN {name}")
    op.add_column("state", sa.Column("last_sweep", sa.BigInteger(), nullable=False, server_default="0"))


def _add_turn_columns() -> None:
    op.add_column("turns", sa.Column("filed_at", sa.Double(), nullable=False, server_default="0"))
    for name in ("workload", "origin", "span", "tags"):
        op.add_column("turns", sa.Column(name, sa.Text()))
    for name in ("side_effect", "vendor"):
        op.add_column("findings", sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()))
    for name in ("fresh", "unknown"):
        op.add_column("turns", sa.Column(name, sa.BigInteger()))
    for name in ("read_usd", "fresh_usd", "unknown_usd"):
        op.add_column("turns", sa.Column(name, sa.Double()))
    op.add_column("turns", sa.Column("unseen", sa.Text()))
    for name in ("slot", "revision"):
        op.add_column("turns", sa.Column(name, sa.BigInteger(), nullable=False, server_default="0"))


def _group_into_workloads() -> None:
    """By what format 0001 knew: a conversation goes with the one it was compared with, or has the same prefix as."""
    connection = op.get_bind()
    firsts = """SELECT t.thread, t.static_hash, t.model, s.thread FROM turns t LEFT JOIN turns s ON s.id = t.sibling
                WHERE t.id IN (SELECT min(id) FROM turns GROUP BY thread) ORDER BY t.id"""
    of_thread: dict[int, str] = {}
    of_prefix: dict[str, str] = {}
    for thread, static_hash, model, sibling_thread in connection.exec_driver_sql(firsts).all():
        prefix = f"{static_hash} {model}"
        new = "w" + sha256(prefix.encode()).hexdigest()[:10]
        of_thread[thread] = of_prefix.setdefault(prefix, of_thread.get(sibling_thread, new))
    if of_thread:
        update = "UPDATE turns SET workload = :workload, filed_at = coalesce(time, 0) WHERE thread = :thread"
        connection.execute(sa.text(update), [{"thread": key, "workload": each} for key, each in of_thread.items()])


def _keep_indexes_in_time_order() -> None:
    entry: list[sa.Column[Any]] = [
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        *(sa.Column(name, sa.Double()) for name in ("written", "readable", "used")),
        sa.Column("lifetime", sa.Double(), nullable=False),
    ]
    for table, values in (("anchors", []), ("entries", entry)):
        op.execute(f"CREATE TABLE old_index AS SELECT * FROM {table}")
        op.drop_table(table)
        keys = [_key("key", sa.BigInteger()), _key("at", sa.Double()), _key("turn", sa.BigInteger())]
        op.create_table(table, *keys, *values, sqlite_with_rowid=False)
        kept = ", ".join(["o.key", "t.filed_at", "o.turn", *(f"o.{column.name}" for column in values)])
        op.execute(f"INSERT INTO {table} SELECT {kept} FROM old_index o JOIN turns t ON t.id = o.turn")
        op.drop_table("old_index")
    op.execute("CREATE TABLE old_index AS SELECT * FROM orphans")
    op.drop_table("orphans")
    op.create_table("orphans", _key("key", sa.BigInteger()), _key("turn", sa.BigInteger()), sqlite_with_rowid=False)
    op.execute("INSERT INTO orphans SELECT key, turn FROM old_index")
    op.drop_table("old_index")


def _total_by_workload() -> None:
    """Format 0001 did not account for a turn's tokens, so all that it did not lose is unknown."""
    text = {name: f"coalesce(t.{name}, '')" for name in ("service", "release", "model", "static_hash", "workload")}
    sums = {name: f"sum(coalesce(t.{name}, 0))" for name in ("input", "read", "reusable", "lost")}
    turns, last_turn = {"turns": "count(*)"}, {"last_turn": "max(t.id)"}
    predicted = {"predicted": "sum(CASE WHEN t.evidence = 'predicted' THEN 1 ELSE 0 END)"}
    span = {"first_at": "min(t.at)", "last_at": "max(t.at)"}

    keys = {"hour": "t.hour", **_only(text, "service", "release", "model"), "status": "t.status"}
    values = {**turns, "alarms": "sum(CASE WHEN t.alarm THEN 1 ELSE 0 END)", **sums, "unpriced": f"sum({_UNPRICED})"}
    values |= {"served": "0", "fresh": "0", "unknown": "sum(coalesce(t.input - t.lost, 0))"}
    values |= {"read_usd": "0", "fresh_usd": "0", "unknown_usd": "sum(coalesce(t.input_usd - t.lost_usd, 0))"}
    values |= {"avoidable_usd": "sum(CASE WHEN t.alarm THEN coalesce(t.lost_usd, 0) ELSE 0 END)"}
    values |= {**last_turn, **predicted, **{name: f"sum(coalesce(t.{name}, 0))" for name in ("lost_usd", "input_usd")}}
    _rebuild("hours", keys | _only(text, "workload"), values | span, "turns t")

    keys = {"cause": "f.cause", "pattern": "coalesce(f.pattern, '')", "place": "f.place"}
    keys |= {**_only(text, "workload", "service", "release"), "hour": "t.hour"}
    values = {**turns, "leading": f"sum({_LEADS})", **predicted, "lost": f"sum({_LOST} * {_LEADS})"}
    values |= {"unpriced": f"sum({_UNPRICED} * {_LEADS})", **last_turn}
    values |= {"lost_usd": f"sum(coalesce(t.lost_usd, 0) * {_LEADS})", **span}
    _rebuild("causes", keys, values, "turns t JOIN findings f ON f.turn = t.id")

    keys = _only(text, "static_hash", "model", "service", "release", "workload")
    _rebuild("prefixes", keys, {**turns, **_only(sums, "input", "read"), **last_turn}, "turns t")
    op.create_index("prefixes_by_traffic", "prefixes", ["turns"])
    op.create_index("prefixes_by_turn", "prefixes", ["last_turn"])


def _rebuild(table: str, keys: dict[str, str], values: dict[str, str], source: str) -> None:
    """Each dictionary gives columns, in order, with the SQL that fills them."""
    keys = {**keys, "slot": "t.slot"}
    op.drop_table(table)
    op.create_table(
        table,
        *(_key(name, sa.BigInteger() if name in ("hour", "slot") else sa.Text()) for name in keys),
        *(
            sa.Column(name, sa.Double() if name.endswith(("_usd", "_at")) else sa.BigInteger(), nullable=False)
            for name in values
        ),
        sqlite_with_rowid=False,
    )
    selected, grouped = ", ".join([*keys.values(), *values.values()]), ", ".join(keys.values())
    op.execute(f"INSERT INTO {table} SELECT {selected} FROM {source} GROUP BY {grouped}")


def _key(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def _only(columns: dict[str, str], *names: str) -> dict[str, str]:
    return {name: columns[name] for name in names}
