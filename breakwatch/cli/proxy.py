"""`proxy`, and the proxy that `run --proxy` keeps beside its child."""

import asyncio
import importlib.util
import socket
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

from breakwatch.cli import common
from breakwatch.core import settings
from breakwatch.core.words import visible
from breakwatch.runtime.intake import intake

if TYPE_CHECKING:
    from breakwatch.sources.live.proxy import Upstream

LOOPBACK = "127.0.0.1"
_FLUSH_SECONDS = 20  # `run` reports on what has been stored

allow_host_option = click.option(
    "--allow-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="Also answer requests that are sent to this host name, or by its web pages. May be repeated.",
)


@click.command()
@click.option("--upstream", required=True, metavar="URL", help="The provider, such as https://api.anthropic.com.")
@click.option("--port", type=click.IntRange(0, 65535), default=8787, show_default=True, help="0 picks a free one.")
@click.option("--host", default=LOOPBACK, show_default=True, help="The address to listen on.")
@allow_host_option
@common.recording_options
def proxy(upstream: str, port: int, host: str, allowed_hosts: tuple[str, ...], **options: Any) -> None:
    """Relay to a provider and record: the sidecar for any language."""
    require_extra()
    from breakwatch.sources.live.proxy import DRAIN_SECONDS

    target = checked_upstream(upstream, "--upstream")
    prepare_to_record(options)
    listener = listen(host, port)
    address = address_of(host, listener)
    if urlsplit(target.url).netloc.replace("localhost", LOOPBACK) == address:
        raise common.BadInput("--upstream is the proxy's own address")
    with common.stop_signal() as stop, relaying(listener, {"": target}, DRAIN_SECONDS, (host, *allowed_hosts)):
        click.echo(visible(f"Relaying http://{address} to {target.url}. Set your client's base URL to it."), err=True)
        while not stop.wait(0.2):
            pass


def require_extra(needed_by: str = "the proxy") -> None:
    if importlib.util.find_spec("aiohttp") is None:
        raise common.BadInput(f"{needed_by} needs aiohttp. Install breakwatch with its `proxy` extra")


def checked_upstream(url: str, called: str) -> "Upstream":
    from breakwatch.sources.live.proxy import upstream_of

    try:
        return upstream_of(url)
    except ValueError as error:
        raise common.BadInput(f"{called} {error}") from None


def prepare_to_record(options: Mapping[str, Any]) -> None:
    """A mistake in an option is an error. A store that is down is not: the traffic must flow all the same."""
    from breakwatch.storage import StoreError

    chosen = common.settings_with(**options)
    try:
        if not chosen.disabled:
            common.ensure_store(chosen)
    except StoreError as error:
        click.echo(f"breakwatch: cannot record for now: {visible(str(error))}", err=True)
    settings.update({**options, "run_export": True})


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise common.BadInput(f"cannot listen on {visible(host)}:{port}: {error.strerror}") from None


def address_of(host: str, listener: socket.socket) -> str:
    return f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


@contextmanager
def relaying(
    listener: socket.socket, upstreams: Mapping[str, "Upstream"], drain: float, allowed_hosts: Iterable[str] = ()
) -> Iterator[None]:
    """On a thread of its own, which leaves this one to signals."""
    from breakwatch.sources.live.proxy import serving

    intake.get_ready()
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    threading.Thread(target=loop.run_forever, name="breakwatch-proxy", daemon=True).start()
    server = serving(listener, upstreams, intake.take, drain, allowed_hosts)
    asyncio.run_coroutine_threadsafe(stack.enter_async_context(server), loop).result()
    try:
        yield
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        intake.link.flush(_FLUSH_SECONDS)
