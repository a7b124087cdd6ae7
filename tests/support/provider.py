"""A provider on loopback that speaks every dialect, has a cache, and misbehaves on request."""

import gzip
import json
import re
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

from tests.support import replies
from tests.support.cache import BillingCache, Cache, Refused


class Received(NamedTuple):
    method: str
    path: str
    headers: list
    body: bytes


class Loopback(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *args):
        pass

    def receive(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.headers.get("transfer-encoding") == "chunked":
            while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
                body += chunk
        self.server.received.append(Received(self.command, self.path, self.headers.items(), body))
        return body

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"content-type": "application/json", "content-length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class Provider(Loopback):
    def __init__(self):
        super().__init__(_Generating)
        self.gzip = False
        self.failures = deque()  # (status, headers) for the next requests
        self.holds = deque()  # the next streams pause after their first chunk, until the event is set
        self.cuts = deque()  # the next streams end abruptly after this many chunks
        self.left = threading.Event()  # a client went away in mid-stream
        self.usages, self.sent = [], []
        self.cache, self.lock = Cache(), threading.Lock()

    def hold_next_stream(self):
        self.holds.append(release := threading.Event())
        return release


def _itemise_writes(counts, model, written):
    if "claude" in model:
        counts["cache_creation"] = {f"ephemeral_{ttl}_input_tokens": written.get(ttl, 0) for ttl in ("5m", "1h")}
    else:
        details = counts.get("input_tokens_details") or counts["prompt_tokens_details"]
        details["cache_write_tokens"] = sum(written.values())


class _Generating(Handler):
    def do_GET(self):
        self.receive()
        self.answer(200, b'{"object": "list", "data": []}')

    def do_POST(self):
        raw, server = self.receive(), self.server
        if server.failures:
            status, headers = server.failures.popleft()
            return self.answer(status, b'{"error": {"message": "no"}}', {"retry-after-ms": "1", **headers})
        try:
            body = json.loads(raw)
        except (ValueError, RecursionError):
            return self.answer(400, b'{"error": {"message": "not JSON"}}')
        if "count_tokens" in self.path:
            return self.answer(200, b'{"input_tokens": 7}')
        model = body.get("model") or re.search(r"/models?/([^/:]+)", unquote(self.path))[1]
        try:
            with server.lock:
                server.usages.append(usage := server.cache.use(model, body))
                number = len(server.usages)
        except Refused as error:
            return self.answer(400, json.dumps({"error": {"message": str(error)}}).encode())
        text = f"This is answer number {number}."
        reply = replies.whole(replies.shape_of(self.path), number, model, text, usage)
        if isinstance(server.cache, BillingCache):
            _itemise_writes(reply["usage"], model, server.cache.receipts[number - 1].written)
        if body.get("stream") or "stream" in self.path:
            return self._stream(*replies.streamed(self.path, reply, text))
        server.sent.append(data := json.dumps(reply).encode())
        return self.answer(200, *((gzip.compress(data), {"content-encoding": "gzip"}) if server.gzip else (data,)))

    def _stream(self, kind, chunks):
        server = self.server
        release = server.holds.popleft() if server.holds else None
        cut = server.cuts.popleft() if server.cuts else None
        server.sent.append(b"".join(chunks))
        self.send_response(200)
        self.send_header("content-type", kind)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for chunk in [*chunks, b""][:cut]:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            if release and not self._stays_until(release):
                return server.left.set()
        self.close_connection = cut is not None
        return None

    def _stays_until(self, release):
        self.connection.settimeout(0.01)
        while not release.is_set():
            with suppress(TimeoutError):
                if not self.connection.recv(1):
                    return False
        self.connection.settimeout(None)
        return True
