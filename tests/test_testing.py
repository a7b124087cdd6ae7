import subprocess
import sys

import anthropic
import httpx2
import pytest

import breakwatch
from breakwatch.testing import watch
from tests.support.chat import Chat
from tests.support.hosts import claude, converse
from tests.support.log import tick

REPLY = {"id": "m", "type": "message", "role": "assistant", "content": [{"type": "text", "text": "Done."}]}


def mocked(**members):
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, json={**REPLY, **members}))
    return anthropic.Anthropic(api_key="dummy", http_client=httpx2.Client(transport=transport))


def test_a_healthy_agent_passes_and_nothing_is_stored(provider, db):
    with watch() as watched:
        converse(claude(provider), 3)
    watched.assert_no_breaks()
    assert [each.status for each in watched.verdicts] == ["cold", "hit", "hit"]
    assert not db.exists()


def test_a_break_fails_with_its_diff_even_without_usage(caplog):
    with watch() as watched:
        converse(mocked(), 2, tick)
    with pytest.raises(AssertionError) as failure:
        watched.assert_no_breaks()
    for part in ("A timestamp in system > Environment", "- Time: 2026-11-03 09:00:00", "+ Time: ", "Move the clock"):
        assert part in str(failure.value)
    assert (watched.verdicts[1].evidence, caplog.text) == ("predicted", "")


@pytest.mark.parametrize(
    "usage",
    [{"input_tokens": 10}, {"input_tokens": 2000, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}],
)
def test_a_mocks_figures_neither_hide_a_break_nor_fail_a_healthy_agent(usage):
    with watch() as healthy:
        converse(mocked(usage=usage), 3)
    healthy.assert_no_breaks()
    with watch() as broken:
        converse(mocked(usage=usage), 3, tick)
    with pytest.raises(AssertionError, match="A timestamp in system > Environment"):
        broken.assert_no_breaks()


def test_ignoring_a_section():
    with watch(ignore=["Environment"]) as watched:
        converse(mocked(), 2, tick)
    watched.assert_no_breaks()
    assert watched.verdicts[1].status == "break"


def test_seeing_nothing_fails():
    with watch() as watched:
        pass
    converse(mocked(), 1)
    with pytest.raises(AssertionError, match="saw no request"):
        watched.assert_no_breaks()


def test_seeing_only_failures_fails(provider):
    provider.failures.append((500, {}))
    with watch() as watched, pytest.raises(anthropic.InternalServerError):
        converse(claude(provider), 1)
    with pytest.raises(AssertionError, match="had failed"):
        watched.assert_no_breaks()


def test_prompts_too_short_to_cache_prove_nothing():
    with watch() as watched:
        converse(mocked(), 2, chat=Chat(sections={"Role": "Be brief."}, tools={}))
    with pytest.raises(AssertionError, match="too short"):
        watched.assert_no_breaks()


def test_an_outer_watch_sees_what_an_inner_one_does():
    with watch() as outer:
        with watch() as inner:
            chat = converse(mocked(), 1)
        converse(mocked(), 1, chat=chat)
    assert (len(inner.verdicts), len(outer.verdicts)) == (1, 2)


def test_the_fixture_is_there_and_costs_nothing_until_it_is_used(tmp_path, db):
    (tmp_path / "test_theirs.py").write_text("""
import sys

def test_start():
    assert not {"sqlalchemy", "msgspec", "breakwatch.runtime.pipeline"} & sys.modules.keys()

def test_fixture(breakwatch_watch):
    breakwatch_watch.assert_no_breaks()
""")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 1 passed" in done.stdout
    assert "saw no request" in done.stdout
    assert not db.exists()


def test_one_request_proves_nothing():
    with watch() as watched:
        converse(mocked(), 1)
    with pytest.raises(AssertionError, match="two or more requests"):
        watched.assert_no_breaks()


def test_a_response_that_is_still_open_proves_nothing(provider):
    with watch() as watched:
        client = claude(provider)
        body = converse(client, 2).ask().body("anthropic")
        with (
            client.messages.with_streaming_response.create(**body),
            pytest.raises(AssertionError, match="not finished"),
        ):
            watched.assert_no_breaks()


@pytest.mark.parametrize("content", ["opaque", "hashes"])
def test_a_failure_quotes_no_text_unless_text_is_kept(content):
    breakwatch.configure(content=content)
    with watch() as watched:
        converse(mocked(), 2, tick)
    with pytest.raises(AssertionError, match="1 of 2 requests lost") as failure:
        watched.assert_no_breaks()
    assert "2026-11-03" not in str(failure.value)
