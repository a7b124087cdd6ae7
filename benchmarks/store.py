"""Filling a store and reading it back."""

import json
import logging
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

import httpx2

import breakwatch
from benchmarks.traffic import URL, Agent, Provider


def output_of(*arguments: object) -> bytes:
    line = [sys.executable, "-m", "breakwatch", *map(str, arguments)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout


def command(*arguments: object) -> list[dict[str, Any]]:
    return list(map(json.loads, output_of(*arguments, "--json").splitlines()))


def record_live(turns: Iterable[Agent], flush_every: int) -> None:
    """One turn for each of `turns`, through a wrapped client."""
    logging.getLogger("breakwatch").setLevel(logging.ERROR)
    provider = Provider()
    client = breakwatch.wrap(httpx2.Client(transport=httpx2.MockTransport(provider)))
    for count, agent in enumerate(turns, 1):
        provider.reply = agent.reply()
        client.post(URL, json=agent.request())
        agent.advance(provider.reply)
        assert count % flush_every or breakwatch.flush(600)
    assert breakwatch.flush(600)
