"""Receives traces over OTLP/HTTP. A batch is acknowledged only once it is stored, so a sender's retry loses nothing."""

import asyncio
import json
import logging
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from breakwatch.sources.files import BadEntry, Logged, Traces

MAX_WAITING = 8  # requests, which with their size bounds the memory
_RETRY_SECONDS = 2
_READ_SECONDS = 30
_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)  # aiohttp quotes a request that it cannot parse


class CannotStore(Exception):
    """For now. The sender is asked to try again."""


Store = Callable[[Sequence[Logged]], Sequence[str]]  # gives a reason for each call that could not be read


@asynccontextmanager
async def receiving(listener: socket.socket, store: Store, max_bytes: int) -> AsyncIterator[None]:
    """`store` is called on one thread. `max_bytes` is for a request once it is decompressed."""
    with ThreadPoolExecutor(1, "breakwatch-collect") as thread:
        application = web.Application(client_max_size=max_bytes)
        application.router.add_post("/v1/traces", _Receiver(store, thread, max_bytes).handle)
        runner = web.AppRunner(application, access_log=None, logger=_SILENT, shutdown_timeout=10)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield
        finally:
            await runner.cleanup()


class _Receiver:
    def __init__(self, store: Store, thread: ThreadPoolExecutor, max_bytes: int) -> None:
        self._store, self._thread, self._max_bytes = store, thread, max_bytes
        self._waiting = 0

    async def handle(self, request: web.Request) -> web.Response:
        kind = request.content_type
        if kind not in (_PROTOBUF, _JSON):
            return _answer(415, Status(message=f"send {_PROTOBUF} or {_JSON}"), _JSON)
        if self._waiting >= MAX_WAITING:
            return _answer(503, Status(message="breakwatch is behind"), kind)
        self._waiting += 1
        try:
            if (request.content_length or 0) > self._max_bytes:
                raise web.HTTPRequestEntityTooLarge(self._max_bytes, request.content_length or 0)
            body = await asyncio.wait_for(request.read(), _READ_SECONDS)
            reasons = await asyncio.get_running_loop().run_in_executor(self._thread, self._take, body, kind)
        except web.HTTPRequestEntityTooLarge:
            advice = "Send smaller batches, or raise --max-request-mb"
            return _answer(413, Status(message=f"the request is over {self._max_bytes >> 20} MB. {advice}"), kind)
        except (web.RequestPayloadError, TimeoutError, BadEntry) as error:
            cause = str(error) if isinstance(error, BadEntry) else "the body was cut short, or is badly compressed"
            return _answer(400, Status(message=cause), kind)
        except CannotStore:
            return _answer(503, Status(message="the store cannot be written for now"), kind)
        finally:
            self._waiting -= 1
        response = ExportTraceServiceResponse()
        if reasons:
            response.partial_success.rejected_spans, response.partial_success.error_message = len(reasons), reasons[0]
        return _answer(200, response, kind)

    def _take(self, body: bytes, kind: str) -> Sequence[str]:
        reader = Traces()
        try:
            calls = [*reader.take(_export_request(body, kind), 1), *reader.finish()]
        except RecursionError:
            raise BadEntry("the request is nested too deeply") from None
        return self._store(calls) if calls else ()


def _export_request(body: bytes, kind: str) -> dict[str, Any]:
    try:
        if kind == _PROTOBUF:
            return dict(json_format.MessageToDict(ExportTraceServiceRequest.FromString(body)))
        if isinstance(request := json.loads(body), dict):
            return request
    except (DecodeError, ValueError):
        pass
    raise BadEntry("this is not an OTLP request to export traces")


def _answer(status: int, message: Message, kind: str) -> web.Response:
    body = message.SerializeToString() if kind == _PROTOBUF else json_format.MessageToJson(message).encode()
    headers = {"Retry-After": str(_RETRY_SECONDS)} if status == 503 else None
    return web.Response(status=status, body=body, content_type=kind, headers=headers)
