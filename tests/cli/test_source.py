"""The line that wrote the text."""

import shutil
import subprocess
from pathlib import Path

import pytest

from breakwatch.analysis.source.files import read_all
from tests.support.chat import Chat, prose
from tests.support.jobs import RUBRIC, broken_grader
from tests.support.log import Log, rows, run

PYTHON = (
    'import time\n\nSYSTEM = f"""You help with orders.\nThe current time is {time.time()}.\nBe brief and polite."""\n'
)


def clock(chat, turn):
    chat.sections["Role"] = (
        f"You help with orders.\nThe current time is 09:0{turn}:00.\nBe brief and polite.\n{prose(1)}"
    )


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)

    def write(files):
        for name, text in {"pyproject.toml": "", **files}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode())
        return folder

    return write


def clock_log():
    log = Log()
    log.talk(3, Chat(), clock)
    return log


def written_at(*options, log=None):
    run("import", "-", stdin=(log or clock_log()).text())
    return rows("why", *options)[0]["written_at"]


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("app/prompts.py", PYTHON, 4),
        ("app/prompts.py", "\ufeff" + PYTHON.replace("\n", "\r\n"), 4),
        ("prompt.j2", "You help with orders.\nThe current time is {{ now }}.\n", 2),
        ("src/a.ts", "const s =\n  'You help with orders.\\n' +\n  'The current ' +\n  'time is ' + now;", 4),
        ("one.py", 'x = 1\ns = "You help with orders.\\nThe current time is %s." % now', 2),
    ],
)
def test_the_line_is_found_however_it_is_written(project, name, text, line):
    project({name: text, "other.py": "# The current time is kept in UTC.\n"})
    assert written_at() == f"{name}:{line}"


@pytest.mark.parametrize(
    "files",
    [
        {"a.py": "# The current time is kept in UTC.\n"},
        {"a.py": PYTHON, "b.py": PYTHON},
        {".gitignore": "out/\n", "out/a.py": PYTHON},
        {"app/.gitignore": "a.py\n", "app/a.py": PYTHON},
        {"env/pyvenv.cfg": "", "env/lib/a.py": PYTHON},
        {"node_modules/a/a.js": PYTHON},
        {"tests/test_a.py": PYTHON},
        {"run.yaml": f"interactions:\n- body: {PYTHON}"},
    ],
    ids=lambda files: "+".join(files),
)
def test_nothing_is_said_without_a_convincing_match(project, files):
    project(files)
    assert written_at() is None


def test_only_a_projects_folder_is_searched_unasked(project):
    (project({"a.py": PYTHON}) / "pyproject.toml").unlink()
    assert (written_at(), written_at("--source", ".")) == (None, "a.py:4")


def test_fixed_text_behind_a_payload_is_found(project):
    project({"rubric.md": f"\n{RUBRIC}"})
    assert written_at(log=broken_grader()) == "rubric.md:2"


def test_check_puts_its_annotation_on_that_line(project):
    log = clock_log().save(project({"app/prompts.py": PYTHON}) / "log.jsonl")
    assert "::error file=app/prompts.py,line=4," in run("check", log, "--format", "github", status=1).stdout
    assert "Written at app/prompts.py:4" in run("check", log, status=1).stdout


def git(*args):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *args], check=True)


def names_read(root="."):
    return sorted(path.relative_to(root).as_posix() for path in read_all(Path(root))[0])


@pytest.mark.parametrize("has_git", [True, False])
def test_a_subfolder_inherits_all_that_its_repository_ignores(project, has_git, tmp_path, monkeypatch):
    sources = "top.py anchored.py deep/anchored.py own.py users.py kept.py out/a.py after.py outer.py".split()
    ignores = {".gitignore": "top.py\nkept.py\n/app/anchored.py\nout/\n!\nafter.py", "app/.gitignore": "!kept.py"}
    ignores |= {".git/info/exclude": "own.py", "../.config/git/ignore": "users.py", "../.gitignore": "outer.py"}
    monkeypatch.chdir(project(ignores | {f"app/{name}": "" for name in sources}) / "app")
    if not has_git:
        monkeypatch.setenv("PATH", str(tmp_path))
    assert names_read() == ["deep/anchored.py", "kept.py", "outer.py"]
    assert names_read("out") == []


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_says_where_a_worktrees_excludes_are_and_runs_nothing_of_the_repositorys(project, tmp_path):
    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "Begin")
    git("worktree", "add", "-q", "../tree")
    git("config", "core.fsmonitor", f"touch {tmp_path}/ran; false")
    project({"../.gitconfig": "[core]\nexcludesFile = ~/mine", "../mine": "users.py", ".git/info/exclude": "own.py"})
    project({f"../tree/app/{name}.py": "" for name in ("users", "own", "kept")})
    assert (names_read("../tree/app"), (tmp_path / "ran").exists()) == (["kept.py"], False)
