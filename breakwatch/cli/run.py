"""`run`."""

import logging
import os
import secrets
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import click

from breakwatch.cli import child, common, proxy
from breakwatch.cli.agent_commands import AgentCommand
from breakwatch.core import settings
from breakwatch.core.words import visible
from breakwatch.sources.live import BOOT_FOLDER

_BASE_URLS = {
    "/anthropic": ("ANTHROPIC_BASE_URL", "https://api.anthropic.com"),
    "/openai": ("OPENAI_BASE_URL", "https://api.openai.com/v1"),
    "/gemini": ("GOOGLE_GEMINI_BASE_URL", "https://generativelanguage.googleapis.com"),
}
_DRAIN_SECONDS = 1  # the child has gone, so nobody waits for what is still in flight
_MAX_CAUSES = 3
_PROXY_LIMITS = (
    "breakwatch: relaying through a proxy. Bodies pass unchanged, but some clients send different requests to a "
    "custom base URL. Signed Bedrock requests cannot be redirected."
)
_NOTHING = "breakwatch: no request was captured. The likely reasons:\n  - the program made none"
_WITHOUT_PROXY = """
  - it chose another store with `configure(db=...)`: see `breakwatch why --db`
  - it is not Python, or its Python has no breakwatch or runs with -I, -E or -S: try `breakwatch run --proxy`
  - it sends with aiohttp, requests or gRPC, not httpx or botocore: --proxy sees the first two"""
_WITH_PROXY = f"""
  - it takes its base URL from code or a file, not from {", ".join(name for name, _ in _BASE_URLS.values())}
  - it uses signed Bedrock requests, which a proxy does not see"""


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--proxy", "with_proxy", is_flag=True, help="Also point the base-URL variables at a recording proxy.")
@common.recording_options
def run(command: tuple[str, ...], with_proxy: bool, **options: Any) -> None:
    """Run a program unchanged, record it, and say at the end what broke its cache."""
    run_id, started = secrets.randbits(62), time.time()
    if with_proxy:
        proxy.require_extra()
    proxy.prepare_to_record({**options, "run_id": run_id})
    if settings.current().disabled:
        child.end_as(child.supervise(command, os.environ, lambda: None))
    logging.getLogger("breakwatch").setLevel(logging.ERROR)  # the screen is the child's until the report
    with ExitStack() as stack:
        note = _Note(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="breakwatch-"))) / "unhooked")
        environment = {**os.environ, **_hook_variables([name for name, value in options.items() if value is not None])}
        if with_proxy:
            environment |= _start_proxy(stack, agent := AgentCommand(command))
            status = child.supervise(agent.through(environment["OPENAI_BASE_URL"]), environment, note.tell)
            agent.wait_for_background()
        else:
            status = child.supervise(command, environment | {"BREAKWATCH_RUN_NOTE": str(note.path)}, note.tell)
    with suppress(OSError):  # stderr may have closed
        _report(run_id, started, with_proxy, options["db"])
    child.end_as(status)


def _hook_variables(given: list[str]) -> dict[str, str]:
    chosen = settings.current()
    variables = {settings.VARIABLES[name]: str(getattr(chosen, name)) for name in (*given, "run_id")}
    variables[settings.VARIABLES["db"]] = chosen.location  # the child may change its folder or its home
    return {**variables, "PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT_FOLDER), os.environ.get("PYTHONPATH")]))}


def _start_proxy(stack: ExitStack, agent: AgentCommand) -> dict[str, str]:
    upstreams = {
        prefix: proxy.checked_upstream(agent.own_upstream(name) or os.environ.get(name) or default, name)
        for prefix, (name, default) in _BASE_URLS.items()
    }
    listener = proxy.listen(proxy.LOOPBACK, 0)
    address = f"{proxy.LOOPBACK}:{listener.getsockname()[1]}"
    stack.enter_context(proxy.relaying(listener, upstreams, _DRAIN_SECONDS))
    click.echo(_PROXY_LIMITS, err=True)
    variables = {name: f"http://{address}{prefix}" for prefix, (name, _) in _BASE_URLS.items()}
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")  # both are in use
        exempt = direct if direct == "*" else ",".join(filter(None, [direct, proxy.LOOPBACK]))
        variables |= dict.fromkeys(("no_proxy", "NO_PROXY"), exempt)
    return {**variables, settings.VARIABLES["run_proxy"]: address}


class _Note:
    """A file that the first Python without breakwatch leaves, with its path in it."""

    def __init__(self, path: Path) -> None:
        self.path, self._is_told = path, False

    def tell(self) -> None:
        with suppress(OSError):
            if not self._is_told and (python := visible(os.fsdecode(self.path.read_bytes()))):
                self._is_told = True
                advice = "Install breakwatch there, or use `breakwatch run --proxy`."
                click.echo(f"breakwatch: {python} runs unwatched, as it cannot import breakwatch. {advice}", err=True)


def _report(run_id: int, started: float, with_proxy: bool, db: str | None) -> None:
    from rich.text import Text

    from breakwatch.analysis.report import report_of
    from breakwatch.present.report import gaps_of, report_text
    from breakwatch.storage import StoreError

    try:
        store = common.open_store(None, since=started, run_id=run_id)
        report = report_of(store, _MAX_CAUSES)
    except StoreError as error:
        click.echo(f"breakwatch: no report: {visible(str(error))}", err=True)
        return
    if not report.totals.turns:
        gaps = [f"breakwatch: {line}." for line in gaps_of(report.gaps)]
        click.echo("\n".join(gaps) or _NOTHING + (_WITH_PROXY if with_proxy else _WITHOUT_PROXY), err=True)
        return
    where = f" (with --db {visible(store.database.name)})" if db is not None else ""
    more = [Text(f"More: breakwatch why  |  breakwatch tui{where}", "dim")] if report.causes else []
    common.show(Text("\nbreakwatch", "bold"), report_text(report, {}, brief=True), *more, stderr=True)
