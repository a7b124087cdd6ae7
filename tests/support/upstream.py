"""An endpoint for `verify` to call. Its clock moves when the command pauses, so hours pass at once."""

import asyncio
import json
import re

from tests.support.cache import BillingCache

_MARKER = re.compile(r', "(?:cache_control|prompt_cache_breakpoint)": \{[^}]*}')


def without_markers(body):
    return json.loads(_MARKER.sub("", json.dumps(body)))


class Gateway(BillingCache):
    """It rewrites each request before the cache sees it."""

    def __init__(self, rewrite=lambda body: body):
        super().__init__()
        self.rewrite = rewrite

    def use(self, model, body):
        return super().use(model, self.rewrite(body))


def run_on_its_clock(provider, monkeypatch):
    """Gives the list of the pauses. Requests that are sent together arrive at one moment."""
    pauses, sleep = [], asyncio.sleep

    async def pause(seconds, *args):
        if seconds:  # the HTTP client also sleeps, for no time
            pauses.append(seconds)
            provider.cache.now = getattr(provider.cache, "now", 0) + max(2, seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", pause)
    return pauses


def bodies_sent_to(provider):
    return [json.loads(request.body) for request in provider.received]
