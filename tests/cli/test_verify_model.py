"""`verify --model` learns an endpoint's traits from filler text."""

import json
import shlex

import pytest

from tests.support import quirks
from tests.support.cache import Cache, Refused, Usage
from tests.support.log import Log, clock_log, rows, run
from tests.support.upstream import Gateway, run_on_its_clock, without_markers


@pytest.fixture
def measure(provider, monkeypatch):
    run_on_its_clock(provider, monkeypatch)

    def measure(cache, model, *options, status=0):
        """Gives the traits that differ from the rules."""
        provider.cache = cache
        limits = "--max-usd", 1, "--max-tokens", 200_000
        [row] = rows("verify", "--upstream", provider.url, "--model", model, *limits, "--yes", *options, status=status)
        assert (row["model"], row["error"] < 0.1) == (model, True)
        return {name: trait["value"] for name, trait in row["traits"].items() if trait["evidence"]}

    return measure


class Served:
    def __init__(self, **traits):
        self.server = quirks.Server(**traits)

    def use(self, model, body):
        if len(str(body)) > 4 * self.server.context:
            raise Refused("the prompt is longer than the context")
        return Usage(*self.server.serve(body, 0), 0)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("claude-sonnet-4-6", ()),
        ("gpt-4.1", ()),
        ("gpt-4.1", ("--dialect", "openai-responses")),
        ("gpt-5.6", ()),
        ("gpt-5.6", ("--dialect", "openai-responses")),
    ],
)
def test_an_endpoint_that_obeys_its_rules_has_no_trait(measure, model, options):
    assert measure(Gateway(), model, *options) == {}


@pytest.mark.parametrize(("factor", "hidden"), [(1, 675), (1.35, 350)])
def test_a_providers_own_text_for_tools_and_a_denser_tokenizer_mislead_nothing(measure, factor, hidden):
    def lengthen(body):
        text = json.dumps(body).replace(" air ", " air " + "air " * round(25 * (factor - 1)))
        return json.loads(text) | ({"tools": [{"name": "x" * 4 * hidden}, *body["tools"]]} if "tools" in body else {})

    assert measure(Gateway(lengthen), "claude-sonnet-4-6") == {}


def test_gemini_is_measured_and_no_store_is_made(measure, db):
    assert (measure(Cache(), "gemini-2.5-flash"), db.exists()) == ({}, False)


@pytest.mark.parametrize("model", ["open-70b", "gpt-4.1"])
@pytest.mark.parametrize("minimum", [512, 2048, 4096])
def test_the_minimum_is_found(measure, model, minimum):
    assert measure(Served(minimum=minimum), model) == {"minimum": minimum}


@pytest.mark.parametrize("minimum", [0, 2048])
def test_the_order_is_found(measure, minimum):
    assert measure(Served(system_first=True, minimum=minimum), "open-70b")["order"] == "system_first"


def test_the_order_is_found_on_a_cache_of_markers_too(measure):
    def with_tools_last(body):
        return body | {"system": [*body["system"], {"type": "text", "text": str(body.get("tools"))}], "tools": []}

    assert measure(Gateway(with_tools_last), "claude-sonnet-4-6") == {"order": "system_first"}


def test_a_cache_that_is_off_is_found(measure):
    assert measure(Served(misses=1), "open-70b") == {"reads": 0}


@pytest.mark.parametrize("part", ["all", "system", "messages"])
def test_markers_that_are_ignored_are_found(measure, part):
    def strip(body):
        return without_markers(body) if part == "all" else body | {part: without_markers(body[part])}

    assert measure(Gateway(strip), "claude-sonnet-4-6") == {"ignored_markers": part}


def test_the_text_answers_each_question_where_all_is_well(provider):
    said = run("verify", "--upstream", provider.url, "--model", "claude-sonnet-4-6", "--max-usd", 1, "--yes").output
    assert "26 requests of filler text" in said
    assert "Not put to the test" not in said
    for words in ("read all that they could", "The shortest read", "only this order", "a marker in the messages"):
        assert words in said


def test_a_short_context_still_gives_the_fit_so_far(measure):
    assert measure(Served(system_first=True, context=4000), "open-70b", status=2) == {"order": "system_first"}


def test_why_offers_the_command_for_loss_that_it_cannot_explain(provider, tmp_path):
    run("import", quirks.chats_with(quirks.Server(misses=0.3)).save(tmp_path / "log.jsonl"))
    [offer] = [line.partition("breakwatch ")[2] for line in run("why").stdout.splitlines() if "verify --model" in line]
    assert rows(*shlex.split(offer.replace("BASE_URL", provider.url)), "--yes", status=0)[0]["model"] == "open-70b"


def test_why_offers_nothing_where_all_is_explained_or_the_api_cannot_be_called(tmp_path):
    missing = Log("converse")
    missing.talk(12, usage=(4000, 0, 3990))
    for number, log in enumerate([clock_log(12), missing]):
        run("import", log.save(tmp_path / "log.jsonl"), "--db", db := tmp_path / f"{number}.db")
        said = run("why", "--db", db).stdout
        assert ("not explained" in said, "verify --model" in said) == (log is missing, False)
