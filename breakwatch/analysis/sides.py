"""Opens the two sides of a comparison: parts of the store, or recordings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from breakwatch.analysis.scopes import ScopeError, narrowed, open_store, side_of
from breakwatch.analysis.store import Store
from breakwatch.analysis.stubs import WaryPipeline
from breakwatch.core.settings import Settings
from breakwatch.runtime.importer import ingest
from breakwatch.sources.files import RESULTS_START, Logged, Problem, Recording, Results, files_in, head_of
from breakwatch.storage import NoStore


@contextmanager
def opened_sides(
    chosen: Settings, before: str, after: str, dialect: str | None = None, **scope: Any
) -> Iterator[tuple[Store, Store]]:
    """A name is a release or span if the store has it, and otherwise a recording. `./NAME` is always a recording.

    Each recording gets a store of its own, so that it cannot warm the other's cache. Takes the keywords of `narrowed`.
    """
    with ExitStack() as stack:

        @cache
        def stored() -> Store:
            store = open_store(chosen, **scope)
            stack.callback(store.database.close)
            return store

        def side(name: str) -> Store:
            if name != "-" and not Path(name).is_absolute() and not name.startswith(("./", "../")):
                try:
                    return side_of(stored(), name)
                except (ScopeError, NoStore) as error:
                    if not Path(name).exists():
                        raise ScopeError(f"{str(error).rstrip('.')}. No file is called {name!r}") from None
            pipeline = WaryPipeline(chosen)
            stack.callback(pipeline.database.close)
            if not _read(pipeline, name, dialect):
                raise ScopeError(f"{name} holds no request, so there is nothing to compare")
            store = narrowed(pipeline.judged().store, **scope)
            if not store.queries.totals_by("status"):
                raise ScopeError(f"no request in {name} matches the filters, so there is nothing to compare")
            return store

        yield side(before), side(after)


def _read(pipeline: WaryPipeline, name: str, dialect: str | None) -> int:
    """Gives the number of requests. A line that cannot be read is an error, because it would skew the cost."""
    files, results = list(files_in([name])), Results()
    answers = [file for file in files if RESULTS_START.match(head_of(file))]
    for file in answers:
        for problem in results.load(file):
            _refuse(file, problem)

    def entries(file: str) -> Iterator[Logged | Problem]:
        for entry in Recording(file, dialect):
            if isinstance(entry, Logged):
                results.join(entry.exchange)
            yield entry

    requests = [file for file in files if file not in answers]
    return sum(1 for file in requests for _ in ingest(pipeline, entries(file), partial(_refuse, file)))


def _refuse(file: str, problem: Problem) -> None:
    raise ScopeError(f"{file}{'' if problem.line is None else f':{problem.line}'}: {problem.cause}")
