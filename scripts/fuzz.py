"""Fuzzes the stream, eventstream and log parsers with atheris: python -m scripts.fuzz stream|log -max_total_time=300"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["breakwatch"]):
    from tests.support import fuzzing


def main() -> None:
    target, seeds = fuzzing.TARGETS[sys.argv.pop(1)]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], target)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
