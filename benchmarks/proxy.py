"""The proxy against a bare aiohttp relay, each in a process of its own, before an upstream that answers at once."""

import asyncio
import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import aiohttp
from aiohttp import web

from benchmarks.measuring import SPAWN, Figure
from benchmarks.store import command
from benchmarks.traffic import Agent

_REQUESTS, _STREAMS = 300, 200


def _events(name: str) -> list[bytes]:
    start = {"type": "message_start", "message": {"id": name, "content": [], "usage": {"input_tokens": 9}}}
    events = [start, *({"type": "ping", "of": name, "number": number} for number in range(20))]
    return [f"data: {json.dumps(event)}\n\n".encode() for event in events]


def _serve(listener: socket.socket, upstream: str | None) -> None:
    async def answer(request: web.Request) -> web.StreamResponse:
        await request.read()
        await (response := web.StreamResponse(headers={"content-type": "text/event-stream"})).prepare(request)
        for at, event in enumerate(_events(request.query["name"])):
            await response.write(event)
            if at == 0 and "together" in request.query:
                await everyone.wait()
            await asyncio.sleep(0)
        return response

    async def relay(request: web.Request) -> web.StreamResponse:
        async with session.post(f"{upstream}{request.raw_path}", data=await request.read()) as reply:
            await (response := web.StreamResponse(status=reply.status)).prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
            return response

    async def application() -> web.Application:
        nonlocal session
        session, app = aiohttp.ClientSession(), web.Application(client_max_size=2**24)
        app.router.add_post("/v1/messages", relay if upstream else answer)
        return app

    everyone, session = asyncio.Barrier(_STREAMS), None
    web.run_app(application(), sock=listener, print=None, backlog=1024)


async def _client(bare: str, ours: str) -> tuple[float, float, int]:
    async def post(url: str, body: bytes, **query: str) -> tuple[float, bool]:
        start = time.perf_counter()
        async with session.post(f"{url}/v1/messages", params=query, data=body) as response:
            first, took = await response.content.readany(), time.perf_counter() - start
            return took, first + await response.read() == b"".join(_events(query["name"]))

    agent, times = Agent().grow_to(400_000), {bare: [], ours: []}
    agent.result_bytes = 50
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for number in range(_REQUESTS):
            agent.advance(agent.reply())
            body = json.dumps(agent.request()).encode()
            for url in times:
                times[url].append((await post(url, body, name=f"one{number}"))[0])
                await asyncio.sleep(0.02)
        bodies = [json.dumps(Agent().request()).encode() for _ in range(_STREAMS)]
        streams = [post(ours, body, name=f"many{number}", together="1") for number, body in enumerate(bodies)]
        intact = sum(is_intact for _, is_intact in await asyncio.gather(*streams))
    return median(times[bare]), median(times[ours]), intact


def run(folder: Path) -> Iterator[Figure]:
    with ExitStack() as stack:

        def started(upstream: str | None) -> str:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            (server := SPAWN.Process(target=_serve, args=(listener, upstream))).start()
            stack.callback(server.kill)
            return f"http://127.0.0.1:{listener.getsockname()[1]}"

        upstream = started(None)
        line = [sys.executable, "-m", "breakwatch", "proxy", "--upstream", upstream, "--port", "0"]
        proxy = stack.enter_context(subprocess.Popen(line, stderr=subprocess.PIPE, text=True))
        stack.callback(proxy.terminate)
        bare, ours, intact = asyncio.run(_client(started(upstream), re.search(r"http\S+", proxy.stderr.readline())[0]))
    yield Figure("median time to first byte of the bare relay, at 400 KB", bare * 1000, "{:.1f} ms")
    yield Figure("the proxy's over that", ours / bare, at_most=1.5)
    yield Figure("streams open at once that arrived unaltered", intact, "{:.0f}", at_least=_STREAMS)
    yield Figure("of those, recorded", command("info")[0]["turns"] - _REQUESTS, "{:.0f}", at_least=_STREAMS)
