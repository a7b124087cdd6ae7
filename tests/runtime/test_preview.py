import pytest

import breakwatch
from breakwatch.testing import watch
from tests.support.chat import Chat
from tests.support.hosts import claude, converse, recorded
from tests.support.log import blame


def preview(provider, chat):
    return breakwatch.preview(chat.body(), url=f"{provider.url}/v1/messages").as_dict()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda chat: None, []),
        (lambda chat: chat.tools.pop("search"), [("tools_changed", "removed", "tools > search")]),
        (lambda chat: setattr(chat, "model", "claude-opus-5"), [("model_changed", None, "model")]),
    ],
)
def test_it_foretells_the_verdict_and_records_nothing(store, provider, change, expected):
    client = breakwatch.wrap(claude(provider))
    chat = converse(client, 2).ask()
    change(chat)
    foretold = preview(provider, chat)
    assert (foretold["turn"], foretold["evidence"], len(recorded())) == (None, "predicted", 2)
    client.messages.create(**chat.body())
    real = recorded()[-1]
    assert blame(foretold) == blame(real) == expected
    assert (foretold["status"], foretold["parent"]) == (real["status"], real["parent"])
    assert foretold["tokens"]["lost"] == pytest.approx(real["tokens"]["lost"], rel=0.02)


def test_with_no_store_it_is_cold_and_makes_none(provider, db):
    assert preview(provider, Chat().ask())["status"] == "cold"
    assert not db.exists()


def test_inside_a_watch_it_sees_the_watched_turns(provider):
    with watch() as watched:
        assert preview(provider, converse(claude(provider), 1).ask())["status"] == "hit"
    assert len(watched.verdicts) == 1


def test_mistakes_are_value_errors(provider):
    with pytest.raises(ValueError, match="generation endpoint"):
        breakwatch.preview(Chat().ask().body(), url=provider.url)
    with pytest.raises(ValueError, match="messages"):
        breakwatch.preview({"model": "m"}, url=f"{provider.url}/v1/messages")


def test_it_reads_an_sdks_extra_body(provider):
    chat = converse(breakwatch.wrap(claude(provider)), 1).ask()
    chat.marked, chat.extra = False, {"extra_body": {"cache_control": {"type": "ephemeral"}}}
    assert preview(provider, chat)["status"] == "hit"
