"""A transcript that its agent may still be appending to."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import xxhash

from breakwatch.sources.files.entry import BadEntry, Logged, Problem, seconds_of
from breakwatch.sources.files.recording import Recording
from breakwatch.sources.files.rows import MAX_LINE, Row, Rows

_STEP = 2**18
_OPENING_ROWS = 100
_TIMESTAMP = re.compile(rb'"timestamp": ?"([\w:.+-]+)"')


class GrowingFile:
    """Each reading goes on where the last one stopped, or starts again if what was read has changed.

    `position` is the end of the last whole line.
    """

    def __init__(self, name: str) -> None:
        self._path = Path(name)
        # Not a database, a compressed file, or a document that is written anew.
        self.is_appended_to = ".jsonl" in self._path.suffixes and self._path.suffix != ".zst"
        self._start()

    def _start(self) -> None:
        self._rows = Rows(str(self._path), None)
        self._digest = xxhash.xxh3_128()  # of the bytes before `position`
        self.position = self._lines = 0

    def began_at(self) -> float | None:
        """Gives the first time that its opening rows state."""
        if self.is_appended_to:
            with suppress(OSError, BadEntry), self._path.open("rb") as file:
                for _ in range(_OPENING_ROWS):
                    if found := _TIMESTAMP.search(file.readline(MAX_LINE)):
                        return seconds_of(found[1].decode(), "timestamp")
        return None

    def read(self, *, is_at_rest: bool) -> Iterator[Logged | Problem]:
        """While the file is being written, its last call may not be whole, so that waits for a later reading."""
        if not self.is_appended_to:
            yield from Recording(str(self._path)).skimmed() if is_at_rest else ()
            return
        try:
            with self._path.open("rb", buffering=_STEP) as file:
                if not self._begins_as_read(file):
                    yield from self._rows.finish()
                    self._start()
                    file.seek(0)
                yield from self._rows.feed(self._new_lines(file))
        except OSError as error:
            yield Problem(None, error.strerror or "cannot be read")
        if is_at_rest:
            yield from self._rows.finish()
            yield from self._rows.problems()

    def _begins_as_read(self, file: IO[bytes]) -> bool:
        """Only the bytes can tell: a rewritten file may be as long as it was, and a new one may get the old inode."""
        digest, left = xxhash.xxh3_128(), self.position
        while piece := file.read(min(left, _STEP)):
            digest.update(piece)
            left -= len(piece)
        return digest.digest() == self._digest.digest()

    def _new_lines(self, file: IO[bytes]) -> Iterator[Row | Problem]:
        while (line := file.readline(MAX_LINE)).endswith(b"\n"):
            self._digest.update(line)
            self.position, self._lines = self.position + len(line), self._lines + 1
            if (text := line.decode("utf-8", "surrogateescape").removeprefix("\ufeff")) and not text.isspace():
                yield self._lines, text
        if len(line) == MAX_LINE:
            yield Problem(self._lines + 1, f"the line is longer than {MAX_LINE >> 20} MB, so the rest is not read")
