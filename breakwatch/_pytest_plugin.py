"""Loaded by every pytest run where breakwatch is installed, so it does nothing until a test asks for the fixture."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from breakwatch.testing import Watch


@pytest.fixture
def breakwatch_watch() -> Iterator["Watch"]:
    """Collects the test's model requests. End the test with `breakwatch_watch.assert_no_breaks()`."""
    from breakwatch.testing import watch

    with watch() as watched:
        yield watched
