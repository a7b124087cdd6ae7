"""Resident memory of a host and of its sidecar, over 100,000 turns in conversations of 50, twenty at a time."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.measuring import Figure, apart, own_sidecar
from benchmarks.store import record_live
from benchmarks.traffic import Agent

_ROUNDS = 100


def _measure() -> list[tuple[float, float]]:
    """After each 1,000 turns, the megabytes that the host has added since the first, and the sidecar's own."""
    host, sizes = psutil.Process(), []
    for _ in range(_ROUNDS):
        record_live([Agent() for _ in range(20)] * 50, flush_every=200)
        sizes.append([process.memory_info().rss / 2**20 for process in (host, own_sidecar())])
    return [(host_mb - sizes[0][0], sidecar_mb) for host_mb, sidecar_mb in sizes]


def run(folder: Path) -> Iterator[Figure]:
    host, sidecar = zip(*apart(_measure), strict=True)
    yield Figure("the host's growth after its first 1,000 turns, at most", max(host), "{:.0f} MB", 10)
    yield Figure("the sidecar after 1,000 turns", sidecar[0], "{:.0f} MB")
    yield Figure("the sidecar after 50,000 turns", sidecar[_ROUNDS // 2 - 1], "{:.0f} MB")
    yield Figure("the sidecar at most", max(sidecar), "{:.0f} MB")
