"""What a release stored opens, whole, in this one.

Each store in `released` was made by `breakwatch import` in the release that brought its format. Beside it lie that
release's `turns --json` and, for a store with text, its `export`. An `ongoing` store holds conversations in every
dialect: `stored` is its log in every format, `next` is how they go on, and `continued` is what that release made of it.
`added` marks the release that added tables and columns to format 0002. Never make them again.
"""

import gzip
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from msgspec import msgpack

from breakwatch import migrations, query
from breakwatch.core import settings
from breakwatch.detector.prompts.hashes import index_key
from breakwatch.detector.prompts.placement import endpoint_keys
from breakwatch.providers import tables
from breakwatch.storage import Database, StoredHistory
from breakwatch.storage.engines.choice import engine_for
from breakwatch.storage.format import encodings, schema
from breakwatch.storage.format.encodings import inflate
from breakwatch.storage.tables.totals import ALL as ROLLUPS
from tests.support.days import flooded
from tests.support.log import clock_log, rows, run, statuses, stored

RELEASED = Path(__file__).parent / "released"
ADDED_TO_0002 = (
    "CREATE TABLE additions (step bigint PRIMARY KEY)",
    "CREATE TABLE plans (name bigint PRIMARY KEY, made_at double precision NOT NULL, data bytea NOT NULL)",
    "ALTER TABLE turns ADD is_opaque boolean, ADD avoidable bigint, ADD events text, ADD library_frame text",
    "ALTER TABLE findings ADD lost bigint, ADD lead text",
)


def lines_of(path):
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def narrowed(found, expected):
    """A later release may add keys."""
    if isinstance(expected, dict):
        return {key: narrowed(found[key], value) for key, value in expected.items()}
    return [narrowed(*pair) for pair in zip(found, expected, strict=True)] if isinstance(expected, list) else found


def restore(name, store, db, folder=RELEASED):
    """On PostgreSQL, the tables are made by the format's own migration and filled with the file's rows."""
    db.write_bytes(gzip.decompress((folder / f"{name}.db.gz").read_bytes()))
    if "://" not in store:
        return
    engine, tables, config = engine_for(store), sa.MetaData(), migrations.configuration()
    with closing(engine.connect(create=True)) as target, closing(sqlite3.connect(db)) as source:
        engine.adopt(target)
        with target.begin():
            engine.begin(target, write=True)
            config.attributes["connection"] = target
            command.upgrade(config, name[:4])
            for statement in ADDED_TO_0002 if "added" in name else ():
                target.exec_driver_sql(statement)
            tables.reflect(target)
            for table in tables.tables.values():
                cursor = source.execute(f"SELECT * FROM {table.name}")
                names = [each[0] for each in cursor.description]
                target.execute(table.delete())
                if found := [dict(zip(names, row, strict=True)) for row in cursor]:
                    target.execute(table.insert(), found)
            target.exec_driver_sql("SELECT setval('objects_id_seq', max(id)) FROM objects")
            if "slots" in tables.tables:
                target.exec_driver_sql("SELECT setval('turn_ids', max(id)) FROM turns")


@pytest.fixture(params=sorted(path.name.removesuffix(".db.gz") for path in RELEASED.glob("*.db.gz")))
def released(request, store, db):
    restore(request.param, store, db)
    if "://" in store:  # SQLite's is read through a copy
        run("upgrade")
    return request.param


def test_every_older_format_has_its_stores():
    formats = [f"{number:04}" for number in range(1, int(schema.REVISION))]
    assert all((RELEASED / f"{each}-{content}.db.gz").exists() for each in formats for content in ("text", "hashes"))


def test_a_released_store_gives_its_verdicts_and_its_text(released):
    verdicts = lines_of(RELEASED / f"{released}.turns.gz")
    assert narrowed(stored(), verdicts) == verdicts
    assert all(rows("show", each["turn"], status=0) for each in verdicts)
    assert rows("whatif")[0]["section"] == "system > Environment"
    clocks = [found for verdict in stored() for found in verdict["findings"] if found["pattern"] == "timestamp"]
    assert "move_to_tail" in {found["edit"] for found in clocks}
    if released.endswith("text"):
        exported = lines_of(RELEASED / f"{released}.export.gz")
        assert narrowed([json.loads(line) for line in run("export").stdout.splitlines()], exported) == exported


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (
            "If such pauses are common, `breakwatch why` says whether a longer lifetime would pay.",
            "Shorter pauses would keep the cache, and so would a longer lifetime where there is one.",
        ),
        ("Send them in batches: `breakwatch whatif` says whether that pays.", "Send them in batches."),
    ],
)
def test_a_released_fix_no_longer_refers_the_reader_to_another_command(written, shown, db):
    restore("0002-text", str(db), db)
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("UPDATE findings SET fix = ?", [written])
    assert {found["fix"] for verdict in stored() for found in verdict["findings"]} == {shown}


def test_a_released_store_takes_new_turns(released):
    before, log = stored(), clock_log()
    for line in log.lines:
        line["time"] = line["time"].replace("2026", "2027")
    run("import", "-", stdin=log.text())
    after = stored()
    assert (after[: len(before)], statuses(after[len(before) + 1 :])) == (before, ["break"] * 3)


@pytest.mark.parametrize("name", sorted(path.name.split(".")[0] for path in RELEASED.glob("*.continued.gz")))
def test_a_released_stores_conversations_go_on(name, store, db):
    restore(name, store, db)
    content = name.rpartition("-")[2]
    [again] = rows("import", RELEASED / "0001-ongoing.stored.gz", "--content", content)
    assert (again["added"], again["already_stored"]) == (0, len(stored()))
    run("import", RELEASED / "0001-ongoing.next.gz", "--content", content)
    expected = lines_of(RELEASED / f"{name}.continued.gz")
    assert narrowed(stored()[-len(expected) :], expected) == expected
    # Without usage, a hit can only come from an entry that the old store holds.
    assert {(each["status"], bool(each["parent"])) for each in expected if each["evidence"] == "predicted"} == {
        ("hit", True),
        ("hit", False),
    }


def test_a_released_store_gains_its_output_and_its_duplicates(store, db):
    """The release that added to format 0002 imported `flooded()`, and knew neither."""
    restore("0002-added-flood", store, db, RELEASED.parent)
    run("upgrade")
    report = query.report()
    assert report["input_usd"] + report["output_usd"] == pytest.approx(sum(flooded().spent), abs=1e-5)
    assert [problem["turns"] for problem in report["problems"] if problem["aim"]] == [58]
    assert [report["rise"]["parts"][0][key] for key in ("part", "tag")] == ["duplicates", {"tenant": "hooli"}]


def destination_keys(db):
    with closing(Database(str(db), create=False)) as database, database.transaction():
        turns = StoredHistory(database, tables.load().rules).load([each["turn"] for each in stored()])
        return [key for turn in turns for key in endpoint_keys(turn)]


@pytest.mark.parametrize("content", ["text", "hashes"])
def test_the_same_log_is_hashed_and_encoded_as_it_was_at_the_first_release(content, db, tmp_path, monkeypatch):
    monkeypatch.setattr(encodings, "_MIN_VOLATILE_PIECE", 10**6)  # a reader joins pieces wherever they were cut
    restore(f"0001-ongoing-{content}", "", old := tmp_path / "old.db")
    run("import", RELEASED / "0001-ongoing.stored.gz", "--content", content)

    def facts(path, filed):
        """But for each turn's first object, its envelope, whose members that release wrote in no fixed order."""
        with closing(sqlite3.connect(path)) as connection:
            ask = connection.execute
            turns = ask("SELECT fingerprint, static_hash, family, record, substr(refs, 17) FROM turns ORDER BY id")
            content = ask(
                "SELECT hash, refs, data FROM objects WHERE hash NOT IN (SELECT substr(refs, 1, 16) FROM turns)"
            )
            objects = {(key, refs, data and inflate(data)) for key, refs, data in content}
            anchors = ask(f"SELECT key FROM anchors JOIN turns ON id = turn WHERE {filed}")
            return turns.fetchall(), objects, set(ask("SELECT key FROM entries")), set(anchors)

    turns, objects, entries, anchors = facts(db, "parent IS NOT NULL AND family = 0")  # others have more keys now
    anchors -= {
        (index_key("figures", True, each["tokens"]["input"], each["tokens"]["read"] or 0),) for each in stored()
    }
    anchors -= {(key,) for key in destination_keys(db)}
    old_turns, old_objects, old_entries, old_anchors = facts(old, "true")
    assert (objects >= old_objects, entries, set() < anchors <= old_anchors) == (True, old_entries, True)
    for (*columns, record, refs), (*old_columns, old_record, old_refs) in zip(turns, old_turns, strict=True):
        assert msgpack.decode(record) == [*msgpack.decode(old_record), None]  # a view follows, which the wire has not
        assert (columns, refs[: len(old_refs)]) == (old_columns, old_refs)  # an opening's pieces follow


def test_a_released_stores_totals_are_those_of_its_turns(released):
    with closing(Database(settings.current().location, create=False)) as database, database.transaction() as connection:
        for rollup in ROLLUPS:
            kept, counted = (sorted(connection.execute(each)) for each in (sa.select(rollup.table), rollup.query()))
            assert [value for row in kept for value in row] == pytest.approx(
                [value for row in counted for value in row]
            )
    assert all(each["workload"] for each in stored())
    assert sum(each["requests"] for each in rows("workloads")) == len(stored())


def test_a_report_changes_no_byte_of_an_older_store(db):
    restore("0002-text", "", db)
    before = db.read_bytes()
    assert (rows("info")[0]["format"], len(rows("why")) > 0, db.read_bytes() == before) == ("0002", True, True)


def test_the_migrations_make_the_tables_that_a_new_store_has(store):
    assert ScriptDirectory.from_config(migrations.configuration()).get_current_head() == schema.REVISION
    engine = engine_for(store)
    with closing(engine.connect(create=True)) as connection:
        engine.adopt(connection)
        with connection.begin():
            engine.begin(connection, write=True)
            migrations.upgrade(connection)
            assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
            assert connection.scalar(sa.select(schema.version)) == schema.REVISION
    run("import", "-", stdin=clock_log().text())
    assert statuses(stored()) == ["cold", "break", "break", "break"]
