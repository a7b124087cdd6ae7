"""Tells which project a folder lies in. Projects share the default store, and their reports must not mix."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from breakwatch.core.words import storable

_MANIFESTS = "pyproject.toml setup.py requirements.txt package.json go.mod Cargo.toml Gemfile pom.xml".split()


def is_project(folder: Path) -> bool:
    return any((folder / name).exists() for name in (".git", *_MANIFESTS))


def current_project() -> str | None:
    """The root of the project that the working folder lies in."""
    with suppress(OSError):  # the working folder is gone
        return root_of(os.getcwd())  # noqa: PTH109 - this runs for every request
    return None


@lru_cache(maxsize=256)
def root_of(folder: str) -> str | None:
    """The nearest repository, or else the nearest folder with a manifest. A home folder is no project."""
    with suppress(OSError, RuntimeError, ValueError):
        start, home = Path(folder), Path.home().resolve()
        candidates = [path for path in (start, *start.parents) if start.is_absolute() and not home.is_relative_to(path)]
        repositories = (path for path in candidates if (path / ".git").exists())
        root = next(repositories, None) or next(filter(is_project, candidates), None)
        return storable(str(root.resolve())) if root else None
    return None
