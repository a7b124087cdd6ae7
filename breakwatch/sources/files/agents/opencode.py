"""opencode's SQLite database, by its usage. It holds no system prompt and no tools."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from breakwatch.core.exchange import Event, Provenance, SourceView
from breakwatch.providers import obj, string
from breakwatch.sources.files.agents.session import left_out, names_of, project_of
from breakwatch.sources.files.entry import BadEntry, Logged, Problem
from breakwatch.sources.files.reading import Figures, decoded, id_of, reply_body, time_of, usage_only

FILE_NAME = "opencode.db"
START = "SQLite format 3\0"
_SOURCE = "opencode"
_UNTITLED = "New session - "
_MESSAGES = """SELECT m.rowid, m.id, m.data, s.id, s.parent_id, s.directory, s.title, s.version
               FROM message m JOIN session s ON s.id = m.session_id ORDER BY m.time_created, m.id"""


def log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def read(path: Path) -> Iterator[Logged | Problem]:
    """A message's row number stands for its line."""
    # Even to read, SQLite makes files beside a database that has no log, unless it is told that nothing will change.
    address = f"{path.absolute().as_uri()}?{'mode=ro' if log_of(path).exists() else 'immutable=1'}"
    summarised: set[Any] = set()
    uncounted: list[int] = []
    try:
        with closing(sqlite3.connect(address, uri=True)) as database:
            for number, *row in database.execute(_MESSAGES):
                try:
                    yield from _call(number, summarised, uncounted, *row)
                except BadEntry as error:
                    yield Problem(number, str(error))
    except sqlite3.Error as error:
        yield Problem(None, f"this is not a database of opencode's that breakwatch can read ({error})")
    yield from left_out(uncounted)


def _call(number: int, summarised: set[Any], uncounted: list[int], *row: Any) -> Iterator[Logged]:
    call, data, session, parent, folder, title, version = row
    message = obj(decoded(data))
    tokens, model = obj(message.get("tokens")), message.get("modelID")
    cache = obj(tokens.get("cache"))
    figures = Figures.of_rest(tokens.get("input"), cache.get("read"), cache.get("write"), tokens.get("output"))
    if message.get("role") != "assistant":
        return
    if figures.input is None:
        uncounted.append(number)
    if not figures.input:  # its figures are zeros until it ends
        return
    event: Event | None = "summarised" if session in summarised else None
    summarised.discard(session)
    if message.get("summary") is True:
        event = "summary request"
        summarised.add(session)
    view = SourceView(
        source=_SOURCE,
        call=id_of(call) or str(number),
        session=id_of(parent, session),
        agent=id_of(session) if parent else None,
        event=event,
    )
    title = "" if string(title).startswith(_UNTITLED) else string(title)
    name, titled = names_of(project_of(folder), title, id_of(session))
    settings = {"model": model, "effort": message.get("variant"), "agent": message.get("agent")}
    time = time_of(obj(message.get("time")).get("created"), "time.created")
    exchange = usage_only(view, settings, reply_body(figures, model), time, Provenance(name, _SOURCE, id_of(version)))
    exchange.titled = titled
    yield Logged(number, exchange)
