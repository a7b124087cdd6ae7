"""The entry point, and the one place where errors become messages and exit statuses."""

import atexit
import gc
import importlib
import io
import sys
from typing import Any

import click

from breakwatch.cli.common import BadInput
from breakwatch.core.words import HOW_TO_START

# At Python's default of 700, a replay spends much of its time searching its turns for cycles, and they have none.
_OBJECTS_PER_COLLECTION = 50_000
_OBJECTS_PER_SCAN_COLLECTION = 1_500_000  # above what `scan` holds of a file, all of which it frees together
# Each command's module and the first line of its help, by job, in the order in which `--help` lists them.
_JOBS = {
    "Start here": {
        "demo": ("demo", "See it work, on a simulated week in which the bill jumps. Needs no key and no network."),
        "scan": ("scan", "Import what is new in your coding agents' transcripts, and report."),
    },
    "Record": {
        "run": ("run", "Run a program unchanged, record it, and say at the end what broke its cache."),
        "proxy": ("proxy", "Relay to a provider and record: the sidecar for any language."),
        "collect": ("collect", "Receive OpenTelemetry traces over OTLP/HTTP, and judge the model calls in them."),
        "import": ("files", "Add logs, traces, transcripts, HAR files or cassettes to the store."),
    },
    "Find what to change": {
        "why": ("reports", "Why the bill rose, what a fix has saved, and each problem with its cost and its fix."),
        "workloads": ("reports", "The jobs that send requests, and each one's template."),
        "caches": ("reports", "How each endpoint really caches, as learned from its own figures or its waits."),
        "whatif": ("whatif", "Replay the store, or recordings, to see what a fix would save."),
        "tui": ("dashboard", "The live dashboard, on the store or on recordings."),
    },
    "Look closer": {
        "turns": ("reports", "The stored verdicts, oldest first."),
        "show": ("reports", "One turn: its section hashes against its parent's, and the diff."),
        "prefixes": ("reports", "The static prefixes in use, and the sections that split them."),
    },
    "Check a change": {
        "verify": ("verify", "Try the plan on your own endpoint, or measure how it caches. This spends money."),
        "compare": ("compare", "What moved the bill between two releases, spans of time or recordings."),
        "check": ("check", "Judge recordings with no store, and fail on avoidable loss."),
    },
    "Share the results": {
        "report": ("reports", "Write the findings as one file to send: HTML, Markdown or JSON."),
        "bill": ("reports", "The bill by workload, conversation, project, model, release, day or tag."),
        "export": ("files", "Write the store as an exchange log, to FILE or standard output."),
    },
    "Look after the store": {
        "info": ("upkeep", "Where the store is, what it holds, and what was not recorded."),
        "upgrade": (
            "upkeep",
            "Migrate the store to this release's format. Hosts on an older release can then no longer record into it.",
        ),
        "prune": ("upkeep", "Remove old conversations. Safe while programs are recording."),
    },
}
_COMMANDS = {name: entry for commands in _JOBS.values() for name, entry in commands.items()}


def _command_called(name: str) -> click.Command | None:
    if name not in _COMMANDS:
        return None
    module = importlib.import_module(f"breakwatch.cli.{_COMMANDS[name][0]}")
    return next(value for value in vars(module).values() if isinstance(value, click.Command) and value.name == name)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _command_called(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Loads no command, since together they import nearly every library."""
        widest = max(map(len, _COMMANDS))
        limit = formatter.width - 6 - widest
        for job, commands in _JOBS.items():
            listed = {name: click.Command(name, help=summary) for name, (_, summary) in commands.items()}
            with formatter.section(job):
                formatter.write_dl(
                    [(name.ljust(widest), each.get_short_help_str(limit)) for name, each in listed.items()]
                )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            from breakwatch.analysis.scopes import ScopeError
            from breakwatch.providers.tables import RuleFileError
            from breakwatch.storage import NoStore, StoreError

            if isinstance(error, NoStore):
                click.echo(f"{click.format_filename(str(error))}.\n\n{HOW_TO_START}", err=True)
                ctx.exit(2 if ctx.meta.get("names_store") else 0)  # a path that was typed may be mistyped
            if isinstance(error, StoreError | RuleFileError | ScopeError):
                raise BadInput(str(error)) from None
            raise


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="breakwatch-llm", message="breakwatch %(version)s")
def cli() -> None:
    """Tells you why your LLM prompt cache stopped hitting. New here? Try `breakwatch demo` or `scan`."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a terminal that is not UTF-8 must not end the report
    name = sys.argv[1] if sys.argv[1:] else ""
    gc.disable()  # what a command imports lives as long as it does, so the collector need never search it
    _command_called(name)
    gc.freeze()
    gc.enable()
    gc.set_threshold(_OBJECTS_PER_SCAN_COLLECTION if name == "scan" else _OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)  # or the interpreter would search all that is left for cycles as it ends
    cli(prog_name="breakwatch")
