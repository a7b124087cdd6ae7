import asyncio

import pytest

import breakwatch
from breakwatch.core import settings
from tests.support.log import python, run


def test_configure_changes_only_what_is_passed_and_overrides_variables(monkeypatch):
    monkeypatch.setenv("BREAKWATCH_SERVICE", "from-variable")
    breakwatch.configure(service="api")
    breakwatch.configure(release="v2")
    assert (settings.current().service, settings.current().release) == ("api", "v2")
    breakwatch.configure(service=None)
    assert settings.current().service == "from-variable"


@pytest.mark.parametrize(
    "wrong",
    [
        {"content": "all"},
        {"max_store_mb": 0},
        {"on_break": 3},
        {"on_break": asyncio.sleep},
        {"ignore": [1]},
        {"db": ""},
    ],
)
def test_a_wrong_value_is_named_and_changes_nothing(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        breakwatch.configure(service="api", **wrong)
    assert settings.current().service is None


def test_a_server_keeps_hashes_unless_told():
    assert settings.Settings().content_mode == "text"
    assert settings.Settings(db="postgresql://db/breakwatch").content_mode == "hashes"


def test_importing_loads_only_the_standard_library_and_starts_nothing(db):
    code = """
import sys, threading
before = set(sys.modules)
import breakwatch
loaded = {name.partition(".")[0] for name in set(sys.modules) - before if name != "_missing_stdlib_info"}
print(loaded - sys.stdlib_module_names, threading.active_count())
"""
    assert python(code).stdout == "{'breakwatch'} 1\n"
    assert not db.exists()


MISTYPED = [
    "postgresql://app:Hun@ter2@127.0.0.1/db",
    "host=127.0.0.1 user=app password=Hunter2",
    "dbname = db password = Hunter2",
    "postgresql:/app:Hunter2@127.0.0.1/db",
    "postgresql//app:Hunter2@127.0.0.1/db",
    "postgres:app:Hunter2@127.0.0.1/db",
    "app:Hunter2@127.0.0.1/db",
    "jdbc:postgresql://127.0.0.1/db?password=Hunter2",
    '"postgresql://app:Hunter2@127.0.0.1/db"',
    "postgresql://app:Hunter2/db",
    "postgresql://app:Hunter2:127.0.0.1/db",
    "postgresql://127.0.0.1:9/db?password=Hun@ter2",
    "postgresql://127.0.0.1:9/db password=Hunter2",
    "postgresql://127.0.0.1:9/db&password=Hunter2",
    "postgresql://app:Hunter2@127.0.0.1/db?port=abc",
    "postgresql://app:Hunter2@127.0.0.1:99999/db",
]


@pytest.mark.parametrize("address", MISTYPED)
def test_a_mistyped_address_is_refused_and_never_shown(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"^db ") as refusal:
        breakwatch.configure(db=address)
    said = run("import", "-", "--db", address, status=2).output
    monkeypatch.setenv("BREAKWATCH_DB", address)
    assert "ter2" not in str(refusal.value) + said + run("info", status=2).output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("secret", ["app:Hun%40ter2@", "app:Hun/ter2@", "app:Hun#:ter2@", "app:Hun?ter2@"])
def test_a_password_with_odd_characters_is_read_and_never_shown(secret):
    said = run("why", "--db", f"postgresql://{secret}127.0.0.1:9/db?sslmode=disable", status=2).output
    assert "postgresql://127.0.0.1:9/db: " in said
    assert "ter2" not in said


@pytest.mark.parametrize("path", ["postgres.db", "pg/store.db", "me@work/store.db", "runs/2026-11-03T09:00.db"])
def test_an_odd_path_is_still_a_path(path):
    assert settings.checked("db", path).endswith(path)
