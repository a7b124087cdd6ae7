import asyncio

import pytest

import breakwatch
from breakwatch import settings
from tests.support.log import python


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
    assert settings.Settings().keeps_text
    assert not settings.Settings(db="postgresql://db/breakwatch").keeps_text


def test_importing_loads_only_the_standard_library_and_starts_nothing(db):
    code = """
import sys, threading
before = set(sys.modules)
import breakwatch
loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
print(loaded - sys.stdlib_module_names, threading.active_count())
"""
    assert python(code).stdout == "{'breakwatch'} 1\n"
    assert not db.exists()
