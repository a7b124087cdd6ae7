"""Against a real prefix cache. Runs when llama-server and the `llama` dependency group are installed."""

import importlib.util
import json
import random
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import anthropic
import openai
import pytest

import breakwatch
from tests.support import llama
from tests.support.chat import Chat
from tests.support.hosts import recorded
from tests.support.log import rows, run

pytestmark = pytest.mark.skipif(
    not (shutil.which("llama-server") and importlib.util.find_spec("gguf")), reason="needs llama-server and gguf"
)
# Python's own manual: prose and code that nobody wrote with our token estimate in mind.
PAGES = [" ".join(text[:1500].split()).replace("#", "") for _, text in sorted(topics.items()) if len(text) > 1500]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    llama.write_model(path := tmp_path_factory.mktemp("llama") / "model.gguf")
    return path


@pytest.fixture
def server(model):
    with llama.serving(model) as url:
        yield url


def sender(sdk, url):
    if sdk == "anthropic":
        client = breakwatch.wrap(anthropic.Anthropic(base_url=url, api_key="dummy"))
        return lambda chat: client.messages.create(**chat.body("anthropic"))
    client = breakwatch.wrap(openai.OpenAI(base_url=f"{url}/v1", api_key="dummy"))
    return lambda chat: client.chat.completions.create(**chat.body("chat"))


def chat_of(pages):
    return Chat(
        tools={name: next(pages)[:600] for name in ("read", "search")},
        sections={name: next(pages) for name in ("Role", "Rules", "Environment")},
        messages=[next(pages) for _ in range(5)],
        model="local",
        marked=False,
        extra={"max_tokens": 1},
    )


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("sdk", ["anthropic", "openai"])
def test_an_edit_is_blamed_on_its_section_and_its_loss_is_predicted(server, sdk, seed, tmp_path):
    chance = random.Random(f"{sdk}{seed}")
    pages = iter(chance.sample(PAGES, 12))
    send, chat = sender(sdk, server), chat_of(pages)
    send(chat)
    place = [*chat.tools, *chat.sections, 0, 1, 2][seed]
    texts = chat.messages if isinstance(place, int) else chat.tools if place in chat.tools else chat.sections
    at = chance.randrange(len(texts[place]) // 2)
    texts[place] = f"{texts[place][:at]} an edit {texts[place][at:]}"
    chat.messages += [next(pages), next(pages)]
    send(chat)

    reported = recorded()[1]
    [finding] = reported["findings"]
    if texts is chat.messages:
        assert finding["path"].startswith(f"messages[{place + (sdk == 'openai')}]")
    else:
        assert finding["section"].endswith(f" > {place}")

    lines = [json.loads(line) for line in run("export").stdout.splitlines()]
    blind = tmp_path / "no-usage.jsonl"
    blind.write_text("".join(json.dumps({key: line[key] for key in ("url", "request")}) + "\n" for line in lines))
    predicted = rows("check", blind)[1]
    print(f"predicted {predicted['tokens']['lost']}, reported {reported['tokens']['lost']}")
    assert (reported["evidence"], predicted["evidence"]) == ("reported", "predicted")
    assert predicted["tokens"]["lost"] == pytest.approx(reported["tokens"]["lost"], rel=0.1)


def test_whatif_predicts_what_moving_a_clock_saves(model, tmp_path):
    def uncached_tokens(is_mended):
        breakwatch.configure(db=(db := tmp_path / f"{is_mended}.db"))
        pages = iter(PAGES)
        with llama.serving(model) as url:
            send, chat = sender("openai", url), chat_of(pages)
            rules = chat.sections["Rules"]
            for turn in range(6):
                clock = f"The time is 09:{turn:02}:{7 * turn:02}."
                if is_mended:
                    chat.messages[-1] += f"\n{clock}"
                else:
                    chat.sections["Rules"] = f"{clock}\n{rules}"
                send(chat)
                chat.messages += [next(pages), next(pages)]
        return sum(each["tokens"]["input"] - each["tokens"]["read"] for each in recorded("--db", db))

    saved = uncached_tokens(False) - uncached_tokens(True)
    best = rows("whatif", "--db", tmp_path / "False.db")[0]
    assert best["saved_tokens"] == pytest.approx(saved, rel=0.1)


def test_whatif_predicts_what_a_one_shot_job_saves_with_its_fixed_text_first(model, tmp_path):
    def uncached_tokens(is_mended):
        breakwatch.configure(db=(db := tmp_path / f"{is_mended}.db"))
        with llama.serving(model) as url:
            send = sender("openai", url)
            for page in PAGES[4:16]:
                texts = [page, "\n".join(PAGES[:4])][:: -1 if is_mended else 1]
                send(Chat({"Role": "Be brief."}, {}, ["\n".join(texts)], "local", False, {"max_tokens": 1}))
        return sum(each["tokens"]["input"] - each["tokens"]["read"] for each in recorded("--db", db))

    saved = uncached_tokens(False) - uncached_tokens(True)
    best = rows("whatif", "--db", tmp_path / "False.db")[0]
    print(f"predicted {best['saved_tokens']}, saved {saved}")
    assert best["saved_tokens"] == pytest.approx(saved, rel=0.1)
    assert rows("why", "--db", tmp_path / "True.db") == []


@pytest.mark.parametrize(("prefix", "expected"), [("", []), ("Answer: ", ["history_changed"])])
def test_an_answer_that_is_replayed_differently_is_lost(server, prefix, expected):
    client = breakwatch.wrap(openai.OpenAI(base_url=f"{server}/v1", api_key="dummy"))
    # The model has no opinions, so the bias picks its one word.
    options = {"model": "local", "max_tokens": 600, "extra_body": {"logit_bias": [[" the", 100]]}}
    messages = [{"role": "user", "content": PAGES[0]}]
    answer = client.chat.completions.create(messages=messages, **options).choices[0].message.content
    messages += [{"role": "assistant", "content": prefix + answer}, {"role": "user", "content": "Go on."}]
    client.chat.completions.create(messages=messages, **options)
    verdict = recorded()[1]
    assert [each["cause"] for each in verdict["findings"]] == expected
    assert verdict["tokens"]["lost"] == pytest.approx(600 * len(expected), abs=30)


@pytest.fixture(scope="module")
def slow_model(tmp_path_factory):
    llama.write_model(path := tmp_path_factory.mktemp("llama") / "slow.gguf", width=256, layers=4)
    return path


def timed_traits(model, options, speakers):
    """Gives the traits, and the words of `why`. On a busy machine the waits may say nothing, and it tries again."""
    for attempt in range(3):
        db = "--db", Path.home() / f"{attempt}.db"
        breakwatch.configure(db=db[1])
        _talk_with_figures_hidden(model, options, speakers)
        assert {verdict["tokens"]["read"] for verdict in recorded(*db)} == {None}
        [row] = rows("caches", *db)
        if row["error"] is not None:
            break
    return {name: trait["value"] for name, trait in row["traits"].items()}, " ".join(run("why", *db).stdout.split())


def _talk_with_figures_hidden(model, options, speakers):
    """Each of `speakers` is the conversation that sends the next turn."""
    pages = iter(PAGES)
    chats = {name: Chat({"Role": next(pages) + next(pages)}, {}, [], "local", False) for name in sorted(set(speakers))}
    with llama.serving(model, *options) as server, llama.hiding_figures(server) as url:
        client = breakwatch.wrap(openai.OpenAI(base_url=f"{url}/v1", api_key="dummy"))
        for turn, chat in enumerate(map(chats.get, speakers)):
            body = chat.ask(next(pages)[: 500 + 400 * (turn % 3)]).body("chat")
            list(
                client.chat.completions.create(
                    **body, max_tokens=2, stream=True, stream_options={"include_usage": True}
                )
            )
            chat.messages.append("Noted.")


def test_the_waits_show_that_the_cache_is_on(slow_model):
    traits, said = timed_traits(slow_model, [], "a" * 16)
    assert (traits["reads"] > 0.7, "the cache works" in said) == (True, True)


def test_the_waits_show_that_the_cache_is_off(slow_model):
    traits, said = timed_traits(slow_model, ["--no-cache-prompt"], "a" * 16)
    assert (traits["reads"] < 0.3, "--cache-prompt" in said, "s of waiting" in said) == (True, True, True)
    assert " hits" not in said


def test_two_conversations_that_always_take_turns_in_one_slot_may_also_have_no_cache(slow_model):
    traits, said = timed_traits(slow_model, ["--cache-ram", "0"], "ab" * 10)
    assert (traits["reads"] < 0.3, "too few slots" in said, "--cache-prompt" in said) == (True, True, True)


def test_turns_in_a_row_tell_one_slot_from_a_cache_that_is_off(slow_model):
    traits, said = timed_traits(slow_model, ["--cache-ram", "0"], "aabb" * 7)
    assert (traits["slots"], "--parallel" in said, "--cache-prompt" in said) == (1, True, False)


def verify(url, *options, status=0):
    return rows("verify", "--upstream", url, "--max-tokens", 200_000, "--yes", *options, status=status)


def record_a_clock(url, sdk):
    pages = iter(PAGES)
    send, chat = sender(sdk, url), chat_of(pages)
    rules = chat.sections["Rules"]
    for turn in range(12):
        chat.sections["Rules"] = f"The time is 09:{turn:02}:{4 * turn:02}.\n{rules}"
        send(chat)
        chat.messages += ["Noted.", next(pages)[:300]]
    assert breakwatch.flush(60)


@pytest.mark.parametrize("sdk", ["anthropic", "openai"])
def test_verify_confirms_the_fix_for_a_clock_and_refutes_it_with_the_cache_off(model, server, sdk):
    record_a_clock(server, sdk)
    [row] = verify(server)
    print(f"promised {row['promised']}, measured {row['measured']}")
    assert (row["outcome"], row["promised"] > 0.6) == ("confirmed", True)
    assert row["measured"] == pytest.approx(row["promised"], abs=0.03)
    with llama.serving(model, "--no-cache-prompt") as url:
        assert verify(url, status=1)[0]["outcome"] == "refuted"


@pytest.mark.parametrize("dialect", ["anthropic", "openai-chat", "openai-responses"])
@pytest.mark.parametrize(("options", "reads"), [((), 1), (("--no-cache-prompt",), 0)])
def test_verify_tells_a_cache_that_is_on_from_one_that_is_off(model, dialect, options, reads):
    with llama.serving(model, *options) as url:
        [row] = verify(url, "--model", "local", "--dialect", dialect)
    found = {name: trait["value"] for name, trait in row["traits"].items() if trait["evidence"] or name == "reads"}
    assert found == {"reads": reads}


@pytest.mark.parametrize(("options", "is_on"), [((), True), (("--no-cache-prompt",), False)])
def test_verify_tells_them_apart_by_the_waits_too(slow_model, options, is_on):
    with llama.serving(slow_model, *options) as server, llama.hiding_figures(server) as url:
        # On a busy machine the waits may say nothing, and it tries again.
        found = (verify(url, "--model", "local")[0] for _ in range(3))
        traits = next(row["traits"] for row in found if row["error"] is not None)
    assert (traits["reads"]["value"] > 0.7, bool(traits["hides_reads"]["value"])) == (is_on, is_on)


def test_verify_confirms_the_fix_for_a_clock_by_the_waits_too(slow_model):
    with llama.serving(slow_model) as server, llama.hiding_figures(server) as url:
        record_a_clock(url, "openai")
        found = (verify(url, "--requests", 6)[0] for _ in range(3))
        assert next(row["outcome"] for row in found if row["measured"] is not None) == "confirmed"
