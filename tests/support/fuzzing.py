"""What the fuzzer calls. Any exception is a fault: bad input must end in a message."""

import gzip
import json
import tempfile
from pathlib import Path

import yaml

from breakwatch.core.exchange import Exchange
from breakwatch.core.settings import MEMORY, Settings
from breakwatch.providers.endpoints import endpoint_of
from breakwatch.runtime import importer
from breakwatch.runtime.pipeline import Pipeline
from breakwatch.sources.files import Recording
from tests.support import replies
from tests.support.chat import DIALECTS, Chat
from tests.support.log import Log, tick

_CHAT = Chat(sections={"Role": "Be brief."}, tools={"read": "Reads."}, messages=["Hello."])
_pipeline = Pipeline(Settings(db=MEMORY))


def stream(data):
    """The first byte picks the dialect, and the rest is the response."""
    dialect = DIALECTS[sum(data[:1]) % len(DIALECTS)]
    endpoint, request = endpoint_of(_CHAT.url(dialect)), json.dumps(_CHAT.body(dialect)).encode()
    parsed = _pipeline.parse(Exchange(url=endpoint.url, dialect=endpoint.dialect, request=request, response=data[1:]))
    return _pipeline.record([parsed])[0]


def stream_seeds():
    for number, dialect in enumerate(DIALECTS):
        url = _CHAT.url(dialect)
        reply = replies.whole(replies.shape_of(url), 1, "model", "Hi there.", (9, 4, 2))
        for body in (json.dumps(reply).encode(), b"".join(replies.streamed(url, reply, "Hi there.")[1])):
            yield bytes([number]) + body


def log(data):
    problems = []
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        return [*importer.ingest(_pipeline, Recording(file.name), problems.append), *problems]


def log_seeds():
    for dialect in DIALECTS:
        recorded = Log(dialect, streamed=dialect == "converse")
        recorded.send(chat := _CHAT.copy())
        tick(chat, 1)
        chat.sections["Environment"] = chat.sections["Environment"][:30]
        recorded.send(chat.ask("More."))
        yield recorded.text().encode()
    yield gzip.compress(recorded.text().encode())
    url, request, response = (json.dumps(recorded.lines[0][key]).strip('"') for key in ("url", "request", "response"))
    sent = {"method": "POST", "url": url, "headers": [{"name": "a", "value": "b"}], "postData": {"text": request}}
    entry = {"startedDateTime": "2026-11-03T09:00:00Z", "time": 5, "timings": {"wait": 1}, "request": sent}
    yield json.dumps(
        {"log": {"entries": [{**entry, "response": {"status": 200, "content": {"text": response}}}]}}
    ).encode()
    sent = {"method": "POST", "uri": url, "headers": {"a": ["b"]}, "body": request}
    received = {"status": {"code": 200}, "headers": {"a": ["b"]}, "body": {"string": response.encode()}}
    yield yaml.safe_dump({"interactions": [{"request": sent, "response": received}]}).encode()


TARGETS = {"stream": (stream, stream_seeds), "log": (log, log_seeds)}
