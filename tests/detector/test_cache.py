"""The model of the cache by itself. A block is 100 tokens."""

import pytest

from breakwatch.detector import cache
from breakwatch.detector.cache import Breakpoint, Entry, Hit, Prefix, SimulatedCache
from breakwatch.detector.prompts.blocks import Run
from breakwatch.detector.prompts.hashes import DIGEST_BYTES
from breakwatch.providers.rules import Rules

MISS = Hit(0, 0)


def prefix(text, marks=None, *, roles=None, kinds=None, lifetime=300, scopes=None, **rules):
    """Each letter of `text` is one block."""
    digests = b"".join(letter.encode() * DIGEST_BYTES for letter in text)
    run = Run(digests, roles or "u" * len(text), kinds or "t" * len(text), [100] * len(text))
    breakpoints = [Breakpoint(position, lifetime) for position in marks or [len(text)]]
    return Prefix(Rules(**{"caching": "markers", "exact": True, **rules}), run, breakpoints, scopes or [(len(text), 1)])


def tokens_at(position):
    return position * 100


def hits(*requests):
    """Each is a prefix and when it starts. Its answer begins two seconds later."""
    simulated = SimulatedCache()
    return [simulated.send(each, tokens_at, now, None if now is None else now + 2) for each, now in requests]


def test_the_longest_entry_that_still_matches_is_read():
    found = hits((prefix("abcd", [2, 4]), 10), (prefix("abcdef"), 20), (prefix("abcxef"), 30), (prefix("axcdef"), 40))
    assert found == [MISS, Hit(4, 400), Hit(2, 200), MISS]


@pytest.mark.parametrize(("idle", "hit"), [(1.9, MISS), (2, Hit(2, 200)), (300, Hit(2, 200)), (300.1, MISS)])
def test_an_entry_is_readable_from_its_answer_to_the_end_of_its_lifetime(idle, hit):
    assert hits((prefix("ab"), 1000), (prefix("ab"), 1000 + idle))[1] == hit


@pytest.mark.parametrize(("idle", "hit"), [(-1, MISS), (0, Hit(2, 200)), (900, Hit(2, 200)), (901, MISS)])
def test_a_best_effort_entry_is_readable_at_once_and_may_outlive_its_lifetime(idle, hit):
    sent = prefix("ab", exact=False, max_lifetime=900)
    assert hits((sent, 1000), (sent, 1000 + idle))[1] == hit


def test_a_read_renews_an_entry_that_it_does_not_mark():
    requests = (prefix("ab"), 10), (prefix("abx"), 300), (prefix("aby"), 590), (prefix("abz"), 891)
    assert hits(*requests) == [MISS, Hit(2, 200), Hit(2, 200), MISS]


def test_a_marker_renews_an_entry_behind_the_one_that_is_read():
    both = prefix("abcd", [2, 4])
    assert hits((both, 10), (both, 310), (prefix("abx"), 610))[2] == Hit(2, 200)


def test_an_expired_entry_is_written_anew():
    assert hits((prefix("ab"), 10), *[(prefix("ab"), now) for now in (400, 401, 402)])[1:] == [MISS, MISS, Hit(2, 200)]


@pytest.mark.parametrize("lifetimes", [(300, 3600), (3600, 300)])
def test_the_longer_of_two_lifetimes_holds(lifetimes):
    first, second = (prefix("ab", lifetime=each) for each in lifetimes)
    assert hits((first, 10), (second, 20), (first, 3000))[2] == Hit(2, 200)


@pytest.mark.parametrize(("minimum", "hit"), [(199, Hit(2, 200)), (200, Hit(2, 200)), (201, MISS)])
def test_a_prefix_under_the_minimum_is_not_written(minimum, hit):
    assert hits(*[(prefix("ab", minimum=minimum), now) for now in (10, 20)])[1] == hit


@pytest.mark.parametrize("times", [(None, None), (None, 5000), (5000, None)])
def test_without_times_nothing_races_or_expires(times):
    assert hits(*[(prefix("ab"), now) for now in times])[1] == Hit(2, 200)


def test_a_scope_covers_its_own_level_alone():
    first, second = (prefix("abcd", [2, 4], scopes=[(2, 1), (4, scope)]) for scope in (2, 3))
    assert hits((first, 10), (second, 20))[1] == Hit(2, 200)
    with pytest.raises(IndexError):
        first.key(5)


@pytest.mark.parametrize(
    ("known", "now", "readable", "expected"),
    [
        (Entry(200, 10, 50, 10, 300), 20, 22, Entry(200, 10, 22, 20, 300)),
        (Entry(200, 10, 50, 10, 300), 20, 60, Entry(200, 10, 50, 20, 300)),
        (Entry(200, 10, 50, 10, 300), 20, None, Entry(200, 10, 50, 20, 300)),
        (Entry(200, 10, 12, 10, 300), 10.5, 13, Entry(200, 10, 12, 10.5, 300)),
        (Entry(200, 10, 12, 10, 300), 310, 312, Entry(200, 10, 12, 310, 300)),
        (Entry(200, 10, 12, 90, 300), 20, 22, Entry(200, 10, 12, 90, 300)),
        (Entry(200, 10, 12, 90, 300), None, None, Entry(200, 10, 12, 90, 300)),
        (Entry(200, 30, 32, 30, 300), 20, 22, Entry(200, 20, 22, 20, 300)),
        (Entry(200, None, None, None, 300), 20, 22, Entry(200, None, None, 20, 300)),
    ],
)
def test_two_writes_of_one_entry_keep_the_first_answer_and_the_last_use(known, now, readable, expected):
    key = (sent := prefix("ab")).key(2)
    assert cache.write(sent, {key: known}, MISS, tokens_at, now, readable) == {key: expected}


@pytest.mark.parametrize(
    ("shape", "positions"),
    [
        ({}, [8, 7, 6]),
        ({"marks": [2, 8]}, [8, 7, 6, 2, 1]),
        ({"marks": [7, 8]}, [8, 7, 6, 5]),
        ({"kinds": "tttttRct"}, [8, 7, 6]),
        ({"kinds": "ttttrRrt"}, [8, 7, 6, 5, 4]),
        ({"kinds": "ttttccct"}, [8, 7, 6, 5, 4]),
        ({"kinds": "tttttcrt"}, [8, 7, 6]),
        ({"kinds": "tttttrct"}, [8, 7, 6]),
        ({"kinds": "tttttkkt"}, [8, 7, 6, 5, 4]),
        ({"kinds": "tttttiit"}, [8, 7, 6]),
        ({"roles": "uauauaua"}, [8, 7, 6]),
        ({"roles": "uauauuau", "caching": "breakpoints"}, [8, 6, 5, 3]),
        ({"roles": "tssuuuuu", "caching": "prefix", "lookback": 2}, [8, 7, 6, 5, 4, 3, 2]),
        ({"roles": "uuuuussu", "caching": "prefix", "lookback": 2}, [8, 7, 6]),
    ],
)
def test_how_far_a_breakpoint_looks_back(shape, positions):
    assert [position for position, _ in prefix("abcdefgh", **{"lookback": 3, **shape}).each_probe()] == positions


@pytest.mark.parametrize("text", ["a", "ab", "abc"])
def test_a_repeated_request_reads_all_of_itself(text):
    assert hits((prefix(text), 10), (prefix(text), 20))[1] == Hit(len(text), len(text) * 100)


def test_a_lookback_in_messages_has_a_limit_in_blocks():
    assert list(prefix("a" * 900, caching="prefix").probes()) == list(range(900, 499, -1))
    assert len(prefix("a" * 900, kinds="r" * 900).probes()) == 900
