"""Sends an experiment's requests to the one upstream, and never spends more than it was allowed."""

import asyncio
import os
import time
import urllib.request
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import httpx2

from breakwatch.core.credentials import masked
from breakwatch.core.exchange import Exchange
from breakwatch.core.words import wait
from breakwatch.detector import Turn
from breakwatch.experiments.spending import Outgoing, Spend, most_for, output_price, spent_by
from breakwatch.experiments.target import Target, Unsendable
from breakwatch.providers import calling, obj, string

_OUTPUT_MARGIN = 16  # tokens that a server may count beyond its limit
_SETTLE_SECONDS = 2
_MAX_QUOTED = 300  # characters of the provider's error
_STATUSES = {
    404: "knows no such path or model",
    429: "is limiting the rate of requests, or the account has no credit",
}


class Stopped(Exception):
    """A request failed, or the next would go over the limit. The message is for the user."""


class Rejected(Stopped):
    """The endpoint will not take this request, but may take others."""


class Sender:
    """Sends requests, and stops before their total could pass `limit`.

    `on_progress` is given the seconds of each pause before it begins, and 0 after each answer.
    """

    def __init__(self, target: Target, limit: Spend, timeout: float, on_progress: Callable[[float], None]) -> None:
        self.target, self.limit, self._timeout = target, limit, timeout
        self._sent: list[Outgoing] = []
        self.is_encrypted = target.upstream.startswith("https:")
        self._on_progress = on_progress
        try:
            self._client().build_request("POST", target.upstream)
        except (ValueError, OSError, ImportError, httpx2.InvalidURL) as error:  # its text may quote a password
            names = "--upstream, HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE"
            raise Unsendable(f"no connection can be set up ({type(error).__name__}). Check {names}") from None

    def _client(self) -> httpx2.AsyncClient:
        """Only an encrypted connection goes through the environment's proxy, which could read any other."""
        return httpx2.AsyncClient(trust_env=self.is_encrypted, timeout=None, follow_redirects=False)

    def key_variable(self, dialect: str) -> str:
        names = calling.key_variables(self.target.upstream, dialect)
        return next((name for name in names if os.environ.get(name, "").strip()), names[0])

    def has_key(self, dialect: str) -> bool:
        return bool(self._key(dialect))

    def _key(self, dialect: str) -> str:
        key = os.environ.get(name := self.key_variable(dialect), "").strip()
        if not (key.isascii() and key.isprintable()):
            raise Unsendable(f"{name} holds a line end or another character that a key cannot have")
        return key

    @property
    def is_tunnelled(self) -> bool:
        has_proxy = bool(urllib.request.getproxies().keys() & {"https", "all"})
        return self.is_encrypted and has_proxy and not urllib.request.proxy_bypass(self.target.host)

    def send(self, requests: Sequence[Outgoing]) -> None:
        """Raises `Stopped` at the first failure. Nothing is tried twice, and no redirect is followed."""
        asyncio.run(self._send_in_turn(requests))

    async def _send_in_turn(self, requests: Sequence[Outgoing]) -> None:
        starts = [at for at, request in enumerate(requests) if not request.joins_previous]
        async with self._client() as client:
            started = ready = time.monotonic()
            for start, end in pairwise([*starts, len(requests)]):
                volley = requests[start:end]
                if not Spend.of([spent_by(self._sent), most_for(volley)]).is_within(self.limit):
                    raise Stopped(_too_dear(requests[:start]))
                pause = max(ready, started + volley[0].pause) - time.monotonic()
                self._on_progress(pause)
                await asyncio.sleep(pause)
                started = time.monotonic()
                sent = (self._send_one(client, request) for request in volley)
                for error in filter(None, await asyncio.gather(*sent, return_exceptions=True)):
                    raise error
                _reprice(requests[end:], volley[0])
                # A best-effort cache may not offer a new entry at once, so the next request waits a little.
                traits, took = volley[0].turn and volley[0].turn.traits, time.monotonic() - started
                is_at_once = traits and (traits.exact or traits.provider == "self-hosted")
                ready = time.monotonic() + (0 if is_at_once else min(took, _SETTLE_SECONDS))

    async def _send_one(self, client: httpx2.AsyncClient, request: Outgoing) -> None:
        sent, key = request.exchange, self._key(request.exchange.dialect)
        host = self.target.host
        headers = {**sent.request_headers, **(calling.key_header(sent.dialect, key) if key else {})}
        self._sent.append(request)
        request.spent = request.most  # a request that is cut off may still be billed
        at, started = time.time(), time.monotonic()
        try:
            async with asyncio.timeout(self._timeout):
                response = await client.post(sent.url, content=sent.request, headers=headers)
        except TimeoutError:
            raise Stopped(f"{host} gave no answer within {wait(self._timeout)}. --timeout allows more") from None
        except (httpx2.ConnectError, httpx2.ProxyError) as error:
            request.spent = Spend()
            raise Stopped(f"cannot connect to {host}: {_quoted(str(error), key)}") from None
        except httpx2.HTTPError as error:
            raise Stopped(f"the connection to {host} failed ({type(error).__name__})") from None
        if response.status_code >= 300:
            request.spent = request.most if response.status_code >= 500 else Spend()
            raise self._failure(response, sent, key)
        # The answer has next to no output, so its whole time stands for the wait for its first token.
        took = time.monotonic() - started
        answered = replace(sent, response=response.content, time=at, first_byte=took, first_token=took, duration=took)
        turn = self.target.turn_of(answered)
        if not turn or turn.reply.failed or turn.reply.is_unreadable or not (turn.reply.model or turn.usage.input):
            raise Stopped(f"the answer from {sent.url} is not a model's: {_error_in(response, key)}")
        request.exchange, request.turn = answered, turn
        self._settle(request, turn)

    def _settle(self, request: Outgoing, turn: Turn) -> None:
        """Charges what the usage shows. An answer with none stays charged at the most that it could cost."""
        size, output = turn.usage.input, request.output if turn.usage.output is None else turn.usage.output
        request.price = price = self.target.price_of(turn) or request.price
        if size:
            usd = request.bill(turn.usage.read or 0, price).usd + output * output_price(price) if price else 0
            request.spent = Spend(usd, size + output)
        self._on_progress(0)
        if output > request.output + _OUTPUT_MARGIN:
            raise Stopped(f"{self.target.host} wrote {output:,} tokens where {request.output:,} were allowed")

    def _failure(self, response: httpx2.Response, sent: Exchange, key: str) -> Stopped:
        status, variable = response.status_code, self.key_variable(sent.dialect)
        if status < 400:
            return Stopped(f"{sent.url} redirects ({status}), and no redirect is followed. Give the final --upstream")
        if status in (401, 403):  # the body may quote a part of the key
            problem = f"refused the key in {variable}" if key else f"needs a key, and {variable} is not set"
            return Stopped(f"{self.target.host} {problem} ({status})")
        problem = _STATUSES.get(status, "rejected the request" if status < 500 else "failed")
        kind = Rejected if status in (400, 404, 413, 422) else Stopped
        place = sent.url if status == 404 else self.target.host
        return kind(f"{place} {problem} ({status}): {_error_in(response, key)}")


def _reprice(unsent: Iterable[Outgoing], answered: Outgoing) -> None:
    """An answer may show that the endpoint counts more tokens than were allowed for, or serves a dearer model."""
    growth = max(1, ((answered.turn and answered.turn.usage.input) or 0) / answered.size)
    for request in unsent:
        request.size *= growth
        if request.model == answered.model:
            request.price = max(filter(None, [request.price, answered.price]), key=lambda p: p.input, default=None)


def _too_dear(sent: Sequence[Outgoing]) -> str:
    others = {request.turn.reply.model for request in sent if request.turn} - {request.model for request in sent}
    served = "".join(f", and answers as {model}" for model in sorted(filter(None, others)))
    return f"the next request could pass the limit. The endpoint counts more tokens or dollars than expected{served}"


def _error_in(response: httpx2.Response, key: str) -> str:
    try:
        error = obj(response.json()).get("error")
    except ValueError:
        error = None
    return _quoted(string(error) or string(obj(error).get("message")) or response.text, key) or "it gave no reason"


def _quoted(text: str, key: str) -> str:
    return " ".join(masked(text.replace(key, "***") if key else text).split())[:_MAX_QUOTED].rstrip(".")
