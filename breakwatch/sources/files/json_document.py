"""Rows as a JSON array, as indented objects in a row, or as the body that creates an Anthropic batch."""

import json
import re
from collections.abc import Iterator

from breakwatch.sources.files.entry import ReadProblem
from breakwatch.sources.files.rows import Row

START = re.compile(r'\s*(?:\[(?=\s*[{\]])|{\s*"requests"\s*:\s*\[|(?={[ \t]*\r?\n))')
_BETWEEN = re.compile(r"[\s,\]}]*")


def rows_of(document: str) -> Iterator[Row | ReadProblem]:
    opening, decoder = START.match(document), json.JSONDecoder()
    position, counted_to, line = opening.end() if opening else 0, 0, 1
    while (between := _BETWEEN.match(document, position)) and (start := between.end()) < len(document):
        line, counted_to = line + document.count("\n", counted_to, start), start
        try:
            position = decoder.raw_decode(document, start)[1]
        except json.JSONDecodeError as error:
            yield ReadProblem(error.lineno, f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}")
            return
        except (RecursionError, ValueError):
            yield ReadProblem(line, "the JSON is nested too deeply, or holds a number that is too long")
            return
        yield line, document[start:position]
