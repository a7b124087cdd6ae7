"""Relays a WebSocket through the proxy, message for message."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import aiohttp
from aiohttp import WSMsgType, web

from breakwatch.sources.live.frames import Frames

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse
_UNSENDABLE_CODES = (None, 0, 1005, 1006, 1015)
_INTERNAL_ERROR = 1011


async def relay(client: _Socket, provider: _Socket, frames: Frames | None) -> None:
    """Until either side ends."""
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
