"""Sends an experiment's requests to the one upstream, and never spends more than it was allowed."""

import asyncio
import json
import math
import os
import time
import urllib.request
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx2

from breakwatch.analysis.planning.learning import learn
from breakwatch.analysis.planning.sampling import Sample, load, traffic_of
from breakwatch.analysis.store import Store
from breakwatch.core.credentials import masked
from breakwatch.core.exchange import Exchange
from breakwatch.core.settings import MEMORY, Settings
from breakwatch.core.words import wait
from breakwatch.detector import Bill, Fit, Prompt, Turn, price_of, writes_of
from breakwatch.providers import Json, Reply, calling, obj, resending, string, writing
from breakwatch.providers.prices import Price
from breakwatch.providers.rules import Traits
from breakwatch.runtime.pipeline import Pipeline

_SIZE_MARGIN = 1.25  # over the tokens that a request is expected to have
_TOOLS_MARGIN = 700  # tokens that a provider adds to a prompt with tools. A recorded count has them already
_OUTPUT_MARGIN = 16  # tokens that a server may count beyond its limit
_OUTPUT_OVER_INPUT = 10  # for a model whose output has no price. Nearly all listed models are within it
_SETTLE_SECONDS = 2
_MAX_QUOTED = 300  # characters of the provider's error
_STATUSES = {
    404: "knows no such path or model",
    429: "is limiting the rate of requests, or the account has no credit",
}


class Unsendable(ValueError):
    """Nothing was sent. The message is for the user."""


class Stopped(Exception):
    """A request failed, or the next would go over the limit. The message is for the user."""


class Rejected(Stopped):
    """The endpoint will not take this request, but may take others."""


class Spend(NamedTuple):
    usd: float = 0  # of the requests that have a price
    tokens: float = 0

    @classmethod
    def of(cls, spends: Iterable["Spend"]) -> "Spend":
        return cls(*map(sum, zip(*spends, strict=True)))

    def times(self, factor: float) -> "Spend":
        return Spend(self.usd * factor, self.tokens * factor)

    def is_within(self, limit: "Spend") -> bool:
        return self.usd <= limit.usd + 1e-12 and self.tokens <= limit.tokens


@dataclass(eq=False, kw_only=True)
class Outgoing:
    """One request, and later what came of it."""

    exchange: Exchange
    model: str
    price: Price | None
    size: float  # the most tokens that its prompt is expected to have
    output: int
    asks_long_lifetime: bool
    is_apart: bool  # from all traffic but its own run's
    pause: float = 0  # seconds from the start of the request before
    joins_previous: bool = False  # it is sent at the same moment as the request before
    spent: Spend = Spend()
    turn: Turn | None = None  # once it has been answered

    @property
    def most(self) -> Spend:
        """If it reads nothing, writes everything, and uses all of its output."""
        if (price := self.price) is None:
            return Spend(0, self.size + self.output)
        dearest = max(price.input, price.write, price.write_long * self.asks_long_lifetime)
        return Spend(self.size * dearest + self.output * _output_price(price), self.size + self.output)

    def bill(self, read: int, price: Price) -> Bill:
        """Of its input, once it has been answered."""
        assert self.turn
        size, writes = self.turn.usage.input or self.turn.size, writes_of(Prompt.of(self.turn), read)
        return Bill(size, read, *writes, price.bill(size, read, *writes))


def _output_price(price: Price) -> float:
    return price.input * _OUTPUT_OVER_INPUT if price.output is None else price.output


class Sender:
    def __init__(self, upstream: str, rules: str | None, timeout: float) -> None:
        self.upstream, self.host, self._timeout = upstream, urlsplit(upstream).netloc.lower(), timeout
        self._settings = Settings(db=MEMORY, rules=rules)
        self._pipeline = Pipeline(self._settings)
        self.is_encrypted = upstream.startswith("https:")
        self.is_local = self.traits_of("", "").provider == "self-hosted"
        self.limit, self.spent = Spend(), Spend()
        self.on_progress: Callable[[float], None] = lambda pause: None  # after an answer, and before a pause
        try:
            self._client().build_request("POST", upstream)
        except (ValueError, OSError, ImportError, httpx2.InvalidURL) as error:  # its text may quote a password
            names = "--upstream, HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE"
            raise Unsendable(f"no connection can be set up ({type(error).__name__}). Check {names}") from None

    def _client(self) -> httpx2.AsyncClient:
        """Only an encrypted connection goes through the environment's proxy, which could read any other."""
        return httpx2.AsyncClient(trust_env=self.is_encrypted, timeout=None, follow_redirects=False)

    def traits_of(self, model: str, dialect: str) -> Traits:
        return self._pipeline.tables.rules.resolve(self.host, model, None, dialect)

    def key_variable(self, dialect: str) -> str:
        names = calling.key_variables(self.upstream, dialect)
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
        return self.is_encrypted and has_proxy and not urllib.request.proxy_bypass(self.host)

    def outgoing(
        self, request: Json, dialect: str, model: str, run_id: str, like: Prompt | None, headers: Mapping[str, str]
    ) -> Outgoing:
        """`like` is the stored prompt that the request was made from. Raises `Unsendable`."""
        if hindrance := resending.hindrance_in(request, model):
            raise Unsendable(hindrance)
        traits = like.turn.traits if like else self.traits_of(model, dialect)
        is_apart = resending.tag_for_run(request, dialect, run_id)
        request |= {} if dialect == "gemini" else {"model": model}
        request = resending.unstored(request) if dialect == "openai-responses" else request
        is_warm_up = bool(like and like.is_added)
        request, output = writing.with_least_output(request, dialect, traits.provider, is_warm_up=is_warm_up)
        exchange = Exchange(
            url=calling.url_of(self.upstream, dialect, model),
            dialect=dialect,
            request=json.dumps(request).encode(),
            request_headers=calling.headers_for(dialect, headers, run_id),
            is_experiment=True,
        )
        turn = self._turn_of(exchange)
        if like:  # a deployment's name has no price, and the recorded answer names the model behind it
            turn = turn.but(traits=traits, reply=Reply(model=like.turn.reply.model))
        size = math.ceil(max(turn.size, like.size if like else 0) * _SIZE_MARGIN)
        size += _TOOLS_MARGIN * ("tools" in request and not (like and like.turn.usage.input))
        return Outgoing(
            exchange=exchange,
            model=model,
            price=self._price_of(turn.but(scale=size / turn.size)),
            size=size,
            output=output,
            asks_long_lifetime=any(mark.lifetime > traits.lifetime for mark in turn.layout.breakpoints),
            is_apart=is_apart,
        )

    def _price_of(self, turn: Turn) -> Price | None:
        return price_of(turn, self._pipeline.tables.prices, time.time())

    def _turn_of(self, exchange: Exchange) -> Turn:
        if (parsed := self._pipeline.parse(exchange)) is None:
            raise Stopped(f"the answer from {exchange.url} is not a model's. Check --upstream")
        return parsed.turn

    def send(self, requests: Sequence[Outgoing]) -> None:
        """Raises `Stopped` at the first failure. Nothing is tried twice, and no redirect is followed."""
        asyncio.run(self._send_in_turn(requests))

    async def _send_in_turn(self, requests: Sequence[Outgoing]) -> None:
        starts = [at for at, request in enumerate(requests) if not request.joins_previous]
        async with self._client() as client:
            started = ready = time.monotonic()
            for start, end in pairwise([*starts, len(requests)]):
                volley = requests[start:end]
                if not Spend.of([self.spent, *(request.most for request in volley)]).is_within(self.limit):
                    raise Stopped(_too_dear(requests[:start]))
                pause = max(ready, started + volley[0].pause) - time.monotonic()
                self.on_progress(pause)
                await asyncio.sleep(pause)
                started = time.monotonic()
                sent = (self._send_one(client, request) for request in volley)
                for error in filter(None, await asyncio.gather(*sent, return_exceptions=True)):
                    raise error
                _correct(requests[end:], volley[0])
                # A hosted cache that is best effort may take a moment to offer an entry, and a slow host longer.
                traits, took = volley[0].turn and volley[0].turn.traits, time.monotonic() - started
                is_at_once = traits and (traits.exact or traits.provider == "self-hosted")
                ready = time.monotonic() + (0 if is_at_once else min(took, _SETTLE_SECONDS))

    async def _send_one(self, client: httpx2.AsyncClient, request: Outgoing) -> None:
        sent, key = request.exchange, self._key(request.exchange.dialect)
        headers = {**sent.request_headers, **(calling.key_header(sent.dialect, key) if key else {})}
        self._charge(request, request.most)  # a request that is cut off may still be billed
        at, started = time.time(), time.monotonic()
        try:
            async with asyncio.timeout(self._timeout):
                response = await client.post(sent.url, content=sent.request, headers=headers)
        except TimeoutError:
            raise Stopped(f"{self.host} gave no answer within {wait(self._timeout)}. --timeout allows more") from None
        except (httpx2.ConnectError, httpx2.ProxyError) as error:
            self._charge(request, Spend())
            raise Stopped(f"cannot connect to {self.host}: {_quoted(str(error), key)}") from None
        except httpx2.HTTPError as error:
            raise Stopped(f"the connection to {self.host} failed ({type(error).__name__})") from None
        if response.status_code >= 300:
            self._charge(request, request.most if response.status_code >= 500 else Spend())
            raise self._failure(response, sent, key)
        # The answer is next to nothing, so its end is as good as its first token.
        took = time.monotonic() - started
        answered = replace(sent, response=response.content, time=at, first_byte=took, first_token=took, duration=took)
        turn = self._turn_of(answered)
        if turn.reply.failed or turn.reply.is_unreadable or not (turn.reply.model or turn.usage.input):
            raise Stopped(f"the answer from {sent.url} is not a model's: {_error_in(response, key)}")
        request.exchange, request.turn = answered, turn
        self._settle(request, turn)

    def _settle(self, request: Outgoing, turn: Turn) -> None:
        """Charges what the usage shows. An answer with none stays charged at the most that it could cost."""
        size, output = turn.usage.input, request.output if turn.usage.output is None else turn.usage.output
        request.price = price = self._price_of(turn) or request.price
        if size:
            usd = request.bill(turn.usage.read or 0, price).usd + output * _output_price(price) if price else 0
            self._charge(request, Spend(usd, size + output))
        self.on_progress(0)
        if output > request.output + _OUTPUT_MARGIN:
            raise Stopped(f"{self.host} wrote {output:,} tokens where {request.output:,} were allowed")

    def _charge(self, request: Outgoing, spend: Spend) -> None:
        self.spent, request.spent = Spend.of([self.spent, request.spent.times(-1), spend]), spend

    def _failure(self, response: httpx2.Response, sent: Exchange, key: str) -> Stopped:
        status, variable = response.status_code, self.key_variable(sent.dialect)
        if status < 400:
            return Stopped(f"{sent.url} redirects ({status}), and no redirect is followed. Give the final --upstream")
        if status in (401, 403):  # the body may quote a part of the key
            problem = f"refused the key in {variable}" if key else f"needs a key, and {variable} is not set"
            return Stopped(f"{self.host} {problem} ({status})")
        problem = _STATUSES.get(status, "rejected the request" if status < 500 else "failed")
        kind = Rejected if status in (400, 404, 413, 422) else Stopped
        return kind(f"{sent.url if status == 404 else self.host} {problem} ({status}): {_error_in(response, key)}")

    def fits_of(self, requests: Iterable[Outgoing]) -> tuple[list[Fit], dict[int, Outgoing]]:
        """Fits the answered requests, in a store in memory. It also gives them by their turn in that store."""
        pipeline, answered = Pipeline(self._settings), [request for request in requests if request.turn]
        parsed = [found for request in answered if (found := pipeline.parse(request.exchange))]
        verdicts = zip(pipeline.record(parsed), answered, strict=True)
        turns = {verdict.turn: request for verdict, request in verdicts if verdict and verdict.turn}
        store = Store(pipeline.database, pipeline.tables)
        sample = Sample([], load(store, turns))
        traffics = [traffic_of(store, sample.turns)] if sample.turns else []
        return learn(store, {}, [sample], traffics, lambda done, total: None), turns


def _correct(unsent: Iterable[Outgoing], answered: Outgoing) -> None:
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


def new_run_id() -> str:
    return os.urandom(4).hex()
