"""The fuzzer's targets, on its seeds cut short and with a byte changed: bad input ends in a message."""

import random

import pytest

from tests.support import fuzzing


def damaged(seed):
    pick = random.Random(seed)
    for _ in range(8):
        at = pick.randrange(1, len(seed))
        yield seed[:at]
        yield seed[:at] + pick.randbytes(1) + seed[at + 1 :]


@pytest.mark.parametrize("seed", list(fuzzing.stream_seeds()), ids=lambda seed: str(seed[0]))
def test_a_damaged_response_still_gets_a_verdict(seed):
    assert fuzzing.stream(seed).tokens.read == 4
    for data in damaged(seed):
        verdict = fuzzing.stream(data)
        if seed.startswith(data):  # what is cut short may lose its figures, but never gives others
            assert (verdict.tokens.input, verdict.tokens.read) in [(9, 4), (None, None)]


def test_a_damaged_recording_is_read_or_refused():
    for seed in fuzzing.log_seeds():
        assert fuzzing.log(seed)
        for data in damaged(seed):
            fuzzing.log(data)
