"""What a release stored opens, whole, in this one.

Each store in `released` was made by `breakwatch import` of `mixed_log()` in the release that brought its format. Beside
it lie that release's `turns --json` and, for a store with text, its `export`. Never make them again.
"""

import gzip
import json
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from breakwatch import migrations
from breakwatch.storage import schema
from breakwatch.storage.engines import engine_for
from tests.support.log import clock_log, rows, run, statuses, stored

RELEASED = Path(__file__).parent / "released"


def lines_of(path):
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def narrowed(found, expected):
    """A later release may add keys."""
    if isinstance(expected, dict):
        return {key: narrowed(found[key], value) for key, value in expected.items()}
    return [narrowed(*pair) for pair in zip(found, expected, strict=True)] if isinstance(expected, list) else found


@pytest.fixture(params=sorted(path.name.removesuffix(".db.gz") for path in RELEASED.glob("*.db.gz")))
def released(request, db):
    db.write_bytes(gzip.decompress((RELEASED / f"{request.param}.db.gz").read_bytes()))
    return request.param


def test_every_format_before_the_current_one_has_its_stores():
    earlier = [f"{number:04}" for number in range(1, int(schema.REVISION))]
    assert all((RELEASED / f"{each}-{content}.db.gz").exists() for each in earlier for content in ("text", "hashes"))


def test_a_released_store_gives_its_verdicts_and_its_text(released):
    verdicts = lines_of(RELEASED / f"{released}.turns.gz")
    assert narrowed(stored(), verdicts) == verdicts
    assert all(rows("show", each["turn"], status=0) for each in verdicts)
    assert rows("whatif")[0]["section"] == "system > Environment"
    if released.endswith("text"):
        exported = lines_of(RELEASED / f"{released}.export.gz")
        assert narrowed([json.loads(line) for line in run("export").stdout.splitlines()], exported) == exported


def test_a_released_store_takes_new_turns(released):
    before, log = stored(), clock_log()
    for line in log.lines:
        line["time"] = line["time"].replace("2026", "2027")
    run("import", "-", stdin=log.text())
    after = stored()
    assert (after[: len(before)], statuses(after[len(before) + 1 :])) == (before, ["break"] * 3)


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
