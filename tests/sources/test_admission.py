"""Whom `proxy` and `collect` answer."""

import json
import re
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest
from multidict import CIMultiDict

from breakwatch.sources.admission import Admission
from tests.cli.test_collect import collecting
from tests.support.chat import Chat
from tests.support.log import COMMAND, clock_log, stored
from tests.support.proxy import proxying
from tests.support.spans import traced

PAGE, HOST = "web pages", "Host header"
BROWSER = {"User-Agent": "Mozilla/5.0"}
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}
# The headers; then the refusal on loopback, and the refusal on a network.
CASES = [
    ({}, None, None),
    ({"Host": "LocalHost.:8787"}, None, None),
    ({"Host": "[::1]:8787"}, None, None),
    ({"Host": "host.docker.internal:8787"}, None, None),
    ({"Host": "127.0.0.1:8787", "Sec-Fetch-Mode": "cors"}, None, None),
    ({"Host": "127.0.0.1:8787", "Sec-Fetch-Site": "none", **BROWSER}, None, None),
    ({"Host": "127.0.0.1:8787", "Origin": "http://app.localhost:3000", "Sec-Fetch-Site": "cross-site"}, None, None),
    ({"Host": "mine.example", "Origin": "https://mine.example", **BROWSER}, None, None),
    ({"Host": "breakwatch.tools.svc:8787"}, HOST, None),
    ({"Host": "192.0.2.7:8787", **BROWSER}, HOST, None),
    ({"Host": "192.0.2.7:8787", "Origin": "http://192.0.2.7:8787"}, PAGE, None),
    ({"Host": "192.0.2.7:8787", "Origin": "http://192.0.2.8"}, PAGE, PAGE),
    ({"Host": "page.example:8787", **BROWSER}, HOST, HOST),
    ({"Host": "127.0.0.1.page.example", **BROWSER}, HOST, HOST),
    ({"Host": "[", **BROWSER}, HOST, HOST),
    ({"Host": "page.example:8787", "Origin": "http://page.example:8787"}, PAGE, PAGE),
    ({"Host": "localhost", "Origin": "https://localhost.page.example"}, PAGE, PAGE),
    ({"Host": "localhost", "Origin": "null"}, PAGE, PAGE),
    ({"Host": "localhost", "Origin": ""}, PAGE, PAGE),
    ({"Host": "localhost", "Sec-Fetch-Site": "cross-site"}, PAGE, PAGE),
]


@pytest.mark.parametrize(("headers", "on_loopback", "on_a_network"), CASES, ids=str)
def test_the_rule(headers, on_loopback, on_a_network):
    for address, expected in {"127.0.0.1": on_loopback, "::1": on_loopback, "0.0.0.0": on_a_network}.items():
        listener = SimpleNamespace(getsockname=lambda address=address: (address, 8787))
        reason = Admission(listener, ["Mine.example:443", ""]).refusal(CIMultiDict(headers))
        assert (reason and re.search(f"{PAGE}|{HOST}", reason)[0]) == expected


def ask(url, method, path, headers, body=None):
    with closing(HTTPConnection(url.split("/")[2])) as connection:
        connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json", **headers})
        response = connection.getresponse()
        return response.status, response.read().decode()


def assert_refuses_pages(url, path, body):
    for method, more in [("POST", {}), ("GET", {}), ("OPTIONS", {}), ("DELETE", {}), ("GET", UPGRADE)]:
        for headers, reason in [({"Origin": "https://page.example"}, PAGE), ({"Host": "page.example"}, HOST)]:
            status, said = ask(url, method, path, headers | more, body if method == "POST" else None)
            assert (status, reason in said, "--allow-host" in said) == (403, True, True)


def test_the_proxy_relays_nothing_that_it_refuses(provider):
    body = Chat().ask().body()
    with proxying(provider.url, "--allow-host", "mine.example") as proxy:
        assert_refuses_pages(proxy.url, "/v1/messages", body)
        assert ask(proxy.url, "POST", "/v1/messages", {"Host": "mine.example"}, body)[0] == 200
    assert (len(provider.received), len(stored()), proxy.said.count("answered 403")) == (1, 1, 2)


def test_collect_stores_nothing_that_it_refuses():
    with collecting("--allow-host", "mine.example") as url:
        assert_refuses_pages(url, "/v1/traces", traced(clock_log()))
        assert ask(url, "POST", "/v1/traces", {"Host": "mine.example"}, {"resourceSpans": []})[0] == 200
    assert stored() == []


def test_the_proxy_of_run_refuses_pages_too(provider, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    program = """
import os, httpx2
for headers in ({"origin": "https://page.example"}, {"host": "page.example"}, {}):
    print(httpx2.get(os.environ["ANTHROPIC_BASE_URL"] + "/v1/models", headers=headers).status_code)
"""
    command = [*COMMAND, "run", "--proxy", "--", sys.executable, "-c", program]
    assert subprocess.run(command, capture_output=True, text=True).stdout.split() == ["403", "403", "200"]
