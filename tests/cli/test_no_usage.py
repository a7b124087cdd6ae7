"""A store of the first format, which kept dollars but no sizes for turns without usage.

That format's release made `no-usage-0001.db.gz` by importing two conversations of three such turns.
"""

import gzip
from pathlib import Path

import pytest

from tests.support.log import run
from tests.tui.driving import dashboard, in_loop


@pytest.fixture(autouse=True)
def upgraded(db):
    db.write_bytes(gzip.decompress(Path(__file__).with_name("no-usage-0001.db.gz").read_bytes()))


def test_why_gives_the_dollars_and_does_not_call_the_cache_healthy():
    lines = [" ".join(line.split()) for line in run("why").stdout.splitlines()]
    assert "No loss was found, but 100% of the input could not be judged." in lines
    assert any(line.startswith("not known 28,451 tokens $0.026") for line in lines)


@pytest.mark.parametrize("form", [[], ["--json"]], ids=["text", "json"])
def test_every_report_answers(form):
    for command in ("why", "workloads", "turns", "show 2", "prefixes", "whatif", "info"):
        run(*command.split(), *form)
    run("compare", "2026-11-02..", "2026-11-02..", *form)


@pytest.mark.parametrize("tab", ["overview", "conversations"])
@in_loop
async def test_the_dashboard_opens(tab):
    async with dashboard(tab=tab) as user:
        await user.sees("could not be judged")
