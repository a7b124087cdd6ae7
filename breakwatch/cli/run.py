"""`run`."""

import errno
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

import click

from breakwatch.cli import common, proxy
from breakwatch.cli.agent_commands import AgentCommand
from breakwatch.core import pending, settings
from breakwatch.core.words import visible
from breakwatch.runtime.launch import RUN_PYTHON_VARIABLE, own_python
from breakwatch.sources.live import BOOT_FOLDER, unseen_clients

_BASE_URLS = {
    "/anthropic": ("ANTHROPIC_BASE_URL", "https://api.anthropic.com"),
    "/openai": ("OPENAI_BASE_URL", "https://api.openai.com/v1"),
    "/gemini": ("GOOGLE_GEMINI_BASE_URL", "https://generativelanguage.googleapis.com"),
}
# Other names that LiteLLM, DSPy and LangChain read. Each keeps its own upstream, as their paths differ.
_ALIASES = {
    "ANTHROPIC_BASE_URL": ("ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"),
    "OPENAI_BASE_URL": ("OPENAI_API_BASE",),
    "GOOGLE_GEMINI_BASE_URL": ("GEMINI_API_BASE", "GEMINI_BASE_URL"),
}
_DRAIN_SECONDS = 1  # the child has gone, so nobody waits for what is still in flight
_MAX_PROBLEMS = 3
_PROXY_LIMITS = (
    "breakwatch: relaying through a proxy. Bodies pass unchanged, but some clients send different requests to a "
    "custom base URL. Signed Bedrock requests cannot be redirected."
)
_NOTHING = "breakwatch: no request was captured. The likely reasons:\n  - the program made none"
_WITHOUT_PROXY = """
  - it chose another store with `configure(db=...)`: see `breakwatch why --db`
  - it is not Python, or its Python is older than 3.11 or runs with -I, -E or -S: try `breakwatch run --proxy`
  - it sends with gRPC, or with an HTTP client that has no hook: --proxy sees the second"""
_WITH_PROXY = f"""
  - it takes its base URL from code or a file, not from {", ".join(name for name, _ in _BASE_URLS.values())}
  - it uses signed Bedrock requests, which a proxy does not see"""

_UNSEEN = "breakwatch: some calls were not recorded, so nothing is known of their cache. They went through: {}.\n"
_USE_PROXY = """To record them, let OPENAI_BASE_URL or ANTHROPIC_BASE_URL set their address, and use:
  breakwatch run --proxy -- COMMAND"""
_ROUND_PROXY = """They went round the proxy. To record them, set their base URL to http://127.0.0.1:8787, and start:
  breakwatch proxy --upstream THEIR_BASE_URL"""
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_FROM_KEYS = ("SIGINT", "SIGQUIT")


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
        _end_as(_supervise(command, os.environ, lambda: None))
    logging.getLogger("breakwatch").setLevel(logging.ERROR)  # the screen is the child's until the report
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="breakwatch-")))
        note = _Note(folder / "unhooked")
        environment = {**os.environ, **_hook_variables([name for name, value in options.items() if value is not None])}
        environment[settings.RUN_FOLDER_VARIABLE] = str(folder)
        if with_proxy:
            environment |= _start_proxy(stack, agent := AgentCommand(command))
            status = _supervise(agent.through(environment.get("OPENAI_BASE_URL", "")), environment, note.tell)
            agent.wait_for_background()
        else:
            status = _supervise(command, environment | {"BREAKWATCH_RUN_NOTE": str(note.path)}, note.tell)
        pending.wait_for_sidecars_of_run(folder)
        missed = unseen_clients(folder)
    with suppress(OSError):  # stderr may have closed
        _report(run_id, started, with_proxy, options["db"], is_partial=bool(missed))
        if missed:
            click.echo(_UNSEEN.format(", ".join(missed)) + (_ROUND_PROXY if with_proxy else _USE_PROXY), err=True)
    _end_as(status)


def _hook_variables(given: list[str]) -> dict[str, str]:
    chosen = settings.current()
    variables = {settings.VARIABLES[name]: str(getattr(chosen, name)) for name in (*given, "run_id", "run_export")}
    variables[RUN_PYTHON_VARIABLE] = os.pathsep.join(own_python())
    variables[settings.VARIABLES["db"]] = chosen.location  # the child may change its folder or its home
    return {**variables, "PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT_FOLDER), os.environ.get("PYTHONPATH")]))}


def _start_proxy(stack: ExitStack, agent: AgentCommand) -> dict[str, str]:
    routes = _routes(agent)
    upstreams = {prefix: proxy.checked_upstream(url, name) for prefix, (name, url) in routes.items()}
    listener = proxy.listen(proxy.LOOPBACK, 0)
    address = f"{proxy.LOOPBACK}:{listener.getsockname()[1]}"
    stack.enter_context(proxy.relaying(listener, upstreams, _DRAIN_SECONDS))
    click.echo(_PROXY_LIMITS, err=True)
    variables = {name: f"http://{address}{prefix}" for prefix, (name, _) in routes.items()}
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")  # both are in use
        exempt = direct if direct == "*" else ",".join(filter(None, [direct, proxy.LOOPBACK]))
        variables |= dict.fromkeys(("no_proxy", "NO_PROXY"), exempt)
    return {**variables, settings.VARIABLES["run_proxy"]: address}


def _routes(agent: AgentCommand) -> dict[str, tuple[str, str]]:
    """The variable to set, and its upstream, by the proxy's path prefix."""
    routes: dict[str, tuple[str, str]] = {}
    for prefix, (name, default) in _BASE_URLS.items():
        aliases = [alias for alias in _ALIASES[name] if os.environ.get(alias)]
        routes |= {f"/{alias.lower()}": (alias, os.environ[alias]) for alias in aliases}
        given = agent.own_upstream(name) or os.environ.get(name)
        if given or not aliases or agent.ignores_aliases:
            routes[prefix] = name, given or default
        else:  # a client that prefers this name would leave the alias's gateway for the provider itself
            click.echo(f"breakwatch: {aliases[0]} is redirected. Set {name} too if a client reads only that.", err=True)
    return routes


class _Note:
    """A file that the first Python that cannot load breakwatch leaves, with its path in it."""

    def __init__(self, path: Path) -> None:
        self.path, self._is_told = path, False

    def tell(self) -> None:
        with suppress(OSError):
            if not self._is_told and (python := visible(os.fsdecode(self.path.read_bytes()))):
                self._is_told = True
                advice = "It needs Python 3.11 or later. For an older one, use `breakwatch run --proxy`."
                click.echo(f"breakwatch: {python} runs unwatched, as it cannot load breakwatch. {advice}", err=True)


def _report(run_id: int, started: float, with_proxy: bool, db: str | None, *, is_partial: bool) -> None:
    from rich.text import Text

    from breakwatch.analysis.report import Depth, report_of
    from breakwatch.analysis.store import gap_words
    from breakwatch.present.report import report_text
    from breakwatch.storage import StoreError

    try:
        store = common.open_store(None, since=started, run_id=run_id)
        report = report_of(store, Depth(_MAX_PROBLEMS))
    except StoreError as error:
        click.echo(f"breakwatch: no report: {visible(str(error))}", err=True)
        return
    if not report.totals.turns:
        gaps = [f"breakwatch: {gap_words(gap)}." for gap in report.gaps]
        if gaps or not is_partial:
            click.echo("\n".join(gaps) or _NOTHING + (_WITH_PROXY if with_proxy else _WITHOUT_PROXY), err=True)
        return
    where = f" (with --db {visible(store.database.name)})" if db is not None else ""
    more = [Text(f"More: breakwatch why  |  breakwatch tui{where}", "dim")] if report.problems else []
    title = "breakwatch, on the recorded calls only" if is_partial else "breakwatch"
    common.show(Text(f"\n{title}", "bold"), report_text(report, brief=True), *more, stderr=True)


def _supervise(command: Sequence[str], environment: Mapping[str, str], meanwhile: Callable[[], None]) -> int:
    """Runs a program so that neither it nor its starter can tell. Gives its exit status, or minus its signal."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        elif signal.Signals(number).name not in _FROM_KEYS or not _terminal_signals_us():
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    for number in numbers:
        signal.signal(number, pass_on)
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        click.echo(f"breakwatch: {visible(command[0])}: {error.strerror}", err=True)
        sys.exit(127 if error.errno == errno.ENOENT else 126)  # as a shell does
    for number in early:
        child.send_signal(number)
    while child.returncode is None:
        with suppress(subprocess.TimeoutExpired):
            child.wait(0.5)
        meanwhile()
    for number in numbers:
        signal.signal(number, signal.SIG_DFL)
    return child.returncode


def _terminal_signals_us() -> bool:
    """If so, it signals the child too, and passing Ctrl-C on would make it two."""
    if os.name != "posix":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _end_as(status: int) -> NoReturn:
    """By the same signal, if that is how the child ended: a shell script stops at a Ctrl-C only then."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the child's core file is the one that matters
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)
