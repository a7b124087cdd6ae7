"""Everything that a user's program can depend on, one fact a line."""

import inspect

import click

import breakwatch
import breakwatch.prompt
import breakwatch.query
import breakwatch.testing
from breakwatch.cli.main import cli
from tests.support.log import clock_log, rows


def surface(folder):
    return {*_python(), *_commands(), *_json_keys(folder)}


def _python():
    for module in (breakwatch, breakwatch.prompt, breakwatch.query, breakwatch.testing):
        for name in module.__all__:
            yield from _describe(f"{module.__name__}.{name}", getattr(module, name))


def _describe(name, value):
    yield name
    if inspect.isclass(value):
        if issubclass(value, BaseException):
            return
        for member, inner in vars(value).items():
            if not member.startswith("_"):
                yield from _describe(f"{name}.{member}", inner)
    if (inspect.isfunction(value) or inspect.isclass(value)) and name not in (
        "breakwatch.testing.Watch",
        "breakwatch.query.StoreError",
    ):
        for position, parameter in enumerate(inspect.signature(value).parameters.values()):
            place = "by keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"at {position}"
            yield f"{name}({parameter.name} {place})"
            if parameter.default is not parameter.empty:
                yield f"{name}({parameter.name} is optional)"


def _commands():
    for name in cli.list_commands(None):
        yield f"$ {name}"
        for parameter in cli.get_command(None, name).params:
            flags = parameter.opts if isinstance(parameter, click.Option) else ["ARGUMENT"]
            yield from (f"$ {name} {flag}" for flag in flags)
            yield from (f"$ {name} {flags[0]}={choice}" for choice in getattr(parameter.type, "choices", ()))


def _json_keys(folder):
    log = clock_log().save(folder / "log.jsonl")
    commands = f"import {log}", f"check {log}", "turns", "show 2", "why --savings", "prefixes", "whatif", "info"
    for command in (*commands, "prune --max-mb 100"):
        yield from _keys(f"$ {command.split()[0]} --json ", rows(*command.split()))


def _keys(prefix, value):
    for element in value if isinstance(value, list) else ():
        yield from _keys(prefix, element)
    for key, member in value.items() if isinstance(value, dict) else ():
        yield f"{prefix}.{key}"
        yield from _keys(f"{prefix}.{key}", member)
