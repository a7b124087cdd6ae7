"""requests, urllib3 and aiohttp, used directly."""

import asyncio
import gzip
import io
import json
import urllib.request
from collections import UserDict

import aiohttp
import httpx
import pytest
import requests
import urllib3
from aiohttp import web
from aiohttp.test_utils import TestServer

import breakwatch
from tests.support.chat import Chat
from tests.support.hosts import billed, figures, recorded
from tests.support.log import python, statuses

PATH = "/v1/messages"


def body(**more):
    return {**Chat().ask().body(), **more}


def by_requests(read, **options):
    def post(url, sent, prepare):
        with prepare(requests.Session()) as session, session.post(url + PATH, json=sent, **options) as response:
            return read(response)

    return post


def by_urllib3(read, **options):
    def post(url, sent, prepare):
        with urllib3.PoolManager() as pool:
            return read(pool.request("POST", url + PATH, body=json.dumps(sent), **options))

    return post


def by_aiohttp(read, **options):
    async def post(url, sent, prepare):
        async with prepare(aiohttp.ClientSession(url)) as session, session.post(PATH, json=sent, **options) as response:
            return await read(response)

    return lambda *args: asyncio.run(post(*args))


async def joined(chunks):
    return b"".join([each async for each in chunks])


async def in_two_ways(response):
    assert isinstance(response.content, aiohttp.StreamReader)
    return await anext(response.content.iter_chunked(5)) + await response.content.readany() + await response.read()


CLIENTS = {
    "requests": by_requests(lambda response: response.content),
    "requests_chunks": by_requests(lambda response: b"".join(response.iter_content(7)), stream=True),
    "requests_raw": by_requests(lambda response: response.raw.read(), stream=True),
    "urllib3": by_urllib3(lambda response: response.data),
    "urllib3_file": by_urllib3(lambda response: io.BufferedReader(response).read(), preload_content=False),
    "urllib3_lines": by_urllib3(b"".join, preload_content=False),
    "aiohttp": by_aiohttp(lambda response: response.read()),
    "aiohttp_encoded": by_aiohttp(lambda response: response.read(), auto_decompress=False),
    "aiohttp_lines": by_aiohttp(lambda response: joined(response.content)),
    "aiohttp_mixed": by_aiohttp(in_two_ways),
}
WAYS = [(name, how) for name in CLIENTS for how in ("install", "wrap", "both") if how == "install" or "3" not in name]


@pytest.mark.parametrize("reply", ["gzip", "stream"])
@pytest.mark.parametrize(("name", "how"), WAYS)
def test_a_call_is_unchanged_and_recorded_once(provider, name, how, reply):
    provider.gzip, sent = reply == "gzip", body(stream=reply == "stream")
    CLIENTS[name](provider.url, sent, lambda client: client)
    if how != "wrap":
        breakwatch.install()
    got = CLIENTS[name](provider.url, sent, (lambda client: client) if how == "install" else breakwatch.wrap)
    assert (gzip.decompress(got) if provider.gzip and name.endswith(("raw", "encoded")) else got) == provider.sent[1]
    assert provider.received[0] == provider.received[1]
    assert figures(recorded()) == billed(provider)[1:]


@pytest.mark.parametrize(
    "post",
    [
        by_requests(lambda response: next(response.iter_content(None)), stream=True),
        by_aiohttp(lambda response: response.content.readany()),
    ],
)
def test_a_stream_is_not_read_ahead_and_may_be_left(provider, post):
    breakwatch.install()
    provider.hold_next_stream()
    assert b"message_start" in post(provider.url, body(stream=True), lambda client: client)
    assert provider.left.wait(5)
    assert len(recorded()) == 1


def test_an_error_status_that_aiohttp_raises_reaches_the_host(provider):
    provider.failures.append((429, {}))
    with pytest.raises(aiohttp.ClientResponseError, match="429"):
        by_aiohttp(None, raise_for_status=True)(provider.url, body(), breakwatch.wrap)
    assert statuses(recorded()) == ["failed"]


def test_uninstall_takes_the_hooks_off():
    """In a process of its own, because the hooks stay on a class once a client of it has been wrapped."""
    python("""
import aiohttp, breakwatch, httpx2, requests, urllib3
def methods():
    return httpx2.Client.send, requests.Session.send, urllib3.HTTPConnectionPool.urlopen, aiohttp.ClientSession._request
before = methods()
breakwatch.install()
assert not set(before) & set(methods())
breakwatch.uninstall()
assert methods() == before
""")


@pytest.mark.parametrize("how", ["wrap", "install"])
@pytest.mark.parametrize("compress", [None, "deflate"])
def test_aiohttp_runs_the_hosts_code_and_reads_its_iterators_once(how, compress):
    calls, received = [], []

    def serialise(value):
        calls.append("serialise")
        return json.dumps(value, default=list)

    class Headers:
        def __iter__(self):
            calls.append("headers")
            return iter([("anthropic-beta", "one")])

    async def answer(request):
        received.append((await request.json(), request.headers["anthropic-beta"], request.query_string))
        usage = {"input_tokens": 1234, "cache_read_input_tokens": 0, "output_tokens": 1}
        return web.json_response({"id": "msg_1", "content": [], "usage": usage})

    async def post(watch):
        (application := web.Application()).router.add_post(PATH, answer)
        sent = body(messages=iter(body()["messages"]))
        async with TestServer(application) as server, watch(aiohttp.ClientSession(json_serialize=serialise)) as session:
            options = {"json": sent, "headers": Headers(), "params": {"a": "b"}, "compress": compress}
            async with session.post(server.make_url(PATH), **options) as response:
                await response.read()

    asyncio.run(post(lambda session: session))
    bare_calls = calls.copy()
    calls.clear()
    asyncio.run(post(breakwatch.wrap if how == "wrap" else lambda session: breakwatch.install() or session))
    assert (calls, calls.count("serialise")) == (bare_calls, 1)
    assert received == [(body(), "one", "a=b")] * 2
    assert figures(recorded()) == [(1234, 0)]


def test_urllib3_reads_the_hosts_mapping_no_more_often(provider):
    class Headers(UserDict):
        reads = 0

        def __iter__(self):
            self.reads += 1
            return super().__iter__()

    bare, watched = Headers(a="b"), Headers(a="b")
    with urllib3.connection_from_url(provider.url) as pool:
        pool.urlopen("POST", PATH, json.dumps(body()), bare)
        breakwatch.install()
        pool.urlopen("POST", PATH, json.dumps(body()), watched)
    assert (watched.reads, figures(recorded())) == (bare.reads, billed(provider)[1:])


def test_install_warns_once_of_a_client_that_it_cannot_record(provider, caplog):
    breakwatch.install()
    requests.post(provider.url + PATH, json=body())
    assert caplog.messages == []
    for _ in range(2):
        urllib.request.urlopen(provider.url + PATH, json.dumps(body()).encode()).close()
    [warning] = caplog.messages
    assert "urllib or http.client are not recorded" in warning


def test_httpx_over_another_hooked_library_is_recorded_once(provider):
    def through_requests(request):
        return httpx.Response(200, content=requests.post(str(request.url), data=request.content).content)

    breakwatch.install()
    httpx.Client(transport=httpx.MockTransport(through_requests)).post(provider.url + PATH, json=body())
    assert figures(recorded()) == billed(provider)
