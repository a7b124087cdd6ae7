"""Dollars agree with genai-prices for the same request."""

import genai_prices
import pytest

from tests.support.chat import Chat
from tests.support.log import Log, rows, run, tick
from tests.support.reads import with_reads

FIREWORKS = "https://api.fireworks.ai/inference/v1/chat/completions"
FIREWORKS_MODEL = "accounts/fireworks/models/deepseek-v3p2"
TUNED = "https://us-central1-aiplatform.googleapis.com/v1/projects/p/locations/us-central1/endpoints/12:generateContent"


@pytest.mark.parametrize(
    ("dialect", "model", "request_has", "reply_has", "url", "listed_as"),
    [
        ("chat", "gpt-5.5", {}, {"service_tier": "priority"}, None, {"price_context": {"service_tier": "priority"}}),
        ("responses", "gpt-5.5", {}, {"service_tier": "flex"}, None, {"price_context": {"service_tier": "flex"}}),
        ("anthropic", "claude-opus-5", {"speed": "fast"}, {}, None, {"price_context": {"speed": "fast"}}),
        (
            "invoke",
            "global.anthropic.claude-sonnet-4-6",
            {},
            {"model": "claude-sonnet-4-6"},
            None,
            {"provider_id": "aws"},
        ),
        ("chat", "kimi-k2.5", {}, {}, "https://api.moonshot.ai/v1/chat/completions", {"provider_id": "moonshotai"}),
        ("chat", "glm-4.5", {}, {}, "https://api.z.ai/api/paas/v4/chat/completions", {"provider_id": "zai"}),
        ("anthropic", "MiniMax-M2", {}, {}, "https://api.minimax.io/anthropic/v1/messages", {"provider_id": "minimax"}),
        ("chat", FIREWORKS_MODEL, {}, {}, FIREWORKS, {"provider_id": "fireworks"}),
        ("gemini", "gemini-2.5-flash", {}, {}, TUNED, {"provider_id": "google"}),
    ],
)
def test_the_bill_of_one_request(dialect, model, request_has, reply_has, url, listed_as):
    log = Log(dialect)
    log.send(
        Chat(model=model, marked=False, extra=request_has).ask(), usage=(9000, 0, 0), **({"url": url} if url else {})
    )
    log.lines[0]["response"] |= reply_has
    run("import", "-", stdin=log.text())
    expected = genai_prices.calc_price(genai_prices.Usage(input_tokens=9000), model, **listed_as).input_price
    assert rows("workloads")[0]["input_usd"] == pytest.approx(float(expected))


def test_a_model_newer_than_the_list_ranks_by_tokens_and_gets_a_guess_in_text_alone():
    log = with_reads([0, 0, 0], "anthropic", "claude-sonnet-9-9")
    log.talk(2, Chat(sections={"Other": "Other. " * 900}), tick)
    run("import", "-", stdin=log.text())
    unpriced, priced = rows("why")
    assert (unpriced["lost_usd"], priced["lost_usd"] > 0) == (None, True)
    assert "A guess: priced like claude-sonnet-" in run("why").stdout


def test_a_gateways_own_figure_is_the_bill_of_a_model_that_has_no_price():
    log = Log("chat")
    log.talk(2, Chat(model="maker/unlisted"), tick, url="https://openrouter.ai/api/v1/chat/completions")
    for line in log.lines:
        line["response"]["usage"] |= {"cost": 0.9, "cost_details": {"upstream_inference_prompt_cost": 0.25}}
    run("import", "-", stdin=log.text())
    assert rows("workloads")[0]["input_usd"] == 0.5
    assert rows("why")[0]["lost_usd"] is None
