"""What servers, poolers and networks do to a connection."""

import shutil

import pytest

import breakwatch
from tests.runtime.processes import host, turns_by_conversation
from tests.support.hosts import claude, converse, recorded
from tests.support.log import statuses
from tests.support.postgres import admin, own_server, pgbouncer


def test_what_was_flushed_outlasts_a_crash(postgres, provider, monkeypatch):
    with own_server() as server:
        monkeypatch.setenv("BREAKWATCH_DB", server.url)
        client, chat = breakwatch.wrap(claude(provider)), None
        for _ in range(5):
            chat = converse(client, 1, chat=chat)
            assert breakwatch.flush(30)
        server.crash()
        server.start()
        converse(client, 1, chat=chat)
        assert statuses(recorded()) == ["cold"] + ["hit"] * 5


def test_a_connection_that_the_server_closed_is_replaced_in_silence(postgres, provider, caplog):
    client = breakwatch.wrap(claude(provider))
    chat = converse(client, 1)
    assert breakwatch.flush(30)
    others = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    with admin(postgres) as connection:
        assert connection.execute(f"SELECT pg_terminate_backend(pid, 10000) FROM {others}").fetchall() == [(True,)]
    converse(client, 1, chat=chat)
    assert (statuses(recorded()), caplog.text) == (["cold", "hit"], "")


@pytest.mark.skipif(not shutil.which("pgbouncer"), reason="needs pgbouncer")
def test_behind_a_pooler_in_transaction_mode(postgres, provider, monkeypatch):
    code = "chat = None\nfor _ in range(10):\n    chat = talk(sys.argv[2], 1, chat)\n    assert breakwatch.flush(30)"
    with pgbouncer(postgres) as url:
        monkeypatch.setenv("BREAKWATCH_DB", url)
        assert [host(provider, code, name).stderr for name in "ab"] == ["", ""]
        assert turns_by_conversation() == {"a": 10, "b": 10}


def test_a_turn_that_the_server_refuses_holds_up_no_other(postgres, provider):
    client = breakwatch.wrap(claude(provider))
    converse(client, 1)
    assert breakwatch.flush(30)
    with admin(postgres) as connection:
        connection.execute("ALTER TABLE breakwatch.turns ADD CHECK (label <> 'refused')")
    for name in ("before", "refused", "after"):
        with breakwatch.conversation(name):
            converse(client, 1)
    assert not breakwatch.flush(30)
    assert [each["conversation"] for each in recorded()] == ["c1", "before", "after"]
