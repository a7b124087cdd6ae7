"""A command loads only what it uses."""

import subprocess
import sys

import click
import pytest

from benchmarks import traffic
from breakwatch.cli.main import cli
from tests.support.log import ROOT

SPY = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from breakwatch.cli.main import main
main()
"""


def loaded_by(*arguments):
    done = subprocess.run([sys.executable, "-c", SPY, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.splitlines()[-1].split())


def test_help_loads_no_command_and_no_library_but_click():
    loaded = loaded_by("--help")
    assert {each for each in loaded if each.startswith("breakwatch.cli.")} == {
        "breakwatch.cli.main",
        "breakwatch.cli.common",
    }
    assert not loaded & {"sqlalchemy", "rich", "msgspec", "genai_prices", "asyncio"}


@pytest.mark.parametrize("width", [60, 80, 200])
def test_help_lists_each_command_in_its_own_words(width):
    listed, own = click.HelpFormatter(width=width), click.HelpFormatter(width=width)
    cli.format_commands(click.Context(cli), listed)
    click.Group.format_commands(cli, click.Context(cli), own)
    lines = listed.getvalue().splitlines()
    assert [line for line in lines if line.startswith(" ")] == own.getvalue().splitlines()[1:]
    assert lines[lines.index("Record:") + 1].split()[0] == "run"


def test_import_loads_no_yaml_and_a_report_no_file_reader(tmp_path):
    log = traffic.save(traffic.interleaved([traffic.Agent()], 2), tmp_path / "log.jsonl")
    db, unused = tmp_path / "store.db", {"yaml", "pathspec", "alembic"}
    assert not loaded_by("import", log, "--db", db) & unused
    assert not loaded_by("why", "--db", db) & {*unused, "breakwatch.sources.files"}
