"""Reads a project's source and template files, or an installed package's, within limits. Nothing is imported.

What git ignores is left out. pathspec matches the patterns, so git need not be installed.
"""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_MAX_SECONDS = 1.0
_GIT_SECONDS = 5
_MAX_FILE_BYTES = 512 * 1024
_MAX_BYTES = 32 * 2**20
_ENVIRONMENT_SIGNS = {"pyvenv.cfg", "conda-meta"}
_SKIPPED_FOLDERS = {"node_modules", "site-packages", "__pycache__", "vendor", "build", "dist", "cassettes"}
_CODE = "py js jsx mjs cjs ts tsx go rb java kt rs cs php swift scala ex exs"
_TEMPLATES = "md txt prompt prompty baml j2 jinja jinja2 tmpl tpl hbs mustache liquid xml yaml yml toml json"
_SUFFIXES = tuple(f".{each}" for each in f"{_CODE} {_TEMPLATES}".split())
_RECORDING = re.compile(r'^interactions:|"(?:request|entries|messages)"\s*:', re.MULTILINE)
_ENVIRONMENTS = (".venv", "venv")
_LAYOUTS = ("lib/python*/site-packages", "Lib/site-packages")


def read_all(root: Path) -> tuple[dict[Path, str], bool]:
    return read(_paths_in(root))


def read(paths: Iterator[Path]) -> tuple[dict[Path, str], bool]:
    """The texts, and whether the limits let all be read."""
    texts: dict[Path, str] = {}
    size, deadline = 0, None
    for path in paths:
        deadline = deadline or time.monotonic() + _MAX_SECONDS  # from when git has answered
        if size > _MAX_BYTES or time.monotonic() > deadline:
            return texts, False
        if path.name.endswith(_SUFFIXES) and (text := _text_of(path)) is not None:
            texts[path] = text
            size += len(text)
    return texts, True


def _text_of(path: Path) -> str | None:
    """None for a recording, a link, or a file that is large or cannot be read."""
    with suppress(OSError):
        if path.is_file() and not path.is_symlink() and path.stat().st_size <= _MAX_FILE_BYTES:
            text = path.read_text(encoding="utf-8-sig", errors="replace")
            return None if path.suffix in (".json", ".yaml", ".yml") and _RECORDING.search(text) else text
    return None


def _paths_in(root: Path) -> Iterator[Path]:
    """Folders too, so that the caller can stop in a tree that has few files."""
    start = root.resolve()
    if (inherited := Ignores.above(start)) is None:
        return
    ignores_in = {start: inherited}
    for name, folders, files in os.walk(start):
        folder = Path(name)
        if folder != start and _ENVIRONMENT_SIGNS.intersection(folders + files):
            folders.clear()
            continue
        ignores = ignores_in.pop(folder).inside(folder)
        visible = (each for each in folders if not each.startswith(".") and each not in _SKIPPED_FOLDERS)
        folders[:] = sorted(each for each in visible if not ignores.covers(folder / each, is_folder=True))
        ignores_in |= {folder / each: ignores for each in folders}
        as_given = root / folder.relative_to(start)
        yield as_given
        yield from (as_given / each for each in sorted(files) if not ignores.covers(folder / each))


@dataclass(frozen=True, slots=True)
class Ignores:
    """The patterns in force in one folder, each set with the folder that it starts from. The strongest comes last."""

    _specs: tuple[tuple[Path, "GitIgnoreSpec"], ...] = ()

    @classmethod
    def above(cls, root: Path) -> "Ignores | None":
        """What `root` inherits from its repository's top downwards. None if it is ignored itself."""
        line = [root, *root.parents]
        top = next((index for index, folder in enumerate(line) if _is_repository(folder)), 0)
        ignores = cls()
        for index in range(top, 0, -1):
            ignores = ignores.inside(line[index])
            if ignores.covers(line[index - 1], is_folder=True):
                return None
        return ignores

    def inside(self, folder: Path) -> "Ignores":
        files = [*(_exclude_files(folder) if _is_repository(folder) else ()), folder / ".gitignore"]
        patterns = [pattern for file in files for pattern in _patterns_in(file)]
        return Ignores((*self._specs, (folder, _spec_of(patterns)))) if patterns else self

    def covers(self, path: Path, *, is_folder: bool = False) -> bool:
        for folder, spec in reversed(self._specs):
            name = path.relative_to(folder).as_posix() + ("/" if is_folder else "")
            if (is_ignored := spec.check_file(name).include) is not None:
                return is_ignored
        return False


def _is_repository(folder: Path) -> bool:
    return os.path.lexists(folder / ".git")


def _exclude_files(top: Path) -> list[Path]:
    """The user's and then the repository's. Where git gives no answer, they are at their usual places."""
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    users = _ask_git(top, "config", "--path", "core.excludesFile") or usual
    own = _ask_git(top, "rev-parse", "--git-path", "info/exclude") or ".git/info/exclude"
    return [top / os.path.expanduser(users), top / own]  # noqa: PTH111 (`Path` raises for a user with no home)


def _ask_git(top: Path, *question: str) -> str | None:
    """Only where its files of patterns lie. That reads no index, so it starts no hook and no file monitor."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "-C", str(top), *question]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS, check=True)
        return os.fsdecode(done.stdout).rstrip("\r\n")
    return None


def _spec_of(patterns: list[str]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec  # most reports search no source

    return GitIgnoreSpec.from_lines(patterns)


def _patterns_in(file: Path) -> Iterator[str]:
    """As in git, a malformed pattern does not void the others."""
    with suppress(OSError):
        for line in file.read_text("utf-8-sig", "surrogateescape").splitlines() if file.is_file() else ():
            with suppress(ValueError, re.error):
                _spec_of([line])
                yield line


class Package(NamedTuple):
    site: Path  # the folder that it is installed in
    name: str  # as it is imported
    texts: dict[Path, str]

    def distribution_of(self, file: Path) -> str:
        """Its name and version. Several distributions may share one package."""
        entry = f"\n{file.relative_to(self.site).as_posix()},"
        for info in sorted(self.site.glob("*.dist-info"), key=lambda each: not each.name.startswith(self.name)):
            with suppress(OSError):
                if entry in "\n" + (info / "RECORD").read_text(encoding="utf-8", errors="replace"):
                    name, _, version = info.stem.partition("-")
                    return f"{name.replace('_', '-')} {version}"
        return self.name


def installed(name: str, project: Path) -> Package | None:
    """The project's own environment comes first, since breakwatch may be installed in another."""
    environments = [*(project / each for each in _ENVIRONMENTS), *map(Path, filter(None, [os.getenv("VIRTUAL_ENV")]))]
    sites = [site for each in environments for layout in _LAYOUTS for site in each.glob(layout)]
    sites += [Path(each) for each in sys.path if each.endswith(("site-packages", "dist-packages"))]
    site = next((each for each in sites if (each / name).is_dir()), None) if name.isidentifier() else None
    return Package(site, name, read(_package_paths(site / name))[0]) if site else None


def _package_paths(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(set(folders) - {"__pycache__", "node_modules", "tests"})
        yield from (Path(folder, each) for each in sorted(names))
