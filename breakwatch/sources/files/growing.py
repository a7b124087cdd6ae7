"""A transcript that its agent may still be appending to."""

from collections.abc import Iterator
from pathlib import Path

from breakwatch.sources.files.entry import Logged, Problem
from breakwatch.sources.files.recording import Recording
from breakwatch.sources.files.rows import MAX_LINE, Row, Rows


class GrowingFile:
    """Each reading goes on where the last one stopped. `position` is the end of the last whole line."""

    def __init__(self, name: str) -> None:
        self._path = Path(name)
        self._rows = Rows(name, None)
        self.position = self._lines = self._inode = 0

    def read(self, *, is_at_rest: bool) -> Iterator[Logged | Problem]:
        """While the file is being written, its last call may not be whole, so that waits for a later reading."""
        if ".jsonl" not in self._path.suffixes:  # a database, or a document that is written anew each time
            yield from Recording(str(self._path)) if is_at_rest else ()
            return
        try:
            status = self._path.stat()
            if status.st_ino != self._inode or status.st_size < self.position:
                self._rows, self.position, self._lines, self._inode = Rows(str(self._path), None), 0, 0, status.st_ino
            yield from self._rows.feed(self._new_lines())
        except OSError as error:
            yield Problem(None, error.strerror or "cannot be read")
        if is_at_rest:
            yield from self._rows.finish()
            yield from self._rows.problems()

    def _new_lines(self) -> Iterator[Row | Problem]:
        with self._path.open("rb") as file:
            file.seek(self.position)
            while (line := file.readline(MAX_LINE)).endswith(b"\n"):
                self.position, self._lines = self.position + len(line), self._lines + 1
                if (text := line.decode("utf-8-sig", "surrogateescape")).strip():
                    yield self._lines, text
            if len(line) == MAX_LINE:
                yield Problem(self._lines + 1, f"the line is longer than {MAX_LINE >> 20} MB, so the rest is not read")
