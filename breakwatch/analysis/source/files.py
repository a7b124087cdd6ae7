"""Reads a project's own source and template files, within limits."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from breakwatch.analysis.source.ignores import Ignores

_MAX_SECONDS = 1.0
_MAX_FILE_BYTES = 512 * 1024
_MAX_BYTES = 32 * 2**20
_ENVIRONMENT_SIGNS = {"pyvenv.cfg", "conda-meta"}
_SKIPPED_FOLDERS = {"node_modules", "site-packages", "__pycache__", "vendor", "build", "dist", "cassettes"}
_CODE = "py js jsx mjs cjs ts tsx go rb java kt rs cs php swift scala ex exs"
_TEMPLATES = "md txt prompt prompty baml j2 jinja jinja2 tmpl tpl hbs mustache liquid xml yaml yml toml json"
_SUFFIXES = tuple(f".{each}" for each in f"{_CODE} {_TEMPLATES}".split())
_RECORDING = re.compile(r'^interactions:|"(?:request|entries|messages)"\s*:', re.MULTILINE)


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
