"""How content is cut into objects that are stored once, whatever changes around them.

* A long string is its own object, so a message is not stored again when its cache marker moves on.
* A very long string is cut at lines that its content picks, so a clock in it renews one piece.
* A list of items is a Merkle tree cut the same way, so an edit anywhere costs a few nodes. A prefix tree would
  store the whole list again on every turn whose first message changes, which is the very fault we look for.

The encodings here are the store's format: old objects must always decode.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_128_digest

from breakwatch.detector.blocks import DIGEST_BYTES, Block, utf8
from breakwatch.detector.sections import Section

_LONG_STRING = 256
_STAND_IN = "\0"
_MIN_PIECE, _MAX_PIECE = 2048, 16384
_WHOLE_UP_TO = 8192
_NODE_CUT = 256 // 6  # a key whose first byte is below this ends its node
_MAX_NODE = 48
_TEXT_SEED, _NODE_SEED, _RECORD_SEED = 1, 2, 3


class Object(NamedTuple):
    refs: bytes
    data: bytes


class ItemRecord(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    blocks: tuple[Block, ...]
    markers: tuple[tuple[int, float], ...]
    dialect: str = ""
    field: str = ""
    skeleton: str | None = None  # the item's JSON with a stand-in for each long string
    pieces: list[int] = []  # how many of the object's refs make up each of those strings
    outline: list[list[Section]] | None = None  # in place of the JSON when no text is kept


def split(refs: bytes) -> list[bytes]:
    return [refs[start : start + DIGEST_BYTES] for start in range(0, len(refs), DIGEST_BYTES)]


def record_hash(encoded: bytes) -> bytes:
    return xxh3_128_digest(encoded, _RECORD_SEED)


def take_strings(value: Any) -> tuple[str, list[int], dict[bytes, bytes], bytes]:
    """The skeleton of a JSON value, the piece count of each long string, the pieces by hash, and their order."""
    counts: list[int] = []
    pieces: dict[bytes, bytes] = {}
    order: list[bytes] = []

    def take(text: str) -> str:
        if len(text) < _LONG_STRING and text != _STAND_IN:
            return text
        cut = list(_pieces(utf8(text)))
        hashes = [xxh3_128_digest(piece, _TEXT_SEED) for piece in cut]
        counts.append(len(cut))
        order.extend(hashes)
        pieces.update(zip(hashes, cut, strict=True))
        return _STAND_IN

    return json.dumps(_map_strings(value, take), separators=(",", ":")), counts, pieces, b"".join(order)


def restore_strings(record: ItemRecord, pieces: Sequence[bytes]) -> Any:
    counts, remaining = iter(record.pieces), iter(pieces)

    def restore(text: str) -> str:
        if text != _STAND_IN:
            return text
        return b"".join([next(remaining) for _ in range(next(counts))]).decode("utf-8", "surrogatepass")

    return _map_strings(json.loads(record.skeleton or "null"), restore)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_map_strings(element, change) for element in value]
    if isinstance(value, dict):
        return {key: _map_strings(member, change) for key, member in value.items()}
    return value


def _pieces(text: bytes) -> Iterator[bytes]:
    start = 0
    while len(text) > _WHOLE_UP_TO and len(text) - start > _MIN_PIECE * 2:
        limit = min(start + _MAX_PIECE, len(text))
        end = text.find(b"\n", start + _MIN_PIECE, limit)
        while end >= 0 and zlib.crc32(text[end - 24 : end]) % 8:
            end = text.find(b"\n", end + 1, limit)
        end = limit if end < 0 else end
        yield text[start:end]
        start = end
    if start < len(text):
        yield text[start:]


def tree_of(keys: Sequence[bytes]) -> tuple[bytes, int, list[dict[bytes, bytes]]]:
    """The root of a list of item keys, its height, and each level's nodes by hash, the lowest first."""
    levels: list[dict[bytes, bytes]] = []
    while len(keys) != 1:
        nodes: list[bytes] = []
        start = 0
        for end in [*(index for index, key in enumerate(keys, 1) if key[0] < _NODE_CUT), None]:
            stop = len(keys) if end is None else end
            # At least two to a node, or a list of equal items would never shrink.
            if stop - start >= 2 or (end is None and (stop > start or not nodes)):
                nodes += [b"".join(keys[at : min(at + _MAX_NODE, stop)]) for at in range(start, stop or 1, _MAX_NODE)]
                start = stop
        keys = [xxh3_128_digest(node, _NODE_SEED) for node in nodes]
        levels.append(dict(zip(keys, nodes, strict=True)))
    return keys[0], len(levels), levels
