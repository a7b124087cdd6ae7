"""What masking credentials costs, on 50 KB of text that has not been seen before."""

import json
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import traffic
from benchmarks.measuring import Figure, seconds
from breakwatch.core.credentials import masked
from breakwatch.core.exchange import Exchange
from breakwatch.core.settings import Settings
from breakwatch.runtime.pipeline import Pipeline

_REQUESTS = 200
_SIZE = 50_000


def _record(pipeline: Pipeline, texts: list[str]) -> None:
    for text in texts:
        body = json.dumps({"model": traffic.MODEL, "messages": [{"role": "user", "content": text}]}).encode()
        parsed = pipeline.parse(Exchange(url=traffic.URL, dialect="anthropic", request=body, time=time.time()))
        assert parsed is not None
        pipeline.record([parsed])


def run(folder: Path) -> Iterator[Figure]:
    kinds = {
        "source code": [traffic.text(_SIZE) for _ in range(_REQUESTS)],
        "nothing but keys": [
            "".join(f"API_KEY=sk-{request}x{line}Qm7Zp2Lw9Rt4Vb6Nk3\n" for line in range(_SIZE // 36))
            for request in range(_REQUESTS)
        ],
    }
    for name, texts in kinds.items():
        masking = seconds(partial(list, map(masked, texts)), time.process_time)
        pipeline = Pipeline(Settings(db=str(folder / f"{name}.db")))
        recording = seconds(partial(_record, pipeline, texts), time.process_time)
        pipeline.database.close()
        yield Figure(f"{name}: masking one request", masking / _REQUESTS * 1000, "{:.1f} ms")
        yield Figure(f"{name}: over all of recording it", masking / recording, "{:.0%}")
