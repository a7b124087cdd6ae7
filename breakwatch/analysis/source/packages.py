"""Reads an installed package's files, within limits. It is never imported, because that would run its code."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from breakwatch.analysis.source import files

_ENVIRONMENTS = (".venv", "venv")
_LAYOUTS = ("lib/python*/site-packages", "Lib/site-packages")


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
    return Package(site, name, files.read(_paths_in(site / name))[0]) if site else None


def _paths_in(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(set(folders) - {"__pycache__", "node_modules", "tests"})
        yield from (Path(folder, each) for each in sorted(names))
