"""`demo`."""

import shlex
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import click
from rich.text import Text

from breakwatch.analysis.comparison import compare
from breakwatch.analysis.report import Depth, report_of
from breakwatch.analysis.source.search import Project
from breakwatch.analysis.store import Store
from breakwatch.cli import common
from breakwatch.cli.dashboard import require_terminal, run_dashboard
from breakwatch.core import settings
from breakwatch.core.words import visible
from breakwatch.demo import script
from breakwatch.demo.agents import Agent, FirstAgent, RebuiltAgent
from breakwatch.present.comparison import comparison_text
from breakwatch.present.report import report_text
from breakwatch.present.rows import compared_rows, why_rows
from breakwatch.runtime.importer import ingest
from breakwatch.runtime.pipeline import Pipeline
from breakwatch.sources.files import Logged

_LIVE_PAUSE_SECONDS = 0.3  # between two jobs
_MAX_PROBLEMS = 3
_SOURCE = Path(script.__file__).parent


@click.command()
@click.option("--db", metavar="PATH|URL", help="Add the turns to this store. Default: one of the demo's own.")
@click.option("--fixed", is_flag=True, help="Run the week with its faults mended, and compare the bills.")
@click.option("--tui", is_flag=True, help="Play it into the dashboard, live.")
@common.json_option
def demo(db: str | None, fixed: bool, tui: bool, as_json: bool) -> None:
    """See it work, on a simulated week in which the bill jumps. Needs no key and no network."""
    kind, db = RebuiltAgent if fixed else FirstAgent, db or _own_store()
    if tui:
        require_terminal()
        common.ensure_store(common.settings_with(db=db))
        threading.Thread(target=play, args=(kind, db, _LIVE_PAUSE_SECONDS), daemon=True).start()
        run_dashboard(
            common.open_store(db, service=script.service_of(kind)), "demo, simulated provider", folder=_SOURCE
        )
        return
    if not as_json:
        common.show(Text("A simulated week of a web shop's three jobs. No provider is called.\n", "bold"))
    store = _played(kind, db)
    if fixed:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            compared = compare(_played(FirstAgent, str(Path(folder, "first.db"))), store, None)
    if as_json:
        common.print_json(compared_rows(compared.workloads) if fixed else why_rows(store, None, Project(_SOURCE)))
        return
    if fixed:
        common.show(comparison_text(compared, ("as it was", "mended")))
    else:
        common.show(report_text(report_of(store, Depth(_MAX_PROBLEMS), Project(_SOURCE))))
    where = f"--db {shlex.quote(store.database.name)}"
    steps = {"See it in the dashboard": f"tui {where}", "Write it up": f"report --output demo.html {where}"}
    steps |= {} if fixed else {"Follow the advice": "demo --fixed"}
    click.echo("\n" + "\n".join(f"{what + ':':25}breakwatch {visible(how)}" for what, how in steps.items()))


def _own_store() -> str:
    path = settings.data_folder() / "demo.db"
    try:
        for suffix in ("", "-wal", "-shm"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)
    except OSError as error:
        raise common.BadInput(f"{path}: {error.strerror}. Choose another store with --db") from None
    return str(path)


def play(kind: Callable[..., Agent], db: str, pause: float = 0, days: range = range(script.DAYS)) -> None:
    with closing((pipeline := Pipeline(common.settings_with(db=db), patience=10)).database):
        for calls in script.week(kind, days):
            list(ingest(pipeline, [Logged(0, call) for call in calls], print))
            time.sleep(pause)


def _played(kind: Callable[..., Agent], db: str) -> Store:
    play(kind, db)
    return common.open_store(db, service=script.service_of(kind))
