"""A program written against a release keeps working.

`released_surface.txt` is what `surface` gave for the releases so far. Add lines to it at a release; never remove one.
"""

from pathlib import Path

from tests.support.surface import surface

RELEASED = set((Path(__file__).parent / "released_surface.txt").read_text().splitlines())


def test_nothing_that_was_released_is_gone(tmp_path):
    assert sorted(RELEASED - surface(tmp_path)) == []


def test_an_argument_added_to_a_released_function_is_optional(tmp_path):
    current = surface(tmp_path)
    added = [line for line in current - RELEASED if line.partition("(")[0] in RELEASED and "(" in line]
    assert [line for line in added if f"{line.split()[0]} is optional)" not in current] == []
