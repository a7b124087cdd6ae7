"""claude-trace's logs, which hold each request and response whole."""

from collections.abc import Iterable

from breakwatch.core.exchange import Exchange
from breakwatch.providers import Json, count, obj, string
from breakwatch.sources.files.entry import BadEntry, Logged, set_headers, start_exchange
from breakwatch.sources.files.reading import RowReader, body_of, time_of


def exchange_of(url: str, request: Json, response: Json) -> Exchange | None:
    """From the members that recording proxies share."""
    if (exchange := start_exchange(string(request.get("method")) or "POST", url or "/", None)) is None:
        return None
    exchange.request = body_of(request.get("body"))
    if not exchange.request and not exchange.is_retrieval:
        raise BadEntry("the request's body was not recorded")
    exchange.response = body_of(response.get("body_raw") or response.get("body"))
    exchange.status = (count(response.get("status_code"), response.get("status")) or 200) % 1000
    set_headers(exchange, obj(request.get("headers")).items(), obj(response.get("headers")).items())
    return exchange


class ClaudeTrace(RowReader):
    title = "claude-trace"

    @staticmethod
    def recognises(row: Json) -> bool:
        return "logged_at" in row and "url" in obj(row.get("request"))

    def take(self, row: Json, line: int) -> Iterable[Logged]:
        request, response = obj(row.get("request")), obj(row.get("response"))
        if (exchange := exchange_of(string(request.get("url")), request, response)) is None:
            return []
        exchange.time, answered = time_of(request.get("timestamp")), time_of(response.get("timestamp"))
        exchange.first_byte = answered and exchange.time and max(0, answered - exchange.time)
        return [Logged(line, exchange)]
