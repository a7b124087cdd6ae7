"""What git ignores. pathspec matches the patterns, so git need not be installed.

git is asked only where its files of patterns lie. That reads no index, so it starts no hook and no file monitor.
"""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_GIT_SECONDS = 5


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
