"""`demo`."""

import logging
import shlex
import tempfile
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

import breakwatch
from breakwatch.cli import common
from breakwatch.core import settings
from breakwatch.core.words import visible

if TYPE_CHECKING:
    from breakwatch.analysis.store import Store
    from breakwatch.demo.agents import Agent

_LIVE_PAUSE_SECONDS = 0.4
_FLUSH_SECONDS = 60
_MAX_CAUSES = 8


@click.command()
@click.option("--db", metavar="PATH|URL", help="Add the turns to this store. Default: one of the demo's own.")
@click.option("--fixed", is_flag=True, help="Run the agent rebuilt on breakwatch.prompt, and compare the bills.")
@click.option("--tui", is_flag=True, help="Play it into the dashboard, live.")
@common.json_option
def demo(db: str | None, fixed: bool, tui: bool, as_json: bool) -> None:
    """See it work: a scripted agent loses its cache. Needs no key and no network."""
    from rich.text import Text

    from breakwatch.analysis.report import report_of
    from breakwatch.analysis.rows import bill_rows, cause_row
    from breakwatch.cli.dashboard import require_terminal, run_dashboard
    from breakwatch.demo.agents import FirstAgent, RebuiltAgent
    from breakwatch.demo.script import play
    from breakwatch.present.bills import bills_table
    from breakwatch.present.report import report_text

    logging.getLogger("breakwatch").setLevel(logging.ERROR)  # the report says the same, better
    kind = RebuiltAgent if fixed else FirstAgent
    if tui:
        require_terminal()
    store = _record_into(db or _own_store(), since=time.time() if db else None)
    if tui:
        threading.Thread(target=play, args=(kind, _LIVE_PAUSE_SECONDS), daemon=True).start()
        run_dashboard(store, "demo, simulated provider")
        return
    if not as_json:
        common.show(Text("A scripted coding agent works through seven tickets. The provider is simulated.\n", "bold"))
    _play(kind)
    report = report_of(store, _MAX_CAUSES)
    if fixed:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            first = _record_into(str(Path(folder, "first.db")))
            _play(FirstAgent)
            bills = {"first version": report_of(first, 0).totals, "with breakwatch.prompt": report.totals}
    if as_json:
        common.print_json(bill_rows(bills) if fixed else map(cause_row, report.causes))
        return
    common.show(report_text(report), *((Text(), bills_table(bills)) if fixed else ()))
    where = f"--db {shlex.quote(store.database.name)}"
    steps = {"See it in the dashboard": f"tui {where}"}
    if not fixed:
        steps |= {"Replay it with each fix": f"whatif {where}", "Follow the advice": "demo --fixed"}
    click.echo("\n" + "\n".join(f"{what + ':':25}breakwatch {visible(how)}" for what, how in steps.items()))


def _own_store() -> str:
    path = settings.data_folder() / "demo.db"
    try:
        for suffix in ("", "-wal", "-shm"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)
    except OSError as error:
        raise common.BadInput(f"{path}: {error.strerror}. Choose another store with --db") from None
    return str(path)


def _record_into(db: str, since: float | None = None) -> "Store":
    common.ensure_store(common.settings_with(db=db))
    settings.update({"db": db, "disabled": False})
    return common.open_store(db, since=since)


def _play(kind: "type[Agent]") -> None:
    from breakwatch.demo.script import play

    play(kind)
    if not breakwatch.flush(_FLUSH_SECONDS):
        raise common.BadInput("the demo's turns could not be stored")
