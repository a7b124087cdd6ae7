"""The CPU of commands that have next to nothing to do, over that of `python -c "import click"`."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import traffic
from benchmarks.measuring import Figure, children_cpu, seconds

_ROUNDS = 5


def run(folder: Path) -> Iterator[Figure]:
    log = traffic.save(traffic.interleaved([traffic.Agent()], 3), folder / "log.jsonl")
    # An installed package has its bytecode.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}

    def cpu(*arguments: str) -> float:
        line = [sys.executable, *arguments]
        start = partial(subprocess.run, line, env=environment, check=True, capture_output=True)
        start()
        return seconds(lambda: [start() for _ in range(_ROUNDS)], children_cpu)

    click = cpu("-c", "import click")
    yield Figure("--help", cpu("-m", "breakwatch", "--help") / click, "{:.1f}x", 4)
    yield Figure("import of three turns", cpu("-m", "breakwatch", "import", str(log)) / click, "{:.1f}x")
    yield Figure("why on those", cpu("-m", "breakwatch", "why") / click, "{:.1f}x")
