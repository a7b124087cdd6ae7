import gzip
import http.client
import json
import shutil
import socket
import subprocess
import time
from contextlib import closing

import httpx2
import pytest

from tests.support.chat import Chat
from tests.support.collector import attributes
from tests.support.hosts import billed, claude, converse, figures
from tests.support.log import CLOCK, COMMAND, blame, run, statuses, stored, tick
from tests.support.proxy import proxying

BODY = Chat().ask().body()
STREAMED = {**BODY, "stream": True}


def connect(proxy):
    return proxy.closed_with_it(closing(http.client.HTTPConnection(proxy.url.removeprefix("http://"))))


def test_an_sdk_is_recorded_through_it(provider):
    with proxying(provider.url) as proxy:
        assert proxy.url.startswith("http://127.0.0.1:")
        converse(claude(proxy), 3, tick)
    assert (figures(stored()), blame(stored()[-1])) == (billed(provider), [CLOCK])


def test_bytes_and_headers_pass_unchanged(provider):
    provider.gzip, body = True, json.dumps(BODY, indent=3).encode() + b"\r\n"
    headers = {"X-Api-Key": "dummy", "Accept-Encoding": "gzip", "anthropic-beta": "b, a"}
    with proxying(provider.url + "/base") as proxy:
        (connection := connect(proxy)).request("POST", "/v1/messages?a=%2F+b&a", body, headers)
        response = connection.getresponse()
        assert (gzip.decompress(response.read()), response.headers["content-encoding"]) == (provider.sent[0], "gzip")
    [received] = provider.received
    assert (received.path, received.body) == ("/base/v1/messages?a=%2F+b&a", body)
    assert dict(received.headers) == {**headers, "Content-Length": str(len(body)), "Host": provider.url[7:]}
    assert figures(stored()) == billed(provider)


def test_a_stream_is_not_buffered_and_leaving_cancels_it_upstream(provider):
    provider.hold_next_stream()
    with proxying(provider.url) as proxy:
        with httpx2.stream("POST", f"{proxy.url}/v1/messages", json=STREAMED) as response:
            assert b"message_start" in next(response.iter_raw())
        assert provider.left.wait(30)
    assert figures(stored()) == billed(provider)


def test_errors_redirects_and_cut_streams_are_passed_on(provider):
    provider.failures += [(429, {"retry-after": "7"}), (307, {"location": f"{provider.url}/elsewhere"})]
    provider.cuts.append(2)
    with proxying(provider.url) as proxy:
        limited, moved = (httpx2.post(f"{proxy.url}/v1/messages", json=BODY) for _ in range(2))
        with pytest.raises(httpx2.RemoteProtocolError):
            httpx2.post(f"{proxy.url}/v1/messages", json=STREAMED)
    assert (limited.status_code, limited.headers["retry-after"], moved.status_code) == (429, "7", 307)
    assert [each.path for each in provider.received] == ["/v1/messages"] * 3
    assert statuses(stored()) == ["failed", "failed", "cold"]


def test_it_forwards_to_its_upstream_only(provider):
    with proxying(provider.url) as proxy:
        answers = []
        for target, headers in [
            ("/v1/responses", {"Connection": "Upgrade", "Upgrade": "websocket"}),
            (f"{provider.url}/v1/models", {}),
            ("/v1/models", {"Host": "127.0.0.1:9"}),
        ]:
            (connection := connect(proxy)).request("GET", target, headers=headers)
            answers.append(connection.getresponse().status)
    assert (answers, len(provider.received)) == ([400, 404, 200], 1)


def test_an_unreachable_upstream_gives_a_502_that_names_the_cause():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with proxying(f"http://127.0.0.1:{unheard.getsockname()[1]}") as proxy:
            response = httpx2.post(f"{proxy.url}/v1/messages?key=planted", json=BODY)
    assert (response.status_code, statuses(stored())) == (502, ["failed"])
    assert "Connection refused" in response.text
    assert "planted" not in response.text + proxy.said


def test_it_relays_when_recording_fails(provider, db):
    db.write_text("not a database " * 100)
    with proxying(provider.url) as proxy:
        assert converse(claude(proxy), 2).messages[-1] == "This is answer number 2."


def test_sigterm_drains(provider):
    release = provider.hold_next_stream()
    with proxying(provider.url) as proxy, httpx2.stream("POST", f"{proxy.url}/v1/messages", json=STREAMED) as response:
        first = next(chunks := response.iter_raw())
        proxy.terminate()
        proxy.is_stopping = True
        with pytest.raises(httpx2.TransportError):
            while httpx2.get(f"{proxy.url}/v1/models"):
                time.sleep(0.02)
        release.set()
        assert first + b"".join(chunks) == provider.sent[0]
    assert statuses(stored()) == ["cold"]


def test_spans_join_the_callers_trace(provider, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    with proxying(provider.url) as proxy:
        httpx2.post(f"{proxy.url}/v1/messages", json=BODY, headers={"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"})
    [span] = collector.spans()
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == ("ab" * 16, "cd" * 8)
    assert attributes(span)["breakwatch.status"] == "cold"


@pytest.mark.parametrize("upstream", ["127.0.0.1", "ftp://127.0.0.1", "http://me:planted@127.0.0.1"])
def test_a_bad_upstream_is_named_and_not_quoted(upstream):
    said = run("proxy", "--upstream", upstream, status=2).stderr
    assert "--upstream" in said
    assert "planted" not in said


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_a_node_client_under_run(provider, monkeypatch):
    script = """
const body = JSON.parse(process.argv[1]), rules = body.system[0].text;
for (const second of [1, 2]) {
  body.system[0].text = rules.replace("## Environment", `## Environment\\nTime: 2026-11-03 09:00:0${second}`);
  const url = `${process.env.ANTHROPIC_BASE_URL}/v1/messages`;
  const response = await fetch(url, {method: "POST", body: JSON.stringify(body)});
  const {content} = await response.json();
  console.log(content[0].text);
  body.messages.push({role: "assistant", content}, body.messages[0]);
}"""
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    command = [*COMMAND, "run", "--proxy", "--", "node", "--input-type=module", "-e", script, json.dumps(BODY)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "This is answer number 1.\nThis is answer number 2.\n"
    assert "A timestamp in system > Environment" in done.stderr


def test_header_bytes_pass_as_they_are_and_none_is_added():
    head = b"HTTP/1.1 200 Tr\xe8s bien\r\nX-Name: caf\xe9 \xc3\xa9\r\nContent-Length: 2\r\n\r\n"
    request = b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\nX-Name: \xff\xfe \xc3\xa9\r\n\r\n"
    with (
        socket.create_server(("127.0.0.1", 0)) as upstream,
        proxying(f"http://127.0.0.1:{upstream.getsockname()[1]}") as proxy,
        socket.create_connection(("127.0.0.1", int(proxy.url.rpartition(":")[2]))) as client,
    ):
        client.sendall(request)
        with upstream.accept()[0] as connection, client.makefile("rb") as answer:
            assert connection.recv(65536).endswith(b"\r\nX-Name: \xff\xfe \xc3\xa9\r\n\r\n")
            connection.sendall(head + b"{}")
            assert answer.read(len(head) + 2) == head + b"{}"


def test_tags_come_from_baggage_which_passes_unchanged(provider):
    baggage = "user=7, breakwatch.tenant = acme%20ltd;private,breakwatch.workload=grader"
    with proxying(provider.url) as proxy:
        claude(proxy).messages.create(**BODY, extra_headers={"baggage": baggage})
    assert dict(provider.received[0].headers)["baggage"] == baggage
    assert (stored()[0]["tags"], stored()[0]["origin"]) == ({"tenant": "acme ltd", "workload": "grader"}, None)
