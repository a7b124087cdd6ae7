"""The recipes of the hashes that turns are compared by. Every one of them is stored, so none may ever change.

A changed recipe would make each stored conversation look edited, and each stored cache entry look absent.
`tests/storage/test_formats.py` holds them, and the encodings in `storage.format`, to what a released store has.
"""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest, xxh3_128_digest, xxh3_128_hexdigest, xxh32_intdigest

from breakwatch.core.exchange import ContentMode, SectionLabel
from breakwatch.core.words import utf8
from breakwatch.providers import Kind, Part, Role

DIGEST_BYTES = 16

_MIN_UNIQUE_ID = 12  # providers' call ids are longer. Some local servers count theirs: "call_0"
_MIN_UNIQUE_TEXT = 80  # "Done." and "You are welcome!" recur in unrelated conversations
_END_CHARACTERS = 200
_MAX_WORD = 32
_MODE_SEEDS = {"text": "True", "hashes": "False", "opaque": "opaque"}
_with_sorted_keys = json.JSONEncoder(sort_keys=True).encode


def key_of(data: bytes | memoryview, seed: int = 0) -> int:
    """A hash that fits a signed 64-bit column."""
    return xxh3_64_intdigest(data, seed) >> 1


def key_of_text(text: str) -> int:
    return xxh3_64_intdigest(utf8(text)) >> 1


def index_key(*parts: object) -> int:
    """A key to file a turn under. The parts are strings, numbers, None and tuples of those."""
    return xxh3_64_intdigest(repr(parts).encode()) >> 1  # `repr` spells out a lone surrogate


def workload_id(*origin: object) -> str:
    return f"w{index_key(*origin) & 0xFFFFFFFFFF:010x}"


def digest_of(text: str) -> bytes:
    return xxh3_128_digest(utf8(text))


def block_digest(part: Part) -> bytes:
    return digest_of(f"{part.role}{part.kind}{len(part.meta)}:{part.meta}{part.text}")


def item_keys(slices: Sequence[Any], dialect: str, field: str, mode: ContentMode) -> list[bytes]:
    """The same bytes are another item in another field, and are stored differently in each content mode."""
    seed = key_of_text(f"{dialect} {field} {_MODE_SEEDS[mode]}")
    return [xxh3_128_digest(raw, seed) for raw in slices]


def labelled_item_key(key: bytes, labels: list[SectionLabel | None]) -> bytes:
    """Another process may store the same bytes without their labels."""
    return xxh3_128_digest(key + msgspec.msgpack.encode(labels))


def held_reply_digest(response_id: str | None, fingerprints: tuple[int, ...]) -> bytes:
    """For the one block that stands for a reply which the server holds."""
    return digest_of(f"reply {response_id} {fingerprints}")


def static_hash(digests: Sequence[bytes]) -> str:
    return xxh3_128_hexdigest(b"".join(digests))


def end_hashes(text: str) -> tuple[int, int]:
    return key_of_text(text[:_END_CHARACTERS]), key_of_text(text[-_END_CHARACTERS:])


def shape_hash(shape: str) -> int:
    return xxh32_intdigest(utf8(shape))


def setting_hash(name: str, value: Any) -> int:
    if isinstance(value, int) or (isinstance(value, str) and len(value) <= _MAX_WORD):
        return _word_hash(value)
    # A schema is rendered into the prompt in the order sent. Other settings are plain options.
    return key_of_text(json.dumps(value, sort_keys=name != "output format"))


@lru_cache(256, typed=True)
def _word_hash(word: str | int) -> int:
    return key_of_text(json.dumps(word))


def scope_keys(host: object, model: object, levels: Iterable[list[tuple[str, object]]]) -> tuple[int, ...]:
    """For each level, of all that separates one cache from another: its own settings and those of the levels before."""
    _, *scopes = accumulate(map(repr, levels), initial=f"{host} {model}")
    return tuple(map(key_of_text, scopes))


def reply_fingerprint(part: Part) -> int:
    """A hash of what stays the same when a client replays this part of a reply. See `identifies_conversation`."""
    if part.role != Role.ASSISTANT:
        return 0
    if len(part.identity) >= _MIN_UNIQUE_ID:
        return key_of_text(part.identity) | 1
    text = part.text.strip()
    if part.kind == Kind.CALL:
        try:
            text = _with_sorted_keys(json.loads(text))
        except (ValueError, RecursionError):
            text = text.replace(" ", "")
    key = key_of_text(part.name + text)
    return key | 1 if len(text) >= _MIN_UNIQUE_TEXT else key & ~1


def identifies_conversation(fingerprint: int) -> bool:
    """The lowest bit is set when the reply is long enough, or has an id, so that no other conversation has it too."""
    return bool(fingerprint & 1)


def lookup_fingerprints(reply: Sequence[tuple[str, int]]) -> tuple[int, ...]:
    """From a reply's (kind, fingerprint) pairs: the last that is not thinking, which clients often drop, and then the
    first that identifies the conversation."""
    last = [fingerprint for kind, fingerprint in reply if kind != Kind.THINKING][-1:]
    identifying = [fingerprint for _, fingerprint in reply if identifies_conversation(fingerprint)][:1]
    return tuple(dict.fromkeys(last + identifying))
