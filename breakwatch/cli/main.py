"""The entry point, and the one place where errors become messages and exit statuses."""

import importlib
import io
import sys
from typing import Any

import click

from breakwatch.cli.common import BadInput
from breakwatch.core.words import HOW_TO_START

# In the order in which `--help` lists them.
_COMMANDS = {
    "demo": "demo",
    "scan": "scan",
    "why": "reports",
    "workloads": "workloads",
    "compare": "compare",
    "tui": "dashboard",
    "turns": "reports",
    "show": "reports",
    "prefixes": "reports",
    "whatif": "whatif",
    "run": "run",
    "proxy": "proxy",
    "collect": "collect",
    "import": "files",
    "check": "check",
    "export": "files",
    "prune": "upkeep",
    "info": "upkeep",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"breakwatch.cli.{_COMMANDS[cmd_name]}")
        return next(each for each in vars(module).values() if isinstance(each, click.Command) and each.name == cmd_name)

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
    cli(prog_name="breakwatch")
