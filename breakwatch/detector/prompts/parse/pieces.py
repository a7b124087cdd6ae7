"""Cuts text into *pieces* at places that its content picks, so that two texts can be compared by hashes alone.

A piece is a line or a sentence. One that is too long, such as minified JSON or a script with no full stops, is cut
further by a rolling hash. Pieces are stored, so this recipe may not change.
"""

import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from breakwatch.core.words import utf8
from breakwatch.detector.prompts.blocks import Block
from breakwatch.providers import MEDIA_PREFIX, Kind, Part

BLANK = xxh3_64_intdigest(b"")  # the hash of an empty line
_LONG_PIECE = 400  # characters: few sentences are longer
_MIN_CUT_PIECE = 32
_ROLLING_CUT = 96  # one place in this many ends a piece of a long line
_MAX_PIECES = 4000  # for one block. A larger one gets longer pieces, so that a request's cost stays bounded
# Each keeps the text's length, so that offsets hold.
_SENTENCE_ENDS = ((". ", ".\n"), ("? ", "?\n"), ("! ", "!\n"), ("。", "\n"), ("।", "\n"))
_SCRAMBLES = [bytes(xxh3_64_intdigest(bytes([place, byte])) & 0xFF for byte in range(256)) for place in range(4)]
_IS_CUT = bytes(byte < 256 / _ROLLING_CUT for byte in range(256))
_MEDIA = re.compile(MEDIA_PREFIX + "[0-9a-f]{32}")
_UP_TO_CUT = re.compile(rb"(?s).{%d,}?\x01|.+" % _MIN_CUT_PIECE)


class Pieces(NamedTuple):
    """Of one block."""

    hashes: Sequence[int]  # without the blanks at each piece's ends
    lengths: Sequence[int]  # in characters


def is_cut(block: Block) -> bool:
    """Any other block, such as a tool, is one piece."""
    return block.kind in (Kind.TEXT, Kind.RESULT, Kind.FILE)


def one_piece(block: Block) -> Pieces:
    return Pieces([int.from_bytes(block.digest[:8])], [_LONG_PIECE])


def pieces_of(part: Part) -> Pieces:
    text = part.text
    if part.kind == Kind.FILE:
        return _of_file(text)
    if not text.isascii():
        text = utf8(text).decode(errors="ignore").ljust(len(text))  # a lone surrogate cannot be hashed
    for end, replacement in _SENTENCE_ENDS:
        text = text.replace(end, replacement)
    texts = text.replace("\r", " ").splitlines(keepends=True)
    if max(map(len, texts), default=0) > _LONG_PIECE:
        texts = [piece for line in texts for piece in (_cut_long(line) if len(line) > _LONG_PIECE else [line])]
    hashes = array("Q", map(xxh3_64_intdigest, map(str.encode, map(str.strip, texts))))
    lengths = array("I", map(len, texts))
    return Pieces(hashes, lengths) if len(texts) <= _MAX_PIECES else _coarser(hashes, lengths)


def _of_file(text: str) -> Pieces:
    """All that describes it, and then its bytes, so that one file is known under another name."""
    content = " ".join(_MEDIA.findall(text)) or text
    hashes = [xxh3_64_intdigest(utf8(each)) for each in (_MEDIA.sub("", text), content)]
    return Pieces(array("Q", hashes), array("I", [len(text), _LONG_PIECE]))


def _cut_long(line: str) -> Iterator[str]:
    """Hashes every four characters in a row at once, by arithmetic on the whole line as one number."""
    low_bytes, mixed = line.encode("utf-32-le")[::4], 0
    for place, scramble in enumerate(_SCRAMBLES):
        mixed ^= int.from_bytes(low_bytes.translate(scramble)) >> 8 * place
    for match in _UP_TO_CUT.finditer(mixed.to_bytes(len(line)).translate(_IS_CUT)):
        yield line[match.start() : match.end()]


def _coarser(hashes: "array[int]", lengths: "array[int]") -> Pieces:
    """Joins pieces into runs that end where a hash happens to be a multiple of the step."""
    step = 2 ** (len(hashes) // _MAX_PIECES).bit_length()
    ends = [0, *(index for index, each in enumerate(hashes[:-1], 1) if not each % step), len(hashes)]
    offsets = list(accumulate(lengths, initial=0))
    return Pieces(
        array("Q", [xxh3_64_intdigest(hashes[start:end].tobytes()) for start, end in pairwise(ends)]),
        array("I", [offsets[end] - offsets[start] for start, end in pairwise(ends)]),
    )
