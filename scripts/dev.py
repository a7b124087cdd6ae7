"""Sets up a virtual environment in the checkout, and runs a task in it. Needs only Python 3.11 or later."""

import argparse
import hashlib
import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Task(NamedTuple):
    help: str
    environment: str
    extras: str
    groups: tuple[str, ...]  # of pyproject.toml
    command: str
    at_lowest: bool = False  # installs the oldest version of each dependency that pyproject.toml allows


_ALL_TESTS = "-m pytest -q -n auto --maxprocesses 4"

TASKS = {
    "demo": Task("play the demo", ".venv", "", (), "-m breakwatch demo"),
    "test": Task("run the tests", ".venv", "[dev]", (), _ALL_TESTS),
    "test-lowest": Task("test the lowest declared dependencies", ".venv-lowest", "[dev]", (), _ALL_TESTS, True),
    "test-previous-sdks": Task(
        "test the SDKs' previous majors, and LiteLLM",
        ".venv-previous",
        "",
        ("previous-sdks",),
        "-m pytest -q tests/sources/test_wrap.py tests/runtime/test_imports.py tests/frameworks",
    ),
    "benchmark": Task("run the benchmarks", ".venv-benchmarks", "[proxy,postgres]", ("benchmarks",), "-m benchmarks"),
    "test-frameworks": Task(
        "test pydantic-ai, LangChain, openai-agents and aiobotocore",
        ".venv-frameworks",
        "",
        ("frameworks",),
        "-m pytest -q tests/frameworks",
    ),
}


def lowest_versions(project: dict[str, Any]) -> list[str]:
    extras = project["optional-dependencies"]
    return [each.replace(">=", "==") for each in (*project["dependencies"], *extras["proxy"], *extras["postgres"])]


def python_for(task: Task, environment: str | None) -> Path:
    folder = ROOT / (environment or task.environment)
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    groups = tomllib.loads(project)["dependency-groups"]  # read here: `pip --group` needs a recent pip
    wanted = ["-e", f"{ROOT}{task.extras}", *(each for name in task.groups for each in groups[name])]
    if task.at_lowest:
        wanted += lowest_versions(tomllib.loads(project)["project"])
    stamp = folder / f"installed-{hashlib.sha256(repr((project, wanted)).encode()).hexdigest()[:16]}"
    if not stamp.exists():
        print(f"Installing into {folder.name} ...", file=sys.stderr, flush=True)
        if not python.exists():
            venv.create(folder, with_pip=True, symlinks=os.name != "nt")
        if subprocess.call([python, "-m", "pip", "install", "-q", "--disable-pip-version-check", *wanted]):
            sys.exit("pip could not install the dependencies.")
        stamp.touch()
    return python


def main() -> None:
    tasks = "\n".join(f"  {name:20}{task.help}" for name, task in TASKS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"tasks:\n{tasks}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--venv", metavar="FOLDER", help="another environment than the task's own, for another Python")
    parser.add_argument("task", choices=TASKS, metavar="TASK")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the task")
    chosen = parser.parse_args()
    task = TASKS[chosen.task]
    sys.exit(subprocess.call([python_for(task, chosen.venv), *task.command.split(), *chosen.arguments], cwd=ROOT))


if __name__ == "__main__":
    main()
