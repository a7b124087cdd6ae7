"""A reverse proxy that relays bytes as they come, and hands a copy of each generation request to the sidecar."""

import asyncio
import logging
import os
import re
import socket
import urllib.request
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

import aiohttp
from aiohttp import WSMsgType, http_writer, web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from breakwatch.core.addresses import base_url
from breakwatch.core.exchange import MAX_BODY_BYTES
from breakwatch.core.guard import guarded
from breakwatch.sources.admission import Admission
from breakwatch.sources.live.aiohttp_hooks import own_sessions
from breakwatch.sources.live.call import Call, Take, generation_endpoint
from breakwatch.sources.live.frames import Frames

DRAIN_SECONDS = 25  # inside the 30 that Kubernetes allows by default
_CONNECT_SECONDS = 30
_IDLE_SECONDS = 4  # shorter than a server's, or a request could go out on a connection that it is closing
_HANDSHAKE = "sec-websocket-", "content-"  # each connection makes these for itself
_TAG_PREFIX = "breakwatch."
_MAX_HEADER_BYTES = 65536
_LINE_END = re.compile("[\r\n]")
_OWN_HEADERS = frozenset(
    "connection expect host keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    "transfer-encoding upgrade".split()
)
# DSPy reads ANTHROPIC_BASE_URL as if it ended in /v1, while the SDKs add that themselves.
_MEANT = {"https://api.anthropic.com/messages": "https://api.anthropic.com/v1/messages"}
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)  # aiohttp quotes a request that it cannot parse, key and all
_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse
_UNSENDABLE_CODES = (None, 0, 1005, 1006, 1015)
_INTERNAL_ERROR = 1011


class Upstream(NamedTuple):
    url: str  # with no slash at its end
    via: str | None  # the outbound proxy that the environment names for it


def upstream_of(text: str) -> Upstream:
    """Raises ValueError, which does not quote the URL: it may hold a key."""
    checked = base_url(text)
    try:
        url = URL(checked)
    except ValueError:
        raise ValueError("is not a URL") from None
    # Not aiohttp's `trust_env`, which also adds credentials from .netrc.
    via = None if urllib.request.proxy_bypass(url.host or "") else urllib.request.getproxies().get(url.scheme)
    return Upstream(str(url).rstrip("/"), via)


@asynccontextmanager
async def serving(
    listener: socket.socket,
    upstreams: Mapping[str, Upstream],
    take: Take,
    drain: float = DRAIN_SECONDS,
    allowed_hosts: Iterable[str] = (),
) -> AsyncIterator[None]:
    """`upstreams` are by path prefix. On the way out, requests in flight get `drain` seconds to finish."""
    http_writer._serialize_headers = _head_as_received  # this process has no other use for aiohttp
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
        timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_SECONDS),
        middlewares=[_without_redirects],
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
        auto_decompress=False,
        max_line_size=_MAX_HEADER_BYTES,
        max_field_size=_MAX_HEADER_BYTES,
    ) as session:
        own_sessions.add(session)
        server = web.Server(
            _Relay(session, upstreams, take, Admission(listener, allowed_hosts)).handle,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=_SILENT,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )
        runner = web.ServerRunner(server, shutdown_timeout=drain / 2)  # aiohttp waits that long twice
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=1024).start()
            yield
        finally:
            await runner.cleanup()


async def _without_redirects(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """`ws_connect` would follow one, and the proxy calls nobody but its upstream."""
    response = await send(request)
    if "sec-websocket-key" in request.headers and 300 <= response.status < 400:
        response.close()
        raise aiohttp.WSServerHandshakeError(request.request_info, (), status=response.status)
    return response


def _head_as_received(status_line: str, headers: CIMultiDict[str]) -> bytes:
    """aiohttp reads bytes that are not UTF-8 as lone surrogates, and its own writer then leaves them out."""
    lines = [status_line, *(f"{name}: {value}" for name, value in headers.items())]
    if any(map(_LINE_END.search, lines)):
        raise ValueError("a header holds a line end")
    return "\r\n".join([*lines, "", ""]).encode("utf-8", "surrogateescape")


def _tags_of(request: web.BaseRequest) -> dict[str, str]:
    """From the W3C `baggage` entries named `breakwatch.NAME`. The header itself is relayed as it came."""
    entries = [entry for header in request.headers.getall("baggage", ()) for entry in header.split(",")]
    pairs = (entry.partition(";")[0].partition("=") for entry in entries if entry.lstrip().startswith(_TAG_PREFIX))
    return {unquote(name.strip().removeprefix(_TAG_PREFIX)): unquote(value.strip()) for name, _, value in pairs}


class _RelayedResponse(web.StreamResponse):
    """Without the headers that aiohttp would make up."""

    async def _prepare_headers(self) -> None:
        absent = [name for name in ("Content-Type", "Date", "Server") if name not in self.headers]
        await super()._prepare_headers()
        for name in absent:
            self.headers.popall(name, None)


class _Relay:
    def __init__(
        self, session: aiohttp.ClientSession, upstreams: Mapping[str, Upstream], take: Take, admission: Admission
    ) -> None:
        self._session, self._upstreams, self._take, self._admission = session, upstreams, take, admission

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        prefix = next((each for each in self._upstreams if request.raw_path.startswith(f"{each}/")), None)
        if prefix is None:
            return _refusal(404, "no upstream is set for this address. Use the proxy as a base URL, not as HTTP_PROXY.")
        if reason := self._admission.refusal(request.headers):  # the upstream cannot check Host, which is replaced
            return _refusal(403, f"{reason}.")
        upstream = self._upstreams[prefix]
        url = upstream.url + request.raw_path.removeprefix(prefix)
        url = _MEANT.get(url, url)
        if "websocket" in request.headers.get("upgrade", "").lower():
            return await self._relay_socket(request, upstream, url)
        if request.headers.get("expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0  # or aiohttp takes the response to have begun
        body: bytes | AsyncIterator[bytes] | None = _rest_of(request) if request.body_exists else None
        call = None
        if endpoint := generation_endpoint(request.method, url):
            start = await _start_of(request)
            if body is not None or not endpoint.is_retrieval:
                body = start if request.content.at_eof() else _rest_of(request, start)
            with guarded:
                offered = Call(endpoint, request.raw_headers, start)
                call = offered if self._take_from(request, offered) else None
        try:
            return await self._relay(request, upstream, url, body, call)
        except BaseException as error:
            if call:
                call.finish(error)
            raise
        finally:
            if call:
                call.finish()

    def _take_from(self, request: web.BaseRequest, call: Call) -> bool:
        is_taken = self._take(call)
        call.provenance = call.provenance._replace(origin=None, library_frame=None, tags=_tags_of(request))
        return is_taken

    async def _relay_socket(self, request: web.BaseRequest, upstream: Upstream, url: str) -> web.StreamResponse:
        if not web.WebSocketResponse().can_prepare(request):
            return _refusal(400, "this is not a WebSocket handshake.")
        offered = [each.strip() for each in request.headers.get("sec-websocket-protocol", "").split(",") if each]
        headers = [each for each in _end_to_end(request.headers) if not each[0].lower().startswith(_HANDSHAKE)]
        try:
            provider = await self._session.ws_connect(
                URL(url, encoded=True), headers=headers, protocols=offered, proxy=upstream.via, max_msg_size=0
            )
        except aiohttp.WSServerHandshakeError as error:
            # A client falls back to HTTP on 426, and retries or signs in by the other statuses.
            return _refusal(error.status if error.status >= 400 else 426, "the upstream refused the WebSocket.")
        except (aiohttp.ClientError, OSError) as error:
            return _refusal(502, f"no answer from {URL(upstream.url).origin()}: {_cause_of(error)}.")
        async with provider:
            client = web.WebSocketResponse(
                protocols=list(filter(None, [provider.protocol])), max_msg_size=0, compress=False
            )
            answered = _end_to_end(provider._response.headers)
            client.headers.extend(each for each in answered if not each[0].lower().startswith(_HANDSHAKE))
            await client.prepare(request)
            endpoint = generation_endpoint("POST", url)
            frames = endpoint and Frames(endpoint, request.raw_headers, partial(self._take_from, request))
            await _relay_socket(client, provider, frames)
            return client

    async def _relay(
        self, request: web.BaseRequest, upstream: Upstream, url: str, body: object, call: Call | None
    ) -> web.StreamResponse:
        try:
            answer = await self._session.request(
                request.method,
                URL(url, encoded=True),
                headers=_end_to_end(request.headers),
                data=body,
                allow_redirects=False,
                proxy=upstream.via,
            )
        except (aiohttp.ClientError, OSError) as error:
            if call:
                call.finish(error)
            return _refusal(502, f"no answer from {URL(upstream.url).origin()}: {_cause_of(error)}.")
        async with answer:  # leaving early closes the connection, which is how a provider learns to stop
            if call:
                call.answer(answer.status, answer.raw_headers)
            response = _RelayedResponse(status=answer.status, reason=answer.reason, headers=_end_to_end(answer.headers))
            try:
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    if call:
                        call.feed(chunk)
                    await response.write(chunk)
            except (aiohttp.ClientError, OSError):
                if request.transport:  # a response that was cut short must not look whole
                    request.transport.close()
            return response


async def _start_of(request: web.BaseRequest) -> bytes:
    """The whole body, or as much as shows that it is too large to record."""
    chunks, size = [], 0
    while size <= MAX_BODY_BYTES and (chunk := await request.content.readany()):
        chunks.append(chunk)
        size += len(chunk)
    return b"".join(chunks)


async def _rest_of(request: web.BaseRequest, start: bytes = b"") -> AsyncIterator[bytes]:
    if start:
        yield start
    async for chunk in request.content.iter_any():
        yield chunk


def _end_to_end(headers: CIMultiDictProxy[str]) -> list[tuple[str, str]]:
    own = _OWN_HEADERS | {name.strip().lower() for name in ",".join(headers.getall("connection", ())).split(",")}
    return [(name, value) for name, value in headers.items() if name.lower() not in own]


def _cause_of(error: Exception) -> str:
    """Never aiohttp's message, which may quote the URL's query."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"its certificate was refused ({getattr(error.certificate_error, 'verify_message', 'not valid')})"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name was not found"
    if isinstance(error, TimeoutError):
        return f"no connection in {_CONNECT_SECONDS} seconds"
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return "it closed the connection"
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__


def _refusal(status: int, message: str) -> web.Response:
    """In a shape that the SDKs show to their users."""
    error = {"type": "breakwatch_proxy_error", "message": f"breakwatch proxy: {message}"}
    return web.json_response({"type": "error", "error": error}, status=status)


async def _relay_socket(client: _Socket, provider: _Socket, frames: Frames | None) -> None:
    """Relays a WebSocket message for message, until either side ends."""
    pumps = [
        asyncio.create_task(_pump(client, provider, frames.sent if frames else None)),
        asyncio.create_task(_pump(provider, client, frames.received if frames else None)),
    ]
    try:
        await asyncio.wait(pumps)
    finally:
        for pump in pumps:
            pump.cancel()
        if frames:
            frames.closed()


async def _pump(source: _Socket, target: _Socket, note: Callable[[object], None] | None) -> None:
    code, reason = _INTERNAL_ERROR, ""  # a connection that broke must not look closed in good order
    with suppress(aiohttp.ClientError, OSError):
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            if note:
                note(message.data)
            await (target.send_str if message.type == WSMsgType.TEXT else target.send_bytes)(message.data)
        if message.type == WSMsgType.CLOSE:
            code, reason = 1000 if message.data in _UNSENDABLE_CODES else message.data, message.extra or ""
    await target.close(code=code, message=reason.encode())
