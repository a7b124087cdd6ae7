"""A service that `released` runs in each checkout: python -m benchmarks.live URL SHAPE RATE TURNS STORE

It prints breakwatch's CPU for a turn. It is copied into the release, so it may use only what both checkouts have.
"""

import gc
import json
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

import anthropic
import httpx2

import breakwatch
from benchmarks.measuring import background_cpu, seconds
from benchmarks.store import command
from benchmarks.traffic import Agent

_CONVERSATIONS = 20
_WARM_UP = 2 * _CONVERSATIONS


@contextmanager
def provider(services: int) -> Iterator[str]:
    """Its URL. It answers all services together, so that they keep in step."""
    together = threading.Barrier(services, timeout=120)

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["content-length"]))
            reply = self.headers["x-reply"].encode()
            together.wait()
            self.send_response_only(200)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _cpu_for_a_turn(url: str, shape: str, rate: int, turns: int, store: str) -> float:
    """The background CPU, and what a wrapped call takes on the caller's thread beyond the same call unwrapped."""
    breakwatch.configure(db=store)
    bare, wrapped = (
        anthropic.Anthropic(base_url=url, api_key="dummy", max_retries=0, http_client=httpx2.Client(trust_env=False))
        for _ in range(2)
    )
    bare._client.send = bare._client.send  # bound now, since `wrap` may hook the class
    breakwatch.wrap(wrapped)
    agents = [Agent(shape).grow_to(30_000) for _ in range(_CONVERSATIONS)]

    def send(count: int) -> float:
        start, added = time.monotonic(), []
        for number in range(count):
            agent = agents[number % _CONVERSATIONS]
            reply = agent.reply()
            request = {**agent.request(), "extra_headers": {"x-reply": json.dumps(reply)}}
            # The second call of a pair finds the processor's caches warm, so the two take turns at going first.
            clients = [wrapped, bare] if number % 2 else [bare, wrapped]
            time.sleep(max(0, start + number / rate - time.monotonic()))
            cpu = {client: seconds(partial(client.messages.create, **request), time.thread_time) for client in clients}
            added.append(cpu[wrapped] - cpu[bare])
            agent.advance(reply)
        assert breakwatch.flush(600)
        return (median(added[::2]) + median(added[1::2])) / 2

    send(_WARM_UP)
    gc.freeze()  # or one collection of the libraries' objects would be charged to whichever thread set it off
    before = background_cpu()
    on_caller = send(turns)
    in_background = (background_cpu() - before) / turns
    assert command("info", "--db", store)[0]["turns"] == _WARM_UP + turns
    return on_caller + in_background


if __name__ == "__main__":
    assert Path(breakwatch.__file__).is_relative_to(Path.cwd())
    url, shape, rate, turns, store = sys.argv[1:]
    print(_cpu_for_a_turn(url, shape, int(rate), int(turns), store))
