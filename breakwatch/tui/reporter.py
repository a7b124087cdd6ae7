"""Makes the `Report` beside the dashboard, again and again, so that neither painting nor quitting waits for it."""

import threading
import time
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing

from breakwatch.analysis.report import Depth, Report, report_of
from breakwatch.analysis.source.search import Project
from breakwatch.analysis.store import Store
from breakwatch.core.addresses import MEMORY
from breakwatch.storage import Database, StoreError

_DEPTH = Depth(problems=50, workloads=100, has_charts=True)
DRAFT = _DEPTH._replace(has_plans=False)
_POLL_SECONDS = 0.3
_REST = 3  # times as long as the last report took, so that busy traffic does not keep a core planning


class Reporter:
    """For one scope of one store. Its thread is a daemon, since Textual's workers are waited for at exit."""

    def __init__(self, shared: Store, project: Project | None) -> None:
        self.subject = shared.queries.scope, shared.database.connections
        self.report: Report | None = None
        self.share_done = 0.0  # of the plans that it is making
        self.trouble = ""
        self.error: Exception | None = None  # a fault of our own, for the dashboard to raise
        self._project, self._stopped = project, threading.Event()
        threading.Thread(target=self._run, args=(shared,), name="breakwatch-reports", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, shared: Store) -> None:
        try:
            with ExitStack() as stack:
                database = shared.database
                if database.location != MEMORY:  # a recording's store exists only in its one connection
                    database = stack.enter_context(closing(Database(database.location, create=False)))
                self._keep_up(Store(database, shared.tables, shared.queries.scope, shared.ignore))
        except CancelledError:
            pass
        except Exception as error:
            self.error = error

    def _keep_up(self, store: Store) -> None:
        seen, pause = None, 0.0
        while not self._stopped.wait(pause):
            started = time.monotonic()
            try:
                if (state := (store.queries.state(), store.queries.gaps())) != seen:
                    if not (self.report and self.report.totals.turns):
                        self.report = report_of(store, DRAFT, self._project)
                    self.report, seen = report_of(store, _DEPTH, self._project, self._advance), state
                self.trouble, self.share_done = "", 0
            except StoreError as error:
                self.trouble = str(error)
            pause = max(_POLL_SECONDS, _REST * (time.monotonic() - started))

    def _advance(self, done: int, total: int | None) -> None:
        if self._stopped.is_set():
            raise CancelledError
        self.share_done = round(done / total, 2) if total else 0
