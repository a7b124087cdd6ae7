"""Reads recorded traffic: exchange logs, HAR files and vcrpy cassettes, plain or gzipped."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from breakwatch.capture.logs import har, jsonl
from breakwatch.capture.logs.entry import Logged, Problem

STDIN = "-"
MAX_DOCUMENT_BYTES = 512 * 2**20  # HAR files and cassettes are parsed whole

_SUFFIXES = (".jsonl", ".ndjson", ".har", ".yaml", ".yml")
_HAR = re.compile(r'\s*{\s*"log"\s*:\s*{')
_CASSETTE = re.compile(r'(?:\s|---|#.*\n)*(?:{\s*")?(?:version"?\s*:\s*1\b[\s,"]*)?interactions"?\s*:')
_HEAD_BYTES = 4096


def files_in(names: Iterable[str]) -> Iterator[str]:
    """A folder stands for the recordings under it, by name."""
    for name in names:
        if name != STDIN and Path(name).is_dir():
            found = (
                path for path in Path(name).rglob("*") if path.name.lower().removesuffix(".gz").endswith(_SUFFIXES)
            )
            yield from sorted(str(path) for path in found if path.is_file()) or [name]
        else:
            yield name


class Recording:
    """`position` is how many of the file's `size` bytes have been read."""

    def __init__(self, name: str, dialect: str | None = None) -> None:
        self.name, self._dialect = name, dialect
        self.size = Path(name).stat().st_size if name != STDIN and Path(name).is_file() else None
        self._file: IO[bytes] | None = None

    @property
    def position(self) -> int:
        return self._file.tell() if self.size and self._file and not self._file.closed else self.size or 0

    def __iter__(self) -> Iterator[Logged | Problem]:
        line = 0
        try:
            with ExitStack() as stack:
                self._file = sys.stdin.buffer if self.name == STDIN else stack.enter_context(Path(self.name).open("rb"))
                for entry in self._entries(self._file):
                    line = entry.line or line
                    yield entry
        except IsADirectoryError:
            yield Problem(None, f"this folder holds no {', '.join(_SUFFIXES)} file")
        except (EOFError, zlib.error, gzip.BadGzipFile):
            yield Problem(line + 1, "the gzip data is cut short or damaged")
        except OSError as error:
            yield Problem(None, error.strerror or "cannot be read")

    def _entries(self, file: Any) -> Iterator[Logged | Problem]:
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = gzip.GzipFile(fileobj=file)
        head = file.peek(_HEAD_BYTES)[:_HEAD_BYTES].decode("utf-8-sig", "replace")
        if "\0" in head[:8] or head.startswith("\ufffd"):
            yield Problem(1, "not UTF-8 text. Save the file as UTF-8")
            return
        text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
        try:
            is_yaml = self.name.lower().removesuffix(".gz").endswith((".yaml", ".yml"))
            if not (is_yaml or _HAR.match(head) or _CASSETTE.match(head)):
                yield from jsonl.read(text, self._dialect)
            elif (self.size or 0) > MAX_DOCUMENT_BYTES or len(
                document := text.read(MAX_DOCUMENT_BYTES + 1)
            ) > MAX_DOCUMENT_BYTES:
                yield Problem(None, f"larger than {MAX_DOCUMENT_BYTES >> 20} MB, the limit for HAR files and cassettes")
            elif _HAR.match(head):
                yield from har.read(document, self._dialect)
            else:
                from breakwatch.capture.logs import cassette  # YAML is slow to import

                yield from cassette.read(document, self._dialect)
        finally:
            if not text.closed:
                text.detach()  # standard input is not ours to close
