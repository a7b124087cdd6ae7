"""Prices and bills, against sums done by hand. Rates are in dollars per million tokens."""

from datetime import UTC, datetime

import msgspec
import pytest

from breakwatch.providers.prices import Price, PriceList, PriceRow, nearest_listed

NOW = datetime(2026, 11, 3, 9, tzinfo=UTC).timestamp()
SONNET = "claude-sonnet-4-5"


def rates(*rows, provider="anthropic", host="llm.internal", models=(SONNET,), size=1000, time=NOW, terms=()):
    price = PriceList(rows).of(provider, host, models, size, time, terms)
    return price and pytest.approx([each * 1_000_000 for each in price[:4]], rel=1e-9)


def row(model="*", host="*", **dollars):
    return PriceRow(model=[model], host=[host], **{"input": 7, "read": 1, **dollars})


@pytest.mark.parametrize(
    ("size", "read", "written", "written_long", "dollars"),
    [
        (0, 0, 0, 0, 0),
        (100, 0, 0, 0, 100 * 3),
        (100, 100, 0, 0, 100 * 0.5),
        (100, 0, 100, 0, 100 * 5),
        (100, 0, 100, 100, 100 * 11),
        (1000, 610, 170, 70, 220 * 3 + 610 * 0.5 + 100 * 5 + 70 * 11),
        (100, 90, 30, 0, 90 * 0.5 + 30 * 5),  # figures that overlap leave nothing uncached
    ],
)
def test_each_token_is_billed_once_at_its_own_rate(size, read, written, written_long, dollars):
    assert Price(input=3, read=0.5, write=5, write_long=11).bill(size, read, written, written_long) == dollars


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, [7, 1, 7, 7]), ({"write": 9}, [7, 1, 9, 18]), ({"write": 9, "write_long": 13}, [7, 1, 9, 13])],
)
def test_write_prices_that_a_row_leaves_out(given, expected):
    assert rates(row(**given), models=["gpt-5.6"]) == expected


def test_claudes_hour_costs_twice_the_input_where_the_list_does_not_say():
    assert rates(provider="openrouter", models=["anthropic/claude-sonnet-4.6"]) == [3, 0.3, 3.75, 6]


def test_a_row_may_be_free_but_not_negative_or_misspelt():
    written = {"model": ["*"], "host": ["*"], "input": 0.5, "read": 0}
    assert rates(msgspec.convert(written, PriceRow)) == [0.5, 0, 0.5, 0.5]
    for fault in ({"read": -0.5}, {"writes": 1}):
        with pytest.raises(msgspec.ValidationError):
            msgspec.convert(written | fault, PriceRow)


def test_the_last_row_that_matches_both_model_and_host_wins():
    rows = row(input=1), row("claude-*", "llm.*", input=2), row("gpt-*", input=3), row(host="other", input=4)
    assert rates(*rows) == [2, 1, 2, 2]


def test_a_row_for_any_of_the_names_outranks_the_list():
    assert rates(row("alias"), models=[SONNET, "alias"]) == [7, 1, 7, 7]


@pytest.mark.parametrize(
    ("size", "expected"),
    [(1000, [3, 0.3, 3.75, 6]), (200_000, [3, 0.3, 3.75, 6]), (200_001, [6, 0.6, 7.5, 12])],
)
def test_a_long_prompt_is_repriced_whole(size, expected):
    assert rates(size=size) == expected


def test_the_first_name_that_is_listed_counts():
    assert rates(models=["my-deployment", "claude-haiku-4-5", SONNET]) == [1, 0.1, 1.25, 2]


def test_who_sells_it():
    assert rates(provider="other", host="api.openai.com", models=["gpt-4.1"]) == [2, 0.5, 2, 2]
    assert rates(provider="openai", models=["gpt-4.1"]) == [2, 0.5, 2, 2]
    assert rates(provider="gcp.gemini", models=["gemini-2.5-flash"]) == [0.3, 0.03, 0.3, 0.3]
    assert rates(provider="x_ai", models=["grok-3"]) == [3, 0.75, 3, 3]
    assert rates(provider="other") is None
    assert rates(provider="self-hosted") is None


def test_a_model_with_no_price_for_a_read_is_unpriced():
    assert rates(provider="openai", models=["gpt-4"]) is None


def test_the_price_is_that_of_the_requests_own_day():
    before, after = (datetime(2025, 6, day, hour, tzinfo=UTC).timestamp() for day, hour in ((9, 23), (10, 0)))
    assert rates(provider="openai", models=["o3"], time=before + 3599).expected[0] == pytest.approx(10)
    assert rates(provider="openai", models=["o3"], time=after) == [2, 0.5, 2, 2]


@pytest.mark.parametrize(
    ("provider", "model", "relative"),
    [
        ("anthropic", SONNET, SONNET),
        ("anthropic", "gateway/Claude-Haiku-4-6-20270101", "claude-haiku-4-5"),
        ("gcp.gemini", "gemini-2.6-flash", "gemini-2.5-flash"),
        ("anthropic", "claude-haiku-4-10", "claude-haiku-4-5"),
        ("anthropic", "claude-haiku-0-1", None),
        ("anthropic", "claude-limerick-9", None),
        ("openai", SONNET, None),
    ],
)
def test_the_nearest_relative_is_of_the_same_family_and_no_newer(provider, model, relative):
    assert nearest_listed(provider, model) == relative
