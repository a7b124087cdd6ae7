"""The endpoint that is tested. This module writes its requests, and reads and fits its answers, but calls nobody."""

import json
import math
import os
import time
from collections.abc import Iterable, Mapping

from breakwatch.analysis.planning.learning import learn
from breakwatch.analysis.planning.sampling import Sample, load, traffic_of
from breakwatch.analysis.store import Store
from breakwatch.core.exchange import Exchange
from breakwatch.core.settings import MEMORY, Settings
from breakwatch.detector import Fit, Prompt, Turn, price_of
from breakwatch.experiments.spending import Outgoing
from breakwatch.providers import Json, Reply, calling, host_of, resending, writing
from breakwatch.providers.prices import Price
from breakwatch.providers.rules import Traits
from breakwatch.runtime.pipeline import Pipeline

_SIZE_MARGIN = 1.25  # over the tokens that a request is expected to have
_TOOLS_MARGIN = 700  # tokens that a provider adds to a prompt with tools. A recorded count has them already


class Unsendable(ValueError):
    """Nothing was sent. The message is for the user."""


class Target:
    def __init__(self, upstream: str, rules: str | None) -> None:
        self.upstream, self.host = upstream, host_of(upstream)
        self._settings = Settings(db=MEMORY, rules=rules)
        self._pipeline = Pipeline(self._settings)
        self.is_local = self.traits_of("", "").provider == "self-hosted"

    def traits_of(self, model: str, dialect: str) -> Traits:
        return self._pipeline.tables.rules.resolve(self.host, model, None, dialect)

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
            url=calling.request_url(self.upstream, dialect, model),
            dialect=dialect,
            request=json.dumps(request).encode(),
            request_headers=calling.headers_for(dialect, headers, run_id),
            is_experiment=True,
        )
        if (turn := self.turn_of(exchange)) is None:
            raise Unsendable("the request asks for no text")
        if like:  # a deployment's name has no price, and the recorded answer names the model behind it
            turn = turn.but(traits=traits, reply=Reply(model=like.turn.reply.model))
        size = math.ceil(max(turn.size, like.size if like else 0) * _SIZE_MARGIN)
        size += _TOOLS_MARGIN * ("tools" in request and not (like and like.turn.usage.input))
        return Outgoing(
            exchange=exchange,
            model=model,
            price=self.price_of(turn.but(scale=size / turn.size)),
            size=size,
            output=output,
            asks_long_lifetime=any(mark.lifetime > traits.lifetime for mark in turn.layout.breakpoints),
            is_apart=is_apart,
        )

    def price_of(self, turn: Turn) -> Price | None:
        return price_of(turn, self._pipeline.tables.prices, time.time())

    def turn_of(self, exchange: Exchange) -> Turn | None:
        parsed = self._pipeline.parse(exchange)
        return parsed.turn if parsed else None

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


def new_run_id() -> str:
    return os.urandom(4).hex()
