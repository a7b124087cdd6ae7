"""The shapes that a prompt takes once its wire format is gone.

A *part* is one unit of prompt as a dialect reads it, with its text. A *block* is the same without the text. An
*item* is one element of a list in the request (a tool, a system entry, a message) and holds its blocks. Items are
what is remembered and stored, because a growing conversation resends nearly all of them byte for byte.
"""

from dataclasses import dataclass
from typing import Final

import msgspec
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from breakwatch.exchange import Label

DIGEST_BYTES = 16


class Role:
    """One letter each, so that a prompt's roles are a string and are searched at C speed."""

    TOOLS: Final = "t"
    SYSTEM: Final = "s"
    USER: Final = "u"
    ASSISTANT: Final = "a"


class Kind:
    """One letter each, as for `Role`. They are stored, so a letter never changes its meaning."""

    TEXT: Final = "t"
    TOOL: Final = "d"
    DEFERRED_TOOL: Final = "l"
    CALL: Final = "c"
    RESULT: Final = "r"
    RESULT_WITH_IMAGE: Final = "R"
    THINKING: Final = "k"
    IMAGE: Final = "i"
    FILE: Final = "f"
    COMPACTION: Final = "z"
    BILLING: Final = "b"
    SETTING: Final = "e"
    OTHER: Final = "o"


RESULTS = Kind.RESULT + Kind.RESULT_WITH_IMAGE


@dataclass(slots=True)
class Part:
    role: str
    kind: str
    text: str
    meta: str = ""  # the other fields that the provider renders, as canonical JSON
    path: str = ""  # from the item to this part
    name: str = ""
    identity: str = ""  # a call id or a signature: what survives when a client replays a reply
    marker: float | None = None  # the marker's lifetime in seconds; 0 for the provider's default
    hidden_tokens: int = 0  # what media or encrypted content adds

    @property
    def is_block(self) -> bool:
        return bool(self.text or self.meta)

    @property
    def digest(self) -> bytes:
        """Stored turns are compared by this, so a change to what goes into it needs a migration."""
        return digest_of(f"{self.role}{self.kind}{len(self.meta)}:{self.meta}{self.text}")


class Block(msgspec.Struct, frozen=True, array_like=True, gc=False):
    digest: bytes
    role: str
    kind: str
    weight: int  # estimated tokens
    path: str = ""
    name: str = ""
    echo: int = 0  # matches this block with the reply it came from; odd if a match is unlikely to be chance
    head: bytes = b""  # digest of the text before the boundary, if the block holds one
    sketch: tuple[int, ...] = ()  # hashes of a system text's two ends, to find texts that are nearly the same
    label: Label | None = None


class Item(msgspec.Struct, frozen=True, gc=False):
    key: bytes  # hash of the item's bytes as sent
    blocks: tuple[Block, ...]
    markers: tuple[tuple[int, float], ...]  # (blocks of this item that the marker covers, lifetime)
    digests: bytes
    roles: str
    kinds: str
    weights: tuple[int, ...]


def make_item(key: bytes, blocks: tuple[Block, ...], markers: tuple[tuple[int, float], ...] = ()) -> Item:
    return Item(
        key,
        blocks,
        markers,
        b"".join([block.digest for block in blocks]),
        "".join([block.role for block in blocks]),
        "".join([block.kind for block in blocks]),
        tuple([block.weight for block in blocks]),
    )


@dataclass(frozen=True, slots=True)
class Field:
    """One member of the request that holds prompt: `tools`, `system`, `messages` and their like."""

    name: str
    items: list[Item]
    is_list: bool = True
    held: bool = False  # the server holds these items from earlier turns; they were not sent


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def digest_of(text: str) -> bytes:
    return xxh3_128_digest(utf8(text))


def key_of(data: bytes | memoryview, seed: int = 0) -> int:
    """A hash that fits a signed 64-bit column."""
    return xxh3_64_intdigest(data, seed) >> 1


def storable(text: str) -> str:
    """`text` with lone surrogates and NUL spelled out: databases and JSON encoders refuse them."""
    return text.encode("utf-8", "backslashreplace").decode().replace("\0", "\\x00")
