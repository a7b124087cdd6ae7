"""The registry of file formats. A new one is a reader in a module of its own, and a row here."""

import math
import re
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from breakwatch.sources.files import cassette, har, json_document, jsonl
from breakwatch.sources.files.entry import Logged, Problem

_MAX_DOCUMENT_BYTES = 512 * 2**20
_HAR = re.compile(r'\s*{\s*"log"\s*:\s*{')
_CASSETTE = re.compile(r'(?:\s|---|#.*\n)*(?:{\s*")?(?:version"?\s*:\s*1\b[\s,"]*)?interactions"?\s*:')
_LOGGED = re.compile(r'"(?:request|custom_id)"\s*:')
_YAML = ".yaml", ".yml"

Reader = Callable[[IO[str], str | None], Iterator[Logged | Problem]]  # takes the file and `--dialect`


class Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]  # by which its files are picked out of a folder
    recognises: Callable[[str, str], object]  # takes the file's name and its first characters
    read: Reader
    max_bytes: float = math.inf

    def too_large(self) -> Problem:
        return Problem(None, f"larger than {self.max_bytes / 2**20:.0f} MB, the limit for a {self.name}")


def is_recording(head: str) -> bool:
    """For a `.json` file in a folder, where most such files are something else."""
    return bool(_HAR.match(head) or _CASSETTE.match(head) or (json_document.START.match(head) and _LOGGED.search(head)))


def _document(
    name: str,
    suffixes: tuple[str, ...],
    recognises: Callable[[str, str], object],
    read: Callable[[str, str | None], Iterator[Logged | Problem]],
) -> Format:
    """A format that is parsed whole. The size of a compressed or piped file is known only once it has been read."""

    def read_whole(file: IO[str], dialect: str | None) -> Iterator[Logged | Problem]:
        document = file.read(_MAX_DOCUMENT_BYTES + 1)
        return iter([made.too_large()]) if len(document) > _MAX_DOCUMENT_BYTES else read(document, dialect)

    made = Format(name, suffixes, recognises, read_whole, _MAX_DOCUMENT_BYTES)
    return made


# The first that recognises a file reads it.
FORMATS = (
    _document("HAR file", (".har",), lambda name, head: _HAR.match(head), har.read),
    _document("cassette", _YAML, lambda name, head: name.endswith(_YAML) or _CASSETTE.match(head), cassette.read),
    _document("JSON file", (), lambda name, head: json_document.START.match(head), json_document.read),
    Format("exchange log", (".jsonl", ".ndjson"), lambda name, head: True, jsonl.read),
)
